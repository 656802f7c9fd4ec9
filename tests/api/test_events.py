import asyncio
import errno
import fcntl
import gc
import json
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest
from opentelemetry.sdk.trace import TracerProvider

from evalsinks import BlockingRouter, OutboxFullError, Redactor, ReportError, Router
from evalsinks.delivery import maintenance
from evalsinks.delivery.events import flusher, spool, stream
from evalsinks.testing import MemorySink
from tests.support.events import events_at, numbers
from tests.support.otlp import attributes
from tests.support.sinks import down, until


@pytest.fixture
def sink():
    return MemorySink()


@pytest.fixture
def unwritable(tmp_path):
    (tmp_path / "file").touch()
    return tmp_path / "file" / "state"


def pending(state):
    return sum(each.pending for each in maintenance.survey(state).sinks)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


async def test_flush_makes_events_durable_and_closing_makes_one_object(sink, tmp_path):
    async with Router([sink], state_dir=tmp_path) as router:
        for n in range(3):
            router.emit({"event": "e", "n": n})
            assert await router.flush()
        assert (await asyncio.to_thread(pending, tmp_path), sink.payloads) == (1, [])
    (payload,) = sink.payloads
    assert re.fullmatch(r"events/\d{4}-\d\d-\d\d/[0-9a-f]{12}-000001\.jsonl", payload.key)
    assert [event["fields"]["n"] for event in events_at(sink)] == [0, 1, 2]
    assert not await asyncio.to_thread(lambda: [*tmp_path.rglob("*.db"), *tmp_path.rglob("*.spool")])


async def test_events_become_durable_while_the_loop_is_blocked(sink, tmp_path, blockbuster):
    blockbuster.deactivate()
    async with Router([sink], state_dir=tmp_path) as router:
        router.emit({"event": "e"})
        wait_until(lambda: pending(tmp_path))


def test_a_flood_is_slowed_and_forms_objects_by_size(sink, monkeypatch):
    monkeypatch.setattr(spool, "OBJECT_BYTES", 500_000)
    monkeypatch.setattr(stream, "_LONGEST_WAIT", 60)
    with BlockingRouter([sink]) as router:
        for n in range(20_000):
            router.emit({"event": "e", "n": n})
            assert len(router._events._buffer) <= stream.MAX_BUFFERED
        wait_until(lambda: len(sink.payloads) >= 2)
    assert numbers(events_at(sink)) == list(range(20_000))
    assert sum(len(payload.body) < 500_000 for payload in sink.payloads) <= 1


@pytest.mark.parametrize(("room", "kept"), [(1000, 100), (40, 41)])
async def test_on_a_loop_emit_never_waits_and_counts_what_it_drops(sink, monkeypatch, caplog, room, kept):
    def detector(text):
        is_stuck.set()
        return unstuck.wait(60) and []

    monkeypatch.setattr(stream, "MAX_BUFFERED", 2)
    monkeypatch.setattr(stream, "MAX_BUFFERED_ON_A_LOOP", room)
    monkeypatch.setattr(stream, "wait", None)
    is_stuck, unstuck = threading.Event(), threading.Event()
    unstuck.set()
    async with Router([sink], redactor=Redactor(detectors=[detector])) as router:
        is_stuck.clear(), unstuck.clear()
        router.emit({"event": "e", "n": 0})
        await until(is_stuck.is_set)
        for n in range(1, 100):
            router.emit({"event": "e", "n": n})
        unstuck.set()
        assert await router.flush() == (kept == 100)
    assert numbers(events_at(sink)) == list(range(kept))
    assert ("some were dropped (events: 59)" in caplog.text) == (kept < 100)


async def test_an_object_is_formed_by_age(sink, monkeypatch):
    monkeypatch.setattr(spool, "OBJECT_SECONDS", 0.05)
    monkeypatch.setattr(flusher, "SCAN_SECONDS", 1000)
    async with Router([sink]) as router:
        for n in range(2):
            router.emit({"event": "e", "n": n})
            await until(lambda n=n: len(sink.payloads) > n)
    assert numbers(events_at(sink)) == [0, 1]


async def test_events_before_opening_are_kept_and_those_after_closing_are_warned_of_once(sink, caplog):
    router = Router([sink])
    router.emit({"event": "early"})
    async with router:
        pass
    router.emit({"event": "late"})
    router.emit({"event": "late"})
    assert await router.flush()
    assert [event["event"] for event in events_at(sink)] == ["early"]
    assert caplog.text.count("after the router had closed") == 1


def test_many_threads_lose_nothing_and_each_keeps_its_order(sink):
    def work(thread):
        for n in range(2000):
            router.emit({"event": "e", "thread": thread, "n": n})
        return router.flush()

    router = BlockingRouter([sink])
    with closing(router), ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))
    fields = [event["fields"] for event in events_at(sink)]
    for thread in range(6):
        assert [each["n"] for each in fields if each["thread"] == thread] == list(range(2000))


def test_signal_handlers_and_finalisers_can_emit(sink):
    class Cyclic:
        def __init__(self):
            self.me = self

        def __del__(self):
            router.emit({"event": "finalised"})
            counts["finalised"].append(1)

    def on_signal(*_):
        router.emit({"event": "signalled"})
        counts["signalled"].append(1)

    counts = {"finalised": [], "signalled": [], "plain": []}
    previous = signal.signal(signal.SIGVTALRM, on_signal)
    with BlockingRouter([sink]) as router:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
        try:
            while len(counts["signalled"]) < 20 or len(counts["plain"]) < 5000:
                Cyclic()
                router.emit({"event": "plain"})
                counts["plain"].append(1)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous)
        wait_until(lambda: gc.collect() >= 0 and len(counts["finalised"]) == len(counts["plain"]))
    sent = [event["event"] for event in events_at(sink)]
    assert {name: sent.count(name) for name in counts} == {name: len(each) for name, each in counts.items()}


def test_a_stuck_writer_slows_emit_and_times_flush_out_but_loses_nothing(sink, monkeypatch):
    monkeypatch.setattr(stream, "MAX_BUFFERED", 2)
    monkeypatch.setattr(stream, "_LONGEST_WAIT", 0.01)
    unstuck = threading.Event()
    with BlockingRouter([sink], redactor=Redactor(detectors=[lambda text: unstuck.wait() and []])) as router:
        for n in range(10):
            router.emit({"event": "e", "n": n})
        assert not router.flush(0.01)
        unstuck.set()
        assert router.flush()
    assert numbers(events_at(sink)) == list(range(10))


async def test_without_a_state_folder_events_go_from_memory_and_flush_says_whether_they_are_safe(unwritable, caplog):
    sink = down()
    async with Router([sink], state_dir=unwritable, memory_wait=30) as router:
        router.emit({"event": "e", "n": 0})
        assert not await router.flush()
        sink.heal()
        await until(lambda: sink.payloads)
        router.emit({"event": "e", "n": 1})
        await until(lambda: len(sink.payloads) == 2)
        assert await router.flush()
        router.emit({"event": "e", "n": 2})
    assert numbers(events_at(sink)) == [0, 1, 2]
    assert caplog.text.count("events are not durable") == 1


def test_a_full_outbox_keeps_the_spool_until_every_sink_has_it(sink, tmp_path):
    failing = down()
    with BlockingRouter([sink, failing], state_dir=tmp_path, max_outbox_bytes=1, drain_timeout=0) as router:
        router.emit({"event": "e", "n": 0})
    assert (numbers(events_at(sink)), pending(tmp_path)) == ([0], 2)
    failing.heal()
    with BlockingRouter([sink, failing], state_dir=tmp_path):
        pass
    assert (numbers(events_at(failing)), pending(tmp_path)) == ([0], 0)
    assert len({(payload.key, payload.digest, payload.stamp) for payload in sink.payloads + failing.payloads}) == 1


def left_behind(state, *batches):
    router = BlockingRouter([MemorySink()], state_dir=state)
    router._events.is_relayed = True
    for n in batches:
        router.emit({"event": "e", "n": n})
        assert router.flush()
    router.close()


@pytest.mark.parametrize(
    ("damage", "left"),
    [
        (lambda data: data.replace(b'"n":1', b'"n":7'), [0, 2]),
        (lambda data: bytes(40) + data[40:], [1, 2]),
        (lambda data: data[:-10], [0, 1]),
        (lambda data: data[: data.rindex(b"\x1e")], [0, 1]),
        (lambda data: b"", []),
    ],
)
def test_damaged_events_are_left_out_and_the_rest_are_sent(sink, tmp_path, caplog, damage, left):
    left_behind(tmp_path, 0, 1, 2)
    (path,) = tmp_path.rglob("*.spool")
    path.write_bytes(damage(path.read_bytes()))
    with BlockingRouter([sink], state_dir=tmp_path):
        pass
    assert numbers(events_at(sink)) == left
    assert "some events were damaged" in caplog.text
    assert len(maintenance.survey(tmp_path).damaged) == 1


@pytest.mark.parametrize("written", [1, 10, 60])
def test_a_batch_that_a_crash_cut_short_costs_no_other(sink, tmp_path, caplog, written):
    left_behind(tmp_path, 0)
    (path,) = tmp_path.rglob("*.spool")
    path.write_bytes(path.read_bytes() + path.read_bytes()[:written])
    left_behind(tmp_path, 1)
    with BlockingRouter([sink], state_dir=tmp_path):
        pass
    assert (numbers(events_at(sink)), len(sink.payloads), caplog.text) == ([0, 1], 1, "")


def test_events_whose_sync_fails_go_from_memory_and_only_once(sink, tmp_path, monkeypatch):
    def failing(*_):
        raise OSError(errno.EIO, "")

    with BlockingRouter([sink], state_dir=tmp_path) as router:
        router.emit({"event": "e", "n": 0})
        assert router.flush()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            patch.delattr(fcntl, "F_FULLFSYNC", raising=False)
            router.emit({"event": "e", "n": 1})
            router._events.flush().result()
        assert router._events.writer.has_used_memory
    assert numbers(events_at(sink)) == [0, 1]


def test_a_spool_that_has_been_offered_once_takes_no_more(sink, tmp_path):
    left_behind(tmp_path, 0)
    offered = spool.Spool.claim(next(tmp_path.rglob("*.spool")), create=False)
    first = offered.as_payload()
    offered.release()
    left_behind(tmp_path, 1)
    with BlockingRouter([sink], state_dir=tmp_path):
        pass
    assert (sink.objects[first.key].body, numbers(events_at(sink))) == (first.body, [0, 1])


def test_a_spool_that_a_full_disk_kept_from_closing_is_tried_again(sink, tmp_path, monkeypatch):
    def full_once(*_):
        monkeypatch.setattr(spool.Spool, "_append", append)
        refused.set()
        raise OSError(errno.ENOSPC, "")

    left_behind(tmp_path, 0)
    refused, append = threading.Event(), spool.Spool._append
    monkeypatch.setattr(spool, "OBJECT_SECONDS", 0)
    monkeypatch.setattr(spool.Spool, "_append", full_once)
    with BlockingRouter([sink], state_dir=tmp_path):
        assert refused.wait(60)
    assert numbers(events_at(sink)) == [0]


def test_a_spool_from_a_later_release_is_left_alone(sink, tmp_path):
    left_behind(tmp_path, 0)
    (path,) = tmp_path.rglob("*.spool")
    path.write_bytes(later := path.read_bytes().replace(b"spool/v1 ", b"spool/v2 "))
    with BlockingRouter([sink], state_dir=tmp_path) as router:
        router.emit({"event": "e", "n": 1})
    assert maintenance.drop(tmp_path, (), pending_too=True).total == 0
    assert (numbers(events_at(sink)), path.read_bytes()) == ([1], later)


def test_dropping_what_is_pending_drops_spools(tmp_path):
    left_behind(tmp_path, 0)
    assert maintenance.drop(tmp_path, (), pending_too=False).total == 0
    assert maintenance.drop(tmp_path, (), pending_too=True).total == 1
    assert maintenance.survey(tmp_path).is_clear


async def test_lines_from_elsewhere_are_accepted_whole_or_not_at_all(sink, unwritable):
    lines = b'{"event": "e", "n": 0}\n{"event": "e", "n": 1}\n'
    async with Router([sink]) as router:
        assert await router.write_events(lines) == (2, True)
        assert await router.write_events(b"") == (0, True)
        with pytest.raises(ReportError, match="line 3"):
            await router.write_events(lines + b"{")
    async with Router([sink], state_dir=unwritable, durable_only=True) as router:
        with pytest.raises(OutboxFullError):
            await router.write_events(lines)
    assert numbers(events_at(sink)) == [0, 1]
    async with Router([sink], state_dir=unwritable) as router:
        assert await router.write_events(lines) == (2, False)
    assert numbers(events_at(sink)) == [0, 0, 1, 1]


@pytest.mark.parametrize("protocol", ["url", "grpc_url"])
def test_over_otlp_events_are_log_records_with_severity_and_trace_context(collector, protocol):
    fields = {"n": 1, "ok": True, "seconds": 1.5, "queue": "a", "none": None, "more": {"ids": [1, "b", 0.5, {}, []]}}
    fields |= {"empty": "", "long": "a" * 128, **{f"n{n}": n for n in (-1, 127, 128, 16383, 16384, 2**63 - 1)}}
    before = time.time_ns() - 1000
    with BlockingRouter([getattr(collector, protocol)]) as router:
        with TracerProvider(shutdown_on_exit=False).get_tracer("app").start_as_current_span("job") as span:
            router.emit({"event": "job finished", "level": "warning", **fields})
        try:
            json.loads("private words")
        except ValueError:
            router.emit({"event": "job failed", "exc_info": True})
    collector.receiver.wait_for(lambda: len(collector.receiver.logs) == 2)
    first, second = collector.receiver.logs
    assert (first.body.string_value, first.severity_number, first.severity_text) == ("job finished", 13, "WARNING")
    assert (attributes(first), second.severity_number, second.trace_id) == (fields, 17, b"")
    assert before < first.time_unix_nano < second.time_unix_nano < time.time_ns()
    context = span.get_span_context()
    assert (first.trace_id, first.span_id) == (context.trace_id.to_bytes(16), context.span_id.to_bytes(8))
    assert first.flags == context.trace_flags
    assert attributes(second)["exception.type"] == "json.decoder.JSONDecodeError"
    assert re.search(r'decoder\.py", line \d+, in raw_decode', attributes(second)["exception.stacktrace"])
    assert b"Expecting value" not in collector.receiver.bodies


def test_numbers_and_times_arrive_exactly_over_otlp(receiver):
    sizes = {f"n{number}": number for number in (127, 128, 255, 16_383, 16_384, 2**21, 2**39)}
    with BlockingRouter([receiver.url]) as router:
        router.emit({"time": datetime(2100, 1, 1, 0, 0, 0, 999_999, UTC), **sizes})
    [record] = receiver.logs
    assert (attributes(record), record.time_unix_nano) == (sizes, 4_102_444_800_999_999_000)
