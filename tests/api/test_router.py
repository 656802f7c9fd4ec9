import asyncio
import logging
import random
import time

import anyio
import pytest

from evalsinks import Hint, ReportError, Router, SettingsError, SinkError, encode
from evalsinks.delivery.outbox import worker
from evalsinks.delivery.sink import made_progress
from evalsinks.redaction.payload import _mint
from evalsinks.redaction.stamps import next_stamp
from evalsinks.testing import MemorySink, example_report
from tests.support.otlp import Answer
from tests.support.secrets import api_key
from tests.support.sinks import ScriptedSink, down, failing_first, hung, until


class OwnHint(Hint):
    FULL = "It is full."


class Lifecycle(MemorySink):
    def __init__(self, on_open=None, on_close=None):
        super().__init__("lifecycle")
        self.on_open, self.on_close, self.tasks = on_open, on_close, []

    async def __aenter__(self):
        self.tasks.append(asyncio.current_task())
        await (self.on_open or asyncio.sleep)(0)
        return self

    async def __aexit__(self, *exception):
        self.tasks.append(asyncio.current_task())
        await (self.on_close or asyncio.sleep)(0)


async def explode(_):
    raise SystemExit("canary")


async def hang(_):
    await asyncio.Event().wait()


async def test_one_report_reaches_every_sink(tmp_path):
    memory, report = MemorySink(), example_report()
    async with Router([tmp_path / "out", memory]) as router:
        receipt = await (await router.write_report(report)).wait()
    assert receipt.ok
    assert receipt.durable
    assert [(name, o.state, o.attempts, o.error) for name, o in receipt.outcomes.items()] == [
        (str(tmp_path / "out"), "delivered", 1, None),
        ("memory", "delivered", 1, None),
    ]
    assert (tmp_path / "out" / "example.json").read_bytes() == memory.payloads[0].body == encode(report)


async def test_an_invalid_id_writes_nothing(tmp_path):
    async with Router(tmp_path / "out") as router:
        with pytest.raises(ReportError):
            await router.write_report(example_report("../escape"))
    assert list(tmp_path.iterdir()) == []


async def test_only_the_failed_sink_is_retried_with_the_same_key_and_bytes():
    healthy, flaky = ScriptedSink("healthy"), failing_first(2, SinkError("unavailable"))
    async with Router([healthy, flaky]) as router:
        receipt = await (await router.write_report(example_report())).wait()
    assert (receipt.ok, receipt.outcomes["healthy"].attempts, receipt.outcomes["scripted"].attempts) == (True, 1, 3)
    assert flaky.attempts == healthy.attempts * 3


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ValueError("canary"), "internal"),
        (SystemExit("canary"), "internal"),
        (KeyboardInterrupt("canary"), "internal"),
        (asyncio.CancelledError("canary"), "internal"),
        (ExceptionGroup("canary", [OSError("canary")]), "internal"),
        (ConnectionResetError("canary"), "unavailable"),
        (TimeoutError("canary"), "timeout"),
        (SinkError("credentials", OwnHint.FULL), "credentials"),
    ],
)
async def test_whatever_a_sink_raises_is_its_own_outcome_and_no_text_leaves(error, kind, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    error.__cause__ = RuntimeError("canary")
    broken = ScriptedSink(fault=lambda payload: error)
    async with Router([broken, MemorySink()], drain_timeout=0.05, state_dir=tmp_path) as router:
        delivery = await router.write_report(example_report())
        await until(lambda: delivery.receipt.outcomes["scripted"].error and router.stats()["memory"].delivered)
    outcome = delivery.receipt.outcomes["scripted"]
    assert (delivery.receipt.ok, outcome.state, outcome.error.kind) == (False, "pending", kind)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "canary" not in f"{delivery} {router.stats()} {caplog.text} {stored}"


def test_a_sink_error_takes_no_free_text():
    for arguments in (["the server said no"], ["rejected", "the server said no"]):
        with pytest.raises(TypeError):
            SinkError(*arguments)


async def test_a_rejected_payload_is_dead_for_that_sink_and_blocks_nothing():
    picky = ScriptedSink(
        fault=lambda p: SinkError("rejected", OwnHint.FULL, rejected=7) if p.key == "bad.json" else None
    )
    async with Router([picky, MemorySink()]) as router:
        bad, good = [await (await router.write_report(example_report(id))).wait() for id in ("bad", "good")]
    dead = bad.outcomes["scripted"]
    assert (dead.state, dead.attempts, dead.error.hint, dead.error.rejected) == ("dead", 1, "It is full.", 7)
    assert (bad.ok, bad.outcomes["memory"].state, good.ok) == (False, "delivered", True)


async def test_payloads_that_always_fail_do_not_starve_the_rest(monkeypatch):
    monkeypatch.setattr(worker, "_PAGE", 2)
    monkeypatch.setattr("evalsinks.delivery.retry._backoff", lambda failures: 0.001)
    sink = ScriptedSink(fault=lambda payload: ValueError() if payload.key.startswith("poison") else None)
    async with Router([sink], drain_timeout=0.05) as router:
        for id in [*(f"poison-{n}" for n in range(8)), "good"]:
            delivery = await router.write_report(example_report(id))
        assert (await delivery.wait(30)).ok
        sink.heal()
        await until(lambda: len(sink.objects) == 9)
    assert len(sink.payloads) == 9


async def test_a_write_that_ignores_cancellation_times_out_and_is_left_behind():
    release = asyncio.Event()

    class Stubborn:
        name = "stubborn"

        async def write(self, payload):
            while not release.is_set():
                try:
                    await release.wait()
                except asyncio.CancelledError:
                    continue

    async with Router([Stubborn(), MemorySink()], attempt_timeout=0.05, drain_timeout=0.05) as router:
        delivery = await router.write_report(example_report())
        await until(lambda: delivery.receipt.outcomes["stubborn"].error and router.stats()["memory"].delivered)
    release.set()
    assert delivery.receipt.outcomes["stubborn"].error.kind == "timeout"


async def test_retry_after_is_honoured_even_while_closing():
    times = []

    def throttle_once(payload):
        times.append(time.monotonic())
        return SinkError("throttled", retry_after=0.6) if len(times) == 1 else None

    async with Router([ScriptedSink(fault=throttle_once)]) as router:
        delivery = await router.write_report(example_report())
    assert delivery.receipt.ok
    assert times[1] - times[0] >= 0.59


async def test_retries_leave_the_evals_random_sequence_alone():
    before = random.getstate()
    async with Router([failing_first(2, OSError())]) as router:
        assert (await (await router.write_report(example_report())).wait()).ok
    assert random.getstate() == before


async def test_concurrency_is_bounded_and_a_failing_sink_is_probed_one_at_a_time():
    sink = hung()
    async with Router([sink], concurrency=4) as router:
        for index in range(10):
            await router.write_report(example_report(f"r{index}"))
        await until(lambda: sink.under_way == 4)
        sink.fault = lambda payload: SinkError("unavailable")
        sink.gate.set()
        await until(lambda: router.stats()["scripted"].retried >= 4)
        assert sink.most_under_way == 4
        sink.most_under_way = 0
        await until(lambda: len(sink.attempts) >= 7)
        assert sink.most_under_way == 1
        sink.heal()
    assert len(sink.objects) == 10


async def test_a_hung_sink_holds_up_no_other_however_long_its_backlog(monkeypatch):
    monkeypatch.setattr(worker, "_MAX_READY", 8)
    monkeypatch.setattr(worker, "_PAGE", 8)
    stuck, healthy = hung(), MemorySink()
    async with Router([stuck, healthy]) as router:
        await asyncio.gather(*(router.write_report(example_report(f"r{index}")) for index in range(500)))
        await until(lambda: len(healthy.objects) == 500)
        assert (router.stats()["scripted"].pending, len(stuck.attempts)) == (500, 32)
        stuck.heal()
    assert (len(stuck.payloads), len(stuck.objects), len(healthy.payloads)) == (500, 500, 500)


@pytest.mark.parametrize("trouble", [explode, hang])
async def test_a_sink_that_cannot_open_affects_itself_and_is_opened_again(trouble):
    sink = Lifecycle(on_open=trouble)
    async with Router([sink, MemorySink()], attempt_timeout=0.1) as router:
        delivery = await router.write_report(example_report())
        await until(lambda: delivery.receipt.outcomes["lifecycle"].error and router.stats()["memory"].delivered)
        sink.on_open = None
        assert (await delivery.wait()).ok
    assert sink.tasks[-1] is sink.tasks[-2]  # One task opens and closes it.


@pytest.mark.parametrize("trouble", [explode, hang])
async def test_a_sink_that_cannot_close_changes_nothing(trouble, caplog, monkeypatch):
    monkeypatch.setattr("evalsinks.delivery.guard._CLOSE_SECONDS", 0.05)
    async with Router([Lifecycle(on_close=trouble)]) as router:
        delivery = await router.write_report(example_report())
    assert delivery.receipt.ok
    assert "did not close cleanly" in caplog.text
    assert "canary" not in caplog.text


async def test_an_exception_leaves_the_block_unwrapped():
    error = ValueError()
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        async with Router([MemorySink()]):
            raise error
    assert caught.value is error


@pytest.mark.parametrize("while_closing", [False, True])
async def test_cancelling_the_caller_cancels_it_and_keeps_the_payload(while_closing, monkeypatch):
    monkeypatch.setattr("evalsinks.api.pipeline._HURRIED_SECONDS", 0.05)
    sink = hung()

    async def caller():
        async with Router([sink], drain_timeout=600) as router:
            delivery = await router.write_report(example_report())
            if not while_closing:
                await delivery.wait()

    task = asyncio.create_task(caller())
    await until(lambda: sink.under_way)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), sink.under_way) == (True, 0)
    async with Router([later := MemorySink("scripted")]):
        pass
    assert list(later.objects) == ["example.json"]


async def test_an_anyio_scope_cancels_the_caller_too():
    sink = MemorySink()
    with anyio.CancelScope() as scope:
        async with Router([sink]) as router:
            await router.write_report(example_report())
            scope.cancel()
            await anyio.sleep_forever()
    assert (scope.cancelled_caught, len(sink.objects)) == (True, 1)


async def test_closing_gives_up_without_progress_and_says_once_what_is_pending(caplog):
    async with Router([hung("stuck"), down("off"), MemorySink()], drain_timeout=0.3) as router:
        delivery = await router.write_report(example_report())
        waiter = asyncio.create_task(delivery.wait())
        assert (await delivery.wait(timeout=0.01)).outcomes["stuck"].state == "pending"
    assert not (await waiter).ok
    [said] = [record.message for record in caplog.records if "still pending" in record.message]
    assert "evalsinks outbox drain" in said
    assert "pending: 1 for off, 1 for stuck" in said


async def test_closing_goes_on_while_a_sink_makes_progress():
    class Slow(MemorySink):
        async def write(self, payload):
            await asyncio.sleep(0.05)
            await super().write(payload)

    async with Router([sink := Slow()], drain_timeout=1, concurrency=1) as router:
        await asyncio.gather(*(router.write_report(example_report(f"r{index}")) for index in range(30)))
    assert len(sink.objects) == 30


async def test_a_credential_in_a_sinks_name_is_masked(tmp_path):
    async with Router([MemorySink(f"https://host/{api_key()}")], state_dir=tmp_path) as router:
        delivery = await router.write_report(example_report())
    assert api_key() not in f"{delivery} {[path.read_bytes() for path in tmp_path.rglob('*.json')]}"


async def test_a_router_must_be_open():
    router = Router([MemorySink()])
    with pytest.raises(RuntimeError, match="async with"):
        await router.write_report(example_report())


@pytest.mark.parametrize(
    "sinks",
    [
        [],
        [""],
        [object()],
        ["a", "./a"],
        [MemorySink(), MemorySink()],
        ["ftp://host"],
        ["127.0.0.1:4318"],
        ["-"],
        ["s3//evals"],
        ["reports,s3://evals"],
        ["s3://u:canary@b"],
    ],
)
def test_wrong_sinks_are_refused_at_once(sinks):
    with pytest.raises(SettingsError) as caught:
        Router(sinks)
    assert "canary" not in str(caught.value)


def test_sinks_default_to_the_environment_and_then_to_reports(monkeypatch):
    assert [sink.name for sink in Router().sinks] == ["reports"]
    monkeypatch.setenv("EVALSINKS_TO", "my results, otlp+http://127.0.0.1:1?signals=traces,logs,logs2,")
    assert [type(sink).__name__ for sink in Router().sinks] == ["FileSink", "OTelSink", "FileSink"]


async def test_retrying_dead_letters_leaves_other_receipts_live():
    picky, stuck = down("picky", "rejected"), hung("stuck")
    async with Router([picky, stuck]) as router:
        delivery = await router.write_report(example_report())
        await delivery.wait(sinks=["picky"])
        picky.heal()
        assert await router.retry_dead() == 1
        stuck.heal()
        receipt = await delivery.wait()
    assert ([outcome.state for outcome in receipt.outcomes.values()], len(picky.objects)) == (["dead", "delivered"], 1)


async def test_a_backlog_does_not_follow_another_projects_headers(receiver, monkeypatch):
    async def run_with(headers, report=None):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", headers)
        async with Router([receiver.url], drain_timeout=0 if report else 60) as router:
            if report:
                await router.write_report(report)
        return sum(stats.accepted for stats in router.stats().values())

    receiver.always(Answer(status=401))
    await run_with("x-project=one,authorization=wrong", example_report())
    receiver.always(Answer())
    assert await run_with("x-project=two,authorization=wrong") == 0
    assert await run_with("x-project=one,authorization=wrong") == 1


async def test_closing_waits_for_one_long_write_that_is_moving_along():
    class Uploading(MemorySink):
        async def write(self, payload):
            for _ in range(30):
                await asyncio.sleep(0.05)
                made_progress()
            await super().write(payload)

    async with Router([Uploading()], drain_timeout=1) as router:
        delivery = await router.write_report(example_report())
    assert delivery.receipt.ok


class Page:
    def seal(self, id, redactor):
        return _mint("dashboard", f"dashboards/{id}.html", b"<p>", next_stamp())


async def test_a_sink_that_declines_a_kind_neither_gets_it_nor_is_said_to_have():
    store, declining = MemorySink(), MemorySink("declining")
    declining.declines = ("dashboard",)
    async with Router([declining, store]) as router:
        receipt = await (await router.write_dashboard(Page(), "page")).wait()
    assert (list(receipt.outcomes), receipt.ok, len(store.payloads), declining.payloads) == (["memory"], True, 1, [])
    async with Router([declining]) as router:
        with pytest.raises(SettingsError, match="add a folder or a bucket"):
            await router.write_dashboard(Page(), "page")


async def test_a_hurried_close_does_not_wait_for_a_sink_that_is_down(monkeypatch):
    monkeypatch.setattr("evalsinks.api.pipeline._HURRIED_SECONDS", 600)
    async with Router([down(), sink := MemorySink()], drain_timeout=600) as router:
        await router.write_report(example_report())
        await asyncio.wait_for(router.aclose(hurried=True), 60)
    assert (len(sink.reports), router.stats()["scripted"].pending) == (1, 1)


async def test_a_stream_of_small_payloads_goes_in_groups_until_someone_waits(monkeypatch):
    monkeypatch.setattr("evalsinks.delivery.outbox.worker._GATHER_SECONDS", 600)
    async with Router([sink := ScriptedSink()], concurrency=4, drain_timeout=0) as router:
        await router.write_report(example_report("alone"))
        await until(lambda: len(sink.payloads) == 1)
        for index in range(6):
            delivery = await router.write_report(example_report(f"r{index}"))
            await until(lambda: not router.stats()["scripted"].in_flight)
        assert (len(sink.payloads), sink.most_under_way) == (5, 4)
        assert (await delivery.wait(60)).ok
