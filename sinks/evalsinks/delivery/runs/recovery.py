"""Publishing the runs that dead processes left in the state folder."""

import asyncio
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from evalsinks import logs
from evalsinks.delivery.groups import ended_mark
from evalsinks.delivery.outbox.outbox import Outbox, OutboxFullError
from evalsinks.delivery.runs import completions
from evalsinks.delivery.runs.journal import Journal
from evalsinks.delivery.runs.log import RunLog
from evalsinks.delivery.runs.publisher import RunPublisher
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import RedactionError
from evalsinks.report.errors import ReportError
from evalsinks.runtime.executor import DaemonExecutor as Threads


class RunRecovery:
    def __init__(self, outbox: Outbox, redactor: Redactor, *, durable_only: bool) -> None:
        self._outbox, self._group, self._redactor = outbox, outbox.group, redactor
        self._durable_only = durable_only
        self._recovering: dict[Path, asyncio.Event] = {}
        self._in_memory: dict[Path, tuple[RunPublisher, int]] = {}
        self._given_up: set[Path] = set()
        self._warned: set[Path] = set()
        self._thread = Threads(1)

    async def hand_over(self, path: Path) -> None:
        """The run is about to be resumed."""
        if path in self._recovering:
            await self._recovering[path].wait()
        self._in_memory.pop(path, None)

    def watch(self, path: Path, publisher: RunPublisher, stamp: int) -> None:
        """A run was published from memory. Its journal stays until that has arrived, and is not sent again."""
        self._in_memory[path] = (publisher, stamp)

    async def settle(self) -> None:
        for path, (publisher, stamp) in list(self._in_memory.items()):
            if publisher.is_safe:
                with suppress(*STORAGE_ERRORS):
                    await self._thread.run(self._mark_published, path, stamp)
                self._in_memory.pop(path, None)

    def _mark_published(self, path: Path, stamp: int) -> None:
        if journal := Journal.claim(path, create=False):
            if journal.state and journal.last_activity() <= stamp:  # Nobody has resumed it since.
                RunLog(self._redactor, journal.state, journal, durable_only=True).close(published=True)
            else:
                journal.close()

    async def run(self, skip: Container[Path]) -> None:
        await self.settle()
        paths = await self._thread.run(lambda: [p for p in self._group.journals() if not ended_mark(p).exists()])
        for path in paths:
            if path in skip or path in self._given_up or path in self._in_memory:
                continue
            self._recovering[path] = asyncio.Event()
            try:
                await self._recover(path)
            except OutboxFullError:
                return
            except (*STORAGE_ERRORS, ReportError, RedactionError) as error:
                if not isinstance(error, STORAGE_ERRORS):  # Those may pass.
                    self._given_up.add(path)
                if path not in self._warned:
                    self._warned.add(path)
                    logs.warn("a run could not be recovered, and is left as it is", file=path.name)
            finally:
                self._recovering.pop(path).set()

    async def _recover(self, path: Path) -> None:
        log = await self._thread.run(self._claim_abandoned, path)
        if log is None:
            return
        publisher = RunPublisher(self._outbox, self._redactor, self._thread, durable_only=self._durable_only)
        published = False
        try:
            await publisher.catch_up(log)
            if log.state.is_owner:
                await publisher.send_result(log.state, log.rows_in_order())
            if not (published := publisher.is_safe):
                self.watch(path, publisher, log.state.stamp)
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
        try:
            log = RunLog(self._redactor, journal.state, journal, durable_only=True)
            with suppress(OSError):
                recovery_mark(path).touch(mode=0o600)
            journal.discard_damaged()
            if log.state.status == "running":
                log.end("interrupted", report_stamp=completions.stamp_below(self._group, log.state.head.id))
        except BaseException:
            journal.close()
            raise
        return log


def _finish_recovery(path: Path, log: RunLog, published: bool) -> None:
    with suppress(OSError):
        recovery_mark(path).unlink()
    log.close(published=published)


def recovery_mark(path: Path) -> Path:
    """Tells a process that wants to resume the run that the journal's holder is not its owner, and will let go."""
    return path.with_suffix(".recovering")
