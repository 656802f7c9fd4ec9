"""A test for each way in which JetStream can lose data without saying so."""

import asyncio
import os

import pytest

from evalsinks import SettingsError
from evalsinks.testing import MemorySink, example_report, sealed
from evalsinks_service.queues.base import QueueError
from evalsinks_service.queues.jetstream.codec import CompressedBody
from tests.service.cluster.helpers import KEY, Fussy, is_empty, of_size, until
from tests.support.nats import needs_nats

pytestmark = needs_nats


async def update_stream(queue, config, **changes):
    await queue.jetstream.call(lambda js: js.update_stream(config, **changes))


async def test_writes_are_synced_on_three_nodes_and_a_stream_that_would_drop_them_is_refused(harness, cluster):
    queue = await harness.queue()
    assert [node.monitor("/jsz")["config"]["sync_always"] for node in cluster.nodes] == [True] * 3
    name = queue.layout.queue.name
    config = (await queue.jetstream.info(name)).config
    assert (config.num_replicas, config.storage, config.discard) == (3, "file", "new")
    for size in (64 << 20, 1 << 20):
        await harness.queue(max_bytes=size)
        assert (await queue.jetstream.info(name)).config.max_bytes == 64 << 20
    for key, value in [("discard", "old"), ("max_age", 1000), ("max_msgs_per_subject", 5)]:
        await update_stream(queue, config, **{key: value})
        with pytest.raises(SettingsError, match=f"could lose data: its {key} must be"):
            await harness.queue()


async def test_a_stream_that_its_operator_left_unlimited_is_not_capped(harness):
    queue = await harness.queue()
    name = queue.layout.queue.name
    await update_stream(queue, (await queue.jetstream.info(name)).config, max_bytes=-1)
    await (await harness.queue()).check()
    assert (await queue.jetstream.info(name)).config.max_bytes == -1


async def test_a_stream_of_a_later_server_that_acknowledges_before_it_writes_is_refused(harness, monkeypatch):
    queue = await harness.queue()
    client = queue.jetstream.connection.client
    request = client.request

    async def as_2_12_answers(*args, **options):
        reply = await request(*args, **options)
        reply.data = reply.data.replace(b'"config":{', b'"config":{"persist_mode":"async",')
        return reply

    monkeypatch.setattr(client, "request", as_2_12_answers)
    with pytest.raises(SettingsError, match="its persist_mode must be default"):
        await queue.layout.prepare(queue.jetstream)


async def test_a_full_stream_refuses_and_an_empty_acknowledgement_is_not_believed(harness):
    queue, sink, accepted = await harness.queue(max_bytes=1 << 20), MemorySink(), {}
    for index in range(10):
        payload = of_size(100_000, f"r{index}")
        accepted[await queue.submit(payload)] = payload
    refused = of_size(100_000, "refused")
    for _ in range(2):  # The second time, 2.10 acknowledges it with the sequence number 0.
        with pytest.raises(QueueError, match="full"):
            await queue.submit(refused)
    with pytest.raises(QueueError, match="full"):
        await queue.check()

    await harness.work(queue, sink)
    await until(lambda: is_empty(queue, queue.layout.queue))
    await queue.check()
    accepted[await queue.submit(refused)] = refused
    for id, payload in accepted.items():
        assert (await queue.receipt(id, 60)).ok
        assert sink.objects[payload.key].body == payload.body


async def test_only_a_true_repeat_is_dropped_and_nothing_is_for_want_of_a_consumer(harness):
    queue, sink = await harness.queue(), MemorySink()
    first, between, again = (sealed(example_report(score=score)) for score in (0.1, 0.9, 0.1))
    ids = [await queue.submit(payload) for payload in (again, first, first, between)]
    assert ids[1] == ids[2]
    assert (await queue.receipt(ids[0], 0)).outcomes["memory"].state == "pending"
    assert await queue.receipt(f"{'0' * 32}-1", 0) is None

    await harness.work(queue, sink, concurrency=1)
    assert [(await queue.receipt(id, 60)).ok for id in ids] == [True] * 4
    assert [payload.stamp for payload in sink.payloads] == [again.stamp, first.stamp, between.stamp]
    assert sink.objects["example.json"].stamp == again.stamp

    await queue.jetstream.call(lambda js: js.delete_consumer(queue.layout.queue.name, KEY))
    assert (await queue.receipt(await queue.submit(sealed(example_report("later"))), 60)).ok
    await queue.jetstream.connection.client.close()  # As nats-py does, for good, after most of a server's errors.
    assert (await queue.receipt(await queue.submit(sealed(example_report("last"))), 60)).ok


async def test_payloads_around_and_past_the_message_limit_arrive(harness):
    queue, sink = await harness.queue(), MemorySink()
    client = queue.jetstream.connection.client
    await harness.work(queue, sink)
    for size in [(1 << 20) - less for less in (3500, 3300, 3200, 100, 0)] + [5 << 20]:
        payload = of_size(size, f"r{size}")
        assert (await queue.receipt(await queue.submit(payload), 60)).ok
        assert sink.objects[payload.key].body == payload.body
    assert (client.is_connected, client.stats["reconnects"]) == (True, 0)
    await until(lambda: is_empty(queue, queue.layout.queue, queue.layout.chunks))


async def test_a_rejected_payload_is_kept_and_any_replica_can_send_it_again(harness):
    queue, other, sink = await harness.queue(), await harness.queue(), Fussy()
    sink.error, bad = "rejected", of_size(2 << 20, "bad")
    await harness.work(queue, sink)
    id = await queue.submit(bad)
    assert (await other.receipt(id, 60)).outcomes["memory"].state == "dead"
    assert (await other.receipt(await queue.submit(of_size(10)), 60)).ok
    await until(lambda: is_empty(queue, queue.layout.queue))
    stats = (await other.stats())["memory"]
    assert (stats.pending, stats.dead, stats.error.kind) == (0, 1, "rejected")
    assert stats.backlog_bytes > len(bad.body)

    await other.tidy(older_than=-60)
    sink.error = None
    assert await other.retry_dead(["memory"]) == 1
    assert (await other.receipt(id, 60)).ok
    assert sink.objects["bad.json"].body == bad.body
    assert (await other.stats())["memory"].dead == 0

    await queue.codec.pack(
        await CompressedBody.of(bad.body), KEY
    )  # As if a replica had died before publishing the message.
    await until(lambda: is_empty(queue, queue.layout.queue))
    await other.tidy(older_than=-60)
    assert await is_empty(queue, queue.layout.chunks)


async def test_damage_is_a_dead_letter_and_never_sent(harness):
    queue, sink = await harness.queue(), MemorySink()
    id = await queue.submit(of_size(2 << 20))
    await queue.jetstream.purge(queue.layout.chunks.name, queue.layout.chunks.subject(KEY, "*", 1))
    await queue.jetstream.publish(queue.layout.queue.subject(KEY, 1), b"not ours")
    flipped = bytearray(await queue.codec.pack(await CompressedBody.of((small := of_size(99)).body, [small]), KEY))
    flipped[-9] ^= 1
    await queue.jetstream.publish(queue.layout.queue.subject(KEY, 1), bytes(flipped))
    await harness.work(queue, sink)
    assert (await queue.receipt(id, 60)).outcomes["memory"].error.kind == "damaged"
    await until(lambda: is_empty(queue, queue.layout.queue))
    assert ((await queue.stats())["memory"].dead, sink.payloads) == (3, [])


async def test_a_failing_payload_is_retried_without_end_and_holds_up_only_what_follows_it(harness):
    queue, sink = await harness.queue(), Fussy()
    sink.error = "unavailable"
    await harness.work(queue, sink)
    part = await queue.submit(of_size(10, "bad"))
    manifest = await queue.submit(of_size(10, "manifest"), [part])

    async def has_failed_twice():
        return (await queue.receipt(part, 0)).outcomes["memory"].attempts >= 2

    await until(has_failed_twice)
    assert (await queue.receipt(await queue.submit(of_size(10, "other")), 60)).ok
    assert (await queue.receipt(part, 0)).outcomes["memory"].error.kind == "unavailable"
    assert "(unlisted sink" in list(await (await harness.queue("renamed")).stats())[1]
    sink.error = None
    assert (await queue.receipt(manifest, 60)).ok
    assert [payload.key for payload in sink.payloads] == ["other.json", "bad.json", "manifest.json"]


async def test_a_write_that_outlasts_the_wait_for_its_acknowledgement_stays_with_its_worker(harness):
    class Slow(MemorySink):
        async def write(self, payload):
            await super().write(payload)
            await asyncio.sleep(2.5)

    queue, sink = await harness.queue(ack_wait=1.5), Slow()
    await harness.work(queue, sink)
    assert (await queue.receipt(await queue.submit(of_size(10)), 60)).outcomes["memory"].attempts == 1
    assert len(sink.payloads) == 1


async def test_a_backlog_that_no_worker_takes_is_not_shown_as_healthy(harness):
    queue, sink = await harness.queue(ack_wait=0.25), MemorySink()

    async def is_unattended():
        return "No worker" in str((await queue.stats())["memory"].error)

    id = await queue.submit(of_size(10))
    assert await is_unattended()
    worker = await harness.work(queue, sink)
    assert (await queue.receipt(id, 60)).ok
    assert not await is_unattended()
    await worker.stop(5)
    await queue.submit(of_size(10))
    await until(is_unattended)


async def test_the_run_store_keeps_the_first_under_a_name_and_forgets_whole_runs(harness):
    runs, large = (await harness.queue()).runs, os.urandom(2 << 20)
    assert await runs.keep("run", "batch-a", large) == await runs.keep("run", "batch-a", b"second") == large
    await runs.keep("run", "batch-b", b"small")
    await runs.keep("other", "batch-a", b"other")
    await runs.forget_idle(3600)
    assert [batch async for batch in runs.batches("run")] == [large, b"small"]
    await runs.forget("run")
    assert (await runs.read("run", "batch-a"), await runs.read("other", "batch-a")) == (None, b"other")
    await runs.forget_idle(-60)
    assert await runs.read("other", "batch-a") is None
