"""A worker's faults, its shutdown, and what it passes on."""

import pytest

from evalsinks import Redactor, SinkError
from evalsinks.redaction import stamps
from evalsinks.redaction.payload import restamped
from evalsinks.testing import MemorySink
from evalsinks_service.metrics import Metrics
from evalsinks_service.queues.jetstream.handler import ClaimedMessage
from tests.service.cluster.helpers import is_empty, of_size, submit_together, until
from tests.support import sinks as scripted
from tests.support.nats import needs_nats

pytestmark = needs_nats


def fail_once(monkeypatch, owner, name):
    original, faults = getattr(owner, name), [KeyError("CANARY")]

    def faulty(*args):
        if faults:
            raise faults.pop()
        return original(*args)

    monkeypatch.setattr(owner, name, faulty)


@pytest.mark.parametrize("method", ["of", "unpack", "write"])
async def test_an_unexpected_exception_is_logged_and_its_message_comes_again(harness, monkeypatch, caplog, method):
    queue, sink = await harness.queue(ack_wait=1), MemorySink()
    worker = await harness.work(queue, sink)
    owner = {"of": ClaimedMessage, "unpack": queue.codec, "write": worker._guarded}[method]
    fail_once(monkeypatch, owner, method)
    _, ids = await submit_together(queue, "abc")
    assert [(await queue.receipt(id, 30)).ok for id in ids] == [True] * 3
    assert sorted(payload.key for payload in sink.payloads) == ["a.json", "b.json", "c.json"]
    assert [record.evalsinks["error"] for record in caplog.records if record.levelname == "ERROR"] == ["KeyError"]
    assert "CANARY" not in caplog.text


async def test_a_stopping_worker_gives_back_at_once_only_what_it_has_not_delivered(harness):
    class Stuck(scripted.ScriptedSink):
        async def write(self, payload):
            return await (super().write if payload.key == "stuck.json" else done.write)(payload)

    queue, stuck, done, later = await harness.queue(ack_wait=600), Stuck("memory"), MemorySink(), MemorySink()
    stuck.gate.clear()
    await submit_together(queue, ["stuck", "done"])
    worker = await harness.work(queue, stuck)
    await scripted.until(lambda: done.payloads and stuck.attempts)
    await worker.stop(0.2)
    await harness.work(queue, later)
    await until(lambda: is_empty(queue, queue.layout.queue))
    assert [payload.key for payload in later.payloads] == ["stuck.json"]


async def test_retry_after_is_honoured(harness):
    queue = await harness.queue()
    sink = scripted.failing_first(1, SinkError("throttled", retry_after=60), "memory")
    await harness.work(queue, sink)
    await queue.submit(of_size(10, "first"))
    await scripted.until(lambda: queue.retried["memory"])
    assert not (await queue.receipt(await queue.submit(of_size(10, "second")), 1)).ok
    assert len(sink.attempts) == 1


async def test_a_stamp_travels_exactly_however_implausible(harness, caplog):
    queue, sink, metrics, now = await harness.queue(), MemorySink(), Metrics(Redactor()), stamps.next_stamp()
    sent = [stamps.as_partial(now), now + 365 * 86400 * 10**9, 1000, stamps.as_partial(10**30)]
    await harness.work(queue, sink, metrics.delivered)
    for stamp in sent:
        assert (await queue.receipt(await queue.submit(restamped(of_size(10, f"r{stamp}"), stamp)), 60)).ok
    assert [payload.stamp for payload in sink.payloads] == sent
    counts = [line for line in metrics.as_text().splitlines() if b"delivery_latency_seconds_count" in line]
    assert ([float(line.split()[-1]) for line in counts], caplog.records) == ([4], [])
