"""Taking workers into a completed run: only its own, all of them, and with one report between them."""

import asyncio
import os
import sqlite3
from contextlib import AsyncExitStack, closing, suppress
from datetime import UTC, datetime

import pytest

from evalsinks import BlockingRouter, FileSink, Router, RunInUseError, decode, load_result
from evalsinks.delivery.runs import resuming
from evalsinks.testing import MemorySink
from tests.api.test_runs import NAMES, batched, fail_after, join_with, scenarios
from tests.faults.children import child, crash
from tests.faults.test_lost_samples import View, cases, failing_to_list, ids
from tests.support.reports import sample
from tests.support.sinks import down


async def own_with_worker(store, state_dir, *samples, **options):
    async with (
        Router([store], state_dir=state_dir) as router,
        router.run("r", **NAMES, **options),
        router.join("r", **NAMES) as joined,
    ):
        await joined.add_many(samples)


async def test_a_resumed_run_takes_nothing_from_one_that_completed_meanwhile(tmp_path, caplog):
    store = MemorySink()
    async with Router([store], state_dir=tmp_path / "first") as router:
        await fail_after(router, sample("own"))
    await own_with_worker(store, tmp_path / "second", sample("a"), sample("b"), resume_from_store=False)
    await own_with_worker(store, tmp_path / "first", sample("a", status="fail"))
    result = await load_result(store, "r")
    assert store.reports["r"].samples == result.report.samples == (sample("a", status="fail"), sample("own"))
    assert "another run with this id completed after this one began" in caplog.text


async def test_using_an_id_again_with_workers_warns_of_nothing(tmp_path, caplog):
    store = MemorySink()
    for status in ("pass", "fail"):
        await own_with_worker(store, tmp_path, sample("a", status=status))
    assert (store.reports["r"].samples, caplog.messages) == ((sample("a", status="fail"),), [])


async def test_a_second_owner_on_another_machine_is_refused_even_if_the_first_completes_meanwhile(
    tmp_path, monkeypatch
):
    store, is_watching, list_objects = MemorySink(), asyncio.Event(), MemorySink.list
    monkeypatch.setattr(resuming, "LEASE_SECONDS", 5)
    watcher = View(store)
    watcher.list = lambda prefix="": is_watching.set() or list_objects(store, prefix)
    async with Router([store], state_dir=tmp_path) as first, Router([watcher]) as second:
        async with first.run("r", **NAMES) as run:
            await first.deliver(60)
            opening = asyncio.ensure_future(second.run("r", **NAMES).__aenter__())
            await is_watching.wait()
            await run.add(sample("first"))
        with pytest.raises(RunInUseError):
            await opening
    assert scenarios(store) == ["first"]


async def test_a_run_that_is_given_its_end_still_takes_in_its_workers():
    async with Router([store := MemorySink()]) as router, router.run("r", **NAMES) as run:
        at = datetime.now(UTC)
        await join_with([View(store)], "worker")
        await run.add(sample("own"))
        run.end_as("completed", at)
    assert scenarios(store) == ["own", "worker"]


async def test_readers_include_the_workers_of_an_owner_that_failed():
    async with Router([store := MemorySink()]) as router:
        with suppress(ZeroDivisionError):
            async with router.run("r", **NAMES) as run:
                await run.add(sample("own"))
                await join_with([View(store)], "worker")
                raise ZeroDivisionError
    result = await load_result(store, "r")
    assert (result.status, ids(result.report)) == ("failed", ["own", "worker"])


async def test_a_backlog_of_many_workers_costs_one_report(tmp_path):
    store = MemorySink("store")
    workers = Router([down("store")], state_dir=tmp_path, drain_timeout=0)
    async with Router([store]) as router, router.run("r", **NAMES), workers:
        for each in cases("worker", 50):
            async with workers.join("r", **NAMES) as joined:
                await joined.add(each)
    async with Router([store], state_dir=tmp_path):
        pass
    assert (len(scenarios(store)), sum(payload.kind == "report" for payload in store.payloads)) == (50, 2)


def add_and_die(tell, state_dir, is_owner):
    router = BlockingRouter([down("store")], state_dir=state_dir)
    with (router.run if is_owner else router.join)("r", **NAMES) as run:
        run.add_many(cases("dead", 10))
        router.deliver(0)
        crash()


async def test_a_killed_workers_merge_waits_for_the_batches_that_it_left(tmp_path):
    class Slow(MemorySink):
        async def write(self, payload):
            await asyncio.sleep(payload.kind == "samples")
            return await super().write(payload)

    async with Router([store := Slow("store")]) as router, router.run("r", **NAMES):
        with child(add_and_die, tmp_path, False) as (process, _):
            process.join()
    async with Router([store], state_dir=tmp_path):
        pass
    assert len(scenarios(store)) == 10


async def test_samples_that_follow_damaged_ones_are_batched(tmp_path):
    with child(add_and_die, tmp_path, True) as (process, _):
        process.join()
    with closing(sqlite3.connect(next(tmp_path.glob("outbox/*/runs/*.db")))) as journal, journal:
        journal.execute("UPDATE samples SET line = zeroblob(length(line)) WHERE id > 7")
    async with Router([MemorySink("store")], state_dir=tmp_path):
        pass
    async with Router([store := MemorySink("store")], state_dir=tmp_path) as router, router.run("r", **NAMES) as run:
        await run.add(sample("new"))
    assert (batched(store), len(scenarios(store))) == (["new"], 8)


async def test_a_damaged_batch_does_not_hide_the_report(tmp_path):
    await own_with_worker(FileSink(folder := tmp_path / "out"), tmp_path / "state", sample("a"))
    os.truncate(next(folder.glob("runs/r/*.jsonl")), 20)
    result = await load_result(folder, "r")
    assert (result.report, "damaged" in result.entry.remarks[0]) == (decode((folder / "r.json").read_bytes()), True)


async def test_a_store_that_cannot_list_leaves_no_run_pending():
    async with Router([failing_to_list(MemorySink(), "internal")]) as router, router.run("r", **NAMES) as run:
        await run.add(sample())
    assert run.delivery.receipt.ok


async def test_a_merge_goes_by_the_id_that_it_was_given_and_not_by_one_read_from_the_store(tmp_path):
    folder = tmp_path / "out"
    async with Router([folder], state_dir=tmp_path / "worker") as workers, AsyncExitStack() as working:
        async with Router([folder]) as router, router.run("r", **NAMES):
            joined = await working.enter_async_context(workers.join("r", **NAMES))
        described = folder / "runs/r/run.json"
        described.write_bytes(described.read_bytes().replace(b'"id":"r"', b'"id":"other"'))
        await joined.add(sample("worker"))
    assert [path.name for path in folder.glob("*.json")] == ["r.json"]
    assert ids(decode((folder / "r.json").read_bytes())) == ["worker"]
