"""Delivering the payloads of one sink's messages. The attempt, its error classes and the back-off are the library's."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from evalsinks import Failure, Outcome, Payload
from evalsinks.delivery.guard import GuardedSink
from evalsinks.delivery.outcomes import State
from evalsinks.delivery.retry import Attempt
from evalsinks_service.logs import log
from evalsinks_service.queues.base import QueueError, all_of
from evalsinks_service.queues.jetstream.layout import sink_key
from evalsinks_service.queues.jetstream.ledger import HEALTH
from evalsinks_service.queues.jetstream.pace import Pace
from evalsinks_service.queues.jetstream.parcels import Contents, Label
from evalsinks_service.queues.jetstream.queue import JetStreamQueue

_HEALTH_SECONDS = 5.0
_FAILURES_LOGGED = 3
_FAILURES_TO_GIVE_BACK = 2  # One may be a single payload's fault.
_DAMAGED = Failure("damaged", "The queue's copy is damaged, or from a later release, so it was not sent.")


@dataclass(slots=True)
class Claim:
    """A message that this worker holds. `attempts` counts this time too."""

    label: Label
    data: bytes
    sequence: int
    attempts: int
    unattempted: int
    may_probe: bool
    """Whether one of its payloads is tried even while the sink is failing."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    retry_after: float = 0.0
    unpacking: asyncio.Future[list[Payload | None]] | None = None

    @property
    def is_shared(self) -> bool:
        return len(self.label.payloads) > 1

    def count(self, state: State) -> int:
        return sum(outcome.state == state for outcome in self.outcomes.values())


class Courier:
    def __init__(
        self,
        queue: JetStreamQueue,
        outlet: GuardedSink,
        pace: Pace,
        on_attempted: Callable[[], None],
        on_delivered: Callable[[str, int], None],
    ) -> None:
        self._queue, self._outlet, self._pace = queue, outlet, pace
        self._on_attempted, self._on_delivered = on_attempted, on_delivered
        self._key, self._ledger = sink_key(outlet.name), queue.ledger
        self._health_due, self._was_failing = 0.0, False

    async def deliver(self, claim: Claim) -> bool:
        """Whether the message may go. Its outcomes are stored by then, so a delivery is never in neither place."""
        if not claim.label.payloads:
            await self._bury(claim, None, _DAMAGED)
            return True
        for sequence in claim.label.after:
            if await self._queue.api.get(self._queue.layout.queue.name, seq=sequence):
                return False
        if not claim.is_shared:
            await self._settle(claim, 0)
            return not claim.count("pending")
        if claim.attempts > 1:
            claim.outcomes = await self._ledger.recorded_shared(claim.sequence, self._key)
        before = len(claim.outcomes)
        places = [place for place, each in enumerate(claim.label.payloads) if each.identity not in claim.outcomes]
        first = (claim.attempts - 1) % (len(places) or 1)  # They take turns to be the probe.
        try:
            await all_of(self._settle(claim, place) for place in places[first:] + places[:first])
        finally:  # Whatever became of the others, these must not be sent again.
            delivered = {identity: each for identity, each in claim.outcomes.items() if each.state == "delivered"}
            if len(delivered) > before:
                await self._ledger.record_shared(claim.sequence, self._key, delivered)
        return not claim.count("pending")

    async def _settle(self, claim: Claim, place: int) -> None:
        described = claim.label.payloads[place]
        if claim.attempts > 1 and await self._was_settled(claim, described.identity):
            return  # The acknowledgement may be all that was lost.
        async with self._pace.slot(described.size):
            may_probe, claim.may_probe = claim.may_probe, False
            if self._pace.failures >= _FAILURES_TO_GIVE_BACK and not may_probe:
                claim.outcomes[described.identity] = Outcome("pending")  # Another worker may have more luck.
                return
            claim.unpacking = claim.unpacking or asyncio.ensure_future(self._unpack(claim))
            payload = (await claim.unpacking)[place]
            attempt = await self._attempt(payload) if payload else Attempt(_DAMAGED)
        claim.unattempted -= 1
        self._on_attempted()
        if payload is None and await self._was_settled(claim, described.identity):
            return  # Its chunks went when a double of it was delivered.
        state: State = "pending" if not attempt.is_final else "dead" if attempt.failure else "delivered"
        outcome = claim.outcomes[described.identity] = Outcome(state, claim.attempts, attempt.failure, attempt.notes)
        claim.retry_after = max(claim.retry_after, attempt.retry_after)
        if attempt.failure and attempt.is_final:
            await self._bury(claim, payload, attempt.failure)
        if attempt.failure or not claim.is_shared:
            await self._ledger.record(described.identity, self._key, outcome)
        await self._publish_health(attempt)

    async def _was_settled(self, claim: Claim, identity: str) -> bool:
        """A dead letter counts only in a shared message, which comes again for the sake of the others."""
        earlier = await self._ledger.recorded(identity, self._key)
        if earlier and (earlier.state == "delivered" or (earlier.state == "dead" and claim.is_shared)):
            claim.outcomes[identity] = earlier
        return identity in claim.outcomes

    async def _unpack(self, claim: Claim) -> list[Payload | None]:
        return claim.label.restore(await self._queue.parcels.unpack(claim.label, claim.data) or b"")

    async def _attempt(self, payload: Payload) -> Attempt:
        name, started = self._outlet.name, self._pace.clock()
        attempt, failures = await self._outlet.write(payload), self._pace.failures
        self._pace.note(attempt, started)
        if attempt.failure is None:
            self._queue.delivered[name] += 1
            self._on_delivered(name, payload.stamp)
        elif not attempt.is_final:
            self._queue.retried[name] += 1
            if failures < self._pace.failures == _FAILURES_LOGGED:
                log.warning("a sink is failing; its payloads are kept", sink=name, error=str(attempt.failure))
        return attempt

    async def _bury(self, claim: Claim, payload: Payload | None, failure: Failure) -> None:
        data = claim.data
        if payload and claim.is_shared:
            data = await self._queue.parcels.pack(await Contents.of(payload.body, [payload]), self._key)
        await self._queue.bury(self._key, data, failure)
        log.warning("a payload is kept as a dead letter", sink=self._outlet.name, error=str(failure))

    async def _publish_health(self, attempt: Attempt) -> None:
        """Tell the replicas when it changes, and from time to time."""
        now, is_failing = self._pace.clock(), not attempt.is_final
        if is_failing != self._was_failing or now > self._health_due:
            self._health_due, self._was_failing = now + _HEALTH_SECONDS, is_failing
            health = Outcome("pending", self._pace.failures, attempt.failure) if is_failing else Outcome("delivered")
            with suppress(QueueError):
                await self._ledger.record(HEALTH, self._key, health)
