"""Dashboards of completed runs, made behind the run: nothing here can delay it, raise into it or change its status."""

import asyncio
import pkgutil
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from evalsinks import logs
from evalsinks.delivery.outbox.outbox import Outbox
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.redactor import Redactor
from evalsinks.report import codec, runs
from evalsinks.report.model import Report
from evalsinks.runtime.executor import DaemonExecutor as Threads
from evalsinks.state import SettingsError

TIME_LIMIT = 300.0
_MAX_HELD_BYTES = 1 << 30


class Sealable(Protocol):
    """What `evalsinks.analytics.make_dashboard` returns."""

    def seal(self, id: str, redactor: Redactor) -> Payload: ...


Maker = Callable[[Sequence[Report], Redactor], Sealable]
"""Given a run's report, or its parts. It may block."""
Dashboards = str | Sequence[str] | Maker | None


def maker_of(given: Dashboards) -> Maker | None:
    """Names are loaded now, so that a mistake shows before the run and not after it."""
    if callable(given):
        return given
    if not given:
        return None
    try:
        by_name = pkgutil.resolve_name("evalsinks.analytics.automatic:maker")
    except ImportError as error:
        raise SettingsError(str(error)) from None
    made: Maker = by_name([given] if isinstance(given, str) else given)
    return made


class DashboardQueue:
    """Watches the outbox, and sends a dashboard after each finished report and completed run."""

    def __init__(self, make: Maker, redactor: Redactor, outbox: Outbox) -> None:
        self._make, self._redactor, self._outbox = make, redactor, outbox
        outbox.on_accepted = self._notice
        self._unclaimed: dict[str, bytes] = {}
        self._waiting: deque[list[bytes]] = deque()
        self._waiting_bytes = 0
        self._worker: asyncio.Task[None] | None = None

    def _notice(self, payload: Payload) -> None:
        if payload.kind == "report" and not payload.streamed:
            self._queue([payload.body])
        elif payload.kind == "report":  # Its run's status comes after it.
            self._unclaimed[payload.digest] = payload.body
            while sum(map(len, self._unclaimed.values())) > _MAX_HELD_BYTES:
                del self._unclaimed[next(iter(self._unclaimed))]
        elif payload.kind == "run":
            manifest = runs.decode_manifest(payload.body)
            digests = [part.digest for part in manifest.parts] or [manifest.report]
            bodies = [self._unclaimed.pop(digest, b"") for digest in digests]
            if manifest.status == "completed":
                self._queue(bodies)

    def _queue(self, bodies: list[bytes]) -> None:
        size = sum(map(len, bodies))
        if not all(bodies) or self._waiting_bytes + size > _MAX_HELD_BYTES:
            logs.warn("a dashboard was skipped to save memory; make it with `evalsinks report run`")
            return
        self._waiting.append(bodies)
        self._waiting_bytes += size
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._waiting:
            bodies = self._waiting.popleft()
            self._waiting_bytes -= sum(map(len, bodies))
            try:
                # A thread of its own, so that one that hangs holds up no other.
                payload = await asyncio.wait_for(Threads(1).run(self._sealed, bodies), TIME_LIMIT)
                await self._outbox.accept(payload, self._outbox.new_delivery(payload.kind))
            except Exception as error:
                logs.warn(
                    "a run's dashboard could not be made; `evalsinks report run` says why", error=type(error).__name__
                )

    def _sealed(self, bodies: Sequence[bytes]) -> Payload:
        reports = list(map(codec.decode, bodies))
        try:
            return self._make(reports, self._redactor).seal(reports[0].id, self._redactor)
        except (SystemExit, KeyboardInterrupt, asyncio.CancelledError):
            # Raised in a task, these would stop the run's loop or this queue. No signal reaches this thread.
            raise RuntimeError("the dashboard's code tried to exit") from None

    async def finish(self) -> None:
        """Wait for the dashboards that are due."""
        if self._worker:
            await asyncio.wait([self._worker])

    def abandon(self) -> None:
        if self._worker and self._worker.cancel():
            logs.warn("the router closed before a run's dashboard was made; make it with `evalsinks report run`")
