"""Many callers share one trip to the disk."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class GroupCommit(Generic[Item, Result]):
    """Hands `commit` all that has gathered since its last call. It returns a result or an exception for each item."""

    def __init__(self, commit: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]]) -> None:
        self._commit = commit
        self._items: list[Item] = []
        self._futures: list[asyncio.Future[Result]] = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        """Cancelling the future stops the wait, not the commit."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Result] = loop.create_future()
        self._items.append(item)
        self._futures.append(future)
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._run())
        return future

    async def idle(self) -> None:
        while self._task and not self._task.done():
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while self._items:
            items, futures, self._items, self._futures = self._items, self._futures, [], []
            try:
                results = await self._commit(items)
            except Exception as error:
                results = [error] * len(items)
            except BaseException:
                for future in futures + self._futures:
                    future.cancel()
                raise
            for future, result in zip(futures, results, strict=True):
                if future.done():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
