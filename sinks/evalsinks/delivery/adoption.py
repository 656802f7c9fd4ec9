"""Taking over the outbox files that dead or closed processes left."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from evalsinks import logs
from evalsinks.delivery import outbox_file
from evalsinks.delivery.backlog import Backlog
from evalsinks.delivery.database import STORAGE_ERRORS, Database, NewerFormatError
from evalsinks.delivery.groups import Group
from evalsinks.delivery.lane import Lane
from evalsinks.delivery.outbox_file import OutboxFile, Tally
from evalsinks.delivery.threads import Threads

_MAX_HELD = 64  # Each takes four descriptors, and recycled workers can leave thousands of files.

_Version = tuple[int, int] | None


class Adoption:
    """A file with only dead letters is let go, so that `evalsinks outbox retry` can have it, but still counts."""

    def __init__(self, group: Group, lanes: Sequence[Lane]) -> None:
        self._group, self._lanes = group, lanes
        self._held: dict[Path, Backlog] = {}
        self._released: dict[Path, tuple[_Version, list[Tally]]] = {}
        self._refused: set[Path] = set()
        self._more_remain = False
        self._thread = Threads(1)
        self._turn = asyncio.Lock()

    @property
    def held(self) -> list[Backlog]:
        return list(self._held.values())

    def released_tallies(self) -> list[list[Tally]]:
        return [tallies for _, tallies in self._released.values()]

    async def scan(self, *, hold_dead: bool = False) -> None:
        async with self._turn:
            versions = await self._thread.run(lambda: {path: _version(path) for path in self._group.outbox_files()})
            for path in self._released.keys() - versions.keys():
                self._stop_counting(path)
            self._more_remain = False
            for path, version in versions.items():
                known, tallies = self._released.get(path, ((), []))
                nothing_new = known == version and not self._can_progress(tallies) and not hold_dead
                if nothing_new or path in self._held:
                    continue
                if len(self._held) >= _MAX_HELD and not hold_dead:
                    self._more_remain = True
                    break
                await self._adopt(path, hold_dead=hold_dead)

    async def _adopt(self, path: Path, *, hold_dead: bool) -> None:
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
        backlog = self._held[path] = Backlog(*claimed, self._thread)
        for lane, tally in zip(self._lanes, backlog.tallies, strict=True):
            lane.accepted += tally.pending + tally.dead
            lane.follow(backlog)
        if not backlog.pending and not hold_dead:
            await self._release(path)

    def _claim(self, path: Path) -> tuple[OutboxFile, list[Tally]] | None:
        database = Database.claim(outbox_file.schema(len(self._lanes)), path, create=False)
        if database is None:
            return None
        try:
            file = OutboxFile(database, len(self._lanes))
            return file, file.tallies()
        except BaseException:
            database.close()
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
        self._released[path] = (await self._thread.run(_version, path), backlog.tallies)

    def _can_progress(self, tallies: Sequence[Tally]) -> bool:
        return any(tally.pending and not lane.is_down for lane, tally in zip(self._lanes, tallies, strict=False))

    async def rotate(self) -> None:
        """Let go of finished files, and take up any that did not fit before."""
        while True:
            async with self._turn:
                for path, backlog in list(self._held.items()):
                    if not backlog.pending or self._is_in_the_way(backlog):
                        await self._release(path)
            wanted = self._more_remain or any(map(self._can_progress, self.released_tallies()))
            if not wanted or len(self._held) > _MAX_HELD // 2:
                return
            before = set(self._held), len(self._released)
            await self.scan()
            if before == (set(self._held), len(self._released)):
                return

    def _is_in_the_way(self, backlog: Backlog) -> bool:
        """Files that wait only for a sink that is down must not keep the other sinks from the rest."""
        crowded = self._more_remain and len(self._held) > _MAX_HELD // 2
        in_use = any(lane.is_sending_from(backlog) for lane in self._lanes)
        return crowded and not in_use and not self._can_progress(backlog.tallies)


def _version(path: Path) -> _Version:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
