"""Writes that are under way together share a trip to the destination."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Sharing(Generic[Item, Result]):
    """One trip at a time, with all that gathered during the last. Nothing waits for company.

    Unlike a commit, a trip can hang, and its writes are retried. So a cancelled write is left out of the next trip,
    and a trip that nobody waits for any more is cancelled.
    """

    def __init__(self, trip: Callable[[list[Item]], Awaitable[Sequence[Result]]]) -> None:
        self._trip = trip
        self._waiting: dict[asyncio.Future[Result], Item] = {}
        self._aboard: dict[asyncio.Future[Result], Item] = {}
        self._task: asyncio.Task[None] | None = None

    async def join(self, item: Item) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[result] = item
        if self._task is None:
            self._start_next()
        try:
            return await result
        except asyncio.CancelledError:
            self._waiting.pop(result, None)
            if self._task and result in self._aboard and all(each.done() for each in self._aboard):
                self._task.cancel()
            raise

    async def idle(self) -> None:
        while self._task:
            await asyncio.wait([self._task])

    def _start_next(self, *_: object) -> None:
        self._task = asyncio.create_task(self._run()) if self._waiting else None
        if self._task:
            self._task.add_done_callback(self._start_next)

    async def _run(self) -> None:
        self._aboard, self._waiting = self._waiting, {}
        try:
            outcomes = await self._trip(list(self._aboard.values())) if self._aboard else ()
            for result, outcome in zip(self._aboard, outcomes, strict=True):
                if not result.done():
                    result.set_result(outcome)
        except Exception as error:
            for result in self._aboard:
                if not result.done():
                    result.set_exception(error)
        finally:
            while self._aboard:
                self._aboard.popitem()[0].cancel()
