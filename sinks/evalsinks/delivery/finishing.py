"""Assembling a shared run from the batches that its workers left in a store."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from evalsinks.delivery.assembly import end_time
from evalsinks.delivery.journal import Journal, Row, RunState
from evalsinks.delivery.outbox import Outbox
from evalsinks.delivery.outcomes import Delivery
from evalsinks.delivery.publisher import Publisher
from evalsinks.delivery.sink import SinkError, Store, StoredObject
from evalsinks.delivery.threads import Threads
from evalsinks.redaction import runs as sealing
from evalsinks.redaction import stamps
from evalsinks.redaction.key import KEY_VARIABLE
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import fingerprints
from evalsinks.report import building, codec, keys, runs, times
from evalsinks.report.errors import ReportError
from evalsinks.report.runs import RunHead, RunManifest

T = TypeVar("T")

_READS_AT_ONCE = 16


class IncompleteRunError(ReportError):
    """The store has fewer of the run's samples than were expected. Nothing was written."""


class Finished(NamedTuple):
    """`conflicts` lists the scenarios and trials that had differing results, of which the earliest is kept."""

    manifest: RunManifest
    conflicts: Sequence[tuple[str, int]]
    delivery: Delivery


async def _listing(store: Store, folder: str) -> list[StoredObject]:
    return [item async for item in store.list(folder)]


async def _within(seconds: float, reading: Awaitable[T]) -> T:
    try:
        return await asyncio.wait_for(reading, seconds)
    except TimeoutError:
        raise SinkError("timeout") from None


async def finish_run(
    outbox: Outbox, redactor: Redactor, store: Store, id: str, expected: int | None, *, durable_only: bool
) -> Finished:
    folder, thread = keys.run_folder(id), Threads(1)
    seconds = outbox.policy.time_limit(codec.MAX_BYTES)
    stored = await _within(seconds, _listing(store, folder))
    batches = [item.key for item in stored if item.key.endswith(".jsonl") and "/" not in item.key[len(folder) :]]
    gathered = await thread.run(_Gathered, id)
    try:
        for start in range(0, len(batches), _READS_AT_ONCE):
            some = batches[start : start + _READS_AT_ONCE]
            await thread.run(gathered.add, some, await _within(seconds, asyncio.gather(*map(store.read, some))))
        state = await thread.run(gathered.final_state, redactor, expected)
        publisher = Publisher(outbox, redactor, thread, durable_only=durable_only)
        assembly = await publisher.send_result(state, gathered.journal.rows_in_order())
    finally:
        await thread.run(gathered.close)
    return Finished(assembly.manifest(), assembly.conflicts, publisher.delivery)


class _Gathered:
    """The batches' samples in a scratch journal, which sorts them without holding them in memory. Every call blocks."""

    def __init__(self, id: str) -> None:
        self._id = id
        self.journal = Journal.scratch()
        self._state: RunState | None = None
        self._fingerprints: set[str] = set()
        self._last_id = self._last_added = 0

    def add(self, keys: Sequence[str], bodies: Sequence[bytes | None]) -> None:
        for key, body in zip(keys, bodies, strict=True):
            try:
                if body is not None:
                    self._add(runs.decode_batch(body))
            except ReportError as error:
                raise type(error)(f"{error} (in the batch {key.rpartition('/')[2]!r})") from None

    def _add(self, batch: runs.Batch) -> None:
        head, samples = batch.header.run, batch.samples
        state = self._state or RunState(head=head, is_owner=True, status="completed", stamp=0)
        names = {name for sample in samples for a in sample.assessments for name in (a.evaluator, a.revision)}
        self._fingerprints |= fingerprints([head.suite, head.target, *names, *(s.scenario_id for s in samples)])
        if len(self._fingerprints) > 1:
            raise ReportError(f"the workers masked ids under different keys; give them all the same {KEY_VARIABLE}")
        if (head.id, head.suite, head.target) != (self._id, state.head.suite, state.head.target):
            raise ReportError("the workers disagree on the run's id, suite or target")
        earliest = min(state.head, head, key=_start)
        self._state = replace(state, head=earliest, evaluators=building.revisions_of(samples, state.evaluators))
        added = batch.header.added_nanos()
        described = enumerate(zip(samples, added, codec.encode_samples(samples), strict=True), self._last_id + 1)
        self.journal.save(
            self._state, [Row.of(id, s.scenario_id, s.trial_index, at, line) for id, (s, at, line) in described]
        )
        self._last_id, self._last_added = self._last_id + len(samples), max(self._last_added, *added, 0)

    def final_state(self, redactor: Redactor, expected: int | None) -> RunState:
        found = self.journal.count()
        if self._state is None:
            raise IncompleteRunError("the store has no batches of this run; check the id and the URL")
        if expected is not None and found < expected:
            raise IncompleteRunError(f"only {found:,} of the {expected:,} samples expected have arrived")
        # What was read from a store is sealed again, like anything else from outside.
        head = self._state.head
        head = sealing.seal_head(redactor, head.id, head.suite, head.target, head.started_at)
        # Above any worker's clock, so that a late recovery on its machine cannot replace this report, and higher
        # for each sample more, so that finishing again does.
        stamp = max(stamps.next_stamp(), self._last_added + (1 + self._last_id) * stamps.STEP)
        return replace(self._state, head=head, stamp=stamp, ended_at=end_time(self._state, self._last_added))

    def close(self) -> None:
        self.journal.close()


def _start(head: RunHead) -> int:
    return times.to_nanos(head.started_at) or 0
