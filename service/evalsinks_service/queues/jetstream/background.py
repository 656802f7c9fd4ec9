"""Loops that run for as long as a block does."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

import anyio


@asynccontextmanager
async def in_background(*loops: Callable[[], Coroutine[object, object, None]]) -> AsyncIterator[None]:
    """Run them in a task group, and cancel them after the block. The block's exception is not wrapped in a group."""
    failure = None
    async with anyio.create_task_group() as group:
        for loop in loops:
            group.start_soon(loop)
        try:
            yield
        except Exception as error:
            failure = error
        group.cancel_scope.cancel()
    if failure:
        raise failure
