"""The asynchronous router."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypedDict, Unpack

from msgspec.structs import replace

from evalsinks.api import wiring
from evalsinks.api.dashboards import Dashboards, Sealable, maker_of
from evalsinks.api.pipeline import Pipeline
from evalsinks.api.run_blocks import RunBlock, status_after
from evalsinks.api.settings import Settings
from evalsinks.delivery.abilities import takes
from evalsinks.delivery.events.stream import EventStream
from evalsinks.delivery.outcomes import Delivery, SinkStats
from evalsinks.delivery.runs.run import Run
from evalsinks.delivery.runs.shared import Finished
from evalsinks.redaction import runs as sealing
from evalsinks.redaction.events.sealing import seal_lines
from evalsinks.redaction.redactor import Redactor
from evalsinks.report import times
from evalsinks.report.model import Report
from evalsinks.report.runs import EndStatus, RunStatus, checked_end_status
from evalsinks.runtime.executor import DaemonExecutor as Threads
from evalsinks.state import SettingsError, StrPath

_SAMPLES_SEALED_INLINE = 64  # Below this, a trip to a thread costs more than the work.


class Limits(TypedDict, total=False):
    drain_timeout: float
    attempt_timeout: float
    concurrency: int
    max_outbox_bytes: int
    memory_wait: float


class RouterOptions(Limits, total=False):
    state_dir: StrPath | None
    redactor: Redactor | None
    durable_only: bool
    dashboard: Dashboards
    settings: Settings | None


class EventsAccepted(NamedTuple):
    events: int
    durable: bool


class Router:
    """Takes results once and gets them to every sink. Use it as `async with Router([...]) as router`.

    `sinks` are URLs, folders and `Sink` objects; the default is `EVALSINKS_TO`, or else `./reports`. With
    `durable_only`, what cannot be made durable raises `OutboxFullError` instead of being delivered from memory.
    The limits, in seconds and bytes, are `drain_timeout=10`, `attempt_timeout=30`, `concurrency=32` for each sink,
    `max_outbox_bytes` of 8 GiB, and `memory_wait=10`. `dashboard` names analytic reports to run on each completed run.
    Whatever is not given comes from `settings`, by default the file that `EVALSINKS_CONFIG` names.
    """

    def __init__(
        self,
        sinks: wiring.Sinks | None = None,
        *,
        state_dir: StrPath | None = None,
        redactor: Redactor | None = None,
        durable_only: bool = False,
        dashboard: Dashboards = None,
        settings: Settings | None = None,
        **limits: Unpack[Limits],
    ) -> None:
        self.settings = settings = settings or Settings.load()
        self.sinks = wiring.resolve_sinks(settings.sinks() if sinks is None else sinks)
        self.state_dir = settings.state_folder(state_dir)
        self.redactor = (redactor or settings.redactor(self.state_dir)).with_state_dir(self.state_dir)
        self._policy = replace(settings.delivery, **limits)
        self._durable_only = durable_only
        self._make_dashboard = maker_of(settings.dashboard if dashboard is None else dashboard)
        self._threads = Threads(1)
        self._engine: Pipeline | None = None
        self._events = EventStream(self.redactor, partial(wiring.group_of, self.sinks, self.redactor, self.state_dir))

    async def __aenter__(self) -> Self:
        if self._engine is not None:
            raise RuntimeError("a router opens once; make another")
        group = await self._threads.run(wiring.group_of, self.sinks, self.redactor, self.state_dir)
        await self._threads.run(group.recall_stamp)
        outbox = wiring.make_outbox(self.sinks, group, self.redactor, self._policy, self.state_dir)
        self._engine = Pipeline(
            self.sinks, outbox, self.redactor, self._events, self._make_dashboard, durable_only=self._durable_only
        )
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.aclose(hurried=status_after(error) == "cancelled")

    if not TYPE_CHECKING:  # Or a type checker would allow the mistake.

        def __enter__(self, *_: object) -> NoReturn:
            raise TypeError("use `async with Router(...)`, or `with BlockingRouter(...)` where there is no `await`")

        __exit__ = __enter__

    async def aclose(self, *, hurried: bool = False) -> None:
        """Deliver while any sink makes progress; if `hurried`, for two seconds at most. The rest is kept."""
        if self._engine:
            await self._engine.close(hurried=hurried)

    def _open(self) -> Pipeline:
        if self._engine is None or not self._engine.is_open:
            raise RuntimeError("the router is not open; use it inside `async with`")
        return self._engine

    async def write_report(self, report: Report, *, status: EndStatus = "completed") -> Delivery:
        """Return once the redacted report is durable; delivery goes on behind. An invalid one raises `ReportError`.

        If its run ended early, say how in `status`, so that readers and the gate do not take it for complete.
        """
        checked_end_status(status)
        with self._open().holding_open() as outbox:
            is_small = len(getattr(report, "samples", ())) <= _SAMPLES_SEALED_INLINE and not self.redactor.has_detectors
            payload = self.redactor.seal(report) if is_small else await self._threads.run(self.redactor.seal, report)
            delivery = outbox.new_delivery()
            first = []
            if status != "completed":  # The status goes first, so the report is never seen without it.
                manifest = await self._threads.run(sealing.seal_status, payload, status)
                first.append(await outbox.accept(manifest, delivery, durable_only=self._durable_only))
            await outbox.accept(payload, delivery, after=first, durable_only=self._durable_only)
        return delivery

    async def write_dashboard(self, dashboard: Sealable, id: str) -> Delivery:
        """Send a dashboard of `evalsinks.analytics` to the stores, as `dashboards/<id>.html`."""
        with self._open().holding_open() as outbox:
            if not any(takes(sink, "dashboard") for sink in self.sinks):
                raise SettingsError("none of these sinks takes dashboards; add a folder or a bucket")
            payload = await self._threads.run(dashboard.seal, id, self.redactor)
            delivery = outbox.new_delivery(payload.kind)
            await outbox.accept(payload, delivery, durable_only=self._durable_only)
        return delivery

    def emit(self, event: Mapping[str, Any]) -> None:
        """Send a structured event. Any thread may call this, and it never raises.

        It is no acknowledgement: the event is durable within 200 ms. A caller that outruns the disk is made to wait.
        """
        self._events.emit(event)

    async def flush(self, timeout: float | None = None) -> bool:
        """Wait until the events emitted so far are durable. False if time ran out, or some exist in memory only."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await asyncio.wrap_future(self._events.flush())
                if self._engine is None:
                    return not self._events.writer.in_memory
                return await asyncio.shield(self._engine.event_keeper.send_from_memory())
        return False

    async def write_events(self, lines: bytes) -> EventsAccepted:
        """Seal and store JSON Lines from another process: event/v1, or plain objects as `emit` takes them.

        Returns once they are durable. One bad line raises `ReportError`, and none is accepted.
        """
        with self._open().holding_open():
            sealed = await self._threads.run(seal_lines, self.redactor, lines)
            if not sealed:
                return EventsAccepted(0, True)
            durable = await asyncio.wrap_future(self._events.store(sealed, durable_only=self._durable_only))
        return EventsAccepted(sealed.count(b"\n"), durable)

    def run(
        self,
        id: str | None = None,
        *,
        suite: str,
        target: str,
        started_at: datetime | str | None = None,
        publish_partial: bool = True,
    ) -> AbstractAsyncContextManager[Run]:
        """Own a live run. An unfinished run with this id is resumed. Leaving the block writes the report.

        If the block raises or is cancelled, the partial report is written unless `publish_partial` is false, and the
        exception goes on unchanged.
        """
        return self._run_block(id, suite, target, started_at, is_owner=True, publish_partial=publish_partial)

    def join(self, id: str, *, suite: str, target: str) -> AbstractAsyncContextManager[Run]:
        """Add samples to a run that many workers share. This writes batches; its owner or `finish_run`, the report."""
        return self._run_block(id, suite, target, None, is_owner=False, publish_partial=False)

    def _run_block(
        self,
        id: str | None,
        suite: str,
        target: str,
        start: datetime | str | None,
        *,
        is_owner: bool,
        publish_partial: bool,
    ) -> RunBlock:
        async def open() -> Run:
            self._open()
            started_at = times.as_text(start or datetime.now(UTC))
            head = await self._threads.run(sealing.seal_head, self.redactor, id, suite, target, started_at)
            return await self._open().runs.open(head, is_owner=is_owner, publish_partial=publish_partial)

        def end(run: Run, status: RunStatus) -> asyncio.Task[None]:
            assert self._engine
            return self._engine.end_run(run, status, is_owner=is_owner)

        return RunBlock(open, end)

    async def finish_run(
        self, id: str, *, source: wiring.SinkOrUrl | None = None, expected: int | None = None
    ) -> Finished:
        """Assemble a shared run from the batches in `source`, by default the first sink that can be read back.

        The report and `run.json` go to this router's sinks. Raises `IncompleteRunError` while there are fewer than
        `expected` samples, and `SinkError` if the source cannot be read.
        """
        return await self._open().shared_runs.finish(id, source, expected)

    async def retry_dead(self, sinks: Collection[str] | None = None) -> int:
        """Send the dead letters of the named sinks, or of all, again. Returns how many."""
        outbox = self._open().outbox
        return await outbox.holdings.revive([lane.name for lane in outbox.lanes] if sinks is None else sinks)

    def stats(self) -> dict[str, SinkStats]:
        """Each sink's figures, by name. They can still be read after closing."""
        return self._engine.outbox.stats() if self._engine else {}
