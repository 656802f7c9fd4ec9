"""The same router for code without `await`: it runs on an event loop in a thread of its own."""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from contextvars import Context
from datetime import datetime
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar, Unpack

from evalsinks import logs
from evalsinks.api import wiring
from evalsinks.api.dashboards import Sealable
from evalsinks.api.router import EventsAccepted, Router, RouterOptions
from evalsinks.delivery.locks import keep_for_ever
from evalsinks.delivery.outcomes import Delivery, Receipt, SinkStats
from evalsinks.delivery.run import Run
from evalsinks.delivery.threads import Threads
from evalsinks.report.model import Report, Sample
from evalsinks.report.runs import EndStatus, RunManifest, RunStatus

T = TypeVar("T")


class _Portal:
    """Not anyio's, whose clean-up would wait in a forked child for a thread that is not there."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._submitting = threading.RLock()
        self._calls: set[Future[Any]] = set()
        self._stopped = False
        (ours := Context()).run(logs.delivering.set, True)  # A new loop logs, and that must not become an event.
        self._loop = ours.run(asyncio.SelectorEventLoop)
        self._loop.set_default_executor(Threads(8))  # Name look-ups must still work while the interpreter exits.
        self._thread = threading.Thread(target=self._loop.run_forever, name="evalsinks router", daemon=True)
        self._thread.start()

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
        with self._submitting:
            self._stopped = True
        for unanswered in wait(self._calls.copy(), timeout=1).not_done:
            unanswered.cancel()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(timeout=1)
        if not self._thread.is_alive():
            self._loop.close()


async def _call_soon(get: Callable[[], T]) -> T:
    return get()


class BlockingDelivery:
    def __init__(self, portal: _Portal, delivery: Delivery) -> None:
        self._portal, self._delivery = portal, delivery

    @property
    def receipt(self) -> Receipt:
        return self._portal.read(lambda: self._delivery.receipt)

    def wait(self, timeout: float | None = None) -> Receipt:
        return self._portal.call(lambda: self._delivery.wait(timeout), lambda: self._delivery.receipt)


class BlockingFinished(NamedTuple):
    manifest: RunManifest
    conflicts: Sequence[tuple[str, int]]
    delivery: BlockingDelivery


class BlockingRun:
    """`Run`, without `await`. Safe to use from many threads."""

    def __init__(self, portal: _Portal, run: Run) -> None:
        self._portal, self._run = portal, run
        self.id = run.id
        self.delivery = BlockingDelivery(portal, run.delivery)

    @property
    def status(self) -> RunStatus:
        return self._run.status

    @property
    def conflicts(self) -> Sequence[tuple[str, int]]:
        return self._run.conflicts

    def add(self, sample: Sample) -> None:
        self._portal.call(lambda: self._run.add(sample))

    def add_many(self, samples: Iterable[Sample]) -> None:
        given = tuple(samples)  # A generator may run the eval itself, which must not happen on the loop.
        self._portal.call(lambda: self._run.add_many(given))

    def has(self, scenario_id: str, trial_index: int = 0) -> bool:
        return self._portal.call(lambda: _call_soon(lambda: self._run.has(scenario_id, trial_index)))


class BlockingRouter:
    """`Router`, without `await`, for workers, scripts and notebooks. Safe to use from many threads.

    It starts when first used, starts afresh in a forked child, and closes at exit if it is still open.
    """

    def __init__(self, sinks: wiring.Sinks = None, **options: Unpack[RouterOptions]) -> None:
        self._router = Router(sinks, **options)
        self.sinks, self.redactor = self._router.sinks, self._router.redactor
        self._options: RouterOptions = {**options, "state_dir": self._router.state_dir, "redactor": self.redactor}
        self._portal: _Portal | None = None
        self._closed = False
        self._events = self._router._events
        self._starter = 0  # The process that has begun to start it.

    def _started(self) -> _Portal:
        if self._portal is not None and self._portal.is_alive and not self._closed:
            return self._portal
        with _starting:
            if self._closed:
                raise RuntimeError("the router is closed")
            if self._portal is None or not self._portal.is_alive:
                self._starter = os.getpid()
                if self._portal is not None:
                    self._router = Router(self.sinks, **self._options)
                    self._router._events = self._events
                portal = _Portal()
                portal.call(self._router.__aenter__)
                self._portal = portal
                _open.add(self)
            return self._portal

    def __enter__(self) -> Self:
        self._started()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(hurried=error is not None and not isinstance(error, Exception))

    def close(self, *, hurried: bool = False) -> None:
        with _starting:
            portal, was_closed, self._closed = self._portal, self._closed, True
            _open.discard(self)
        if portal and portal.is_alive and not was_closed:
            try:
                portal.call(lambda: self._router.aclose(hurried=hurried))
            except KeyboardInterrupt:
                portal.call(self._router.aclose)  # Its drain has been cancelled, so this only lets go of things.
                raise
            finally:
                portal.stop()
        elif not was_closed:
            self._events.close().result()

    def write_report(self, report: Report, *, status: EndStatus = "completed") -> BlockingDelivery:
        portal = self._started()
        return BlockingDelivery(portal, portal.call(lambda: self._router.write_report(report, status=status)))

    def write_dashboard(self, dashboard: Sealable, id: str) -> BlockingDelivery:
        portal = self._started()
        return BlockingDelivery(portal, portal.call(lambda: self._router.write_dashboard(dashboard, id)))

    def emit(self, event: Mapping[str, Any]) -> None:
        self._events.emit(event)
        if self._starter != os.getpid() and not self._events.is_relayed:
            self._starter = os.getpid()  # Starting logs, and a handler may emit that.
            with suppress(RuntimeError):  # It is closed, or the interpreter is exiting.
                self._started()

    def flush(self, timeout: float | None = None) -> bool:
        if wait([self._events.flush()], timeout).not_done:
            return False
        if self._closed or not self._events.writer.has_used_memory:
            return not self._events.writer.has_used_memory
        return self._started().call(lambda: self._router.flush(timeout))

    def write_events(self, lines: bytes) -> EventsAccepted:
        return self._started().call(lambda: self._router.write_events(lines))

    def run(
        self,
        id: str | None = None,
        *,
        suite: str,
        target: str,
        started_at: datetime | str | None = None,
        publish_partial: bool = True,
    ) -> AbstractContextManager[BlockingRun]:
        portal = self._started()
        block = self._router.run(id, suite=suite, target=target, started_at=started_at, publish_partial=publish_partial)
        return _RunBlock(portal, block)

    def join(self, id: str, *, suite: str, target: str) -> AbstractContextManager[BlockingRun]:
        return _RunBlock(self._started(), self._router.join(id, suite=suite, target=target))

    def finish_run(
        self, id: str, *, source: wiring.SinkOrUrl | None = None, expected: int | None = None
    ) -> BlockingFinished:
        portal = self._started()
        manifest, conflicts, delivery = portal.call(
            lambda: self._router.finish_run(id, source=source, expected=expected)
        )
        return BlockingFinished(manifest, conflicts, BlockingDelivery(portal, delivery))

    def retry_dead(self, sinks: Collection[str] | None = None) -> int:
        return self._started().call(lambda: self._router.retry_dead(sinks))

    def stats(self) -> dict[str, SinkStats]:
        return self._router.stats() if self._closed else self._started().read(self._router.stats)


class _RunBlock(AbstractContextManager[BlockingRun]):
    def __init__(self, portal: _Portal, block: AbstractAsyncContextManager[Run]) -> None:
        self._portal, self._block = portal, block

    def __enter__(self) -> BlockingRun:
        return BlockingRun(self._portal, self._portal.call(self._block.__aenter__))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._portal.is_alive:  # A forked child that leaves the block must not end its parent's run.
            self._portal.call(lambda: self._block.__aexit__(kind, error, traceback))


_open: set[BlockingRouter] = set()
_starting = threading.RLock()


@atexit.register
def _close_all() -> None:
    for router in list(_open):
        router.close(hurried=isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))


def _forget_parents() -> None:
    """Freeing the parent's loop would unregister its sockets from a selector that both processes share."""
    global _starting  # noqa: PLW0603
    _starting = threading.RLock()
    while _open:
        router = _open.pop()
        keep_for_ever((router._portal, router._router))


os.register_at_fork(after_in_child=_forget_parents)
