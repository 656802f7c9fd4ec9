"""What an open router keeps going, and the order in which that stops."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from evalsinks import logs
from evalsinks.api.dashboards import DashboardQueue, Maker
from evalsinks.api.run_blocks import shielded
from evalsinks.api.shared_runs import SharedRuns
from evalsinks.delivery.events.flusher import SpoolFlusher
from evalsinks.delivery.events.stream import EventStream
from evalsinks.delivery.outbox.outbox import Outbox
from evalsinks.delivery.runs.manager import RunManager
from evalsinks.delivery.runs.run import Run
from evalsinks.delivery.sink import Sink
from evalsinks.redaction.redactor import Redactor
from evalsinks.report.runs import RunStatus
from evalsinks.runtime.executor import DaemonExecutor as Threads

_TIDY_SECONDS = 1.0
_TIDIES_PER_ADOPTION = 5
_CANCELLED_DRAIN_SECONDS = 2.0


class Pipeline:
    """Making one starts it."""

    def __init__(
        self,
        sinks: Sequence[Sink],
        outbox: Outbox,
        redactor: Redactor,
        events: EventStream,
        make_dashboard: Maker | None,
        *,
        durable_only: bool,
    ) -> None:
        self.outbox = outbox
        self.runs = RunManager(outbox, redactor, durable_only=durable_only)
        self.shared_runs = SharedRuns(sinks, outbox, self.runs, redactor, durable_only=durable_only)
        self.event_keeper = SpoolFlusher(events, outbox, durable_only=durable_only)
        self._dashboards = make_dashboard and DashboardQueue(make_dashboard, redactor, outbox)
        self._accepting = 0
        self._closing: asyncio.Task[None] | None = None
        self._stop_upkeep = asyncio.Event()
        self._upkeep = asyncio.create_task(self._keep_up())
        for lane in outbox.lanes:
            lane.outlet.open()

    @property
    def is_open(self) -> bool:
        return self._closing is None

    @contextmanager
    def holding_open(self) -> Iterator[Outbox]:
        """Closing waits for what is being accepted inside this."""
        self._accepting += 1
        try:
            yield self.outbox
        finally:
            self._accepting -= 1

    def end_run(self, run: Run, status: RunStatus, *, is_owner: bool) -> asyncio.Task[None]:
        ending = self.runs.end(run, status)
        if is_owner and run.status == "completed":
            self.shared_runs.take_in_joiners(run, ending)
        return ending

    async def _keep_up(self) -> None:
        """Finish what other processes left, at the start and from time to time, and give space back."""
        tidies = 0
        while tidies == 0 or not self._stop_upkeep.is_set():
            try:
                if tidies % _TIDIES_PER_ADOPTION == 0:
                    await self.outbox.holdings.adoption.scan()
                    await self.runs.recover()
                await self.outbox.tidy()
            except Exception as error:
                logs.warn("looking after the state folder failed, and will be tried again", error=type(error).__name__)
            tidies += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop_upkeep.wait(), _TIDY_SECONDS)

    async def close(self, *, hurried: bool) -> None:
        """Draining can be cut short, by `hurried` or by cancellation. Letting go of things cannot."""
        self.outbox.is_hurried |= hurried
        if self._closing is None:
            self._draining = asyncio.create_task(self._drain())
            self._closing = asyncio.create_task(self._let_go())
        try:
            if not hurried:
                await asyncio.wait([self._draining])
        finally:
            with shielded():
                try:
                    await asyncio.wait([self._draining], timeout=_CANCELLED_DRAIN_SECONDS if hurried else 0)
                finally:
                    self._draining.cancel()
                    await asyncio.shield(self._closing)

    async def _finish_accepting(self) -> None:
        self._stop_upkeep.set()
        await self.runs.end_all()
        await asyncio.wait([self._upkeep])
        while self._accepting or self.shared_runs.is_finishing:
            await asyncio.sleep(0.005)
        await self.event_keeper.finish()

    async def _drain(self) -> None:
        await self._finish_accepting()
        self.shared_runs.hurry()
        await self._deliver()
        if await self.shared_runs.finish_taking_in():
            await self._deliver()

    async def _deliver(self) -> None:
        if self._dashboards:
            await self._dashboards.finish()
        await self.outbox.drain(self.outbox.policy.drain_timeout)

    async def _let_go(self) -> None:
        await asyncio.wait([self._draining])
        await self.shared_runs.abandon()
        await self._finish_accepting()
        await self.runs.settle()
        if self._dashboards:
            self._dashboards.abandon()
        await self.outbox.close()
        await Threads(1).run(self.outbox.holdings.say_what_is_left)
