"""Assembling a shared run from the batches that its workers left in a store."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from evalsinks.delivery.outcomes import Delivery
from evalsinks.delivery.runs.assembly import end_time
from evalsinks.delivery.runs.journal import Journal, Row, RunState
from evalsinks.delivery.runs.publisher import JOINER_MARK, Publisher
from evalsinks.delivery.settings import DeliverySettings
from evalsinks.delivery.sink import SinkError, Store, StoredObject
from evalsinks.redaction import runs as sealing
from evalsinks.redaction import stamps
from evalsinks.redaction.key import KEY_VARIABLE
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import fingerprints
from evalsinks.report import codec, keys, rules, runs, times
from evalsinks.report.errors import ReportError
from evalsinks.report.runs import RunHead, RunManifest
from evalsinks.runtime.executor import DaemonExecutor as Threads

T = TypeVar("T")

_Filter = Callable[[str, runs.Batch], bool]

_READS_AT_ONCE = 16


def _all(key: str, batch: runs.Batch) -> bool:
    return True


class IncompleteRunError(ReportError):
    """The store has fewer of the run's samples than were expected. Nothing was written."""


class Finished(NamedTuple):
    """`conflicts` lists the scenarios and trials that had differing results, of which the earliest is kept."""

    manifest: RunManifest
    conflicts: Sequence[tuple[str, int]]
    delivery: Delivery


class StoredRun:
    """A run's batches in a store. Every call may raise `SinkError`."""

    def __init__(self, store: Store, id: str, redactor: Redactor, policy: DeliverySettings) -> None:
        self._store, self._id, self._redactor = store, id, redactor
        self._folder = keys.run_folder(id)
        self._thread = Threads(1)
        self._patience = policy.time_limit(codec.MAX_BYTES)
        self._deadline: asyncio.Timeout | None = None

    def hurry(self, patience: float) -> None:
        """From now on, give up when the store takes longer than this to answer."""
        self._patience = patience
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(asyncio.get_running_loop().time() + patience)

    async def _in_time(self, reading: Awaitable[T]) -> T:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience) as self._deadline:
                    return await reading
        finally:
            self._deadline = None
        raise SinkError("timeout")

    async def _batches(self, mark: str = "") -> list[StoredObject]:
        stored = self._store.list(self._folder + mark)
        return [each async for each in stored if each.key.endswith(".jsonl") and "/" not in self._writer(each.key)]

    def _writer(self, key: str) -> str:
        return key.removeprefix(self._folder).rpartition("-")[0]

    async def joiners(self) -> dict[str, StoredObject]:
        """Each worker that has ever joined under this id, with its last batch."""
        batches = await self._in_time(self._batches(JOINER_MARK))
        return {self._writer(each.key): each for each in sorted(batches, key=lambda each: each.key)}

    async def was_added_to(self, batch: StoredObject, *, since: int) -> bool:
        """A store's own time can only rule it out: a bucket's is that of the upload, in whole seconds."""
        if batch.modified.timestamp() < since // 10**9:
            return False
        body = await self._in_time(self._store.read(batch.key))
        return body is not None and _last_added(await self._thread.run(runs.decode_batch, body)) > since

    async def is_outranked(self, results: Collection[RunManifest]) -> bool:
        """Whether the store has a result other than these, from `finish` or from a later run."""
        body = await self._in_time(self._store.read(keys.manifest(self._id)))
        return body is not None and runs.decode_manifest(body) not in results

    async def finish_with(self, joiners: Collection[str], owner: RunState, publisher: Publisher) -> None:
        """Send the owner's result again, under the stamp in its state, with these workers' samples."""
        own: set[tuple[str, int]] = set()

        def is_wanted(key: str, batch: runs.Batch) -> bool:
            if (writer := self._writer(key)).startswith(JOINER_MARK):
                return writer in joiners
            if is_own := owner.began < _last_added(batch) < owner.stamp:
                own.update((sample.scenario_id, sample.trial_index) for sample in batch.samples)
            return is_own

        async with self._gathered(is_wanted) as gathered:
            if len(own) < publisher.results[0].summary.samples:
                raise IncompleteRunError("the store lacks some of the owner's own batches")
            joint = await self._thread.run(gathered.final_state, self._redactor, None)
            if (joint.head.suite, joint.head.target) != (owner.head.suite, owner.head.target):
                raise ReportError("the workers disagree with the owner on the run's suite or target")
            await publisher.send_result(replace(owner, evaluators=joint.evaluators), gathered.journal.rows_in_order())

    async def finish(self, publisher: Publisher, expected: int | None) -> Finished:
        async with self._gathered(_all) as gathered:
            state = await self._thread.run(gathered.final_state, self._redactor, expected)
            assembly = await publisher.send_result(state, gathered.journal.rows_in_order())
        return Finished(assembly.manifest(), assembly.conflicts, publisher.delivery)

    @asynccontextmanager
    async def _gathered(self, is_wanted: _Filter) -> AsyncIterator["Gathered"]:
        names = [each.key for each in await self._in_time(self._batches())]
        gathered = await self._thread.run(Gathered, self._id, is_wanted)
        try:
            for start in range(0, len(names), _READS_AT_ONCE):
                some = names[start : start + _READS_AT_ONCE]
                bodies = await self._in_time(asyncio.gather(*map(self._store.read, some)))
                await self._thread.run(gathered.add, some, bodies)
            yield gathered
        finally:
            await self._thread.run(gathered.close)


class Gathered:
    """The batches' samples in a scratch journal, which sorts them without holding them in memory. Every call blocks."""

    def __init__(self, id: str, is_wanted: _Filter = _all) -> None:
        self._id, self._is_wanted = id, is_wanted
        self.journal = Journal.scratch()
        self._state: RunState | None = None
        self._fingerprints: set[str] = set()
        self._last_id = self._last_added = 0

    def add(self, keys: Sequence[str], bodies: Sequence[bytes | None]) -> None:
        for key, body in zip(keys, bodies, strict=True):
            try:
                if body is not None and self._is_wanted(key, batch := runs.decode_batch(body)):
                    self._add(batch)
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
        self._state = replace(state, head=earliest, evaluators=rules.revisions_of(samples, state.evaluators))
        described = enumerate(zip(batch.entries(), codec.encode_samples(samples), strict=True), self._last_id + 1)
        self.journal.save(self._state, [Row.of(id, *entry, line) for id, (entry, line) in described])
        self._last_id, self._last_added = self._last_id + len(samples), max(self._last_added, _last_added(batch))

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


def _last_added(batch: runs.Batch) -> int:
    return max(batch.header.added_nanos(), default=0)


def _start(head: RunHead) -> int:
    return times.to_nanos(head.started_at) or 0
