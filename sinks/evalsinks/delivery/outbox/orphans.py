"""Taking over the outbox files that dead or closed processes left."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from pathlib import Path

from evalsinks import logs
from evalsinks.delivery.groups import SinkGroup
from evalsinks.delivery.outbox.file import SegmentFile
from evalsinks.delivery.outbox.segment import Segment
from evalsinks.delivery.outbox.stats import QueueStats
from evalsinks.delivery.outbox.worker import SinkWorker
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.delivery.storage.salvage import NewerFormatError
from evalsinks.runtime.executor import DaemonExecutor as Threads

_MAX_HELD = 16  # Each takes four descriptors, and recycled workers can leave thousands of files.

_Version = tuple[int, int] | None


class OrphanRecovery:
    """A file with only dead letters is let go, so that `evalsinks outbox retry` can have it, but still counts."""

    def __init__(self, group: SinkGroup, lanes: Sequence[SinkWorker]) -> None:
        self._group, self._lanes = group, lanes
        self._held: dict[Path, Segment] = {}
        self._released: dict[Path, tuple[_Version, list[QueueStats]]] = {}
        self._refused: set[Path] = set()
        self._more_remain = False
        self._sizes: dict[Path, int] = {}
        self._thread = Threads(1)
        self.turn = asyncio.Lock()

    @property
    def held(self) -> list[Segment]:
        return list(self._held.values())

    def released_tallies(self) -> list[list[QueueStats]]:
        return [tallies for _, tallies in self._released.values()]

    def size_of_the_rest(self, in_use: Collection[Path | None]) -> int:
        """Dead letters and other processes' backlogs, as of the last scan."""
        return sum(size for path, size in self._sizes.items() if path not in in_use)

    async def revive(self, sinks: Collection[int]) -> int:
        """Revive the dead letters of the files that are not held, for the next scan to take up. Hold `turn`."""

        def revive_in(path: Path) -> int:
            with suppress(*STORAGE_ERRORS):
                if file := SegmentFile.claim(path, len(self._lanes), create=False):
                    with closing(file):
                        return sum(count for _, count in file.revive(sinks))
            return 0

        self._released = {path: (None, tallies) for path, (_, tallies) in self._released.items()}
        return await self._thread.run(lambda: sum(map(revive_in, self._group.outbox_files())))

    async def scan(self) -> None:
        async with self.turn:
            versions = await self._thread.run(lambda: {path: _version(path) for path in self._group.outbox_files()})
            for path in self._released.keys() - versions.keys():
                self._stop_counting(path)
            self._more_remain, self._sizes = False, {path: version[1] for path, version in versions.items() if version}
            for path, version in versions.items():
                known, tallies = self._released.get(path, ((), []))
                nothing_new = known == version and not self._can_progress(tallies)
                if nothing_new or path in self._held:
                    continue
                if len(self._held) >= _MAX_HELD:
                    self._more_remain = True
                    break
                await self._adopt(path)

    async def _adopt(self, path: Path) -> None:
        self._stop_counting(path)
        try:
            claimed = await self._thread.run(self._claim, path)
        except STORAGE_ERRORS as error:
            if path not in self._refused:
                self._refused.add(path)
                why = "is from a later release" if isinstance(error, NewerFormatError) else "cannot be opened"
                logs.warn(f"an outbox file {why}, and is left as it is", file=path.name)
            return
        if claimed is None:
            return
        backlog = self._held[path] = Segment(*claimed, self._thread)
        for lane, tally in zip(self._lanes, backlog.tallies, strict=True):
            lane.accepted += tally.pending + tally.dead
            lane.follow(backlog)
        if not backlog.pending:
            await self._release(path)

    def _claim(self, path: Path) -> tuple[SegmentFile, list[QueueStats]] | None:
        file = SegmentFile.claim(path, len(self._lanes), create=False)
        try:
            return (file, file.tallies()) if file else None
        except BaseException:
            if file:
                file.database.close()
            raise

    def _stop_counting(self, path: Path) -> None:
        if path in self._released:
            for lane, tally in zip(self._lanes, self._released.pop(path)[1], strict=True):
                lane.accepted -= tally.pending + tally.dead

    async def _release(self, path: Path) -> None:
        backlog = self._held.pop(path)
        self._released[path] = (None, backlog.tallies)
        for lane in self._lanes:
            lane.forget(backlog)
        await backlog.close()
        if not any(tally.pending or tally.dead for tally in backlog.tallies):
            self._sizes.pop(path, None)
        self._released[path] = (await self._thread.run(_version, path), backlog.tallies)

    def _can_progress(self, tallies: Sequence[QueueStats]) -> bool:
        return any(tally.pending and not lane.is_behind for lane, tally in zip(self._lanes, tallies, strict=False))

    async def rotate(self) -> None:
        """Let go of finished files, and take up any that did not fit before."""
        while True:
            async with self.turn:
                for path, backlog in reversed(list(self._held.items())):  # A slow sink keeps the oldest.
                    if not backlog.pending or self._is_in_the_way(backlog):
                        await self._release(path)
            wanted = self._more_remain or any(map(self._can_progress, self.released_tallies()))
            if not wanted or len(self._held) > _MAX_HELD // 2:
                return
            before = set(self._held), len(self._released)
            await self.scan()
            if before == (set(self._held), len(self._released)):
                return

    def _is_in_the_way(self, backlog: Segment) -> bool:
        """Files that wait only for a sink that is down or hung must not keep the other sinks from the rest."""
        crowded = self._more_remain and len(self._held) > _MAX_HELD // 2
        return crowded and not self._can_progress(backlog.tallies)


def _version(path: Path) -> _Version:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
