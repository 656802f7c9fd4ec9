"""A backlog belongs to its sink, whichever other sinks a router has, and whatever the clock once said."""

import asyncio
import re
import shutil
import time

import pytest

from evalsinks import BlockingRouter, OTelSink, SinkError, decode, load_result_blocking
from evalsinks.delivery.maintenance import survey
from evalsinks.testing import MemorySink, example_report
from tests.api.test_events import wait_until
from tests.api.test_runs import NAMES, manifest, scenarios
from tests.faults.children import child, crash, script
from tests.support.events import events_at, numbers
from tests.support.otlp import Answer
from tests.support.reports import sample
from tests.support.sinks import ScriptedSink, down

YEAR = 365 * 86400


def leave_backlog(*sinks, count=20, **options):
    with BlockingRouter(sinks, drain_timeout=0, **options) as router:
        for number in range(count):
            router.write_report(example_report(f"r{number}"))


def test_adding_a_sink_keeps_the_old_ones_backlog_and_gives_the_new_one_none_of_it():
    leave_backlog(down("old"))
    with BlockingRouter([old := down("old"), new := MemorySink("new")]) as router:
        wait_until(lambda: router.stats()["old"].pending == 20)
        old.fault = lambda payload: None
    assert (len(old.payloads), new.payloads, router.stats()["old"].delivered) == (20, [], 20)


def test_removing_a_sink_keeps_its_backlog_and_says_so(tmp_path, caplog):
    leave_backlog(down("kept"), down("removed"), state_dir=tmp_path)
    caplog.clear()
    with BlockingRouter([kept := MemorySink("kept")], state_dir=tmp_path):
        pass
    [said] = caplog.messages
    assert (len(kept.payloads), "20 for removed" in said, "evalsinks outbox drain" in said) == (20, True, True)
    with BlockingRouter([removed := MemorySink("removed")], state_dir=tmp_path):
        pass
    assert (len(removed.payloads), survey(tmp_path).is_clear) == (20, True)


def test_a_router_whose_sink_is_down_lets_another_have_a_shared_file(monkeypatch):
    monkeypatch.setattr("evalsinks.api.pipeline._TIDY_SECONDS", 0.02)
    leave_backlog(down("one"), down("two"))
    with BlockingRouter([down("one")], drain_timeout=0) as first:
        wait_until(lambda: first.stats()["one"].retried)
        with BlockingRouter([two := MemorySink("two")]):
            wait_until(lambda: len(two.payloads) == 20)


def work_and_die(tell):
    router = BlockingRouter([down("one"), down("two")])
    with router.run("r", **NAMES) as run:
        run.add(sample("a"))
        router.emit({"event": "e", "n": 0})
        router.flush()
        crash()


def test_a_dead_processs_run_and_events_reach_each_of_their_sinks_through_different_routers():
    with child(work_and_die) as (process, _):
        process.join()
    for name in ("one", "two"):
        with BlockingRouter([sink := MemorySink(name), other := MemorySink("other")]):
            pass
        assert (manifest(sink).status, scenarios(sink), numbers(events_at(sink))) == ("interrupted", ["a"], [0])
        assert other.payloads == []


def test_an_option_that_says_only_how_to_write_keeps_the_backlog(tmp_path):
    (folder := tmp_path / "out").touch()
    leave_backlog(folder, count=2)
    folder.unlink()
    with BlockingRouter([f"{folder.as_uri()}?compression=gzip"]):
        pass
    assert sorted(path.name for path in folder.iterdir()) == ["r0.json", "r1.json"]


def test_after_adding_a_header_one_printed_command_hands_the_backlog_over(receiver, monkeypatch, caplog):
    receiver.always(Answer(status=401))
    leave_backlog(receiver.url, count=2)
    receiver.always(Answer())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-scope-orgid=evals,authorization=Bearer 0123456789abcdef")
    with BlockingRouter([OTelSink(receiver.url)]):
        pass
    assert receiver.accepted("logs") == []
    [(variable, value)] = re.findall(r"(\w+)=(\S+) evalsinks outbox drain", caplog.text)
    monkeypatch.setenv(variable, value)
    drained = script("from evalsinks_service.cli import main; main()", "outbox", "drain")
    assert (drained.returncode, drained.stderr, len(receiver.accepted("logs"))) == (0, "", 6)


WRITE = """
    import time
    real = time.time_ns
    time.time_ns = lambda: real() + int(sys.argv[2]) * 10**9
    with BlockingRouter(sys.argv[1], drain_timeout=float(sys.argv[4])) as router:
        router.write_report(example_report(score=float(sys.argv[3])))
"""


@pytest.mark.parametrize("is_delayed", [False, True])
def test_a_report_from_when_the_clock_was_wrong_does_not_beat_a_newer_one(tmp_path, is_delayed):
    folder = tmp_path / "out"
    if is_delayed:
        folder.touch()
    assert script(WRITE, folder, YEAR, 0.1, 0 if is_delayed else 60).returncode == 0
    if is_delayed:
        folder.unlink()
    assert script(WRITE, folder, 0, 0.9, 60).returncode == 0
    assert decode((folder / "example.json").read_bytes()) == example_report(score=0.9)
    assert (folder / "example.json").stat().st_mtime < time.time() + 1


def test_a_run_with_one_wrong_clock_reading_still_completes(tmp_path):
    source = f"""
        import time
        with BlockingRouter(sys.argv[1]) as router, router.run("r", suite="s", target="t") as run:
            run.add(sample("a"))
            real, time.time_ns = time.time_ns, lambda: real() + {YEAR} * 10**9
            run.add(sample("b"))
            time.time_ns = real
    """
    assert script(source, tmp_path).returncode == 0
    result = load_result_blocking(tmp_path, "r")
    assert (result.status, len(result.report.samples)) == ("completed", 2)
    assert max(path.stat().st_mtime for path in tmp_path.rglob("*.json*")) < time.time() + 1


@pytest.mark.parametrize("emits_more", [False, True])
def test_flushed_events_survive_the_state_folder_being_deleted(tmp_path, emits_more):
    with BlockingRouter([sink := MemorySink()], state_dir=tmp_path / "state") as router:
        router.emit({"event": "e", "n": 0})
        assert router.flush()
        while (tmp_path / "state").exists():
            shutil.rmtree(tmp_path / "state", ignore_errors=True)
        if emits_more:
            router.emit({"event": "e", "n": 1})
    assert numbers(events_at(sink)) == [0, 1][: 1 + emits_more]


def test_a_wrong_clocks_report_does_not_beat_a_newer_one_that_waited_with_it(tmp_path):
    (folder := tmp_path / "out").touch()
    assert script(WRITE, folder, YEAR, 0.1, 0).returncode == script(WRITE, folder, 0, 0.9, 0.5).returncode == 0
    folder.unlink()
    with BlockingRouter(folder):
        pass
    assert decode((folder / "example.json").read_bytes()) == example_report(score=0.9)


def leave_files(state_dir, names, count):
    """One for each of so many dead processes, each with a report of its own."""
    for number in range(count):
        with BlockingRouter([*map(down, names)], state_dir=(own := state_dir / str(number)), drain_timeout=0) as router:
            router.write_report(example_report(f"r{number}"))
        shutil.copytree(own / "outbox", state_dir / "outbox", dirs_exist_ok=True)


def test_a_payload_that_always_fails_keeps_no_dead_processs_file_waiting(tmp_path):
    leave_files(tmp_path, ["store"], 40)
    sink = ScriptedSink("store", lambda payload: SinkError("permission") if payload.key == "bad.json" else None)
    with BlockingRouter([sink], state_dir=tmp_path, drain_timeout=0) as router:
        router.write_report(example_report("bad"))
        wait_until(lambda: len(sink.payloads) == 40)


def test_a_slow_sink_gets_each_payload_of_dead_processes_once(tmp_path):
    class Slow(MemorySink):
        async def write(self, payload):
            await asyncio.sleep(1.5)
            return await super().write(payload)

    leave_files(tmp_path, ["fast", "slow"], 40)
    with BlockingRouter([fast := MemorySink("fast"), slow := Slow("slow")], state_dir=tmp_path):
        pass
    assert (len(fast.payloads), len(slow.payloads), len(slow.objects)) == (40, 40, 40)
