"""Accepting payloads durably, and keeping every lane supplied until the outbox is empty or closed."""

import asyncio
import errno
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from evalsinks import logs
from evalsinks.delivery.abilities import takes
from evalsinks.delivery.group_commit import GroupCommit
from evalsinks.delivery.groups import SinkGroup
from evalsinks.delivery.guard import GuardedSink
from evalsinks.delivery.outbox.file import OutboxRecord, SegmentFile
from evalsinks.delivery.outbox.holdings import Holdings
from evalsinks.delivery.outbox.receipts import RecordId
from evalsinks.delivery.outbox.segment import Segment
from evalsinks.delivery.outbox.worker import SinkWorker
from evalsinks.delivery.outcomes import Delivery, Failure, Outcome, SinkStats
from evalsinks.delivery.settings import DeliverySettings
from evalsinks.delivery.storage.disk import STORAGE_ERRORS, why_not_durable
from evalsinks.redaction.payload import Payload
from evalsinks.report.kinds import Kind

_MAX_MEMORY_BYTES = 256 << 20
_DROPPED = Failure("dropped", "The sink was down while both the outbox and memory were full. Send the original again.")


class OutboxFullError(OSError):
    """The payload had to be durable, and the outbox is full or cannot be written. Nothing was accepted."""


class EnqueueResult(NamedTuple):
    """Where an accepted payload is."""

    backlog: Segment
    id: int
    durable: bool


class _Request(NamedTuple):
    payload: Payload
    delivery: Delivery
    after: Sequence[EnqueueResult]
    durable_only: bool


class Outbox:
    def __init__(
        self, group: SinkGroup, outlets: Sequence[GuardedSink], policy: DeliverySettings, shown: Sequence[str]
    ) -> None:
        """`outlets` are in the group's order, and `shown` has their names in the user's."""
        self.group, self.policy = group, policy
        self.lanes = [SinkWorker(index, outlet, policy, self._note_progress) for index, outlet in enumerate(outlets)]
        self.holdings = Holdings(group, self.lanes)
        self.is_durable = True
        """Whether the latest payloads could be written to disk."""
        self.is_hurried = False
        """Whether draining leaves a sink that is down to the next router."""
        self.on_accepted: Callable[[Payload], None] = lambda payload: None
        self._shown = shown
        self._commits = GroupCommit(self._commit)
        self._progress = asyncio.Event()
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._was_busy = False

    def new_delivery(self, only: Kind | None = None) -> Delivery:
        """One that follows `only` one kind of payload leaves out the sinks that decline it."""
        left_out = [lane.name for lane in self.lanes if not takes(lane.outlet.sink, only)] if only else ()
        return Delivery([name for name in self._shown if name not in left_out], self._closed, self._send_now)

    def _send_now(self) -> None:
        for lane in self.lanes:
            lane.stop_gathering()

    async def accept(
        self, payload: Payload, delivery: Delivery, *, after: Sequence[EnqueueResult] = (), durable_only: bool = False
    ) -> EnqueueResult:
        """Return once the payload is durable. No sink gets it before those that it comes `after`.

        If it cannot be made durable, raise `OutboxFullError` where `durable_only`. Otherwise deliver it from memory,
        and wait for that for a time.
        """
        ticket = await self._commits.submit(_Request(payload, delivery, after, durable_only))
        self.on_accepted(payload)
        if not ticket.durable:
            await self.wait_once(delivery)
        return ticket

    async def wait_once(self, delivery: Delivery) -> None:
        """Give what is not durable its chance, without waiting again for a sink that is known to be down."""
        awaited = [lane for lane in self.lanes if not lane.is_down and lane.name in delivery.receipt.outcomes]
        deadline = time.monotonic() + self.policy.memory_wait
        while awaited and (left := deadline - time.monotonic()) > 0:
            receipt = await delivery.wait(min(left, 0.1), sinks=[lane.name for lane in awaited])
            awaited = [lane for lane in awaited if receipt.outcomes[lane.name].state == "pending" and not lane.is_down]
            if self._closed.done():
                return
        for lane in awaited:
            lane.stalled = True

    async def _commit(self, requests: list[_Request]) -> Sequence[EnqueueResult | Exception]:
        self._was_busy = True
        try:
            tickets = await self._store(requests, durable=True)
        except STORAGE_ERRORS as error:
            self._note_durability(error)
            if isinstance(error, FileNotFoundError):
                self.holdings.note_removal()
        else:
            self._note_durability(None)
            return tickets
        willing = [request for request in requests if not request.durable_only]
        in_memory = iter(await self._store(willing, durable=False) if willing else ())
        full = OutboxFullError("the outbox is full or cannot be written")
        return [full if request.durable_only else next(in_memory) for request in requests]

    async def _store(self, requests: list[_Request], *, durable: bool) -> list[EnqueueResult]:
        backlog = await self.holdings.own(durable=durable)
        size = sum(len(request.payload.body) for request in requests)
        if durable and self.holdings.size_on_disk() + size > self.policy.max_outbox_bytes:
            raise OSError(errno.EFBIG, "the outbox has reached its size cap")
        items = [(request.payload, _ids_in(backlog, request.after)) for request in requests]
        entries = await backlog.thread.run(self._append, backlog.file, items)
        for request, entry in zip(requests, entries, strict=True):
            request.delivery._expect(request.payload, durable=durable)
            backlog.added(entry, request.delivery)
            for lane in self.lanes:
                lane.accepted += 1
                if not durable and lane.is_down and backlog.tallies[lane.index].size > _MAX_MEMORY_BYTES:
                    backlog.record(entry, lane.index, lane.name, Outcome("dead", 0, _DROPPED), keep=False)
                else:
                    lane.offer(backlog, entry, request.payload)
        for lane in self.lanes:
            lane.advance()
        return [EnqueueResult(backlog, entry.id, durable) for entry in entries]

    def tickets_at(self, places: Sequence[RecordId]) -> list[EnqueueResult]:
        """Those of the places that are in this process's own file, the only ones that a payload can come after."""
        own = self.holdings.disk
        return [
            EnqueueResult(own, place.row, True) for place in places if own and place == own.file.place_of(place.row)
        ]

    def _append(self, file: SegmentFile, items: list[tuple[Payload, str | None]]) -> list[OutboxRecord]:
        entries = file.append(items)
        self.group.remember_stamp(max(entry.stamp for entry in entries))
        return entries

    def _note_durability(self, error: Exception | None) -> None:
        if error and self.is_durable:
            logs.warn("payloads are not durable, and are delivered from memory", reason=why_not_durable(error))
        self.is_durable = error is None

    def _note_progress(self) -> None:
        self._progress.set()

    async def tidy(self) -> None:
        """Give space back while things are quiet, and let go of adopted files that have nothing left to send."""
        was_busy, self._was_busy = self._was_busy, False
        if not (was_busy and self.is_durable):
            await self.holdings.shrink()
        await self.holdings.adoption.rotate()

    def stats(self) -> dict[str, SinkStats]:
        by_name = {lane.name: self.holdings.stats(lane) for lane in self.lanes}
        return {name: by_name[name] for name in self._shown}

    async def drain(self, patience: float) -> None:
        """Go on while any sink makes progress, and give up `patience` seconds after the last."""
        await self._commits.idle()
        working = [lane for lane in self.lanes if not lane.is_stopped]
        for lane in working:
            lane.hurry(max(patience / 5, 0.05))
        deadline = time.monotonic() + patience
        while True:
            self._progress.clear()
            await self.holdings.adoption.rotate()
            if not any(self._is_worth_waiting_for(lane, held) for held in self.holdings.all() for lane in working):
                return
            with suppress(TimeoutError):  # It wakes now and then, to rotate the adopted files.
                async with asyncio.timeout(min(deadline - time.monotonic(), 0.25)):
                    await self._progress.wait()
            if self._progress.is_set():
                deadline = time.monotonic() + patience
            elif time.monotonic() >= deadline:
                return

    def _is_worth_waiting_for(self, lane: SinkWorker, backlog: Segment) -> bool:
        can_be_left = self.is_hurried and lane.is_down and backlog is not self.holdings.memory
        return bool(backlog.tallies[lane.index].pending) and not can_be_left

    async def close(self) -> None:
        await self._commits.idle()
        await asyncio.gather(*(lane.stop() for lane in self.lanes))
        self._closed.set_result(None)
        for backlog in self.holdings.all():
            await backlog.close()


def _ids_in(backlog: Segment, tickets: Sequence[EnqueueResult]) -> str | None:
    return str(ids) if (ids := [ticket.id for ticket in tickets if ticket.backlog is backlog]) else None
