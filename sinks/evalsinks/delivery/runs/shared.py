"""Making one report of the batches that several workers have left in a store."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar, cast

import anyio
from msgspec.structs import replace

from evalsinks.delivery.guard import GuardedSink, failed_attempt
from evalsinks.delivery.outbox.outbox import Outbox
from evalsinks.delivery.outcomes import Delivery
from evalsinks.delivery.retry import Attempt
from evalsinks.delivery.runs.collector import BatchCollector, IncompleteRunError, decode_batch
from evalsinks.delivery.runs.journal import RunState
from evalsinks.delivery.runs.membership import BatchSpan, belonging, open_interval
from evalsinks.delivery.runs.publisher import RunPublisher
from evalsinks.delivery.sink import SinkError, Store, StoredObject, made_progress
from evalsinks.redaction import stamps
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import RedactionError
from evalsinks.report import codec, keys, runs, times
from evalsinks.report.errors import ReportError
from evalsinks.report.runs import RunManifest
from evalsinks.runtime import logs
from evalsinks.runtime.tasks import gather
from evalsinks.runtime.threads import Threads

T = TypeVar("T")

_READS_AT_ONCE = 16
_REMEDY = "use `evalsinks runs finish`"


class Finished(NamedTuple):
    """`conflicts` lists the scenarios and trials that had differing results, of which the earliest is kept."""

    manifest: RunManifest
    conflicts: Sequence[tuple[str, int]]
    delivery: Delivery


class StoredRun:
    """What one store has under a run's id. Every call may raise `SinkError`."""

    def __init__(self, store: GuardedSink, id: str, redactor: Redactor) -> None:
        self._guard, self._store, self._id, self._redactor = store, cast(Store, store.sink), id, redactor
        self.thread = Threads()

    async def listing(self) -> list[StoredObject]:
        async def listed() -> list[StoredObject]:
            return [stored async for stored in self._store.list(keys.run_folder(self._id))]

        return await self._guard.call(listed, codec.MAX_BYTES)

    async def _keys(self) -> list[str]:
        return [stored.key for stored in await self.listing()]

    async def manifest(self) -> RunManifest | None:
        body = await self._read(keys.manifest(self._id))
        return None if body is None else runs.decode_manifest(body)

    async def _read(self, key: str) -> bytes | None:
        body = await self._guard.call(lambda: self._store.read(key), codec.MAX_BYTES)
        made_progress()
        return body

    async def each_batch(self, names: Sequence[str], use: Callable[[str, runs.Batch], object]) -> None:
        def use_all(some: Sequence[str], bodies: Sequence[bytes | None]) -> None:
            for key, body in zip(some, bodies, strict=True):
                if body is not None:
                    use(key, decode_batch(key, body))

        for start in range(0, len(names), _READS_AT_ONCE):
            some = names[start : start + _READS_AT_ONCE]
            await self.thread.run(use_all, some, await gather(map(self._read, some)))

    async def collect(self, expected: int | None) -> tuple[BatchCollector, RunState]:
        """Every batch under the id, for `publish`."""
        collector = await self.thread.run(BatchCollector, self._id)
        try:
            now, names = stamps.next_stamp(), await self._keys()
            await self.each_batch([key for key in names if keys.is_batch(key)], collector.add)
            return collector, await self.thread.run(collector.final_state, self._redactor, now, expected)
        except BaseException:
            collector.close()
            raise

    async def merge(self, publisher: RunPublisher, owners_end: str) -> Attempt:
        """If the run has completed and its report lacks batches that belong in it, send the report again with them.

        `owners_end` is the `ended_at` that the caller gave the run, and is empty for a worker.
        """
        names: list[str] = []
        try:
            # For most owners one listing shows that no worker has joined, and that no other result has been sent.
            names = await self._keys() if owners_end else []
            if not owners_end or any(keys.is_joiners(key) or "/superseded/" in key for key in names):
                await self._merge(publisher, owners_end)
        except SinkError as error:
            if error.kind not in ("permission", "rejected"):
                return failed_attempt(error)
            if any(map(keys.is_joiners, names)):  # Many roles may only write, and then cannot tell. Readers can.
                self._warn_of_workers(error.kind)
        except (ReportError, RedactionError) as error:
            self._warn_of_workers(str(error))
        return Attempt()

    def _warn_of_workers(self, reason: str) -> None:
        logs.warn(f"a run's report lacks the workers that joined it; {_REMEDY}", run=self._id, reason=reason)

    async def _merge(self, publisher: RunPublisher, owners_end: str) -> None:
        now, manifest = stamps.next_stamp(), await self.manifest()
        if manifest is None or manifest.status != "completed":
            return  # Its owner, or whoever finishes it, will find these batches.
        is_own = manifest.ended_at == owners_end
        names, spans = [key for key in await self._keys() if keys.is_batch(key)], list[BatchSpan]()
        await self.each_batch(
            list(filter(keys.is_joiners, names)), lambda k, b: spans.append(BatchSpan.of(k, b.header))
        )
        joined = belonging(manifest, spans)
        if is_own and (others := {span.head for span in spans if span.key not in joined}):
            message = f"workers that did not overlap a run are not in its report; if they are its own, {_REMEDY}"
            logs.warn(message, run=self._id, workers=len(others))
        if not joined and (is_own or not owners_end):
            return

        def add(key: str, batch: runs.Batch) -> None:
            if key in joined or belonging(manifest, [BatchSpan.of(key, batch.header)]):
                collector.add(key, batch)

        with closing(await self.thread.run(BatchCollector, self._id)) as collector:
            await self.each_batch([key for key in names if key in joined or not keys.is_joiners(key)], add)
            if not collector.spans:
                return
            async for part in self._reports(manifest):
                report = await self.thread.run(codec.decode, part)
                if report.started_at != manifest.started_at:
                    return  # Another report has replaced the run's.
                await self.thread.run(collector.add_missing, report.samples)
            samples, conflicts = await self.thread.run(collector.journal.count)
            if samples > manifest.summary.samples or conflicts > manifest.conflicts:
                state = await self.thread.run(self._state_like, manifest, collector, now)
                await publisher.send_result(state, collector.journal.rows_in_order())

    async def _reports(self, manifest: RunManifest) -> AsyncIterator[bytes]:
        for key in [keys.part(self._id, part.digest) for part in manifest.parts] or [keys.report(self._id)]:
            if (body := await self._read(key)) is None:
                raise IncompleteRunError("the store lacks the run's report")
            yield body

    def _state_like(self, manifest: RunManifest, collector: BatchCollector, now: int) -> RunState:
        """Stamped just after the run's end, so that a later go outranks it, and higher for each batch more."""
        opened, closed = open_interval(manifest)
        was_finished = any(span.last == closed for span in collector.spans)  # Then its stamp is later than its end.
        ended = now if was_finished or not stamps.is_plausible(int(min(closed, 2**63))) else int(closed)
        state = collector.final_state(self._redactor, now)
        return replace(
            state,
            head=replace(state.head, started_at=times.parse(manifest.started_at, "started_at")[0]),
            ended_at=times.parse(manifest.ended_at, "ended_at")[0],
            began=opened,
            closed=int(min(closed, 2**63)),
            stamp=(ended // stamps.STEP + 1 + len(collector.spans)) * stamps.STEP,
        )


async def publish(collector: BatchCollector, state: RunState, publisher: RunPublisher) -> Finished:
    with closing(collector):
        result = await publisher.send_result(state, collector.journal.rows_in_order())
    await publisher.wait_unless_durable()
    return Finished(result.manifest, result.conflicts, publisher.delivery)


async def await_own_batches(outbox: Outbox, store: GuardedSink, id: str) -> None:
    """Raises `IncompleteRunError` unless the batches of the run that this router holds for the store get there."""
    for worker in [worker for worker in outbox.workers if worker.sink is store]:
        with anyio.move_on_after(outbox.settings.attempt_timeout) as waiting:
            worker.stop_gathering()
            while await outbox.has_pending(worker, keys.run_folder(id), "samples"):
                await outbox.progress.wait(0.05)
        if waiting.cancelled_caught:
            raise IncompleteRunError("this router's own batches of the run have not reached the store yet")
