"""A live run: samples go out in batches as they are added, and the report when it ends."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

from evalsinks.delivery.group_commit import GroupCommit
from evalsinks.delivery.outbox.outbox import OutboxFullError
from evalsinks.delivery.outcomes import Delivery
from evalsinks.delivery.runs.journal import JournalRow
from evalsinks.delivery.runs.log import RunLog
from evalsinks.delivery.runs.publisher import BATCH_BYTES, RunPublisher
from evalsinks.report import times
from evalsinks.report.model import Sample
from evalsinks.report.runs import EndStatus, RunStatus, checked_end_status
from evalsinks.runtime.executor import DaemonExecutor as Threads

_BATCH_SECONDS = 0.75


class Run:
    """Made by `Router.run` and `Router.join`. Safe to use from many tasks.

    `status` is the run's own, and no sink can change it. `delivery` follows all that the run has sent.
    """

    def __init__(self, log: RunLog, publisher: RunPublisher, thread: Threads) -> None:
        self.id = log.state.head.id
        self.status: RunStatus = "running"
        self._log, self._publisher, self._thread = log, publisher, thread
        self._adds = GroupCommit(self._commit)
        self._replacements = GroupCommit(partial(self._commit, replacing=True))
        self._unbatched: list[JournalRow] = []
        self._unbatched_bytes = 0
        self._batching = asyncio.Lock()
        self._timer: asyncio.Task[None] | None = None
        self._batch_is_due = asyncio.Event()
        self._left_in_memory = False
        self._chosen_end: tuple[EndStatus, int | None] = ("completed", None)
        self._ending: asyncio.Task[None] | None = None

    def __repr__(self) -> str:
        return f"<Run {self.id!r}: {self.status}>"

    @property
    def delivery(self) -> Delivery:
        return self._publisher.delivery

    @property
    def conflicts(self) -> Sequence[tuple[str, int]]:
        """Once the run has ended, the scenarios and trials that were given differing results."""
        return self._publisher.conflicts

    async def add(self, sample: Sample) -> None:
        """Return once the sample is redacted and durable. An invalid one raises `ReportError`."""
        await self._submit((sample,))

    async def add_many(self, samples: Iterable[Sample]) -> None:
        """Add all of the samples, or, if one is invalid, none."""
        await self._submit(tuple(samples))

    async def replace(self, sample: Sample) -> None:
        """Like `add`, but this outranks any earlier result for its scenario and trial."""
        self._require_running()
        await self._replacements.submit((sample,))

    def has(self, scenario_id: str, trial_index: int = 0) -> bool:
        """Whether this run has the sample, from this process or from one that it resumed."""
        self._require_running()
        return self._log.has(scenario_id, trial_index)

    def end_as(self, status: EndStatus, at: datetime | str | None = None) -> None:
        """For a run that another program ran: the status and time to record when the block ends without an error."""
        self._require_running()
        self._chosen_end = checked_end_status(status), times.to_nanos(times.as_text(at)) if at else None

    def _require_running(self) -> None:
        if self.status != "running":
            raise RuntimeError("the run has ended")

    def _submit(self, samples: Sequence[Sample]) -> asyncio.Future[None]:
        self._require_running()
        return self._adds.submit(samples)

    async def _commit(self, calls: list[Sequence[Sample]], *, replacing: bool = False) -> Sequence[Exception | None]:
        written = await self._thread.run(self._log.write, calls, replacing=replacing)
        self.delivery.redactions.update(written.redactions)
        self._unbatched += written.rows
        self._unbatched_bytes += sum([len(row.line) for row in written.rows])
        if not written.durable:
            self.delivery.durable = False
            await self._send_batch()
            await self._publisher.wait_once()
        elif self._unbatched_bytes >= 2 * BATCH_BYTES:  # The outbox is not keeping up.
            await self._send_batch()
        elif self._unbatched_bytes >= BATCH_BYTES:
            self._batch_is_due.set()
        if self._unbatched and (self._timer is None or self._timer.done()):
            self._timer = asyncio.create_task(self._send_batches_soon())
        return written.errors

    async def _send_batches_soon(self) -> None:
        while self._unbatched and self.status == "running":
            with suppress(TimeoutError):
                await asyncio.wait_for(self._batch_is_due.wait(), _BATCH_SECONDS)
            self._batch_is_due.clear()
            await self._send_batch()

    async def _send_batch(self) -> None:
        async with self._batching:
            rows, size = self._unbatched, self._unbatched_bytes
            self._unbatched, self._unbatched_bytes = [], 0
            if not rows:
                return
            try:
                await self._publisher.send_batches(self._log, rows, rows[-1].id)
            except OutboxFullError:
                self._unbatched[:0] = rows
                self._unbatched_bytes += size

    def _end(self, status: RunStatus) -> asyncio.Task[None]:
        """The work is a task of its own, so that it finishes even if the caller is cancelled again."""
        if self._ending is None:
            self.status, at = self._chosen_end if status == "completed" else (status, None)
            self._ending = asyncio.create_task(self._publish_and_close(at))
        return self._ending

    async def _publish_and_close(self, at: int | None) -> None:
        log, published = self._log, False
        try:
            await self._adds.idle()
            await self._replacements.idle()
            await self._thread.run(log.end, self.status, at or time.time_ns())
            self._batch_is_due.set()
            if self._timer:
                await self._timer
            await self._send_batch()
            if log.state.is_owner:
                await self._publisher.send_result(log.state, log.rows_in_order())
            published = self._publisher.is_safe and not self._unbatched
            self._left_in_memory = not published and not self._unbatched
        finally:
            await self._thread.run(log.close, published=published)
