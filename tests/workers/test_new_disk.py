"""A job that is retried on a new disk resumes its run from a store, unless the run's owner is alive."""

import asyncio
import time

import pytest

from evalsinks import BlockingRouter, Redactor, Router, RunInUseError, SinkError, load_result, load_result_blocking
from evalsinks.delivery.runs import resuming
from evalsinks.report.kinds import KINDS
from evalsinks.testing import MemorySink
from tests.api.test_runs import NAMES, batched, fail_after, join_with, manifest, scenarios
from tests.faults.children import child, crash
from tests.support.reports import sample

CASES = [f"case-{number}" for number in range(10)]


def do_eight_and_die(tell, url, state_dir):
    router = BlockingRouter([url], state_dir=state_dir)
    with router.run("r", **NAMES) as run:
        run.add_many(map(sample, CASES[:8]))
        assert router.deliver(60).ok
        crash()


@pytest.mark.parametrize("store", ["folder", "bucket"])
def test_a_killed_runs_samples_are_not_paid_for_again(tmp_path, bucket, monkeypatch, store):
    monkeypatch.setattr(resuming, "LEASE_SECONDS", 0.3)
    url = tmp_path / "out" if store == "folder" else bucket.url()
    with child(do_eight_and_die, url, tmp_path / "old disk") as (process, _):
        process.join()
    started = load_result_blocking(url, "r").entry.started
    with BlockingRouter([url]) as router, router.run("r", **NAMES) as run:
        assert [run.has(case) for case in CASES] == [True] * 8 + [False] * 2
        run.add_many(map(sample, CASES[8:]))
    result = load_result_blocking(url, "r")
    assert (result.status, result.entry.started) == ("completed", started)
    assert [each.scenario_id for each in result.report.samples] == CASES


@pytest.mark.parametrize("store", ["folder", "bucket"])
async def test_an_owner_that_is_alive_elsewhere_keeps_its_run_though_it_adds_nothing(
    tmp_path, bucket, monkeypatch, store
):
    monkeypatch.setattr(resuming, "HEARTBEAT_SECONDS", 0.1)
    url = tmp_path / "out" if store == "folder" else bucket.url()
    async with Router([url], state_dir=tmp_path / "first") as first, first.run("r", **NAMES) as run:
        assert (await first.deliver(60)).ok
        async with Router([url]) as second:
            with pytest.raises(RunInUseError, match="another machine"):
                await second.run("r", **NAMES).__aenter__()
        await run.add(sample("a"))
    result = await load_result(url, "r")
    assert (result.status, len(result.report.samples)) == ("completed", 1)


async def failed_elsewhere(tmp_path, *samples, **options):
    async with Router([sink := MemorySink()], state_dir=tmp_path / "old disk", **options) as router:
        await fail_after(router, *samples)
    return sink


async def test_a_run_that_ended_early_is_resumed_at_once_and_sends_no_sample_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "LEASE_SECONDS", 600)
    sink = await failed_elsewhere(tmp_path, sample("a"), sample("b", score=0.1))
    async with Router([MemorySink("new"), sink]) as router, router.run("r", **NAMES) as run:
        assert run.has("a")
        await run.add_many([sample("a"), sample("b", score=0.9)])
    assert (sink.reports["r"].samples, batched(sink)) == ((sample("a"), sample("b", score=0.9)), ["a", "b", "b"])


async def test_a_resumed_owner_keeps_the_workers_of_its_first_attempt(tmp_path):
    async with Router([sink := MemorySink()], state_dir=tmp_path) as router, router.run("r", **NAMES) as run:
        await join_with([sink], "worker")
        run.end_as("cancelled")
    async with Router([sink]) as router, router.run("r", **NAMES) as run:
        await run.add(sample("own"))
    assert scenarios(sink) == ["own", "worker"]


@pytest.mark.parametrize("options", [{"resume_from_store": False}, {"target": "another"}])
async def test_another_target_or_being_told_so_starts_afresh(tmp_path, options):
    sink = await failed_elsewhere(tmp_path, sample("a"))
    async with Router([sink]) as router, router.run("r", **NAMES | options) as run:
        assert not run.has("a")
    assert (manifest(sink).status, scenarios(sink)) == ("completed", [])


async def test_ids_masked_under_another_key_start_afresh_and_say_why(tmp_path, caplog):
    key = "the key of every attempt"
    sink = await failed_elsewhere(tmp_path, sample("jo@example.com"), redactor=Redactor(key=key))
    copy = MemorySink()
    copy.objects = dict(sink.objects)
    async with Router([sink], redactor=Redactor(key=key)) as router, router.run("r", **NAMES) as run:
        assert run.has("jo@example.com")
    async with Router([copy]) as router, router.run("r", **NAMES) as run:
        assert (run.has("jo@example.com"), "EVALSINKS_REDACTION_KEY" in caplog.text) == (False, True)


@pytest.mark.parametrize(("trouble", "is_said"), [("unavailable", True), ("permission", False), ("hung", True)])
async def test_a_store_that_cannot_be_asked_costs_the_run_only_a_moment(monkeypatch, caplog, trouble, is_said):
    async def read(key):
        await asyncio.sleep(600 if trouble == "hung" else 0)
        raise SinkError(trouble)

    monkeypatch.setattr(resuming, "_ANSWER_SECONDS", 0.1)
    (sink := MemorySink()).read = read
    async with Router([sink]) as router, router.run("r", **NAMES) as run:
        await run.add(sample("a"))
    assert (scenarios(sink), "could not be asked" in caplog.text) == (["a"], is_said)


async def test_a_run_that_has_long_been_silent_is_resumed_without_watching(tmp_path, monkeypatch):
    sink = await failed_elsewhere(tmp_path, sample("a"))
    sink.objects["runs/r/run.json"] = sink.payloads[0]  # As it was while running.
    sink.accepts = KINDS
    monkeypatch.setattr(resuming, "LEASE_SECONDS", 600)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 1000)
    async with Router([sink]) as router, router.run("r", **NAMES) as run:
        assert run.has("a")


async def test_a_running_run_is_not_resumed_from_a_store_that_takes_no_heartbeats(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(resuming, "LEASE_SECONDS", 0.1)
    store = MemorySink()
    async with Router([store], state_dir=tmp_path) as first, first.run("r", **NAMES) as run:
        await run.add(sample("a"))
        await first.deliver(60)
        async with Router([store]) as second, second.run("r", **NAMES) as again:
            assert (again.has("a"), "the run's owner may be alive" in caplog.text) == (False, True)
