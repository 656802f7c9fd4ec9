"""`deliver`, for a function that is frozen as soon as its handler returns."""

import os
import signal
import subprocess
import time

from evalsinks import BlockingRouter, Router
from evalsinks.testing import MemorySink, example_report
from tests.api.test_runs import NAMES, batched
from tests.faults.children import child, messages
from tests.support.events import events_at, numbers
from tests.support.reports import sample
from tests.support.sinks import down, until


def handle_and_freeze(tell):
    from tests.workers.jobs import job, router

    for number in range(3):
        job(number)
        tell(router.deliver(60).ok)
        os.kill(os.getpid(), signal.SIGSTOP)


def test_everything_has_arrived_whenever_the_function_is_frozen(all_arrived_once):
    with child(handle_and_freeze) as (process, heard):
        for number in range(3):
            assert next(messages(heard)) is True
            while "T" not in subprocess.check_output(["ps", "-o", "stat=", "-p", str(process.pid)], text=True):
                time.sleep(0.01)
            os.kill(process.pid, signal.SIGKILL if number == 2 else signal.SIGCONT)
        process.join()
    with BlockingRouter():  # Which would send again whatever had not been noted as delivered.
        pass
    all_arrived_once(3)


async def test_it_sends_events_and_an_open_runs_samples_now(monkeypatch):
    monkeypatch.setattr("evalsinks.delivery.runs.run._BATCH_SECONDS", 600)
    async with Router([sink := MemorySink()]) as router, router.run("r", **NAMES) as run:
        for number in range(2):
            await run.add(sample(f"case-{number}"))
            router.emit({"event": "e", "n": number})
            receipt = await router.deliver(60)
            assert (receipt.ok, len(batched(sink)), numbers(events_at(sink))) == (
                True,
                number + 1,
                [0, 1][: number + 1],
            )


async def test_it_ends_a_backoff_and_its_receipt_says_what_remains_even_after_closing(monkeypatch):
    monkeypatch.setattr("evalsinks.delivery.retry._backoff", lambda failures: 600)
    async with Router([broken := down(), MemorySink()], drain_timeout=0) as router:
        await router.write_report(example_report())
        await until(lambda: router.stats()["scripted"].retried and router.stats()["memory"].delivered)
        outcomes = (await router.deliver(0.05)).outcomes
        assert [(each.state, each.error and each.error.kind) for each in outcomes.values()] == [
            ("pending", "unavailable"),
            ("delivered", None),
        ]
        fault, broken.fault = broken.fault, lambda payload: None
        assert (await router.deliver(60)).ok
        broken.fault = fault
        await router.write_report(example_report("left"))
    assert not (await router.deliver()).ok
    async with Router([MemorySink("scripted")]) as router:
        assert (await router.deliver(60)).ok
        assert router.stats()["scripted"].delivered == 1
    assert (await router.deliver()).ok
