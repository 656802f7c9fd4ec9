"""Publishing the runs that dead processes left in the state folder."""

import asyncio
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from evalsinks import logs
from evalsinks.delivery.assembly import end_time
from evalsinks.delivery.database import STORAGE_ERRORS
from evalsinks.delivery.journal import Journal, completed_at, ended_mark
from evalsinks.delivery.outbox import Outbox, OutboxFullError
from evalsinks.delivery.publisher import Publisher
from evalsinks.delivery.run_log import RunLog
from evalsinks.delivery.threads import Threads
from evalsinks.redaction import stamps
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import RedactionError
from evalsinks.report.errors import ReportError


class Recovery:
    def __init__(self, outbox: Outbox, redactor: Redactor) -> None:
        self._outbox, self._group, self._redactor = outbox, outbox.group, redactor
        self._recovering: dict[Path, asyncio.Event] = {}
        self._given_up: set[Path] = set()
        self._thread = Threads(1)

    async def wait_for(self, path: Path) -> None:
        if path in self._recovering:
            await self._recovering[path].wait()

    async def run(self, skip: Container[Path]) -> None:
        paths = await self._thread.run(lambda: [p for p in self._group.journals() if not ended_mark(p).exists()])
        for path in paths:
            if path in skip or path in self._given_up:
                continue
            self._recovering[path] = asyncio.Event()
            try:
                await self._recover(path)
            except OutboxFullError:
                return
            except (*STORAGE_ERRORS, ReportError, RedactionError):
                self._given_up.add(path)
                logs.warn("a run could not be recovered, and is left as it is", file=path.name)
            finally:
                self._recovering.pop(path).set()

    async def _recover(self, path: Path) -> None:
        log = await self._thread.run(self._claim_abandoned, path)
        if log is None:
            return
        publisher, published = Publisher(self._outbox, self._redactor, self._thread, durable_only=True), False
        try:
            await send_unbatched(log, publisher, self._thread)
            if log.state.is_owner:
                await publisher.send_result(log.state, log.rows_in_order())
            published = True
        finally:
            await self._thread.run(_finish_recovery, path, log, published)

    def _claim_abandoned(self, path: Path) -> RunLog | None:
        journal = Journal.claim(path, create=False)
        if journal is None:
            return None
        if journal.state is None or ended_mark(path).exists():
            samples_without_a_run = journal.state is None and journal.last_id > 0
            journal.close(remove=journal.state is None and not samples_without_a_run)
            if samples_without_a_run:
                raise ReportError("the run's state is damaged")
            return None
        log = RunLog(self._redactor, journal.state, journal, durable_only=True)
        try:
            recovery_mark(path).touch(mode=0o600)
            journal.discard_damaged()
            if log.state.status == "running":
                # Stamped as of its last sign of life, so it cannot replace a run that was completed since.
                stamp = journal.last_activity() + stamps.STEP
                below_completed = (earlier := completed_at(path)) and earlier - stamps.STEP
                ended_at = end_time(log.state, stamp)
                log.update(status="interrupted", stamp=stamp, report_stamp=below_completed, ended_at=ended_at)
        except BaseException:
            _finish_recovery(path, log, False)
            raise
        return log


async def send_unbatched(log: RunLog, publisher: Publisher, thread: Threads) -> None:
    if log.last_id > log.state.batched:
        await publisher.send_batches(log.state.head, log.unbatched_rows())
        if publisher.is_safe:
            await thread.run(log.update, batched=log.last_id)


def _finish_recovery(path: Path, log: RunLog, published: bool) -> None:
    with suppress(OSError):
        recovery_mark(path).unlink()
    log.close(published=published)


def recovery_mark(path: Path) -> Path:
    """Tells a process that wants to resume the run that the journal's holder is not its owner, and will let go."""
    return path.with_suffix(".recovering")
