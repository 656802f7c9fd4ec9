"""The asynchronous router."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, Self, TypedDict, Unpack, get_args

import anyio

from evalsinks import logs
from evalsinks.api import wiring
from evalsinks.api.dashboards import DashboardQueue, Dashboards, Sealable, maker_of
from evalsinks.delivery.events.keeper import EventKeeper
from evalsinks.delivery.events.stream import EventStream
from evalsinks.delivery.finishing import Finished, IncompleteRunError, finish_run
from evalsinks.delivery.outbox import Outbox
from evalsinks.delivery.outcomes import Delivery, SinkStats
from evalsinks.delivery.policy import Policy
from evalsinks.delivery.run import Run
from evalsinks.delivery.run_keeper import RunKeeper
from evalsinks.delivery.threads import Threads
from evalsinks.redaction import runs as sealing
from evalsinks.redaction.events.sealing import seal_lines
from evalsinks.redaction.redactor import Redactor
from evalsinks.report import times
from evalsinks.report.model import Report
from evalsinks.report.runs import EndStatus, RunStatus
from evalsinks.state import StrPath, state_folder

_TIDY_SECONDS = 1.0
_TIDIES_PER_ADOPTION = 5
_CANCELLED_DRAIN_SECONDS = 2.0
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


class EventsAccepted(NamedTuple):
    events: int
    durable: bool


class Router:
    """Takes results once and gets them to every sink. Use it as `async with Router([...]) as router`.

    `sinks` are URLs, folders and `Sink` objects; the default is `EVALSINKS_TO`, or else `./reports`. With
    `durable_only`, what cannot be made durable raises `OutboxFullError` instead of being delivered from memory.
    The limits, in seconds and bytes, are `drain_timeout=10`, `attempt_timeout=30`, `concurrency=32` for each sink,
    `max_outbox_bytes` of 8 GiB, and `memory_wait=10`. `dashboard` names analytic reports to run on each completed run.
    """

    def __init__(
        self,
        sinks: wiring.Sinks = None,
        *,
        state_dir: StrPath | None = None,
        redactor: Redactor | None = None,
        durable_only: bool = False,
        dashboard: Dashboards = None,
        **limits: Unpack[Limits],
    ) -> None:
        self.sinks = wiring.resolve_sinks(sinks)
        self.state_dir = state_folder(state_dir)
        self.redactor = (redactor or Redactor()).with_state_dir(self.state_dir)
        self._policy = Policy(**limits)
        self._durable_only = durable_only
        self._make_dashboard = maker_of(dashboard)
        self._dashboards: DashboardQueue | None = None
        self._threads = Threads(1)
        self._outbox: Outbox | None = None
        self._closing: asyncio.Task[None] | None = None
        self._events = EventStream(self.redactor, partial(wiring.group_of, self.sinks, self.redactor, self.state_dir))

    async def __aenter__(self) -> Self:
        if self._outbox is not None:
            raise RuntimeError("a router opens once; make another")
        group = await self._threads.run(wiring.group_of, self.sinks, self.redactor, self.state_dir)
        await self._threads.run(group.recall_stamp)
        self._outbox = wiring.make_outbox(self.sinks, group, self.redactor, self._policy)
        self._runs = RunKeeper(self._outbox, self.redactor, durable_only=self._durable_only)
        if self._make_dashboard:
            outbox = self._outbox
            self._dashboards = DashboardQueue(
                self._make_dashboard, self.redactor, lambda page: outbox.accept(page, outbox.new_delivery())
            )
            outbox.on_accepted = self._dashboards.notice

        self._event_keeper = EventKeeper(self._events, self._outbox, durable_only=self._durable_only)
        self._accepting = 0
        self._finishing: set[asyncio.Task[Finished]] = set()
        self._stop_upkeep = asyncio.Event()
        self._upkeep = asyncio.create_task(self._keep_up(self._outbox))
        for lane in self._outbox.lanes:
            lane.outlet.open()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.aclose(hurried=_status_after(error) == "cancelled")

    async def aclose(self, *, hurried: bool = False) -> None:
        """Deliver while any sink makes progress; if `hurried`, for two seconds at most. The rest is kept."""
        if self._outbox is None:
            return
        if self._closing is None:
            self._draining = asyncio.create_task(self._drain(self._outbox))
            self._closing = asyncio.create_task(self._close(self._outbox))
        try:
            if not hurried:
                await asyncio.wait([self._draining])
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    await asyncio.wait([self._draining], timeout=_CANCELLED_DRAIN_SECONDS if hurried else 0)
                finally:
                    self._draining.cancel()
                    await asyncio.shield(self._closing)

    async def _finish_accepting(self) -> None:
        self._stop_upkeep.set()
        await self._runs.end_all()
        await asyncio.wait([self._upkeep])
        while self._accepting or self._finishing:
            await asyncio.sleep(0.005)
        await self._event_keeper.finish()

    async def _drain(self, outbox: Outbox) -> None:
        await self._finish_accepting()
        if self._dashboards:
            await self._dashboards.finish()
        await outbox.drain(self._policy.drain_timeout)

    async def _close(self, outbox: Outbox) -> None:
        await asyncio.wait([self._draining])
        for finishing in self._finishing:  # Only if closing was cut short. The batches are still in the store.
            finishing.cancel()
        await self._finish_accepting()
        await self._runs.settle()
        if self._dashboards:
            self._dashboards.abandon()
        await outbox.close()
        await self._threads.run(outbox.say_what_is_left)

    async def _keep_up(self, outbox: Outbox) -> None:
        """Finish what other processes left, at the start and from time to time, and give space back."""
        tidies = 0
        while tidies == 0 or not self._stop_upkeep.is_set():
            try:
                if tidies % _TIDIES_PER_ADOPTION == 0:
                    await outbox.adopt()
                    await self._runs.recover()
                await outbox.tidy()
            except Exception as error:
                logs.warn("looking after the state folder failed, and will be tried again", error=type(error).__name__)
            tidies += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop_upkeep.wait(), _TIDY_SECONDS)

    def _open_outbox(self) -> Outbox:
        if self._outbox is None or self._closing:
            raise RuntimeError("the router is not open; use it inside `async with`")
        return self._outbox

    @contextmanager
    def _holding_open(self) -> Iterator[Outbox]:
        """Closing waits for what is being accepted inside this."""
        outbox = self._open_outbox()
        self._accepting += 1
        try:
            yield outbox
        finally:
            self._accepting -= 1

    async def write_report(self, report: Report, *, status: EndStatus = "completed") -> Delivery:
        """Return once the redacted report is durable; delivery goes on behind. An invalid one raises `ReportError`.

        If its run ended early, say how in `status`, so that readers and the gate do not take it for complete.
        """
        if status not in get_args(EndStatus):
            raise ValueError("status must be completed, failed, cancelled or interrupted")
        with self._holding_open() as outbox:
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
        with self._holding_open() as outbox:
            payload, delivery = await self._threads.run(dashboard.seal, id, self.redactor), outbox.new_delivery()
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
                if self._outbox is None:
                    return not self._events.writer.in_memory
                return await asyncio.shield(self._event_keeper.send_from_memory())
        return False

    async def write_events(self, lines: bytes) -> EventsAccepted:
        """Seal and store JSON Lines from another process: event/v1, or plain objects as `emit` takes them.

        Returns once they are durable. One bad line raises `ReportError`, and none is accepted.
        """
        with self._holding_open():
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
        return _RunBlock(self, lambda: self._open_run(id, suite, target, started_at, True, publish_partial))

    def join(self, id: str, *, suite: str, target: str) -> AbstractAsyncContextManager[Run]:
        """Add samples to a run that many workers share. This writes batches only; `finish_run` writes the report."""
        return _RunBlock(self, lambda: self._open_run(id, suite, target, None, False, False))

    async def _open_run(
        self, id: str | None, suite: str, target: str, start: datetime | str | None, is_owner: bool, partial: bool
    ) -> Run:
        self._open_outbox()
        started_at = times.as_text(start or datetime.now(UTC))
        head = await self._threads.run(sealing.seal_head, self.redactor, id, suite, target, started_at)
        self._open_outbox()
        return await self._runs.open(head, is_owner=is_owner, publish_partial=partial)

    async def finish_run(
        self, id: str, *, source: wiring.SinkOrUrl | None = None, expected: int | None = None
    ) -> Finished:
        """Assemble a shared run from the batches in `source`, by default the first sink that can be read back.

        The report and `run.json` go to this router's sinks. Raises `IncompleteRunError` while there are fewer than
        `expected` samples, and `SinkError` if the source cannot be read.
        """
        finishing = asyncio.create_task(self._finish_run(self._open_outbox(), id, source, expected))
        self._finishing.add(finishing)
        finishing.add_done_callback(self._finishing.discard)
        return await finishing

    async def _finish_run(
        self, outbox: Outbox, id: str, source: wiring.SinkOrUrl | None, expected: int | None
    ) -> Finished:
        async with wiring.opened_store(source, self.sinks, outbox) as store:
            names = [lane.name for lane in outbox.lanes if lane.outlet.sink is store]
            for delivery in await self._runs.flush(id):
                receipt = await delivery.wait(self._policy.attempt_timeout, sinks=names)
                if any(receipt.outcomes[name].state == "pending" for name in names):
                    raise IncompleteRunError("this router's own batches of the run have not reached the store yet")
            return await finish_run(outbox, self.redactor, store, id, expected, durable_only=self._durable_only)

    async def retry_dead(self, sinks: Collection[str] | None = None) -> int:
        """Send the dead letters of the named sinks, or of all, again. Returns how many."""
        outbox = self._open_outbox()
        return await outbox.revive([lane.name for lane in outbox.lanes] if sinks is None else sinks)

    def stats(self) -> dict[str, SinkStats]:
        """Each sink's figures, by name. They can still be read after closing."""
        return self._outbox.stats() if self._outbox else {}


class _RunBlock(AbstractAsyncContextManager[Run]):
    def __init__(self, router: Router, open: Callable[[], Awaitable[Run]]) -> None:
        self._router, self._open = router, open

    async def __aenter__(self) -> Run:
        self._run = await self._open()
        return self._run

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        ending = self._router._runs.end(self._run, _status_after(error))
        with anyio.CancelScope(shield=True):
            await asyncio.wait([ending])
        if error is None:
            ending.result()


def _status_after(error: BaseException | None) -> RunStatus:
    return "completed" if error is None else "failed" if isinstance(error, Exception) else "cancelled"
