"""Blocking work, on anyio's worker threads."""

import asyncio
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import anyio
import anyio.to_thread

from evalsinks.runtime import logs
from evalsinks.runtime.forks import fork_gate

P = ParamSpec("P")
T = TypeVar("T")


class Threads:
    """A share of at most `limit` of the process's worker threads. With one, calls run in order.

    Each user has a share of its own, so a dead mount or a slow detector holds up neither another user nor the
    application, whose default limiter is never touched. A cancelled caller does not wait for its call to end.
    """

    def __init__(self, limit: int = 1) -> None:
        self._limit = limit
        self._limiter: tuple[object, anyio.CapacityLimiter] | None = None

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        has_started = False

        def call() -> T:
            nonlocal has_started
            has_started = True
            logs.delivering.set(True)  # For this call alone.
            with fork_gate.briefly():
                return function(*args, **kwargs)

        try:
            return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._current_limiter())
        except RuntimeError:
            if has_started:
                raise
        return function(*args, **kwargs)  # Python 3.12 starts no thread during exit, when a last flush happens.

    def _current_limiter(self) -> anyio.CapacityLimiter:
        """Tokens that another loop, or the process before a fork, has borrowed would never come back."""
        user = os.getpid(), asyncio.get_running_loop()
        if self._limiter is None or self._limiter[0] != user:
            self._limiter = user, anyio.CapacityLimiter(self._limit)
        return self._limiter[1]
