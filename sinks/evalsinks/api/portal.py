"""An event loop in a thread of its own, and calls into it from other threads."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import TypeVar

from anyio.from_thread import BlockingPortal

from evalsinks.runtime import exits
from evalsinks.runtime.forks import abandon_in_children
from evalsinks.runtime.loops import run_loop

T = TypeVar("T")

_CLOSED = "the router is closed, or this object belongs to the process before a fork"


class Portal:
    """anyio's portal on a daemon thread, which first awaits `open`. Making one does not wait for that.

    `start_blocking_portal` is not used, since in a forked child its clean-up would wait for a thread that is gone.
    """

    def __init__(self, open: Callable[[], Awaitable[object]]) -> None:
        self.opening: Future[None] = Future()
        self._pid, self._is_stopped = os.getpid(), False
        self._submitting = threading.RLock()
        self._open = open
        self._thread = threading.Thread(target=self._run, name="evalsinks router", daemon=True)
        abandon_in_children(self)
        self._thread.start()

    def _run(self) -> None:
        try:
            run_loop(self._serve)
        except Exception as error:
            if not self.opening.done():
                self.opening.set_exception(error)

    async def _serve(self) -> None:
        self._loop = asyncio.get_running_loop()
        async with BlockingPortal() as self._portal:
            try:
                await self._open()
            except Exception as error:
                self._is_stopped = True
                self.opening.set_exception(error)
                return
            self.opening.set_result(None)
            await self._portal.sleep_until_stopped()

    @property
    def is_alive(self) -> bool:
        return self._pid == os.getpid() and not self._is_stopped

    def _submit(self, start: Callable[[], Future[T]], once_closed: Callable[[], T] | None) -> T:
        future = None
        if self.is_alive:  # In a forked child, the lock may have been copied while it was held.
            with self._submitting:
                future = None if self._is_stopped else start()
        if future:
            try:
                with suppress(CancelledError):
                    return future.result()
            finally:
                future.cancel()  # After Ctrl-C, or a task's time limit.
                exits.wait_if_terminating()
        if once_closed is None:
            raise RuntimeError(_CLOSED)
        return once_closed()

    def call(self, function: Callable[[], Awaitable[T]], once_closed: Callable[[], T] | None = None) -> T:
        return self._submit(lambda: self._portal.start_task_soon(function), once_closed)

    def read(self, get: Callable[[], T]) -> T:
        """Read the loop's state on its own thread, for as long as there is one."""
        return self._submit(lambda: self._on_loop(lambda result: result.set_result(get())), get)

    def wait_for(self, start: Callable[[], asyncio.Future[T]]) -> T:
        """For work that a task of the router's will do. With no task of its own, this costs a third of `call`."""

        def begin(result: Future[T]) -> None:
            def copy(done: asyncio.Future[T]) -> None:
                result.set_exception(error) if (error := done.exception()) else result.set_result(done.result())

            start().add_done_callback(copy)

        return self._submit(lambda: self._on_loop(begin), None)

    def _on_loop(self, begin: Callable[[Future[T]], None]) -> Future[T]:
        def run() -> None:
            try:
                begin(result)
            except Exception as error:
                result.set_exception(error)

        result: Future[T] = Future()
        result.set_running_or_notify_cancel()
        self._loop.call_soon_threadsafe(run)
        return result

    def stop(self) -> None:
        """Once it has opened, and the router has closed."""
        if self.is_alive:
            with self._submitting:
                if not self._is_stopped:
                    self._is_stopped = True
                    self._portal.start_task_soon(self._portal.stop, True)
            self._thread.join(timeout=1)
