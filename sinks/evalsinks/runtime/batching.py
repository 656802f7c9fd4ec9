"""Gathering work, so that many items share one commit or one request."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from evalsinks.runtime.tasks import ClosedError, own_context

Item = TypeVar("Item")
Result = TypeVar("Result")


class BatchWindow:
    """Says when what has gathered is due: at a number of items, a size or an age. It does no waiting itself."""

    def __init__(self, *, max_age: float, max_items: float = math.inf, max_bytes: float = math.inf) -> None:
        self._max_age, self._max_items, self._max_bytes = max_age, max_items, max_bytes
        self.reset()

    def reset(self) -> None:
        self._items = self._bytes = 0
        self._due_at = math.inf

    def add(self, size: int = 0) -> None:
        self._items, self._bytes = self._items + 1, self._bytes + size
        is_full = self._items >= self._max_items or self._bytes >= self._max_bytes
        self._due_at = min(self._due_at, -math.inf if is_full else time.monotonic() + self._max_age)

    @property
    def seconds_left(self) -> float | None:
        """Zero once it is due, and None while it is empty."""
        return max(0.0, self._due_at - time.monotonic()) if self._items else None


class Batcher(Generic[Item, Result]):
    """Calls `flush` with all the items that gathered during its last call. It gives each a result or an exception.

    Cancelling an item's future normally stops only the wait. Where a flush can hang and its items are retried, make
    them `abandonable`: a cancelled item is then left out, and a flush that nobody waits for any more is cancelled.
    """

    def __init__(
        self, flush: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]], *, abandonable: bool = False
    ) -> None:
        self._flush, self._abandonable = flush, abandonable
        self._waiting: dict[asyncio.Future[Result], Item] = {}
        self._flushing: dict[asyncio.Future[Result], Item] = {}
        self._task: asyncio.Task[None] | None = None
        self._context = own_context()

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[future] = item
        if self._abandonable:
            future.add_done_callback(self._withdraw)
        if self._task is None or self._task.done():
            self._start()
        return future

    async def idle(self) -> None:
        while self._task and not self._task.done():
            await asyncio.wait([self._task])

    def cancel(self) -> None:
        """Give up every item, with `ClosedError`."""
        _settle(self._waiting, [ClosedError()] * len(self._waiting))
        if self._task and self._flushing:
            self._task.cancel()

    def _withdraw(self, future: asyncio.Future[Result]) -> None:
        if future.cancelled():
            self._waiting.pop(future, None)
            if self._task and future in self._flushing and all(each.done() for each in self._flushing):
                self._task.cancel()

    def _start(self) -> None:
        self._task = asyncio.get_running_loop().create_task(self._run(), context=self._context)

    async def _run(self) -> None:
        try:
            while self._waiting:
                self._flushing, self._waiting = self._waiting, {}
                if self._abandonable:  # Those that were cancelled a moment ago have not been withdrawn yet.
                    self._flushing = {future: item for future, item in self._flushing.items() if not future.done()}
                try:
                    if self._flushing:
                        _settle(self._flushing, await self._flush(list(self._flushing.values())))
                except Exception as error:
                    _settle(self._flushing, [error] * len(self._flushing))
        finally:
            self._task = None
            if self._flushing:
                _settle(self._flushing, [ClosedError()] * len(self._flushing))
            if self._waiting:
                self._start()


def _settle(futures: dict[asyncio.Future[Result], Item], results: Sequence[Result | Exception]) -> None:
    for future, result in zip(futures, results, strict=True):
        if not future.done():
            future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
    futures.clear()
