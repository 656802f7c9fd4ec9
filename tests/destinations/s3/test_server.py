"""On MinIO, or on moto where there is none."""

import asyncio
import os

import pytest

from evalsinks import FileSink, S3Sink
from evalsinks.destinations.s3 import S3Hint
from evalsinks.redaction.payload import digest_of
from evalsinks.testing import example_report, sealed
from tests.destinations.s3.helpers import check, failure, kept, payload, write


async def test_the_object_has_the_files_bytes_and_the_stamp(bucket, tmp_path):
    report = sealed(example_report())
    await write(bucket.url("a/b"), report)
    await FileSink(tmp_path).write(report)
    assert bucket.objects() == {"a/b/example.json": (tmp_path / "example.json").read_bytes()}
    head = bucket.server.client().head_object(Bucket=bucket.name, Key="a/b/example.json")
    assert {name.lower(): value for name, value in head["Metadata"].items()} == {"evalsinks-stamp": str(report.stamp)}


async def test_each_kind_has_its_content_type_and_the_storage_class(bucket):
    json, lines = "application/json", "application/x-ndjson"
    types = {"report": json, "run": json, "samples": lines, "events": lines, "dashboard": "text/html; charset=utf-8"}
    url = bucket.url() + "&storage_class=REDUCED_REDUNDANCY"
    await write(url, *(payload(key=kind, kind=kind) for kind in types))
    heads = {kind: bucket.server.client().head_object(Bucket=bucket.name, Key=kind) for kind in types}
    assert {kind: head["ContentType"] for kind, head in heads.items()} == types
    assert {head["StorageClass"] for head in heads.values()} == {"REDUCED_REDUNDANCY"}


async def test_large_reports_can_be_repeated_and_replaced(bucket):
    old, new = payload(os.urandom(3_000_000)), payload(os.urandom(3_000_000))
    await write(bucket.url(), old, old, new, old)
    assert bucket.objects() == {new.key: new.body, **kept(old)}


async def test_a_foreign_object_is_kept(bucket):
    report = payload()
    bucket.server.client().put_object(Bucket=bucket.name, Key=report.key, Body=b"")
    await write(bucket.url(), report)
    assert bucket.objects() == {report.key: report.body, report.superseded_key(digest_of(b"")): b""}


async def test_a_listing_goes_past_a_thousand_and_stays_under_the_prefix(bucket):
    keys = sorted([f"{index:04d}.json" for index in range(1001)] + ["a+b &é%41.json", "runs/x/run.json"])
    for outside in ("evals-other/a.json", "evals/folder/"):
        bucket.server.client().put_object(Bucket=bucket.name, Key=outside, Body=b"")
    async with S3Sink.from_url(bucket.url("evals")) as sink:
        for start in range(0, len(keys), 16):
            await asyncio.gather(*(sink.write(payload(key=key)) for key in keys[start : start + 16]))
        assert [stored.key async for stored in sink.list()] == keys
        [found] = [stored async for stored in sink.list("a+b &")]
        assert (await sink.read(found.key), found.size, found.modified.utcoffset().seconds) == (b"{}", 2, 0)
        assert [await sink.read(key) for key in ("", "../evals-other/a.json")] == [None, None]


async def test_check_stores_nothing(bucket):
    assert (await check(bucket.url("a")), bucket.objects()) == (None, {})


@pytest.mark.parametrize("call", ["write", "check", "read", "list"])
async def test_a_missing_bucket_is_named(bucket, call):
    async with S3Sink.from_url(bucket.server.url("missing")) as sink:
        calls = {
            "write": lambda: sink.write(payload()),
            "check": sink.check,
            "read": lambda: sink.read("a"),
            "list": lambda: anext(sink.list()),
        }
        assert await failure(calls[call]()) == ("misconfigured", S3Hint.NO_BUCKET)


async def test_the_same_sink_works_after_an_outage(bucket):
    async with S3Sink.from_url(bucket.url()) as sink:
        await sink.write(payload(key="before.json"))
        bucket.server.stop()
        try:
            assert await failure(sink.write(payload(key="after.json"))) == ("unavailable", S3Hint.UNREACHABLE)
        finally:
            bucket.server.start()
        await sink.write(payload(key="after.json"))
    assert list(bucket.objects()) == ["after.json", "before.json"]
