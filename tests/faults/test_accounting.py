import logging
import shutil
import tempfile
import time

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from evalsinks import BlockingRouter, SinkError
from evalsinks.testing import MemorySink, example_report
from tests.support.reports import sample
from tests.support.sinks import ScriptedSink, down, hung

NAMES = ["one", "two"]


class Accounting(RuleBasedStateMachine):
    """Whatever the sinks do and however often the router restarts, every payload is somewhere."""

    def __init__(self):
        super().__init__()
        self.state_dir = tempfile.mkdtemp()
        self.sinks = {name: ScriptedSink(name) for name in NAMES}
        self.keys = set()
        self.start()

    def start(self, drain_timeout=0):
        self.router = BlockingRouter(self.sinks.values(), state_dir=self.state_dir, drain_timeout=drain_timeout)

    @rule(count=st.integers(1, 4))
    def write(self, count):
        for _ in range(count):
            self.router.write_report(example_report(id := f"r{len(self.keys)}"))
            self.keys.add(f"{id}.json")

    @rule()
    def run(self):
        with self.router.run(id := f"r{len(self.keys)}", suite="suite", target="target") as run:
            run.add(sample())
        self.keys |= {f"{id}.json", f"runs/{id}/run.json"}

    @rule(
        name=st.sampled_from(NAMES),
        error=st.sampled_from([None, SinkError("unavailable"), SinkError("rejected"), ValueError()]),
    )
    def change_a_sink(self, name, error):
        self.sinks[name].fault = lambda payload: error

    @rule(name=st.sampled_from(NAMES))
    def retry(self, name):
        self.router.retry_dead([name])

    @rule()
    def restart(self):
        self.router.close()
        self.start()

    @invariant()
    def every_payload_is_accounted_for(self):
        for stats in self.router.stats().values():
            assert stats.accepted == stats.delivered + stats.pending + stats.dead
            assert min(stats.delivered, stats.pending, stats.dead, stats.backlog_bytes) >= 0

    def teardown(self):
        self.router.close()
        for sink in self.sinks.values():
            sink.heal()
        self.start(drain_timeout=60)
        with self.router:
            self.router.retry_dead()
        shutil.rmtree(self.state_dir)
        for name, stats in self.router.stats().items():
            assert (stats.pending, stats.dead, stats.backlog_bytes, stats.delivered) == (0, 0, 0, stats.accepted)
            assert self.keys <= self.sinks[name].objects.keys()


TestAccounting = Accounting.TestCase
TestAccounting.settings = settings(max_examples=30, stateful_step_count=15)


@pytest.mark.parametrize("trouble", [down, hung])
def test_more_abandoned_files_than_can_be_held_do_not_tie_one_sink_to_another(monkeypatch, caplog, trouble):
    monkeypatch.setattr("evalsinks.delivery.outbox.orphans._MAX_HELD", 4)
    monkeypatch.setattr("evalsinks.api.pipeline._TIDY_SECONDS", 0.01)
    caplog.set_level(logging.ERROR, "evalsinks")
    routers = [BlockingRouter([down("one"), down("two")], drain_timeout=0) for _ in range(12)]
    for index, router in enumerate(routers):
        router.write_report(example_report(f"r{index}"))
    for router in routers:
        router.close()
    with BlockingRouter([healthy := MemorySink("one"), broken := trouble("two")], drain_timeout=60) as router:
        deadline = time.monotonic() + 60
        while len(healthy.objects) < 12 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert len(healthy.objects) == 12
        router._portal.read(broken.heal)
    assert (len(broken.objects), len(healthy.payloads)) == (12, 12)
