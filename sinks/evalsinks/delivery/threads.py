"""Threads for blocking work.

The standard pool refuses work once the interpreter starts to exit, which is when a last flush happens, and it
holds up the exit for a thread that is stuck on a dead disk. These threads do neither.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 2.0


class Threads(ThreadPoolExecutor):  # asyncio takes only this class as a loop's default executor.
    """At most `limit` daemon threads, which end by themselves when idle. With one, work runs in order."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._pid = 0
        self._reset_after_fork()

    def _reset_after_fork(self) -> None:
        if self._pid != os.getpid():
            self._work: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
            self._arrived = threading.Condition(threading.Lock())
            self._alive = self._idle = 0
            self._pid = os.getpid()

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        return asyncio.wrap_future(self.submit(function, *args, **kwargs))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        self._reset_after_fork()
        future: Future[T] = Future()
        with self._arrived:
            self._work.append((future, partial(fn, *args, **kwargs)))
            self._arrived.notify()
            needed = len(self._work) > self._idle and self._alive < self._limit
            self._alive += needed
        if needed:
            try:
                threading.Thread(target=self._serve, args=[_IDLE_SECONDS], name="evalsinks", daemon=True).start()
            except RuntimeError:  # From Python 3.12, no thread starts during exit.
                self._serve(0)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Nothing to release."""

    def _serve(self, patience: float) -> None:
        while self._serve_one(patience):
            pass

    def _serve_one(self, patience: float) -> bool:
        with self._arrived:
            self._idle += 1
            self._arrived.wait_for(lambda: self._work, patience)
            self._idle -= 1
            if not self._work:
                self._alive -= 1
                return False
            future, call = self._work.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
        return True
