"""An event loop in a thread of its own, and calls into it from other threads."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError, Future, wait
from contextvars import Context
from typing import Any, TypeVar

from evalsinks import logs
from evalsinks.runtime.executor import DaemonExecutor as Threads

T = TypeVar("T")


class Portal:
    """Not anyio's, whose clean-up would wait in a forked child for a thread that is not there."""

    def __init__(self, open: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self.pid = os.getpid()
        self._submitting = threading.RLock()
        self._calls: set[Future[Any]] = set()
        self._stopped = False
        (ours := Context()).run(logs.delivering.set, True)  # A new loop logs, and that must not become an event.
        self._loop = ours.run(asyncio.SelectorEventLoop)
        self._loop.set_default_executor(Threads(8))  # Name look-ups must still work while the interpreter exits.
        self._thread = threading.Thread(target=self._loop.run_forever, name="evalsinks router", daemon=True)
        self._thread.start()
        self.opening = asyncio.run_coroutine_threadsafe(open(), self._loop)

    @property
    def is_alive(self) -> bool:
        return self.pid == os.getpid() and not self._stopped

    def call(self, start: Callable[[], Awaitable[T]], once_closed: Callable[[], T] | None = None) -> T:
        async def awaited() -> T:
            return await start()

        future = None
        if self.is_alive:  # In a forked child, the lock may have been copied while it was held.
            with self._submitting:
                if not self._stopped:
                    future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
                    self._calls.add(future)
        try:
            if future:
                return future.result()
        except CancelledError:
            pass
        finally:
            if future:
                future.cancel()  # After Ctrl-C, or a task's time limit.
                self._calls.discard(future)
        if once_closed is None:
            raise RuntimeError("the router is closed, or this object belongs to the process before a fork")
        return once_closed()

    def read(self, get: Callable[[], T]) -> T:
        """Read the loop's state on its own thread, for as long as there is one."""
        return self.call(lambda: _call_soon(get), get)

    def stop(self) -> None:
        if not self.is_alive:
            return
        with self._submitting:
            was_stopped, self._stopped = self._stopped, True
        if was_stopped:
            return
        for unanswered in wait(self._calls.copy(), timeout=1).not_done:
            unanswered.cancel()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(timeout=1)
        if not self._thread.is_alive():
            self._loop.close()


async def _call_soon(get: Callable[[], T]) -> T:
    return get()
