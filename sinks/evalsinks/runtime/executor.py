"""A `concurrent.futures` executor on daemon threads, for aiofiles, an event loop's look-ups, and commits.

The standard pool refuses work once the interpreter starts to exit, which is when a last flush happens, and it
holds up the exit for a thread that is stuck on a dead disk. This one does neither.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import ParamSpec, TypeVar

from evalsinks.runtime.forks import fork_gate
from evalsinks.runtime.green import stop_if_forked

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 2.0


class DaemonExecutor(ThreadPoolExecutor):  # asyncio takes only this class as a loop's default executor.
    """At most `limit` daemon threads, which end by themselves when idle. With one, work runs in order."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._counting = threading.Lock()
        self._alive = self._unfinished = 0
        self._pid = os.getpid()

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """For calls on every sample's path: the hop costs a third of what it does through anyio's threads."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue(partial(_answer_loop, future, partial(function, *args, **kwargs)))
        return future

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._queue(partial(_answer_thread, future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Nothing to release."""

    def _queue(self, job: Callable[[], None]) -> None:
        if self._pid != os.getpid():  # No thread survives a fork.
            self._start_afresh()
        with self._counting:
            self._jobs.put(job)
            self._unfinished += 1
            needed = self._alive < min(self._unfinished, self._limit)
            self._alive += needed
        if needed:
            try:
                threading.Thread(target=self._serve, args=[_IDLE_SECONDS], name="evalsinks", daemon=True).start()
            except RuntimeError:  # From Python 3.12, no thread starts during exit.
                self._serve(0)

    def _serve(self, patience: float) -> None:
        pid = os.getpid()
        while True:
            try:
                job = self._jobs.get(timeout=patience)
            except Empty:
                stop_if_forked(pid)
                with self._counting:
                    if self._jobs.empty():
                        self._alive -= 1
                        return
            else:
                stop_if_forked(pid)
                fork_gate.enter(fork_gate.BRIEF_SECONDS)
                job()
                fork_gate.leave()
                del job
                with self._counting:
                    self._unfinished -= 1


def _answer_thread(future: Future[T], call: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


def _answer_loop(future: asyncio.Future[T], call: Callable[[], T]) -> None:
    if future.cancelled():
        return
    try:
        answer = partial(future.set_result, call())
    except StopIteration:  # A future cannot hold it.
        answer = partial(future.set_exception, RuntimeError("a blocking call raised StopIteration"))
    except BaseException as error:
        answer = partial(future.set_exception, error)
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(lambda: future.cancelled() or answer())
