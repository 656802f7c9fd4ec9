import os
from collections import Counter
from pathlib import Path

import pytest

from tests.support.events import events_in, numbers
from tests.support.otlp import attributes


@pytest.fixture
def all_arrived_once(tmp_path, bucket, receiver, monkeypatch):
    """Sends `jobs.job`'s results to a folder, a bucket and a collector. Call it with the number of jobs."""
    folder = tmp_path / "out"
    monkeypatch.setenv("EVALSINKS_TO", f"{folder},{bucket.url()},{receiver.url}")

    def check(count):
        reports = sorted(f"job-{number}.json" for number in range(count))
        assert sorted(path.name for path in folder.glob("*.json")) == reports
        assert sorted(key for key in bucket.objects() if "/" not in key) == reports
        assert numbers(events_in(folder)) == list(range(count))
        spans = Counter(attributes(span)["evalsinks.run.id"] for span in receiver.spans)
        assert spans == {f"job-{number}": 2 for number in range(count)}
        assert sorted(attributes(log)["n"] for log in receiver.logs if not log.event_name) == list(range(count))
        state = Path(os.environ["EVALSINKS_STATE_DIR"])
        assert [path.name for path in state.glob("outbox/*/**/*") if path.is_file()] == ["sinks.json"]

    return check
