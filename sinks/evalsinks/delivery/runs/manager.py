"""Opening, resuming and ending the live runs of one router."""

import asyncio
import secrets
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from evalsinks import logs
from evalsinks.delivery.groups import ended_mark
from evalsinks.delivery.outbox.outbox import Outbox, OutboxFullError
from evalsinks.delivery.outcomes import Delivery
from evalsinks.delivery.runs.journal import Journal, RunState
from evalsinks.delivery.runs.log import RunLog, warn_not_durable
from evalsinks.delivery.runs.publisher import RunPublisher
from evalsinks.delivery.runs.recovery import RunRecovery, recovery_mark
from evalsinks.delivery.runs.run import Run
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.delivery.storage.locks import lock_path, read_note
from evalsinks.redaction import stamps
from evalsinks.redaction.key import KEY_VARIABLE
from evalsinks.redaction.redactor import Redactor
from evalsinks.report.errors import ReportError
from evalsinks.report.runs import RunHead, RunStatus
from evalsinks.runtime.executor import DaemonExecutor as Threads

_OWNER_PATIENCE = 3.0
_BYTES_CHECKED_A_SECOND = 50 << 20
_ENDED_RUNS_FOLLOWED = 1000


class RunInUseError(RuntimeError):
    """The run already has an owner."""


class RunManager:
    def __init__(self, outbox: Outbox, redactor: Redactor, *, durable_only: bool) -> None:
        self._outbox, self._group, self._redactor = outbox, outbox.group, redactor
        self._durable_only = durable_only
        self._open: dict[Path, Run | None] = {}
        self._recovery = RunRecovery(outbox, redactor, durable_only=durable_only)
        self._sending: list[tuple[str, Delivery]] = []

    async def recover(self) -> None:
        await self._recovery.run(skip=self._open)

    async def settle(self) -> None:
        await self._recovery.settle()

    async def flush(self, run_id: str) -> list[Delivery]:
        """Hand over this router's batches of the run, and return the deliveries that follow them."""
        still_open = [run for run in self._open.values() if run and run.id == run_id]
        for run in still_open:
            await (asyncio.wait([run._ending]) if run._ending else run._send_batch())
        return [run.delivery for run in still_open] + [delivery for id, delivery in self._sending if id == run_id]

    async def open(self, head: RunHead, *, is_owner: bool, publish_partial: bool = True) -> Run:
        path = self._group.journal(head.id, "" if is_owner else secrets.token_hex(6))
        if (earlier := self._open.get(path)) and earlier._ending:
            await asyncio.wait([earlier._ending])
        if path in self._open:
            raise RunInUseError("this router already has a run with this id open; share it, or use `join`")
        self._open[path] = None
        state = RunState(head=head, is_owner=is_owner, publish_partial=publish_partial, stamp=0)
        # A task, so that a caller cancelled half-way leaves a run to be ended rather than a lock held for ever.
        opening = asyncio.create_task(self._start(path, state))
        try:
            return await asyncio.shield(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(self._end_unwanted)
            raise

    def _end_unwanted(self, opening: asyncio.Task[Run]) -> None:
        if not opening.cancelled() and not opening.exception():
            self.end(opening.result(), "cancelled")

    async def _start(self, path: Path, state: RunState) -> Run:
        thread, log = Threads(1), None
        publisher = RunPublisher(self._outbox, self._redactor, thread, durable_only=self._durable_only)
        try:
            await self._recovery.hand_over(path)
            log = await thread.run(self._open_log, path, state)
            await thread.run(log.recall_samples)
            await publisher.catch_up(log)
            if state.is_owner:
                await publisher.announce(log.state)
        except BaseException:
            del self._open[path]
            if log:
                thread.submit(log.close, published=False)
            raise
        run = self._open[path] = Run(log, publisher, thread)
        return run

    def end(self, run: Run, status: RunStatus) -> asyncio.Task[None]:
        def forget(task: asyncio.Task[None]) -> None:
            path = next(path for path, other in self._open.items() if other is run)
            del self._open[path]
            recent = [*self._sending[-_ENDED_RUNS_FOLLOWED:], (run.id, run.delivery)]
            self._sending = [(id, delivery) for id, delivery in recent if delivery.is_pending]
            if run._left_in_memory:
                self._recovery.watch(path, run._publisher, run._log.state.stamp)
            if not task.cancelled() and task.exception():
                logs.warn("a run's report could not be made; its samples are kept in the state folder", run=run.id)

        if run._ending is None:
            run._end(status).add_done_callback(forget)
        return run._end(status)

    async def end_all(self) -> None:
        """End the runs that are still open when the router closes."""
        while self._open:
            endings = [self.end(run, "interrupted") for run in self._open.values() if run]
            await (asyncio.wait(endings) if endings else asyncio.sleep(0.01))

    def _open_log(self, path: Path, state: RunState) -> RunLog:
        journal = None
        try:
            journal = self._claim_for_owner(path)
            if journal.state:
                state = self._resumed(journal, journal.state, state)
            elif state.is_owner:
                self._warn_of_namesakes(state.head.id)
            ended_mark(path).unlink(missing_ok=True)
            state = _opened_now(state)
            journal.save(state)
        except BaseException as error:
            if journal and not (journal.state and isinstance(error, STORAGE_ERRORS) and not self._durable_only):
                journal.close()
                journal = None
            if not isinstance(error, STORAGE_ERRORS):
                raise
            if self._durable_only:
                raise OutboxFullError("the state folder is full or cannot be written") from None
            warn_not_durable(error)
            state = _opened_now(state)
        return RunLog(self._redactor, state, journal, durable_only=self._durable_only)

    def _warn_of_namesakes(self, run_id: str) -> None:
        for other in self._group.others_with_run(run_id):
            message = "this run starts afresh, but one with its id is unfinished under other sinks; use those to resume"
            logs.warn(message, run=run_id, sinks=[address.name for address in other.addresses])

    def _claim_for_owner(self, path: Path) -> Journal:
        self._group.create()
        deadline = time.monotonic() + _OWNER_PATIENCE
        with suppress(OSError):  # A router that is recovering it checks the whole file before it says so.
            deadline += path.stat().st_size / _BYTES_CHECKED_A_SECOND
        while (journal := Journal.claim(path, create=True)) is None:
            if recovery_mark(path).exists():  # However long that takes, the other router then lets go.
                deadline = time.monotonic() + _OWNER_PATIENCE
            if time.monotonic() > deadline:
                owner, _ = read_note(lock_path(path))
                raise RunInUseError(f"process {owner} has a run with this id open; to add to it, use `join`")
            time.sleep(0.02)
        recovery_mark(path).unlink(missing_ok=True)
        return journal

    def _resumed(self, journal: Journal, old: RunState, new: RunState) -> RunState:
        if old.masked_with not in ("", self._redactor.scrubber.fingerprint):
            rule = f"this run's ids were masked under another key; set {KEY_VARIABLE} to the one that it began with"
            raise ReportError(rule, "id")
        if (old.head.suite, old.head.target) != (new.head.suite, new.head.target):
            rule = "an unfinished run has this id with another suite or target; choose another id, or drop that run"
            raise ReportError(f"{rule} with `evalsinks outbox drop --run ID`", "id")
        journal.discard_damaged()
        stamps.observe(journal.last_activity() + stamps.STEP)
        kept = ("head", "evaluators", "masked_with", "batched", "began")
        return replace(new, **{name: getattr(old, name) for name in kept})


def _opened_now(state: RunState) -> RunState:
    stamp = stamps.next_stamp()
    return replace(state, stamp=stamp, began=state.began or stamp)
