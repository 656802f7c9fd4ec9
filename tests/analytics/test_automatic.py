import asyncio
import signal
import threading

import pytest

from evalsinks import Router, SettingsError
from evalsinks.analytics import automatic
from evalsinks.api import dashboards
from evalsinks.report import codec
from evalsinks.testing import MemorySink
from tests.analytics.helpers import read, run_of
from tests.faults.children import script

SAMPLES = run_of({f"case-{index}": ["pass"] for index in range(60)}).samples


@pytest.fixture
def overview():
    return automatic.maker(["overview"])


async def test_completed_runs_and_finished_reports_get_a_dashboard(overview, monkeypatch):
    sink = MemorySink()
    async with Router([sink], dashboard=overview) as router:
        await router.write_report(run_of({"a": ["pass"]}, id="whole"))
        monkeypatch.setattr(codec, "MAX_BYTES", 12_000)
        async with router.run("in-parts", suite="s", target="t") as run:
            await run.add_many(SAMPLES)
        with pytest.raises(KeyError):
            async with router.run("failed", suite="s", target="t"):
                raise KeyError
    made = {key: read(payload.body) for key, payload in sink.objects.items() if payload.kind == "dashboard"}
    assert {key: document["rows"]["total"] for key, document in made.items()} == {
        "dashboards/whole.html": 1,
        "dashboards/in-parts.html": 60,
    }
    assert sum("/parts/" in key for key in sink.objects) > 1


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit, asyncio.CancelledError])
async def test_a_slow_and_failing_dashboard_does_not_touch_the_run(caplog, failure):
    release = threading.Event()

    def make(parts, redactor):
        release.wait()
        raise failure("private words")

    async with Router([MemorySink()], dashboard=make) as router:
        async with router.run("r", suite="s", target="t") as run:
            await run.add_many(SAMPLES)
        assert (await run.delivery.wait()).ok
        release.set()
    assert (run.status, run.delivery.receipt.ok) == ("completed", True)
    assert "dashboard could not be made" in caplog.text
    assert "private" not in caplog.text


async def test_a_hung_dashboard_is_given_up(monkeypatch, caplog):
    release = threading.Event()
    monkeypatch.setattr(dashboards, "TIME_LIMIT", 0.01)
    async with asyncio.timeout(60), Router([MemorySink()], dashboard=lambda *_: release.wait()) as router:
        await router.write_report(run_of({}))
    release.set()
    assert "TimeoutError" in caplog.text


def test_a_wrong_name_shows_before_the_run():
    with pytest.raises(SettingsError, match="did you mean overview"):
        Router([MemorySink()], dashboard="overveiw")


def test_ctrl_c_during_a_dashboards_query_is_an_ordinary_interrupt():
    source = """
        import asyncio, signal, time
        from evalsinks.analytics.dataset import connect

        signal.signal(signal.SIGINT, signal.default_int_handler)

        def make(parts, redactor):
            connections = [connect() for _ in range(20)]  # Closing these, as the exception is dropped, is C++ too.
            os.kill(os.getpid(), signal.SIGINT)
            while True:
                connections[0].sql("SELECT sum(hash(range)) FROM range(3000000)").fetchall()

        async def main():
            async with Router([MemorySink()], dashboard=make) as router:
                await router.write_report(example_report())

        asyncio.run(main())
    """
    ended = script(source)
    assert (ended.returncode, ended.stderr.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")
