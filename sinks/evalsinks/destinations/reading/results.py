"""The results in one open store."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypeVar

from evalsinks.delivery.sink import SinkError, Store, StoredObject
from evalsinks.destinations.reading import batches, objects
from evalsinks.destinations.reading.entries import Entry, Listing, NoSuchResultError, Result, Skipped, Source
from evalsinks.destinations.reading.heads import Head, read_head
from evalsinks.destinations.reading.objects import Objects
from evalsinks.redaction.payload import digest_of
from evalsinks.report import codec, keys, model, runs, times
from evalsinks.report.errors import ReportError, UnknownVersionError
from evalsinks.report.model import Report
from evalsinks.report.runs import Batch, Part, RunManifest, RunStatus
from evalsinks.runtime.threads import Threads

T = TypeVar("T")

_READS_AT_ONCE = 16
_LARGE_AT_ONCE = 2
_LARGE_BYTES = 4 << 20
_INLINE_BYTES = 16 << 10  # Decoding so little costs less than the trip to a thread.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Stored(NamedTuple):
    head: Head | Report
    digest: str
    body: bytes


class _Found(NamedTuple):
    """An entry, and where its samples are: a report's bytes, a run's parts, or a report made from batches."""

    entry: Entry
    samples: bytes | RunManifest | Report


class Results:
    """Every call raises `SinkError` if the store cannot be read. Loading raises `ReportError` for a broken result."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._thread = Threads(1)
        self._small, self._large = asyncio.Semaphore(_READS_AT_ONCE), asyncio.Semaphore(_LARGE_AT_ONCE)
        self._batches: dict[str, dict[StoredObject, Batch]] = {}

    async def list(
        self, *, limit: int | None = None, after: str | None = None, where: Callable[[Entry], bool] | None = None
    ) -> Listing:
        """The newest results that satisfy `where`. All keys are listed, but only the page's objects are read."""
        if limit is not None and limit < 1:
            raise ValueError("limit must be at least 1")
        waiting = await self._thread.run(_newest_first, [stored async for stored in self.store.list()], after)
        page, done = Listing([], [], None), 0
        while done < len(waiting) and len(page.entries) != limit:
            wanted = 256 if limit is None else max(limit - len(page.entries), _READS_AT_ONCE if done else 1)
            for described in await _gather(map(self._describe, waiting[done : done + wanted])):
                done += 1
                if isinstance(described, Skipped):
                    page.skipped.append(described)
                elif where is None or where(described):
                    page.entries.append(described)
                if len(page.entries) == limit:
                    break
        return page._replace(next=_position(waiting[done - 1]) if done < len(waiting) else None)

    async def changed(self, known: Mapping[str, int]) -> AsyncIterator[Sequence[Entry]]:
        """For keeping an index: the entries whose `updated`, in microseconds, is not the known one, newest first."""
        listed = await self._thread.run(_newest_first, [stored async for stored in self.store.list()], None)
        waiting = [own for own in listed if known.get(own.id) != microseconds(own.updated)]
        for start in range(0, len(waiting), 256):
            described = await _gather(map(self._describe, waiting[start : start + 256]))
            yield [entry for entry in described if isinstance(entry, Entry)]

    async def load(self, id: str) -> Result:
        """The result with all its samples. Loading a run under way again reads only the batches that are new."""
        entry, parts = await self.load_parts(id)
        reports = [part async for part in parts]
        return Result(entry, reports[0] if len(reports) == 1 else await self._thread.run(_joined, entry, reports))

    async def load_parts(self, id: str) -> tuple[Entry, AsyncIterator[Report]]:
        """The entry, and its samples as one or more valid reports, each read when it is asked for."""
        prefixes = (keys.report(id), keys.run_folder(id))
        listed = [stored for prefix in prefixes async for stored in self.store.list(prefix)]
        if (own := objects.by_id(listed).get(id)) is None:
            raise NoSuchResultError("the store has no report or run with this id")
        self._batches = {id: self._batches.get(id, {})}
        found = await self._find(own)
        return found.entry, self._parts(id, found.samples)

    async def _parts(self, id: str, samples: bytes | RunManifest | Report) -> AsyncIterator[Report]:
        if isinstance(samples, RunManifest):
            for number, part in enumerate(samples.parts, 1):
                body = await self.store.read(keys.part(id, part.digest))
                yield await self._thread.run(_decode_part, body, part, f"{number} of {len(samples.parts)}")
        else:
            yield samples if isinstance(samples, Report) else await self._thread.run(codec.decode, samples)

    async def _describe(self, own: Objects) -> Entry | Skipped:
        try:
            async with self._large if own.report and own.report.size > _LARGE_BYTES else self._small:
                keys.checked_id(own.id)
                return (await self._find(own)).entry
        except UnknownVersionError:
            return Skipped(own.id, "it is in no format that this release stores")
        except ReportError as error:
            return Skipped(own.id, str(error))
        except SinkError as error:
            if error.kind not in ("permission", "rejected"):  # Any other failure is the store's, not this object's.
                raise
            return Skipped(own.id, str(error))

    async def _find(self, own: Objects) -> _Found:
        manifest = await self._read(own.manifest, runs.decode_manifest) if own.manifest else None
        if manifest and manifest.report:
            # The run's report may have arrived since the keys were listed, or been replaced by a plain one.
            stored = await self._read(own.report or StoredObject(keys.report(own.id), 0, own.updated), _stored)
            if stored is None:
                raise ReportError("the run has ended, but its report is missing from the store")
            if stored.digest != manifest.report:
                return _Found(_entry(own, "completed", stored.head, "report"), stored.body)
            # A report names no target if every sample has a target error, but its run does.
            entry = _entry(own, manifest.status, stored.head, "report")._replace(target=manifest.target)
            return _Found(entry, stored.body)
        run: RunManifest | Report | None = manifest
        if manifest is None and own.batches:
            run = await self._so_far(own, None)
        if own.report and own.report_is_newest and (stored := await self._read(own.report, _stored)):
            # A run's own report can arrive before the `run.json` that says how it ended.
            is_the_runs_own = run is not None and stored.head.started_at == run.started_at
            if not is_the_runs_own:
                return _Found(_entry(own, "completed", stored.head, "report"), stored.body)
        if run is None:
            raise NoSuchResultError("the report was removed while it was being read")
        if manifest and manifest.parts:
            return _Found(_entry(own, manifest.status, manifest, "parts"), manifest)
        report = run if isinstance(run, Report) else await self._so_far(own, manifest)
        entry = _entry(own, manifest.status if manifest else "running", report, "batches")
        if manifest and manifest.status == "completed" and report.summary.samples < manifest.summary.samples:
            raise ReportError("the run has ended, but its report is missing from the store")
        return _Found(entry._replace(target=run.target), report)

    async def _so_far(self, own: Objects, manifest: RunManifest | None) -> Report:
        known = self._batches.get(own.id, {})
        new = [stored for stored in own.batches if stored not in known]
        for start in range(0, len(new), _READS_AT_ONCE):
            some = new[start : start + _READS_AT_ONCE]
            read = await _gather(self._read(stored, runs.decode_batch) for stored in some)
            known.update({stored: batch for stored, batch in zip(some, read, strict=True) if batch})
        present = [known[stored] for stored in own.batches if stored in known]
        return await self._thread.run(batches.report_so_far, own.id, manifest, present)

    async def _read(self, stored: StoredObject, decode: Callable[[bytes], T]) -> T | None:
        try:
            codec.check_size(stored.size)
            body = await self.store.read(stored.key)
            if body is None:
                return None
            return decode(body) if len(body) <= _INLINE_BYTES else await self._thread.run(decode, body)
        except ReportError as error:
            if "/" in stored.key:
                error.rule += " (in run.json)" if stored.key.endswith(".json") else " (in one of the run's batches)"
            raise


async def _gather(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Unlike `asyncio.gather`, a failure leaves no read running on a store that is about to close."""
    tasks = list(map(asyncio.ensure_future, calls))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _stored(body: bytes) -> _Stored:
    return _Stored(read_head(body), digest_of(body), body)


def _entry(own: Objects, status: RunStatus, head: Head | Report | RunManifest, source: Source) -> Entry:
    started, ended = times.as_datetime(head.started_at), times.as_datetime(head.ended_at)
    return Entry(own.id, status, head.suite, head.target, head.summary, started, ended, own.updated, source)


def _decode_part(body: bytes | None, part: Part, which: str) -> Report:
    if body is None or digest_of(body) != part.digest:
        raise ReportError(f"part {which} of the run is {'missing from the store' if body is None else 'damaged'}")
    return codec.decode(body)


def _joined(entry: Entry, parts: Sequence[Report]) -> Report:
    first, samples = parts[0], [sample for part in parts for sample in part.samples]
    evaluators = {evaluator.name: evaluator.revision for evaluator in first.provenance.evaluators}
    return model.build(first.id, entry.suite, entry.target, first.started_at, first.ended_at, samples, evaluators)


def microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def _rank(own: Objects) -> tuple[int, str]:
    return microseconds(own.updated), own.id


def _position(own: Objects) -> str:
    return "{}:{}".format(*_rank(own))


def _newest_first(listed: Sequence[StoredObject], after: str | None) -> list[Objects]:
    found = sorted(objects.by_id(listed).values(), key=_rank, reverse=True)
    if after is None:
        return found
    micros, _, id = after.partition(":")
    with suppress(ValueError):
        last = (int(micros), id)
        return [own for own in found if _rank(own) < last]
    raise ReportError("must be the `next` of an earlier page", "after")
