"""Blocking work, off the event loop."""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import ParamSpec, TypeVar

import anyio

from evalsinks.runtime.executor import DaemonExecutor
from evalsinks.runtime.tasks import own_context

P = ParamSpec("P")
T = TypeVar("T")

# Not anyio's threads: in its older releases they hold up the exit, and an abandoned call frees its limiter early.
_pool = DaemonExecutor(sys.maxsize)


class Threads:
    """A share of at most `limit` of the process's worker threads. With one, calls run in order.

    Each user has a share of its own, so a dead mount or a slow detector holds up neither another user nor the
    application. A cancelled caller does not wait for its call to end, but the call keeps its place until it does.
    """

    def __init__(self, limit: int = 1) -> None:
        self._limit = limit
        self._places: tuple[object, anyio.Semaphore] | None = None

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        loop, places, done = asyncio.get_running_loop(), self._current_places(), anyio.Event()

        def finish() -> None:
            places.release()
            done.set()

        def tell_loop(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finish)

        await places.acquire()
        call = _pool.submit(own_context().run, partial(function, *args, **kwargs))
        call.add_done_callback(tell_loop)
        try:
            await done.wait()
        finally:
            call.cancel()  # If it has not begun.
        return call.result()

    def _current_places(self) -> anyio.Semaphore:
        """Places that another loop, or the process before a fork, has taken would never come back."""
        user = os.getpid(), asyncio.get_running_loop()
        if self._places is None or self._places[0] != user:
            self._places = user, anyio.Semaphore(self._limit, fast_acquire=True)
        return self._places[1]
