"""Taking up the segments that dead or closed processes left for this router's sinks."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import NamedTuple

import anyio

from evalsinks.delivery.addresses import Recipient
from evalsinks.delivery.groups import GroupIndex, SinkGroup
from evalsinks.delivery.outbox.file import SegmentFile
from evalsinks.delivery.outbox.segment import Segment
from evalsinks.delivery.outbox.stats import QueueStats, peek_stats
from evalsinks.delivery.outbox.worker import SinkWorker
from evalsinks.delivery.storage.connections import files_of, is_inherited
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.delivery.storage.salvage import NewerFormatError
from evalsinks.runtime import logs
from evalsinks.runtime.executor import DaemonExecutor
from evalsinks.runtime.locks import holder, lock_path

_MAX_HELD = 16  # Each takes four descriptors, and recycled workers can leave thousands of files.


class _Unheld(NamedTuple):
    """A segment that no process has open. `stats` is None until it has been checked, if a look did not tell."""

    group: SinkGroup
    modified: int
    stats: Sequence[QueueStats] | None


class OrphanRecovery:
    """A segment is held only while it has something to send, so that other routers and commands can have it.

    Those that are not held still count in this router's figures.
    """

    def __init__(self, groups: GroupIndex, workers: Mapping[Recipient, SinkWorker]) -> None:
        self.held: dict[Path, Segment] = {}
        self._other_bytes = self._unheld_bytes = 0
        self._writable: dict[SinkGroup, Segment] = {}
        self._writing: Segment | None = None
        self._groups, self._workers = groups, workers
        self._unheld: dict[Path, _Unheld] = {}
        self._warned: set[Path] = set()
        self._thread = DaemonExecutor(1)  # Not that of commits, since checking a large file takes long.
        self._being_claimed: set[SegmentFile] = set()
        self._lock = anyio.Lock()

    def workers_of(self, group: SinkGroup) -> Iterator[tuple[int, SinkWorker]]:
        recipients = enumerate(self._groups.recipients_in(group))
        return ((position, self._workers[recipient]) for position, recipient in recipients if recipient)

    @property
    def size(self) -> int:
        """What these sinks are owed outside this router's own segment, also by live processes with the same sinks."""
        return self._other_bytes + self._unheld_bytes + sum(self._owed(s.group, s.stats) for s in self.held.values())

    def _owed(self, group: SinkGroup, stats: Sequence[QueueStats]) -> int:
        """Near enough for the cap: the sinks that are behind are mostly behind on the same payloads."""
        return max(stats[position].size for position, _ in self.workers_of(group))

    @asynccontextmanager
    async def writing(
        self, group: SinkGroup, create: Callable[[SinkGroup], Awaitable[Segment]]
    ) -> AsyncIterator[Segment]:
        """A segment for what is recovered for another group's sinks. Afterwards it is let go like any other."""
        if (segment := self._writable.get(group)) is None or segment.is_closed:
            segment = self._writable[group] = await create(group)
            self.held[group.folder / f"{segment.file.name}.db"] = segment
        self._writing = segment
        try:
            yield segment
        finally:
            self._writing = None

    def unheld_stats(self, worker: SinkWorker) -> list[QueueStats]:
        known = [(found.group, found.stats) for found in self._unheld.values() if found.stats]
        return [stats[at] for group, stats in known for at, other in self.workers_of(group) if other is worker]

    async def scan(self, own: Collection[Path | None]) -> None:
        """Look through the state folder, and take up what can be sent."""
        async with self._lock:
            self._unheld, self._other_bytes = await self._thread.run(
                self._find_segments, {*own, *self.held}, self._unheld
            )
            await self._take_up(even_if_behind=True)

    def _find_segments(
        self, skipped: Collection[Path | None], known: Mapping[Path, _Unheld]
    ) -> tuple[dict[Path, _Unheld], int]:
        found, others = {}, 0
        for group in self._groups.shared():
            for path in group.segments():
                if path in skipped:
                    continue
                modified, size = _modified_and_size(path)
                if is_inherited(path) or holder(lock_path(path)):
                    others += size if group is self._groups.home else 0
                elif path in known and known[path].modified == modified:
                    found[path] = known[path]
                else:
                    found[path] = _Unheld(group, modified, _peek(path, len(group.addresses)))
        return found, others

    async def rotate(self, *, is_closing: bool = False) -> None:
        """Let go of the segments that are finished or only wait for a sink, and take up any that did not fit before."""
        async with self._lock:
            needs_room = self.has_more_to_send
            for path, segment in reversed(list(self.held.items())):  # A slow sink keeps the oldest.
                waiting = self._waiting_for(segment.group, segment.stats)
                gives_way = needs_room and self._count_held() > _MAX_HELD // 2 and all(w.is_behind for w in waiting)
                is_shared = not is_closing and sum(bool(stats.pending) for stats in segment.stats) > len(waiting)
                is_idle = not waiting or (is_shared and all(w.is_down for w in waiting))
                is_in_use = segment is self._writing or any(w.is_sending(segment) for w in waiting)
                if (is_idle or gives_way) and not is_in_use:
                    await self._release(path)
            await self._take_up(even_if_behind=is_closing)

    @property
    def has_more_to_send(self) -> bool:
        """Whether a segment that is not held has something for a sink that is keeping up."""
        return any(map(self._can_progress, self._unheld.values()))

    def _count_held(self) -> int:
        """Not those that a slow sink is in the middle of, which must neither be let go nor keep others out."""
        behind = [worker for worker in self._workers.values() if worker.is_behind]
        return sum(not any(worker.is_sending(segment) for worker in behind) for segment in self.held.values())

    def _waiting_for(self, group: SinkGroup, stats: Sequence[QueueStats]) -> list[SinkWorker]:
        return [worker for position, worker in self.workers_of(group) if stats[position].pending]

    def _can_progress(self, found: _Unheld) -> bool:
        return found.stats is None or not all(w.is_behind for w in self._waiting_for(found.group, found.stats))

    async def _take_up(self, *, even_if_behind: bool) -> None:
        """A sink that counts as down may be failing on one payload alone, so from time to time it is given others."""
        room = _MAX_HELD - self._count_held()
        for path, found in sorted(self._unheld.items(), key=lambda item: not self._can_progress(item[1])):
            if room <= 0:
                break
            if self._can_progress(found) or (even_if_behind and self._waiting_for(found.group, found.stats or ())):
                claimed = await self._thread.run(self._claim, path, found)
                del self._unheld[path]
                if claimed:
                    self._being_claimed.remove(claimed[0])
                    segment = self.held[path] = Segment(found.group, *claimed, self._thread)
                    for position, worker in self.workers_of(segment.group):
                        worker.follow(segment, position)
                    if not self._waiting_for(segment.group, segment.stats):
                        await self._release(path)
                    room -= path in self.held
        self._unheld_bytes = sum(self._owed(found.group, found.stats) for found in self._unheld.values() if found.stats)

    def _claim(self, path: Path, found: _Unheld) -> tuple[SegmentFile, list[QueueStats]] | None:
        file = None
        try:
            if file := SegmentFile.claim(path, len(found.group.addresses), create=False):
                with suppress(*STORAGE_ERRORS):  # At once, so that all that this process accepts is stamped higher.
                    file.mend_stamps(found.modified)
                stats = file.stats()
                self._being_claimed.add(file)  # In case the task that asked has been cancelled.
                return file, stats
        except STORAGE_ERRORS as error:
            if file:
                file.database.close()
            why = "is from a later release" if isinstance(error, NewerFormatError) else "cannot be opened"
            if path not in self._warned:
                self._warned.add(path)
                logs.warn(f"an outbox file {why}, and is left as it is", file=path.name)
        return None

    async def _release(self, path: Path) -> None:
        segment = self.held.pop(path)
        for _, worker in self.workers_of(segment.group):
            worker.unfollow(segment)
        if any(stats.pending or stats.dead for stats in segment.stats):
            self._unheld[path] = _Unheld(segment.group, 0, segment.stats)
        await segment.close()

    async def revive(self, own: Sequence[Segment], workers: Collection[SinkWorker]) -> int:
        """Make these sinks' dead letters pending again, except in other processes' segments. Returns how many."""

        def chosen(group: SinkGroup) -> dict[int, SinkWorker]:
            return {position: worker for position, worker in self.workers_of(group) if worker in workers}

        def revive_unheld() -> int:
            count = 0
            for group, path in [(each, path) for each in self._groups.shared() for path in each.segments()]:
                with suppress(*STORAGE_ERRORS):
                    if file := SegmentFile.claim(path, len(group.addresses), create=False):
                        with closing(file):
                            count += sum(revived for _, revived in file.revive(chosen(group)))
            return count

        async with self._lock:
            total = await self._thread.run(revive_unheld)
            self._unheld = {path: found._replace(modified=0) for path, found in self._unheld.items()}
            for segment in [*own, *self.held.values()]:
                for position, count in await segment.run(segment.file.revive, chosen(segment.group)):
                    segment.stats[position].revive(count)
                    chosen(segment.group)[position].follow(segment, position)
                    total += count
        return total

    def close_being_claimed(self) -> None:
        def close() -> None:
            for file in self._being_claimed:
                file.close()

        self._thread.submit(close)


def _peek(path: Path, sinks: int) -> Sequence[QueueStats] | None:
    """None for a file that is damaged or empty, which claiming salvages or removes."""
    with suppress(*STORAGE_ERRORS, ValueError, LookupError, TypeError):
        stats = peek_stats(path, sinks)
        return stats if any(queue.pending or queue.dead for queue in stats) else None
    return None


def _modified_and_size(path: Path) -> tuple[int, int]:
    """A killed process's last writes are in the WAL alone. Reading the database may make an empty one."""
    modified = size = 0
    for file in files_of(path)[:2]:
        with suppress(OSError):
            if (status := file.stat()).st_size:
                modified, size = max(modified, status.st_mtime_ns), size + status.st_size
    return modified, size
