"""Accepting payloads durably, and keeping every lane supplied until the outbox is empty or closed."""

import asyncio
import errno
import secrets
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from evalsinks import logs
from evalsinks.delivery import outbox_file
from evalsinks.delivery.adoption import Adoption
from evalsinks.delivery.backlog import Backlog
from evalsinks.delivery.database import STORAGE_ERRORS, Database
from evalsinks.delivery.group_commit import GroupCommit
from evalsinks.delivery.groups import Group
from evalsinks.delivery.lane import Lane
from evalsinks.delivery.outbox_file import Entry, OutboxFile, Place, Tally
from evalsinks.delivery.outcomes import Delivery, Failure, Outcome, SinkStats
from evalsinks.delivery.outlet import Outlet
from evalsinks.delivery.policy import Policy
from evalsinks.delivery.sink import takes
from evalsinks.delivery.threads import Threads
from evalsinks.redaction.payload import Kind, Payload

_MAX_MEMORY_BYTES = 256 << 20
_DROPPED = Failure("dropped", "The sink was down while both the outbox and memory were full. Send the original again.")


class OutboxFullError(OSError):
    """The payload had to be durable, and the outbox is full or cannot be written. Nothing was accepted."""


class Ticket(NamedTuple):
    """Where an accepted payload is."""

    backlog: Backlog
    id: int
    durable: bool


class _Request(NamedTuple):
    payload: Payload
    delivery: Delivery
    after: Sequence[Ticket]
    durable_only: bool


class Outbox:
    def __init__(self, group: Group, outlets: Sequence[Outlet], policy: Policy, shown: Sequence[str]) -> None:
        """`outlets` are in the group's order, and `shown` has their names in the user's."""
        self.group, self.policy = group, policy
        self.lanes = [Lane(index, outlet, policy, self._note_progress) for index, outlet in enumerate(outlets)]
        self.is_durable = True
        """Whether the latest payloads could be written to disk."""
        self.is_hurried = False
        """Whether draining leaves a sink that is down to the next router."""
        self.on_accepted: Callable[[Payload], None] = lambda payload: None
        self._shown = shown
        self._thread = Threads(1)
        self._disk: Backlog | None = None
        self._memory: Backlog | None = None
        self._removed: list[Backlog] = []
        self._adoption = Adoption(group, self.lanes)
        self._commits = GroupCommit(self._commit)
        self._progress = asyncio.Event()
        self._closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._was_busy = False

    def new_delivery(self, only: Kind | None = None) -> Delivery:
        """One that follows `only` one kind of payload leaves out the sinks that decline it."""
        left_out = [lane.name for lane in self.lanes if not takes(lane.outlet.sink, only)] if only else ()
        return Delivery([name for name in self._shown if name not in left_out], self._closed)

    def _held(self) -> list[Backlog]:
        return [*filter(None, [self._disk, self._memory]), *self._removed, *self._adoption.held]

    async def accept(
        self, payload: Payload, delivery: Delivery, *, after: Sequence[Ticket] = (), durable_only: bool = False
    ) -> Ticket:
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

    async def _commit(self, requests: list[_Request]) -> Sequence[Ticket | Exception]:
        self._was_busy = True
        try:
            tickets = await self._store(requests, durable=True)
        except STORAGE_ERRORS as error:
            self._note_durability(error)
            if (
                isinstance(error, FileNotFoundError) and self._disk
            ):  # It can still be read; the next payload gets a new one.
                self._removed.append(self._disk)
                self._disk = None
        else:
            self._note_durability(None)
            return tickets
        willing = [request for request in requests if not request.durable_only]
        in_memory = iter(await self._store(willing, durable=False) if willing else ())
        full = OutboxFullError("the outbox is full or cannot be written")
        return [full if request.durable_only else next(in_memory) for request in requests]

    async def _store(self, requests: list[_Request], *, durable: bool) -> list[Ticket]:
        backlog = await self._own_backlog(durable=durable)
        size = sum(len(request.payload.body) for request in requests)
        if durable and self.size_on_disk() + size > self.policy.max_outbox_bytes:
            raise OSError(errno.EFBIG, "the outbox has reached its size cap")
        items = [(request.payload, _ids_in(backlog, request.after)) for request in requests]
        entries = await self._thread.run(self._append, backlog.file, items)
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
        return [Ticket(backlog, entry.id, durable) for entry in entries]

    def size_on_disk(self) -> int:
        sizes = {held.file.database.path: held.size for held in self._held() if held is not self._memory}
        return sum(sizes.values()) + self._adoption.size_of_the_rest(sizes)

    def tickets_at(self, places: Sequence[Place]) -> list[Ticket]:
        """Those of the places that are in this process's own file, the only ones that a payload can come after."""
        own = self._disk
        return [Ticket(own, place.row, True) for place in places if own and place == own.file.place_of(place.row)]

    def can_write(self) -> bool:
        """Whether the disk would take a payload now. It blocks."""
        import tempfile

        try:
            self.group.create()
            with tempfile.TemporaryFile(dir=self.group.folder, buffering=0) as probe:
                probe.write(b"probe")
            if self._disk:
                self._disk.file.database.require_room(1 << 20)
        except STORAGE_ERRORS:
            return False
        return True

    def _append(self, file: OutboxFile, items: list[tuple[Payload, str | None]]) -> list[Entry]:
        entries = file.append(items)
        self.group.remember_stamp(max(entry.stamp for entry in entries))
        return entries

    async def _own_backlog(self, *, durable: bool) -> Backlog:
        if (backlog := self._disk if durable else self._memory) is not None:
            return backlog
        file = await self._thread.run(self._create_file, durable=durable)
        backlog = Backlog(file, [Tally() for _ in self.lanes], self._thread)
        self._disk, self._memory = (backlog, self._memory) if durable else (self._disk, backlog)
        for lane in self.lanes:
            lane.follow(backlog)
        return backlog

    def _create_file(self, *, durable: bool) -> OutboxFile:
        sinks = len(self.lanes)
        file = None if durable else OutboxFile(Database(outbox_file.schema(sinks)), sinks)
        while file is None:  # Another router, clearing stray locks, may hold this one for a moment.
            self.group.create()
            file = OutboxFile.claim(self.group.folder / f"{secrets.token_hex(6)}.db", sinks, create=True)
        return file

    def _note_durability(self, error: Exception | None) -> None:
        if error and self.is_durable:
            logs.warn("payloads are not durable, and are delivered from memory", reason=why_not_durable(error))
        self.is_durable = error is None

    def _note_progress(self) -> None:
        self._progress.set()

    async def adopt(self) -> None:
        """Take over the files of this group that no process holds."""
        await self._adoption.scan()

    async def tidy(self) -> None:
        """Give space back while things are quiet, and let go of adopted files that have nothing left to send."""
        was_busy, self._was_busy = self._was_busy, False
        for backlog in filter(None, [self._disk, self._memory]):
            if backlog.has_free_space and not (was_busy and self.is_durable):
                backlog.has_free_space = False
                await backlog.run(backlog.file.database.shrink)
        await self._adoption.rotate()

    async def revive(self, names: Collection[str]) -> int:
        """Make these sinks' dead letters pending again, and return how many."""
        chosen = [lane.index for lane in self.lanes if lane.name in names]
        async with self._adoption.turn:  # No file changes hands meanwhile.
            revived = await self._adoption.revive(chosen)
            for backlog in self._held():
                for index, count in await backlog.run(backlog.file.revive, chosen):
                    backlog.tallies[index].revive(count)
                    self.lanes[index].follow(backlog)
                    revived += count
        await self._adoption.scan()
        return revived

    def stats(self) -> dict[str, SinkStats]:
        by_name = {lane.name: self._lane_stats(lane) for lane in self.lanes}
        return {name: by_name[name] for name in self._shown}

    def _lane_stats(self, lane: Lane) -> SinkStats:
        for backlog in self._held():
            tally = backlog.tallies[lane.index]
            tally.oldest_pending = lane.oldest_held(backlog) or tally.oldest_pending
        all_tallies = [*(backlog.tallies for backlog in self._held()), *self._adoption.released_tallies()]
        stored = outbox_file.as_stats([tallies[lane.index] for tallies in all_tallies])
        return replace(
            stored,
            accepted=lane.accepted,
            delivered=lane.delivered,
            retried=lane.retried,
            in_flight=lane.in_flight,
            error=lane.error or stored.error,
        )

    async def drain(self, patience: float) -> None:
        """Go on while any sink makes progress, and give up `patience` seconds after the last."""
        await self._commits.idle()
        working = [lane for lane in self.lanes if not lane.is_stopped]
        for lane in working:
            lane.hurry(max(patience / 5, 0.05))
        deadline = time.monotonic() + patience
        while True:
            self._progress.clear()
            await self._adoption.rotate()
            if not any(self._is_worth_waiting_for(lane, held) for held in self._held() for lane in working):
                return
            with suppress(TimeoutError):  # It wakes now and then, to rotate the adopted files.
                async with asyncio.timeout(min(deadline - time.monotonic(), 0.25)):
                    await self._progress.wait()
            if self._progress.is_set():
                deadline = time.monotonic() + patience
            elif time.monotonic() >= deadline:
                return

    def _is_worth_waiting_for(self, lane: Lane, backlog: Backlog) -> bool:
        can_be_left = self.is_hurried and lane.is_down and backlog is not self._memory
        return bool(backlog.tallies[lane.index].pending) and not can_be_left

    async def close(self) -> None:
        await self._commits.idle()
        await asyncio.gather(*(lane.stop() for lane in self.lanes))
        self._closed.set_result(None)
        for backlog in self._held():
            await backlog.close()

    def say_what_is_left(self) -> None:
        fleeting = [*filter(None, [self._memory]), *self._removed]
        kept = [held.tallies for held in self._held() if held not in fleeting] + self._adoption.released_tallies()
        if pending := self._counts(kept, lambda tally: tally.pending):
            how = "the next router with these sinks sends them, as does `evalsinks outbox drain`"
            mend = "if a sink is the wrong one, add `--sink OLD --to NEW`"
            logs.warn(f"payloads are still pending; {how}; {mend}", pending=pending)
        if lost := self._counts([held.tallies for held in fleeting], lambda tally: tally.pending + tally.dead):
            logs.warn("payloads were neither durable nor delivered; send the originals again", undelivered=lost)

    def _counts(self, files: Sequence[Sequence[Tally]], count: Callable[[Tally], int]) -> dict[str, int]:
        totals = {lane.name: sum(count(tallies[lane.index]) for tallies in files) for lane in self.lanes}
        return {name: total for name, total in totals.items() if total}


def _ids_in(backlog: Backlog, tickets: Sequence[Ticket]) -> str | None:
    return str(ids) if (ids := [ticket.id for ticket in tickets if ticket.backlog is backlog]) else None


def why_not_durable(error: BaseException) -> str:
    code = getattr(error, "errno", None)
    if code == errno.EFBIG:
        return "the outbox has reached its size cap"
    if code in (errno.ENOSPC, errno.EDQUOT) or getattr(error, "sqlite_errorname", "") == "SQLITE_FULL":
        return "the state folder's disk is nearly full"
    return "the state folder cannot be written; set EVALSINKS_STATE_DIR to one that can"
