"""What became of each payload at each sink: workers write it, and any replica reads it."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec

from evalsinks import Failure, Outcome
from evalsinks_service.queues.jetstream.client import RetryingClient
from evalsinks_service.queues.jetstream.codec import header_of
from evalsinks_service.queues.jetstream.layout import StreamLayout

T = TypeVar("T")

HEALTH = "health"
DECLINED = Outcome("dead", 0, Failure("dropped", "The sink does not take this kind of payload."))
"""Recorded for a message that was published all the same. It has no dead letter, and receipts leave the sink out."""


class OutcomeStore:
    """The outcomes stream: a record for each payload and sink, or one for all that a shared message delivered."""

    def __init__(self, jetstream: RetryingClient, layout: StreamLayout) -> None:
        self._jetstream, self._queue, self._outcomes = jetstream, layout.queue, layout.outcomes

    async def record(self, identity: str, key: str, outcome: Outcome) -> None:
        await self._jetstream.append(self._outcomes.subject(identity, key), msgspec.json.encode(outcome))

    async def record_shared(self, sequence: int, key: str, delivered: Mapping[str, Outcome]) -> None:
        await self._jetstream.append(self._outcomes.subject(sequence, key), msgspec.json.encode(delivered))

    async def recorded(self, identity: str, key: str) -> Outcome | None:
        return await self._read(identity, key, Outcome)

    async def recorded_shared(self, sequence: int, key: str) -> dict[str, Outcome]:
        return await self._read(sequence, key, dict[str, Outcome]) or {}

    async def _read(self, name: str | int, key: str, kind: type[T]) -> T | None:
        stored = await self._jetstream.last(self._outcomes.name, self._outcomes.subject(name, key))
        return msgspec.json.decode(stored.data, type=kind) if stored else None

    async def outcome(self, identity: str, key: str, sequence: int) -> Outcome | None:
        """The recorded outcome, or `pending` while the message is queued. None if the payload is not known."""
        if outcome := await self._latest(identity, key, sequence):
            return outcome
        stored = await self._jetstream.get(self._queue.name, sequence)
        if stored and (header := header_of(stored.data)) and any(each.identity == identity for each in header.payloads):
            return Outcome("pending")
        return await self._latest(identity, key, sequence)  # It may have been acknowledged since the first read.

    async def _latest(self, identity: str, key: str, sequence: int) -> Outcome | None:
        own = await self.recorded(identity, key)
        return (
            own if own and own.state == "delivered" else (await self.recorded_shared(sequence, key)).get(identity, own)
        )
