"""Each public call is cancelled at each of its await points in turn. Whatever was acknowledged arrives exactly once."""

import asyncio
import itertools
import random
import types
from collections import Counter

import anyio
import pytest

from evalsinks import Router, load_result
from evalsinks.delivery.maintenance import survey
from evalsinks.report.runs import decode_batch
from evalsinks.testing import MemorySink, example_report
from tests.api.test_router import Page
from tests.api.test_runs import NAMES
from tests.support.events import events_at, numbers
from tests.support.reports import sample

CALLS = [
    *("open", "run", "add", "add_many", "replace", "write_report", "write_partial", "write_dashboard", "write_events"),
    *("flush", "join", "worker_add", "finish_run", "leave_join", "retry_dead", "leave_run", "wait", "close"),
]
CANCELLED = object()


class SlowSink(MemorySink):
    def __init__(self, name, dice):
        super().__init__(name)
        self.dice = dice

    async def write(self, payload):
        await asyncio.sleep(self.dice.choice([0, 0, 0.001, 0.003]))
        return await super().write(payload)


@types.coroutine
def watched(coroutine, on_await):
    """Await the coroutine, and show `on_await` what it waits for each time that it is suspended."""
    resume, value = coroutine.send, None
    while True:
        try:
            awaited = resume(value)
        except StopIteration as stop:
            return stop.value
        on_await(awaited)
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


class Trial:
    """`how` is by the task at once, by the task just as what it waits for is done, or by an anyio scope."""

    def __init__(self, target, point, how, state_dir):
        self.target, self.point, self.how, self.state_dir = target, point, how, state_dir
        dice = random.Random(f"{target} {point} {how}")
        self.sinks = [SlowSink("one", dice), SlowSink("two", dice)]
        self.was_cancelled = False
        self.samples, self.keys, self.events = set(), set(), []

    async def call(self, name, coroutine):
        if name != self.target:
            return await coroutine
        points, scope = itertools.count(), anyio.CancelScope()

        def on_await(awaited):
            if next(points) == self.point:
                self.was_cancelled = True
                if self.how == "as it ends" and awaited is not None:
                    awaited.add_done_callback(lambda _: task.cancel())
                else:
                    asyncio.get_running_loop().call_soon(scope.cancel if self.how == "scope" else task.cancel)

        async def cancellable():
            with scope:
                return await watched(coroutine, on_await)
            return CANCELLED

        await asyncio.wait([task := asyncio.create_task(cancellable())])
        return CANCELLED if task.cancelled() else task.result()

    async def add(self, name, call, *ids):
        if await self.call(name, call) is not CANCELLED:
            self.samples.update(ids)

    async def write(self, name, call, *keys):
        if await self.call(name, call) is not CANCELLED:
            self.keys.update(keys)

    async def work(self, router, run):
        await self.add("add", run.add(sample("a")), "a")
        await self.add("add_many", run.add_many(map(sample, "bc")), *"bc")
        await self.add("replace", run.replace(sample("d")), "d")
        await self.write("write_report", router.write_report(example_report("big", samples=70)), "big.json")
        partial = router.write_report(example_report("cut"), status="cancelled")
        await self.write("write_partial", partial, "cut.json", "runs/cut/run.json")
        await self.write("write_dashboard", router.write_dashboard(Page(), "page"), "dashboards/page.html")
        if await self.call("write_events", router.write_events(b'{"event": "e", "n": 0}')) is not CANCELLED:
            self.events.append(0)
        router.emit({"event": "e", "n": 1})
        if await self.call("flush", router.flush()) is True:
            self.events.append(1)
        joining = router.join("r", **NAMES)
        if (worker := await self.call("join", joining.__aenter__())) is not CANCELLED:
            await self.add("worker_add", worker.add(sample("e")), "e")
            if self.target == "finish_run":
                await self.call("finish_run", router.finish_run("r"))
            await self.add("", worker.add(sample("f")), "f")
            await self.call("leave_join", joining.__aexit__(None, None, None))
        await self.call("retry_dead", router.retry_dead())
        await self.add("", run.add(sample("g")), "g")

    async def program(self):
        router = Router(self.sinks, state_dir=self.state_dir)
        if await self.call("open", router.__aenter__()) is CANCELLED:
            return
        block = router.run("r", **NAMES)
        if (run := await self.call("run", block.__aenter__())) is CANCELLED:
            run = await (block := router.run("r", **NAMES)).__aenter__()
        await self.work(router, run)
        if self.target != "close":  # Which then has a run to end as well.
            await self.call("leave_run", block.__aexit__(None, None, None))
            await self.call("wait", run.delivery.wait())
        await self.call("close", router.aclose())
        await router.aclose()

    async def check(self):
        async with Router(self.sinks, state_dir=self.state_dir):
            pass
        assert (await asyncio.to_thread(survey, self.state_dir)).is_clear
        for sink in self.sinks:
            batches = [decode_batch(each.body) for each in sink.objects.values() if each.kind == "samples"]
            streamed = Counter(each.scenario_id for batch in batches for each in batch.samples)
            assert (self.samples <= streamed.keys(), set(streamed.values()) <= {1}) == (True, True), streamed
            assert self.keys <= sink.objects.keys()
            assert ("cut.json" in sink.objects) == ("runs/cut/run.json" in sink.objects)
            assert [number for number in numbers(events_at(sink)) if number in self.events] == self.events
            if self.samples:
                result = await load_result(sink, "r")
                # An interrupted owner's report is of its own samples. Its workers' are in their batches.
                owed = self.samples - {"e", "f"} if self.target == "close" else self.samples
                assert owed <= {each.scenario_id for each in sink.reports["r"].samples}
                assert result.status == ("interrupted" if self.target == "close" else "completed")


@pytest.mark.parametrize("how", ["task", "as it ends", "scope"])
@pytest.mark.parametrize("call", CALLS)
async def test_no_cancellation_loses_or_repeats_what_was_acknowledged(tmp_path, call, how):
    for point in itertools.count():
        trial = Trial(call, point, how, tmp_path / str(point))
        await trial.program()
        await trial.check()
        if not trial.was_cancelled:
            break
    assert point > 0 or call == "wait"  # Which has no await point if everything has arrived.
