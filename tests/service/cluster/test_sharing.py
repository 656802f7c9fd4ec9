"""Payloads that share a message still have a fate each."""

import asyncio
from collections import Counter

import pytest

from evalsinks import SinkError
from evalsinks.testing import MemorySink
from evalsinks_service.queues.base import QueueError
from tests.service.cluster.helpers import Fussy, is_empty, of_size, submit_together, until
from tests.support import sinks as scripted
from tests.support.nats import needs_nats

pytestmark = needs_nats


async def messages_in(queue):
    return (await queue.jetstream.info(queue.layout.queue.name)).state.messages


async def states(queue, ids, wait=0):
    return [(await queue.receipt(id, wait)).outcomes["memory"].state for id in ids]


async def test_each_sink_gets_each_payload_once_and_any_replica_answers_for_it(harness):
    queue, other = await harness.queue("memory", "second"), await harness.queue("second", "memory")
    payloads, ids = await submit_together(queue, [f"r{number}" for number in range(40)])
    assert await messages_in(queue) == 6
    assert [sink.pending for sink in (await other.stats()).values()] == [40, 40]
    assert await states(other, ids) == ["pending"] * 40
    mistyped = f"{'0' * 32}{ids[0][32:]}"
    assert await other.receipt(mistyped, 0) is None

    sinks = [MemorySink(), MemorySink(name="second")]
    for sink in sinks:
        await harness.work(queue, sink, concurrency=4)
    assert [(await other.receipt(id, 60)).ok for id in ids] == [True] * 40
    assert await other.receipt(mistyped, 0) is None
    for sink in sinks:
        assert Counter((p.key, p.body, p.stamp) for p in sink.payloads) == Counter(
            (p.key, p.body, p.stamp) for p in payloads
        )
    await until(lambda: is_empty(queue, queue.layout.queue))


async def test_what_may_be_repeated_goes_alone_so_that_its_repeat_is_dropped(harness):
    queue, payloads = await harness.queue(), [of_size(10, f"r{number}") for number in range(3)]
    ids = await asyncio.gather(*map(queue.submit, payloads))
    assert (await queue.submit(payloads[1]), await messages_in(queue)) == (ids[1], 3)


async def test_one_that_fails_or_is_rejected_neither_holds_up_nor_repeats_the_others(harness):
    class Choosy(Fussy):
        refusals = 0

        async def write(self, payload):
            if payload.key == "refused.json" and self.error:
                self.refusals += 1
                raise SinkError("rejected")
            return await super().write(payload)

    queue, sink = await harness.queue(), Choosy()
    sink.error = "unavailable"
    payloads, ids = await submit_together(queue, ["bad", "refused", "good"])
    await harness.work(queue, sink)

    async def has_failed_twice():
        return (await queue.receipt(ids[0], 0)).outcomes["memory"].attempts >= 2

    await until(has_failed_twice)
    assert await states(queue, ids) == ["pending", "dead", "delivered"]
    sink.error = None
    await until(lambda: is_empty(queue, queue.layout.queue))
    assert (await states(queue, ids), sink.refusals) == (["delivered", "dead", "delivered"], 1)
    assert await queue.retry_dead(["memory"]) == 1
    assert await states(queue, ids, 60) == ["delivered"] * 3
    assert [payload.body for payload in sink.payloads] == [payloads[place].body for place in (2, 0, 1)]


async def test_a_worker_whose_sink_fails_gives_the_others_what_it_has_claimed(harness):
    queue, broken, well = await harness.queue(), scripted.down("memory"), MemorySink()
    await submit_together(queue, [f"r{number}" for number in range(160)])
    await harness.work(queue, broken)
    await scripted.until(lambda: broken.attempts)
    await harness.work(queue, well)
    await until(lambda: is_empty(queue, queue.layout.queue))
    assert len(well.payloads) == 160


async def test_payloads_that_always_fail_do_not_use_up_the_probes_of_their_message(harness):
    queue, sink = await harness.queue(), Fussy()
    sink.error = "unavailable"
    _, ids = await submit_together(queue, ["bad-1", "bad-2", "good"])
    worker = await harness.work(queue, sink, concurrency=1)
    assert await states(queue, ids[2:], 60) == ["delivered"]
    await worker.stop(0)


async def test_a_dead_letter_that_cannot_be_stored_stays_in_the_queue(harness, monkeypatch):
    queue, sink, tries = await harness.queue(), Fussy(), []

    async def full(*_):
        tries.append(None)
        if len(tries) == 2:
            monkeypatch.delattr(queue, "dead_letter")
        raise QueueError("The queue is full.")

    sink.error, queue.dead_letter = "rejected", full
    _, ids = await submit_together(queue, ["bad", "good"])
    await harness.work(queue, sink)
    assert await states(queue, ids, 60) == ["dead", "delivered"]
    assert ((await queue.stats())["memory"].dead, [payload.key for payload in sink.payloads]) == (1, ["good.json"])


async def test_a_full_queue_refuses_all_that_would_share_the_message(harness):
    queue = await harness.queue(max_bytes=1 << 20)
    await queue.submit(of_size(900_000))
    with pytest.raises(QueueError, match="full"):
        await submit_together(queue, "abcd", 60_000)
    assert (await queue.stats())["memory"].pending == 1
