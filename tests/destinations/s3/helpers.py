import logging
import traceback

import pytest

from evalsinks import S3Sink, SinkError
from evalsinks.redaction.payload import _mint, digest_of
from evalsinks.redaction.stamps import next_stamp
from evalsinks.report.runs import RunManifest, encode_manifest
from evalsinks.testing import example_report
from tests.destinations.s3.scripted import CANARY

RUN_KEY = "runs/nightly/run.json"


def payload(body=b"{}", key="nightly.json", kind="report"):
    return _mint(kind, key, body, next_stamp())


def manifest(status):
    report = example_report("nightly")
    fields = {name: getattr(report, name) for name in ("id", "suite", "target", "started_at", "ended_at", "summary")}
    ending = {"report": digest_of(b"")} if status != "running" else {}
    return payload(encode_manifest(RunManifest(version="run/v1", status=status, **fields, **ending)), RUN_KEY, "run")


def kept(*losers):
    return {loser.superseded_key(loser.digest): loser.body for loser in losers}


async def write(url, *payloads):
    """The notes of the last write, from a new sink."""
    async with S3Sink.from_url(url) as sink:
        return [await sink.write(each) for each in payloads][-1]


async def check(url):
    async with S3Sink.from_url(url) as sink:
        return await sink.check()


async def failure(attempt):
    """The class and hint of the error, which carries nothing foreign."""
    with pytest.raises(SinkError) as caught:
        await attempt
    error = caught.value
    assert (error.__cause__, error.__context__) == (None, None)
    assert CANARY not in repr(error) + "".join(traceback.format_exception(error))
    return error.kind, error.hint


def logged(caplog):
    """Everything but the test server's own records."""
    records = [record for record in caplog.records if record.name not in ("aiohttp.access", "aiohttp.server")]
    return "\n".join(map(logging.Formatter("%(name)s %(message)s").format, records))
