"""Handing a run's batches, report and `run.json` to the outbox."""

import secrets
from collections.abc import Iterable, Iterator, Sequence

from evalsinks import logs
from evalsinks.delivery.outbox.outbox import EnqueueResult, Outbox
from evalsinks.delivery.runs import completions
from evalsinks.delivery.runs.finalize import Assembly
from evalsinks.delivery.runs.journal import JournalRow, RunState
from evalsinks.delivery.runs.log import RunLog
from evalsinks.redaction import runs as sealing
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.stamps import next_stamp
from evalsinks.report.runs import RunManifest
from evalsinks.runtime.executor import DaemonExecutor as Threads

BATCH_BYTES = 4 << 20
JOINER_MARK = "j"  # Starts a joined worker's name in its batches' keys, so that one short listing finds them.


class RunPublisher:
    """`thread` is the one on which the run's journal is used. With `durable_only`, a full outbox raises."""

    def __init__(self, outbox: Outbox, redactor: Redactor, thread: Threads, *, durable_only: bool = False) -> None:
        self.delivery = outbox.new_delivery()
        self.conflicts: Sequence[tuple[str, int]] = ()
        self.results: list[RunManifest] = []
        """The `run.json` of each result that has been sent."""
        self._outbox, self._redactor, self._thread = outbox, redactor, thread
        self._durable_only = durable_only
        self._writer = secrets.token_hex(6)  # New each time the run is opened, so no batch's key is ever reused.
        self._sequence = 0
        self._all_durable = True

    @property
    def is_safe(self) -> bool:
        """Whether everything handed over so far would survive this process."""
        return self._all_durable or self.delivery.receipt.ok

    async def _accept(self, payload: Payload, after: Sequence[EnqueueResult] = ()) -> EnqueueResult:
        ticket = await self._outbox.accept(payload, self.delivery, after=after, durable_only=self._durable_only)
        self._all_durable &= ticket.durable
        return ticket

    async def wait_once(self) -> None:
        await self._outbox.wait_once(self.delivery)

    async def send_batches(self, log: RunLog, rows: Iterable[JournalRow], last_id: int) -> None:
        """Send the rows up to `last_id`, and note in the journal that recovery need not."""
        batches = self._batches(log.state, rows)
        while payload := await self._thread.run(next, batches, None):
            await self._accept(payload)
        if self.is_safe:
            await self._thread.run(log.update, batched=last_id)

    async def catch_up(self, log: RunLog) -> None:
        """Send the batches that an earlier process did not."""
        if log.last_id > log.state.batched:
            await self.send_batches(log, log.unbatched_rows(), log.last_id)

    def _batches(self, state: RunState, rows: Iterable[JournalRow]) -> Iterator[Payload]:
        batch: list[JournalRow] = []
        size = 0
        for row in rows:
            batch.append(row)
            size += len(row.line)
            if size >= 2 * BATCH_BYTES:
                yield self._batch(state, batch)
                batch, size = [], 0
        if batch:
            yield self._batch(state, batch)

    def _batch(self, state: RunState, rows: Sequence[JournalRow]) -> Payload:
        self._sequence += 1
        added, lines = [row.added for row in rows], [row.line for row in rows]
        writer = self._writer if state.is_owner else JOINER_MARK + self._writer
        replacing = [position for position, row in enumerate(rows) if row.replaces]
        return sealing.seal_batch(state.head, writer, self._sequence, added, lines, next_stamp(), replacing)

    async def announce(self, state: RunState) -> None:
        await self._accept(sealing.seal_manifest(Assembly(self._redactor, state, ()).manifest(), state.stamp))

    async def send_result(self, state: RunState, rows: Iterable[JournalRow]) -> Assembly:
        """Send the report or its parts, and after them `run.json`, all under the state's stamp."""
        assembly, tickets = Assembly(self._redactor, state, rows), []
        reports = assembly.reports()
        while payload := await self._thread.run(next, reports, None):
            tickets.append(await self._accept(payload))
        self.results.append(manifest := assembly.manifest())
        await self._accept(sealing.seal_manifest(manifest, state.stamp), tickets)
        if state.status == "completed":
            await self._thread.run(completions.note, self._outbox.group, state.head.id, state.stamp)
        elif manifest.report and not state.report_stamp:  # It has replaced any completed one.
            await self._thread.run(completions.forget, self._outbox.group, state.head.id)
        self.conflicts = assembly.conflicts
        if manifest.conflicts:
            message = "some scenarios and trials had differing results; the report has one of each, and the batches all"
            logs.warn(message, run=state.head.id, results_left_out=manifest.conflicts, first=assembly.conflicts[0])
        return assembly
