"""Which content ends at a key, and where the other is kept."""

import asyncio
from collections.abc import Sequence
from enum import Enum, auto
from weakref import WeakValueDictionary

from evalsinks.delivery.sink import Hint, SinkError, StoreNote
from evalsinks.destinations.s3.bucket import NO_STAMP, ConditionRefusedError, S3Bucket, S3Object
from evalsinks.destinations.s3.hints import S3Hint, S3Note
from evalsinks.redaction.payload import Payload

_IF_ABSENT = {"if-none-match": "*"}
_ROUNDS = 4  # Of reading and replacing, while other writers keep getting in between.
_REMEMBERED_RUNS = 10_000


class _Unreadable(Enum):
    OBJECT = auto()


class S3Writer:
    def __init__(self, bucket: S3Bucket) -> None:
        self.bucket = bucket
        chosen = bucket.client.settings.conditional
        # None until the store has shown whether it honours conditions.
        self._conditional: bool | None = chosen == "yes" if chosen else bucket.client.place.is_aws or None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._own_manifests: dict[str, int] = {}

    async def write(self, payload: Payload) -> Sequence[Hint]:
        async with self._turns.setdefault(payload.key, asyncio.Lock()):
            ours = S3Object.of(payload)
            if self._conditional is not False:
                try:
                    return await self._with_conditions(payload, ours)
                except ConditionRefusedError:
                    pass
            notes = await self._without_conditions(payload, ours)
            self._conditional = False  # Only now: had that failed too, the condition was not what was refused.
            return notes

    async def _with_conditions(self, payload: Payload, ours: S3Object) -> Sequence[Hint]:
        # A store that ignores conditions would overwrite in silence, so an untried one is read first.
        theirs = None if self._conditional else await self._look(payload.key)
        for _ in range(_ROUNDS):
            if isinstance(theirs, S3Object) and (notes := await self._settle(payload, ours, theirs)) is not None:
                return notes
            condition = {"if-match": theirs.etag} if isinstance(theirs, S3Object) else _IF_ABSENT
            if await self.bucket.put(payload.key, ours, condition):
                self._remember(payload)
                return () if self._conditional else await self._try_conditions(payload, ours)
            if self._conditional is None:
                self._conditional = True
            expected, theirs = theirs, await self._look(payload.key)
            if theirs is _Unreadable.OBJECT:
                return await self._beside_the_unreadable(payload, ours)
            if theirs and theirs == expected:  # It failed a condition that holds.
                raise ConditionRefusedError("misconfigured", S3Hint.BAD_OPTION)
        raise SinkError("unavailable", S3Hint.CONTENDED)

    async def _try_conditions(self, payload: Payload, ours: S3Object) -> Sequence[Hint]:
        """Repeat a write that has just succeeded, on a condition that is now false."""
        if self._conditional is None:
            honoured = not await self.bucket.put(payload.key, ours, _IF_ABSENT)
            self._conditional = honoured and self._conditional is not False
        return () if self._conditional else await self._insure(payload, ours)

    async def _without_conditions(self, payload: Payload, ours: S3Object) -> Sequence[Hint]:
        insured = await self._insure(payload, ours)
        theirs = None if _is_written_once(payload) else await self._look(payload.key)
        if theirs is _Unreadable.OBJECT:
            return [S3Note.UNCHECKED] if insured else await self._beside_the_unreadable(payload, ours)
        if theirs and (notes := await self._settle(payload, ours, theirs)) is not None:
            return [*notes, *insured]
        await self.bucket.put(payload.key, ours)
        return insured

    async def _insure(self, payload: Payload, ours: S3Object) -> Sequence[Hint]:
        """Where a racing writer can overwrite a report unseen, its copy is all that keeps it."""
        if not payload.superseded_key(ours.digest):
            return ()
        await self._keep(payload, ours)
        return [S3Note.NO_CONDITIONS]

    async def _settle(self, payload: Payload, ours: S3Object, theirs: S3Object) -> Sequence[Hint] | None:
        """Keep the loser if it matters. Returns the notes if theirs stays, and None if ours is to be put."""
        wins = (ours.stamp, ours.body) > (theirs.stamp, theirs.body)
        loser = theirs if wins else ours
        keep = ours.digest != theirs.digest and (loser.stamp == NO_STAMP or payload.superseded_key(loser.digest))
        if keep:
            await self._keep(payload, loser)
        return None if wins else [StoreNote.SUPERSEDED] if keep else ()

    async def _beside_the_unreadable(self, payload: Payload, ours: S3Object) -> Sequence[Hint]:
        if _is_written_once(payload):
            return ()
        if (stamp := self._own_manifests.get(payload.key)) is not None:
            # A run has one owner, so the `run.json` that is there is the one that this writer put.
            if ours.stamp > stamp:
                await self.bucket.put(payload.key, ours)
                self._remember(payload)
            return ()
        await self._keep(payload, ours)
        return [S3Note.UNCHECKED]

    async def _keep(self, payload: Payload, content: S3Object) -> None:
        key = payload.superseded_key(content.digest) or f"superseded/{payload.key}/{content.digest}"
        await self.bucket.put(key, content, _IF_ABSENT if self._conditional else {})

    async def _look(self, key: str) -> S3Object | _Unreadable | None:
        try:
            return await self.bucket.content(key)
        except SinkError as error:
            if error.hint not in (S3Hint.MAY_NOT_READ, S3Hint.ARCHIVED):
                raise
        return _Unreadable.OBJECT

    def _remember(self, payload: Payload) -> None:
        if payload.kind == "run":
            self._own_manifests[payload.key] = payload.stamp
            if len(self._own_manifests) > _REMEMBERED_RUNS:
                del self._own_manifests[next(iter(self._own_manifests))]


def _is_written_once(payload: Payload) -> bool:
    """Batches are named by a random writer and parts by their digest, so only the same bytes can be there."""
    return payload.kind in ("samples", "events") or (payload.kind == "report" and "/" in payload.key)
