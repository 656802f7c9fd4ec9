import asyncio
from types import SimpleNamespace

import anyio
import pytest

from evalsinks.runtime import batching
from evalsinks.runtime.batching import Batcher, BatchWindow
from evalsinks.runtime.tasks import ClosedError

either_mode = pytest.mark.parametrize("abandonable", [False, True])
settled = anyio.wait_all_tasks_blocked


class Flush:
    """Upper-cases its items. A batch with the item "slow" waits for `release`."""

    def __init__(self):
        self.started, self.finished, self.release = [], [], anyio.Event()

    async def __call__(self, items):
        self.started.append(items)
        if "slow" in items:
            await self.release.wait()
        self.finished.append(items)
        return [item.upper() for item in items]


@pytest.fixture
async def flush():
    return Flush()


async def submitted(batcher, *items):
    futures = [batcher.submit(item) for item in items]
    await settled()
    return futures


@either_mode
async def test_what_gathers_during_one_flush_goes_into_the_next(flush, abandonable):
    batcher = Batcher(flush, abandonable=abandonable)
    futures = await submitted(batcher, "slow", "a") + await submitted(batcher, "b") + await submitted(batcher, "c")
    assert flush.started == [["slow", "a"]]
    flush.release.set()

    assert await asyncio.gather(*futures) == ["SLOW", "A", "B", "C"]
    assert flush.started == [["slow", "a"], ["b", "c"]]


@either_mode
async def test_a_flushs_fault_reaches_its_items_and_no_later_one(abandonable):
    async def invert(items):
        return [1 / item for item in items]

    batcher = Batcher(invert, abandonable=abandonable)
    assert [type(future.exception()) for future in await submitted(batcher, 0, 1)] == [ZeroDivisionError] * 2
    assert await batcher.submit(2) == 0.5


@either_mode
async def test_an_exception_among_the_results_fails_its_item_alone(abandonable):
    async def echo(items):
        return items

    failed, other = await submitted(Batcher(echo, abandonable=abandonable), error := OSError(), "a")
    assert (failed.exception(), other.result()) == (error, "a")


@either_mode
async def test_a_flush_with_too_few_results_leaves_nobody_waiting(abandonable):
    async def drop_last(items):
        return items[:-1]

    _, last = await submitted(Batcher(drop_last, abandonable=abandonable), "a", "b")
    assert isinstance(last.exception(), ValueError)


@either_mode
async def test_idle_waits_for_every_flush(flush, abandonable):
    batcher = Batcher(flush, abandonable=abandonable)
    await batcher.idle()
    await submitted(batcher, "slow")
    batcher.submit("a")
    idle = asyncio.create_task(batcher.idle())
    await settled()
    assert not idle.done()
    flush.release.set()
    await idle

    assert flush.finished == [["slow"], ["a"]]


@either_mode
async def test_cancel_fails_every_item_and_leaves_the_batcher_usable(flush, abandonable):
    batcher = Batcher(flush, abandonable=abandonable)
    futures = await submitted(batcher, "slow") + await submitted(batcher, "waiting")
    batcher.cancel()
    await batcher.idle()

    assert [type(future.exception()) for future in futures] == [ClosedError] * 2
    assert await batcher.submit("a") == "A"
    assert flush.started == [["slow"], ["a"]]


@either_mode
async def test_a_flush_outlives_the_cancel_scope_that_started_it(flush, abandonable):
    batcher = Batcher(flush, abandonable=abandonable)
    with anyio.CancelScope() as scope:
        first, other = await submitted(batcher, "slow", "a")
        scope.cancel()
        await first
    await settled()
    flush.release.set()

    assert (first.cancelled(), await other) == (True, "A")


async def test_by_default_cancelled_items_are_still_flushed(flush):
    batcher = Batcher(flush)
    for future in await submitted(batcher, "slow") + await submitted(batcher, "waiting"):
        future.cancel()
    await settled()
    flush.release.set()
    await batcher.idle()

    assert flush.finished == [["slow"], ["waiting"]]


async def test_a_hung_flush_ends_with_its_last_abandoned_item_and_an_abandoned_item_is_left_out(flush):
    batcher = Batcher(flush, abandonable=True)
    first, last = await submitted(batcher, "slow", "hung too")
    abandoned, *others = await submitted(batcher, "abandoned", "a", "b")
    abandoned.cancel()
    first.cancel()
    await settled()
    assert flush.started == [["slow", "hung too"]]
    last.cancel()

    assert await asyncio.gather(*others) == ["A", "B"]
    assert flush.finished == [["a", "b"]]


async def test_abandoning_a_waiting_item_leaves_the_flush_alone(flush):
    batcher = Batcher(flush, abandonable=True)
    flushing, waiting = await submitted(batcher, "slow") + await submitted(batcher, "waiting")
    waiting.cancel()
    await settled()
    flush.release.set()

    assert await flushing == "SLOW"
    await batcher.idle()
    assert flush.started == [["slow"]]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(batching, "time", clock)
    return clock


def test_a_window_is_due_by_the_age_of_its_first_item(clock):
    window = BatchWindow(max_age=5)
    clock.now += 60
    assert window.seconds_left is None
    window.add()
    clock.now += 2
    window.add()
    assert window.seconds_left == 3
    clock.now += 4
    assert window.seconds_left == 0


@pytest.mark.parametrize("limit", [{"max_items": 3}, {"max_bytes": 30}])
def test_a_full_window_is_due_at_once_and_starts_afresh_when_reset(clock, limit):
    window = BatchWindow(max_age=5, **limit)
    for _ in range(2):
        seconds = []
        for _ in range(4):
            window.add(10)
            seconds.append(window.seconds_left)
        assert seconds == [5, 5, 0, 0]
        window.reset()
        assert window.seconds_left is None
