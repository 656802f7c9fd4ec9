import gzip

import pytest

from evalsinks import BlockingRouter, SettingsError
from evalsinks.destinations.urls import sink_from_url
from evalsinks.testing import MemorySink, example_report
from tests.support.events import objects_in


def test_events_are_compressed_to_the_same_bytes_everywhere_and_reports_are_not(tmp_path, bucket):
    urls = [f"{tmp_path.as_uri()}?compression=gzip", f"{bucket.url()}&compression=gzip"]
    with BlockingRouter([*urls, plain := MemorySink()]) as router:
        router.emit({"event": "e"})
        router.write_report(example_report())
    (payload,), (path,) = [each for each in plain.payloads if each.kind == "events"], objects_in(tmp_path)
    assert path == tmp_path / f"{payload.key}.gz"
    assert gzip.decompress(path.read_bytes()) == payload.body
    assert path.read_bytes()[4:8] == bytes(4)  # No time.
    assert bucket.objects() == {
        f"{payload.key}.gz": path.read_bytes(),
        "example.json": plain.objects["example.json"].body,
    }
    assert all("compression=gzip" in sink_from_url(url).url for url in urls)  # So that `outbox drain` does the same.


@pytest.mark.parametrize("url", ["file:///evals?compression=zip", "s3://evals?compression=zip"])
def test_another_compression_is_refused(url):
    with pytest.raises(SettingsError, match="gzip or none"):
        sink_from_url(url)
