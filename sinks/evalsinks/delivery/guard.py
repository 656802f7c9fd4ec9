"""A sink behind a guard: whatever it raises, and however long it hangs, comes back as data in bounded time."""

import asyncio
import dis
import os
import signal
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import cache
from typing import NamedTuple

from evalsinks import logs
from evalsinks.delivery.outcomes import Failure
from evalsinks.delivery.settings import DeliverySettings, requested_pause
from evalsinks.delivery.sink import Hint, Sink, SinkError, takes
from evalsinks.redaction.payload import Payload

_MAX_ABANDONED = 64
_CLOSE_SECONDS = 2.0
_TIMED_OUT = Failure("timeout", "The destination did not answer in time. Check that it is up and within reach.")
_UNREACHABLE = Failure("unavailable", "The sink met a network or system error.")
_INTERNAL = Failure("internal", "The sink raised something other than SinkError, which is a fault in its code.")


class Attempt(NamedTuple):
    failure: Failure | None = None
    notes: tuple[str, ...] = ()
    retry_after: float = 0.0

    @property
    def is_final(self) -> bool:
        return self.failure is None or self.failure.kind in ("rejected", "damaged")


def _failed(error: BaseException) -> Attempt:
    if not isinstance(error, SinkError) or not hasattr(error, "kind"):
        timed_out, unreachable = isinstance(error, TimeoutError), isinstance(error, OSError)
        if not unreachable and isinstance(error, Exception):
            frames = traceback.walk_tb(error.__traceback__)
            places = tuple(f"{os.path.basename(frame.f_code.co_filename)}:{line}" for frame, line in frames)
            _report_fault(type(error).__name__, places[-3:])  # Once for each place, and without the text.
        return Attempt(_TIMED_OUT if timed_out else _UNREACHABLE if unreachable else _INTERNAL)
    hint = str(error.hint.value) if isinstance(error.hint, Hint) else ""
    rejected = error.rejected if type(error.rejected) is int else 0
    return Attempt(Failure(error.kind, hint, rejected), (), requested_pause(error.retry_after))


def _is_from_a_signal(error: BaseException) -> bool:
    """A signal's handler runs inside whatever code is running, a sink's too, and its wish to stop is the program's."""
    steps, step = [], error.__traceback__
    while step:
        steps.append(step)
        step = step.tb_next
    handlers = [getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals())]
    if {getattr(handler, "__code__", None) for handler in handlers} & {step.tb_frame.f_code for step in steps}:
        return True
    # Python's own handler of Ctrl-C has no frame, and raises where there is no `raise`.
    instruction = dis.opname[steps[-1].tb_frame.f_code.co_code[steps[-1].tb_lasti]]
    return isinstance(error, KeyboardInterrupt) and instruction != "RAISE_VARARGS"


@cache
def _report_fault(error: str, frames: tuple[str, ...]) -> None:
    logs.warn("a sink has a fault; its `write` must be async and raise only SinkError", error=error, at=frames)


async def _guarded(call: Callable[[], Awaitable[object]]) -> Attempt:
    logs.delivering.set(True)  # For this task alone.
    try:
        hints = await call()
    except BaseException as error:  # SystemExit would stop the loop. This task is ours, so its cancellation is too.
        if isinstance(error, SystemExit | KeyboardInterrupt) and _is_from_a_signal(error):
            raise
        return _failed(error)
    given = hints if isinstance(hints, list | tuple) else ()
    return Attempt(None, tuple(str(hint.value) for hint in given if isinstance(hint, Hint)))


class GuardedSink:
    """Opens the sink when first needed, and again if that failed."""

    def __init__(self, sink: Sink, name: str, policy: DeliverySettings) -> None:
        self.sink = sink
        self.name = name
        self._policy = policy
        self._is_open = not isinstance(sink, AbstractAsyncContextManager)
        self._opening: asyncio.Task[Attempt] | None = None
        self._host: asyncio.Task[Attempt] | None = None
        self._closing = asyncio.Event()
        self._abandoned: set[asyncio.Task[Attempt]] = set()

    async def write(self, payload: Payload) -> Attempt:
        if not takes(self.sink, payload.kind):
            return Attempt()
        return await self._attempt(lambda: self.sink.write(payload), self._policy.time_limit(len(payload.body)))

    async def check(self) -> Attempt:
        """Open the sink, and run its own check if it has one."""
        check = getattr(self.sink, "check", None)
        return await self._attempt(check or (lambda: asyncio.sleep(0)), self._policy.attempt_timeout)

    async def _attempt(self, call: Callable[[], Awaitable[object]], seconds: float) -> Attempt:
        if len(self._abandoned) >= _MAX_ABANDONED:
            return Attempt(_TIMED_OUT)
        if not self._is_open and (opening := await asyncio.shield(self.open())).failure:
            return opening
        # A task of its own, which can be left behind if the sink ignores cancellation.
        task = asyncio.create_task(_guarded(call))
        return await self._within(seconds, task, task)

    async def _within(self, seconds: float, result: asyncio.Future[Attempt], task: asyncio.Task[Attempt]) -> Attempt:
        try:
            await asyncio.wait([result], timeout=seconds)
        finally:
            if not result.done():
                task.cancel()
                self._abandoned.add(task)
                task.add_done_callback(self._abandoned.discard)
        return result.result() if result.done() and not result.cancelled() else Attempt(_TIMED_OUT)

    def open(self) -> asyncio.Task[Attempt]:
        """Start opening the sink, unless that is under way."""
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._open())
        return self._opening

    async def _open(self) -> Attempt:
        if self._is_open or not isinstance(self.sink, AbstractAsyncContextManager):
            return Attempt()
        opened: asyncio.Future[Attempt] = asyncio.get_running_loop().create_future()
        host = asyncio.create_task(self._hold_open(self.sink, opened))
        attempt = await self._within(self._policy.attempt_timeout, opened, host)
        if attempt.failure is None:
            self._is_open, self._host = True, host
        return attempt

    async def _hold_open(self, sink: AbstractAsyncContextManager[object], opened: asyncio.Future[Attempt]) -> Attempt:
        # One task enters and leaves, as a sink that holds a task group or a cancel scope needs.
        opened.set_result(attempt := await _guarded(sink.__aenter__))
        if attempt.failure:
            return attempt
        await _guarded(self._closing.wait)
        self._is_open = False
        return await _guarded(lambda: sink.__aexit__(None, None, None))

    async def close(self) -> None:
        if self._opening:
            # Cutting an opening short could strand what it has half made.
            await self._within(_CLOSE_SECONDS, self._opening, self._opening)
        self._closing.set()
        if self._host and (failure := (await self._within(_CLOSE_SECONDS, self._host, self._host)).failure):
            logs.warn("a sink did not close cleanly", sink=self.name, error=failure.kind)
