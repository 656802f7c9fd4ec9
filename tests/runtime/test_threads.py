import asyncio
import threading

import anyio
import pytest

from evalsinks.runtime.threads import Threads


async def test_an_abandoned_call_keeps_its_place_until_it_ends():
    threads, started, may_end, done = Threads(1), threading.Event(), threading.Event(), []

    def slow():
        started.set()
        may_end.wait(10)
        done.append("abandoned")

    async with anyio.create_task_group() as group:
        group.start_soon(threads.run, slow)
        await anyio.to_thread.run_sync(started.wait)
        group.cancel_scope.cancel()
    with anyio.move_on_after(0.2):
        await threads.run(done.append, "given up while waiting")
    may_end.set()
    await threads.run(done.append, "next")
    assert done == ["abandoned", "next"]


@pytest.mark.parametrize("steps", range(8))
async def test_a_call_that_is_cancelled_at_any_step_frees_its_place(steps):
    threads = Threads(1)
    call = asyncio.ensure_future(threads.run(int))
    for _ in range(steps):
        await asyncio.sleep(0)
    call.cancel()
    with anyio.fail_after(10):
        assert await threads.run(int, "7") == 7
