"""The registry inside a running service: its threads, its index of runs, and the automatic dashboards."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Concatenate, ParamSpec, TypeVar

import msgspec
from msgspec.structs import replace

from evalsinks import Outcome, Payload, ReportError, SinkError
from evalsinks.api import wiring
from evalsinks.delivery.sink import Store
from evalsinks.delivery.threads import Threads
from evalsinks.destinations.reading import open_results
from evalsinks.destinations.reading.heads import read_head
from evalsinks.destinations.reading.results import microseconds
from evalsinks.redaction.dashboards import seal_dashboard
from evalsinks.report import keys, times
from evalsinks.report.model import Summary
from evalsinks.report.runs import BatchHeader, decode_manifest
from evalsinks_service.intake.intake import JOINER, Intake
from evalsinks_service.logs import describe, log
from evalsinks_service.queues.base import Queue, QueueError
from evalsinks_service.registry import dashboards, jobs, running, runs
from evalsinks_service.registry.child import Table
from evalsinks_service.registry.database import Registry
from evalsinks_service.registry.model import Actor, Job, Page, RegistryError, UnavailableError, Value
from evalsinks_service.registry.runs import Run

P = ParamSpec("P")
T = TypeVar("T")

_SERVICE = Actor("evalsinks", "service")
_MAX_WAITING = 100
_MAX_WAITING_BYTES = 256 << 20
_FOLLOWED = 32
_MAX_UNINDEXED = 100_000


class Order(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`use` names a report, `NAME@VERSION` or a dashboard. The data is stored `runs`, a `table` or the `example`."""

    use: str
    runs: list[str] = []
    table: Table | None = None
    example: bool = False
    challengers: list[str | Table] = []
    parameters: dict[str, Value] = {}
    columns: dict[str, str] = {}


class Standing(msgspec.Struct, frozen=True):
    """A run, and apart from it its outcome at each sink where that is known, and its latest jobs."""

    run: Run
    outcomes: dict[str, Outcome]
    jobs: list[Job]


class Desk:
    def __init__(self, db: Registry, sinks: Sequence[str]) -> None:
        """Raises `SettingsError` if the settings ask for automatic dashboards that it may not make."""
        self.db = db
        made = wiring.resolve_sinks(sinks)
        self.sinks = [address.name for address in wiring.addresses(made, db.redactor)]
        stores = [place for place, sink in enumerate(made) if isinstance(sink, Store)]
        self._store, self._store_name = (sinks[stores[0]], self.sinks[stores[0]]) if stores else ("", "")
        self._automatic = dashboards.automatic_names(db)
        if self._automatic:
            dashboards.uses(db, dashboards.approved_plan(db, self._automatic), {}, {})
            self._stored("any")
        self._threads, self._workers = Threads(4), Threads(db.settings.service.registry.jobs_at_once)
        self._waiting: dict[object, int] = {}
        self._arrived: list[Run] = []
        self._indexing = asyncio.Lock()

    @asynccontextmanager
    async def serving(self, queue: Queue, intake: Intake) -> AsyncIterator[None]:
        self._queue, self._intake = queue, intake
        intake.on_accepted = self._notice
        chores = [(self._index, 0.5), (self._scan, self.db.settings.service.registry.scan_seconds)]
        chores += [(self._make_due_dashboards, 0.5)] if self._automatic else []
        tasks = [asyncio.create_task(_repeat(*chore)) for chore in chores]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            with suppress(TimeoutError, UnavailableError):
                await asyncio.wait_for(self._index(), 2)

    async def do(self, action: Callable[Concatenate[Registry, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call one of the registry's functions, off the loop."""
        try:
            return await self._threads.run(action, self.db, *args, **kwargs)
        except OSError:
            raise UnavailableError("the state folder is full or cannot be used") from None

    async def start(self, actor: Actor, order: Order) -> Job:
        if sum(map(bool, (order.runs, order.table, order.example))) > 1:
            raise RegistryError("give one kind of data: runs, a table or the example")
        plan = await self.do(dashboards.plan, order.use)
        table = await self.do(running.example, plan) if order.example else order.table
        data: list[list[running.Source]] = [[table] if table else [self._stored(id) for id in order.runs]]
        data += [[self._stored(each) if isinstance(each, str) else each] for each in order.challengers]
        size = sum(len(source.content) for sources in data for source in sources if isinstance(source, Table))
        options = {"pass_if": self.db.settings.pass_if}
        return await self._enqueue(
            lambda db: running.start(
                db, actor, plan, data, parameters=order.parameters, columns=order.columns, options=options
            ),
            size,
        )

    async def simulate(self, actor: Actor, name: str, expected: dict[str, str], parameters: dict[str, Value]) -> Job:
        return await self._enqueue(lambda db: running.simulate(db, actor, name, expected, parameters), 0)

    async def _enqueue(self, record: Callable[[Registry], running.Queued], size: int) -> Job:
        if len(self._waiting) >= _MAX_WAITING or sum(self._waiting.values()) + size > _MAX_WAITING_BYTES:
            raise UnavailableError("too many jobs are waiting; try again when some have ended")
        self._waiting[place := object()] = size

        def ended(future: "asyncio.Future[Job]") -> None:
            del self._waiting[place]
            if not future.cancelled() and (error := future.exception()):
                log.error("a job's end could not be recorded", **describe(error))

        try:
            queued = await self.do(record)
        except BaseException:
            del self._waiting[place]
            raise
        self._workers.run(running.run, self.db, queued).add_done_callback(ended)
        return queued.job

    def _stored(self, id: str) -> running.Stored:
        if not self._store:
            raise RegistryError("a dashboard of a run needs a folder or a bucket among the service's sinks")
        return running.Stored(self._store, keys.checked_id(id))

    async def runs(self, filters: dict[str, str], page: int) -> Page[Standing]:
        await self._index()
        found = await self.do(runs.listed, filters, page)
        made = await self.do(lambda db: [jobs.listed(db, run=run.id).items[:3] for run in found.items])
        outcomes = await asyncio.gather(*map(self._outcomes, found.items))
        return Page(list(map(Standing, found.items, outcomes, made)), page, found.more)

    async def _outcomes(self, run: Run) -> dict[str, Outcome]:
        with suppress(QueueError):
            if run.delivery and (receipt := await self._intake.receipt(run.delivery, 0)):
                return dict(receipt.outcomes)
        return {self._store_name: Outcome("delivered")} if run.seen else {}

    def _notice(self, payload: Payload, delivery: str) -> None:
        """On the path of every request, so it only takes a note."""
        when = payload.stamp // 1000
        if payload.kind == "report" and not payload.streamed:
            head, id = read_head(payload.body), payload.key.removesuffix(".json")
            run = Run.of(id, "completed", head.suite, head.target, head.summary, times.as_datetime(head.ended_at), when)
        elif payload.kind == "run":
            own = decode_manifest(payload.body)
            run = Run.of(own.id, own.status, own.suite, own.target, own.summary, times.as_datetime(own.ended_at), when)
        elif payload.kind == "samples":
            of = msgspec.json.decode(payload.body[: payload.body.index(b"\n")], type=BatchHeader).run
            run = Run.of(of.id, "running", of.suite, of.target, Summary(samples=0, target_errors=0), "", when)
        else:
            return
        if len(self._arrived) < _MAX_UNINDEXED:  # The scan finds the rest.
            self._arrived.append(replace(run, delivery=delivery, due=self._is_due(run)))

    def _is_due(self, run: Run) -> int:
        return int(bool(self._automatic) and run.status == "completed")

    async def _index(self) -> None:
        async with self._indexing:
            if arrived := self._arrived[:]:
                indexed = await self.do(runs.index, arrived)
                del self._arrived[: len(arrived)]
                with suppress(QueueError):
                    for run in indexed:
                        if run.delivery.count(JOINER) > (_FOLLOWED if run.status == "running" else 1):
                            await self._thin(run)

    async def _thin(self, run: Run) -> None:
        """A live run's outcome is the worst of its batches', so a few of those that a sink still lacks are enough."""
        *earlier, last = run.delivery.split(JOINER)
        lacking: dict[tuple[str, str], list[str]] = {}
        for id in earlier:
            receipt = await self._intake.receipt(id, 0)
            for sink, outcome in receipt.outcomes.items() if receipt else ():
                if outcome.state != "delivered":
                    lacking.setdefault((sink, outcome.state), []).append(id)
        kept = dict.fromkeys(id for ids in lacking.values() for id in (*ids[:2], *ids[-2:]))
        await self.do(runs.follow, run, [*kept, last])

    async def _scan(self) -> None:
        """Find the runs that reached the store some other way: through another replica, or with no service."""
        await self.do(jobs.fail_abandoned)
        if not self._store:
            return
        await self._index()
        began = time.monotonic()
        seen, since = await self.do(runs.seen), await self.do(runs.watched_since)
        async with open_results(self._store) as results:
            async for entries in results.changed(seen):
                found = []
                for each in entries:
                    when = microseconds(each.updated)
                    run = Run.of(each.id, each.status, each.suite, each.target, each.summary, each.ended, when)
                    found.append(replace(run, seen=when, due=self._is_due(run) if when >= since else 0))
                await self.do(runs.index_found, found)
        await asyncio.sleep(min(9 * (time.monotonic() - began), 600))  # A large store is scanned less often.

    async def _make_due_dashboards(self) -> None:
        """What is due is in the database, so neither an outage of the store nor a restart loses a dashboard."""
        for run in await self.do(runs.due):
            outcome = (await self._outcomes(run)).get(self._store_name)
            if outcome and outcome.state == "pending":
                continue
            plan = await self.do(dashboards.approved_plan, self._automatic)
            queued = await self.do(running.start, _SERVICE, plan, [[self._stored(run.id)]], kind="automatic")
            job = await self._workers.run(running.run, self.db, queued)
            if job.has_dashboard:
                with suppress(ReportError):  # An id can be too long for the page's file, which the job still has.
                    await self._queue.submit(await self.do(_sealed, job, run))
            if job.error:
                log.warning("an automatic dashboard failed, and its job says why", job=job.id)
            await self.do(runs.postpone if job.error.startswith(running.UNREADABLE) else runs.settle, run)


def _sealed(db: Registry, job: Job, run: Run) -> Payload:
    from evalsinks.analytics import page

    return seal_dashboard(db.redactor, run.id, jobs.document(db, job.id), page.render)


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    """A failure is logged once, and never reaches intake. The sinks' health already tells of a store that is down."""
    failing = False
    while True:
        try:
            await chore()
            failing = False
        except Exception as error:
            if not failing and not isinstance(error, SinkError | QueueError):
                said = {"reason": str(error)} if isinstance(error, RegistryError) else describe(error)
                log.warning("the registry's upkeep failed, and will be tried again", **said)
            failing = True
        await asyncio.sleep(max(seconds, 10) if failing else seconds)
