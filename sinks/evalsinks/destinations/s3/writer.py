"""The versioned put on S3, with and without conditional writes and the right to read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Self
from weakref import WeakValueDictionary

import anyio

from evalsinks.delivery.sink import Hint, SinkError
from evalsinks.delivery.versioning import Resolution, Version, resolve, superseded_key
from evalsinks.destinations.s3.bucket import IF_ABSENT, ConditionRefusedError, S3Bucket, S3Object
from evalsinks.destinations.s3.client import S3Client
from evalsinks.destinations.s3.hints import S3Hint, S3Note
from evalsinks.destinations.s3.settings import S3Settings
from evalsinks.redaction.payload import Payload
from evalsinks.report.kinds import KINDS
from evalsinks.runtime.threads import Threads

_ROUNDS = 4  # Of reading and replacing, while other writers keep getting in between.
_REMEMBERED_RUNS = 10_000


class _Unreadable(Enum):
    OBJECT = auto()


class S3Writer:
    def __init__(self, bucket: S3Bucket) -> None:
        self.bucket = bucket
        chosen = bucket.client.settings.conditional
        # None until the store has shown whether it honours conditions.
        self._conditional: bool | None = chosen == "yes" if chosen else bucket.client.is_aws or None
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._own_manifests: dict[str, S3Object] = {}

    @classmethod
    async def open(cls, settings: S3Settings, threads: Threads) -> Self:
        await (client := S3Client(settings, threads)).open()
        return cls(S3Bucket(client))

    async def write(self, payload: Payload) -> Sequence[Hint]:
        if KINDS[payload.kind].is_disposable:
            await self._overwrite(payload)
            return ()
        async with self._locks.setdefault(payload.key, anyio.Lock(fast_acquire=True)):
            if self._conditional is not False:
                try:
                    return await self._with_conditions(payload)
                except ConditionRefusedError:
                    pass
            notes = await self._without_conditions(payload)
            self._conditional = False  # Only now: had that failed too, the condition was not what was refused.
            return notes

    async def _overwrite(self, payload: Payload) -> None:
        try:
            await self._put(payload, {})
        except SinkError as error:
            if error.kind != "permission":
                raise
            theirs = await self._look(payload.key)  # A bucket's policy may demand a condition.
            if not await self._put(payload, {"IfMatch": theirs.etag} if isinstance(theirs, S3Object) else IF_ABSENT):
                raise

    async def _with_conditions(self, payload: Payload) -> Sequence[Hint]:
        # A store that ignores conditions would overwrite in silence, so an untried one is read first.
        theirs = None if self._conditional else await self._look(payload.key)
        for _ in range(_ROUNDS):
            stored = theirs if isinstance(theirs, S3Object) else None
            resolution = await self._settle(payload, stored)
            if not resolution.replaces:
                return resolution.notes
            put = self._replace(payload, {"IfMatch": stored.etag}) if stored else self._put(payload, IF_ABSENT)
            if (is_stored := await put) is None:
                return await self._store_beside(payload, S3Note.NOT_REPLACED)
            if is_stored:
                return [*resolution.notes, *await self._try_conditions(payload)]
            if self._conditional is None:
                self._conditional = True
            theirs = await self._look(payload.key)
            if theirs is _Unreadable.OBJECT:
                return await self._beside_the_unreadable(payload)
            if theirs and theirs == stored:  # It failed a condition that holds.
                raise ConditionRefusedError("misconfigured", S3Hint.BAD_OPTION)
        raise SinkError("unavailable", S3Hint.CONTENDED)

    async def _try_conditions(self, payload: Payload) -> Sequence[Hint]:
        """Repeat a write that has just succeeded, on a condition that is now false."""
        if self._conditional is None:
            honoured = not await self._put(payload, IF_ABSENT)
            self._conditional = honoured and self._conditional is not False
        return () if self._conditional else await self._insure(payload)

    async def _without_conditions(self, payload: Payload) -> Sequence[Hint]:
        insured = await self._insure(payload)
        theirs = None if payload.is_write_once else await self._look(payload.key)
        if theirs is _Unreadable.OBJECT:
            return [S3Note.UNCHECKED] if insured else await self._beside_the_unreadable(payload)
        replaces, _, notes = await self._settle(payload, theirs)
        if replaces:
            await self._put(payload, {})
        return [*notes, *insured]

    async def _insure(self, payload: Payload) -> Sequence[Hint]:
        """Where a racing writer can overwrite a report unseen, its copy is all that keeps it."""
        return await self._store_beside(payload, S3Note.NO_CONDITIONS) if payload.is_whole_report else ()

    async def _beside_the_unreadable(self, payload: Payload) -> Sequence[Hint]:
        if payload.is_write_once:
            return ()
        if own := self._own_manifests.get(payload.key):  # A run has one owner, so this is what is there.
            is_denied = (await self._settle(payload, own)).replaces and await self._replace(payload, {}) is None
            return await self._store_beside(payload, S3Note.NOT_REPLACED) if is_denied else ()
        return await self._store_beside(payload, S3Note.UNCHECKED)

    async def _store_beside(self, payload: Payload, note: S3Note) -> Sequence[Hint]:
        await self._keep(superseded_key(payload, payload.digest), _object_of(payload))
        return [note]

    async def _settle(self, payload: Payload, theirs: S3Object | None) -> Resolution:
        """Decide which content is to have the key, and store the other if it is to be kept."""
        if theirs is None:
            return Resolution(True, None, [])
        size, version = max(len(payload.body), len(theirs.body)), Version(theirs.body, theirs.stamp)
        resolution = await self.bucket.hashing(size, lambda: resolve(payload, version))
        if resolution.loser_key:
            await self._keep(resolution.loser_key, theirs if resolution.replaces else _object_of(payload))
        return resolution

    async def _keep(self, key: str, content: S3Object) -> None:
        """The key is named by the content's digest, so the condition is only for a policy that demands one."""
        if self._conditional is not False:
            with suppress(ConditionRefusedError):
                await self.bucket.put(key, content, IF_ABSENT)
                return
        await self.bucket.put(key, content)

    async def _replace(self, payload: Payload, condition: Mapping[str, str]) -> bool | None:
        """None if it is denied, as by a policy that allows only new keys."""
        try:
            return await self._put(payload, condition)
        except SinkError as error:
            if error.hint is not S3Hint.MAY_NOT_PUT:
                raise
        return None

    async def _put(self, payload: Payload, condition: Mapping[str, str]) -> bool:
        is_stored = await self.bucket.put(payload.key, ours := _object_of(payload), condition)
        if is_stored and payload.kind == "run":
            self._own_manifests[payload.key] = ours
            if len(self._own_manifests) > _REMEMBERED_RUNS:
                del self._own_manifests[next(iter(self._own_manifests))]
        return is_stored

    async def _look(self, key: str) -> S3Object | _Unreadable | None:
        try:
            return await self.bucket.get(key)
        except SinkError as error:
            if error.hint not in (S3Hint.MAY_NOT_READ, S3Hint.ARCHIVED):
                raise
        return _Unreadable.OBJECT


def _object_of(payload: Payload) -> S3Object:
    kind = KINDS[payload.kind]
    type = "application/gzip" if kind.is_compressible and payload.key.endswith(".gz") else kind.content_type
    return S3Object(payload.body, payload.stamp, type, payload.digest)
