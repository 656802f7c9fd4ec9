import asyncio
import os

import pytest

from evalsinks import FileSink, Redactor, ReportError, S3Sink, SinkError, encode, list_results, load_result
from tests.destinations.reading.helpers import report, sample


class CountingStore(FileSink):
    reads = 0
    failure = None

    async def read(self, key):
        self.reads += 1
        if self.failure and key == "r-001.json":
            raise SinkError(self.failure)
        return await super().read(key)


@pytest.fixture
def store(tmp_path):
    for number in range(60):
        written = report(sample("a"), sample("b", "fail"), id=f"r-{number:03d}", suite=f"suite-{number % 20}")
        (path := tmp_path / f"{written.id}.json").write_bytes(encode(written))
        os.utime(path, (1e9 + number // 4,) * 2)
    return CountingStore(tmp_path)


def ids(listing):
    return [entry.id for entry in listing.entries]


async def test_a_page_of_the_newest_reads_only_its_own_objects(store):
    page = await list_results(store, limit=3)
    assert (ids(page), store.reads) == (["r-059", "r-058", "r-057"], 3)
    entry = page.entries[0]
    assert (entry.status, entry.suite, entry.target, entry.summary.samples) == ("completed", "suite-19", "agent-7", 2)


async def test_pages_neither_skip_nor_repeat_while_results_arrive(store):
    page = await list_results(store, limit=7)
    seen = ids(page)
    await store.write(await asyncio.to_thread(Redactor().seal, report(sample("a"), id="late")))
    while page.next:
        page = await list_results(store, limit=7, after=page.next)
        seen += ids(page)
    assert seen == [f"r-{number:03d}" for number in reversed(range(60))]
    with pytest.raises(ReportError, match="earlier page"):
        await list_results(store, after="nonsense")


async def test_a_filter_fills_its_page(store):
    page = await list_results(store, limit=2, where=lambda entry: entry.suite == "suite-3")
    assert ids(page) == ["r-043", "r-023"]


async def test_broken_and_foreign_objects_do_not_stop_the_listing(store, tmp_path):
    whole = encode(report(sample("a")))
    objects = {
        "package.json": b'{"name": "canary"}',
        "cut.json": whole[:-20],
        "deep.json": b"[" * 100_000,
        "binary.json": b"\xff\x00canary",
        "time.json": whole.replace(b"0001-01-01", b"canary"),
        "runs/manifest/run.json": b"canary",
        "runs/batch/log.jsonl": b"canary\n",
        "notes.txt": b"canary",
        "superseded/r-001/old.json": whole,
    }
    for key, body in objects.items():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_bytes(body)
    with open(tmp_path / "huge.json", "wb") as huge:
        huge.truncate(1 << 30)
    listing = await list_results(store)
    assert len(listing.entries) == 60
    assert " ".join(sorted(each.id for each in listing.skipped)) == "batch binary cut deep huge manifest package time"
    assert "canary" not in str(listing.skipped)
    assert len((await list_results(store, limit=5)).entries) == 5


async def test_one_forbidden_object_is_skipped_but_an_outage_is_an_error(store):
    store.failure = "permission"
    assert (await list_results(store)).skipped == [("r-001", "permission")]
    store.failure = "unavailable"
    with pytest.raises(SinkError):
        await list_results(store)


async def test_a_bucket_with_more_objects_than_one_listing_holds(bucket):
    seal = Redactor(key="k" * 32).seal
    payloads = await asyncio.to_thread(lambda: [seal(report(sample("a"), id=f"r-{n:04d}")) for n in range(1010)])
    async with S3Sink.from_url(bucket.url("evals")) as sink:
        for start in range(0, len(payloads), 16):
            await asyncio.gather(*map(sink.write, payloads[start : start + 16]))
    assert sorted(ids(await list_results(bucket.url("evals")))) == [f"r-{n:04d}" for n in range(1010)]
    assert (await load_result(bucket.url("evals"), "r-1009")).report.id == "r-1009"
