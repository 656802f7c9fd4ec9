"""The outbox files that one router holds: its own, and those that it has adopted."""

import secrets
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from evalsinks import logs
from evalsinks.delivery.groups import SinkGroup
from evalsinks.delivery.outbox.file import SegmentFile, schema
from evalsinks.delivery.outbox.orphans import OrphanRecovery
from evalsinks.delivery.outbox.segment import Segment
from evalsinks.delivery.outbox.stats import QueueStats, as_stats
from evalsinks.delivery.outbox.worker import SinkWorker
from evalsinks.delivery.outcomes import SinkStats
from evalsinks.delivery.storage.database import Database
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.runtime.executor import DaemonExecutor as Threads


class Holdings:
    """Its own file on `disk`, and the one in `memory` for when that fails, are made when first needed."""

    def __init__(self, group: SinkGroup, lanes: Sequence[SinkWorker]) -> None:
        self.disk: Segment | None = None
        self.memory: Segment | None = None
        self.adoption = OrphanRecovery(group, lanes)
        self._group, self._lanes = group, lanes
        self._removed: list[Segment] = []
        self._thread = Threads(1)

    def all(self) -> list[Segment]:
        return [*filter(None, [self.disk, self.memory]), *self._removed, *self.adoption.held]

    async def own(self, *, durable: bool) -> Segment:
        if (backlog := self.disk if durable else self.memory) is not None:
            return backlog
        file = await self._thread.run(self._create_file, durable=durable)
        backlog = Segment(file, [QueueStats() for _ in self._lanes], self._thread)
        self.disk, self.memory = (backlog, self.memory) if durable else (self.disk, backlog)
        for lane in self._lanes:
            lane.follow(backlog)
        return backlog

    def _create_file(self, *, durable: bool) -> SegmentFile:
        sinks = len(self._lanes)
        file = None if durable else SegmentFile(Database(schema(sinks)), sinks)
        while file is None:  # Another router, clearing stray locks, may hold this one for a moment.
            self._group.create()
            file = SegmentFile.claim(self._group.folder / f"{secrets.token_hex(6)}.db", sinks, create=True)
        return file

    def note_removal(self) -> None:
        """The file on disk has been removed. It can still be read, and the next payload gets a new one."""
        if self.disk:
            self._removed.append(self.disk)
            self.disk = None

    def size_on_disk(self) -> int:
        sizes = {held.file.database.path: held.size for held in self.all() if held is not self.memory}
        return sum(sizes.values()) + self.adoption.size_of_the_rest(sizes)

    def can_write(self) -> bool:
        """Whether the disk would take a payload now. It blocks."""
        import tempfile

        try:
            self._group.create()
            with tempfile.TemporaryFile(dir=self._group.folder, buffering=0) as probe:
                probe.write(b"probe")
            if self.disk:
                self.disk.file.database.require_room(1 << 20)
        except STORAGE_ERRORS:
            return False
        return True

    async def shrink(self) -> None:
        for backlog in filter(None, [self.disk, self.memory]):
            if backlog.has_free_space:
                backlog.has_free_space = False
                await backlog.run(backlog.file.database.shrink)

    async def revive(self, names: Collection[str]) -> int:
        """Make these sinks' dead letters pending again, and return how many."""
        chosen = [lane.index for lane in self._lanes if lane.name in names]
        async with self.adoption.turn:  # No file changes hands meanwhile.
            revived = await self.adoption.revive(chosen)
            for backlog in self.all():
                for index, count in await backlog.run(backlog.file.revive, chosen):
                    backlog.tallies[index].revive(count)
                    self._lanes[index].follow(backlog)
                    revived += count
        await self.adoption.scan()
        return revived

    def stats(self, lane: SinkWorker) -> SinkStats:
        for backlog in self.all():
            tally = backlog.tallies[lane.index]
            tally.oldest_pending = lane.oldest_held(backlog) or tally.oldest_pending
        all_tallies = [*(backlog.tallies for backlog in self.all()), *self.adoption.released_tallies()]
        stored = as_stats([tallies[lane.index] for tallies in all_tallies])
        return replace(
            stored,
            accepted=lane.accepted,
            delivered=lane.delivered,
            retried=lane.retried,
            in_flight=lane.in_flight,
            error=lane.error or stored.error,
        )

    def say_what_is_left(self) -> None:
        fleeting = [*filter(None, [self.memory]), *self._removed]
        kept = [held.tallies for held in self.all() if held not in fleeting] + self.adoption.released_tallies()
        if pending := self._counts(kept, lambda tally: tally.pending):
            how = "the next router with these sinks sends them, as does `evalsinks outbox drain`"
            mend = "if a sink is the wrong one, add `--sink OLD --to NEW`"
            logs.warn(f"payloads are still pending; {how}; {mend}", pending=pending)
        if lost := self._counts([held.tallies for held in fleeting], lambda tally: tally.pending + tally.dead):
            logs.warn("payloads were neither durable nor delivered; send the originals again", undelivered=lost)

    def _counts(self, files: Sequence[Sequence[QueueStats]], count: Callable[[QueueStats], int]) -> dict[str, int]:
        totals = {lane.name: sum(count(tallies[lane.index]) for tallies in files) for lane in self._lanes}
        return {name: total for name, total in totals.items() if total}
