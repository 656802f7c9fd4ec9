"""Looking at and tending a state folder from outside a router. Every call here blocks."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from evalsinks.delivery.addresses import SinkAddress
from evalsinks.delivery.events import spool
from evalsinks.delivery.groups import SinkGroup, all_groups, ended_mark
from evalsinks.delivery.outbox.file import SegmentFile
from evalsinks.delivery.outbox.receipts import RECEIPTS_FILE
from evalsinks.delivery.outbox.stats import QueueStats, as_stats, peek_stats
from evalsinks.delivery.outcomes import Failure, SinkStats
from evalsinks.delivery.runs import journal
from evalsinks.delivery.runs.journal import Journal
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.delivery.storage.locks import holder, lock_path
from evalsinks.delivery.storage.salvage import NewerFormatError
from evalsinks.report.runs import RunStatus


class Waiting(msgspec.Struct, frozen=True):
    """What the outbox holds for one sink. `owners` are the processes that are using its files."""

    sink: str
    url: str | None
    pending: int
    dead: int
    backlog_bytes: int
    oldest_seconds: float | None
    error: Failure | None
    owners: list[int]


class KeptRun(msgspec.Struct, frozen=True):
    """A run whose samples are in the state folder. Once `published`, it is kept only so that it can be resumed."""

    id: str
    status: RunStatus
    samples: int
    published: bool
    owner: int | None
    sinks: list[str]


class Survey(msgspec.Struct):
    """`unreadable` files are damaged or from a later release; `damaged` ones have been salvaged and set aside."""

    sinks: list[Waiting] = []
    runs: list[KeptRun] = []
    unreadable: list[str] = []
    damaged: list[str] = []

    @property
    def is_clear(self) -> bool:
        return not self.sinks and not self.unreadable and all(run.published for run in self.runs)


class Changed(NamedTuple):
    total: int
    owners: list[int]
    """Processes whose files were left alone."""


def survey(state_dir: Path) -> Survey:
    found = Survey()
    for folder, group in all_groups(state_dir):
        found.damaged += sorted(
            str(path.relative_to(state_dir))
            for path in (*folder.glob("**/damaged/*.db"), *folder.glob("events/damaged/*"))
        )
        if group is None:
            found.unreadable += [
                str(path.relative_to(state_dir))
                for path in (*folder.glob("*.db"), *folder.glob("runs/*.db"), *folder.glob("events/*.spool"))
            ]
        else:
            unreadable = _survey_outbox(group, found) + _survey_runs(group, found)
            found.unreadable += [str(path.relative_to(state_dir)) for path in unreadable if path.exists()]
    return found


def _peek_at_files(
    group: SinkGroup, paths: Iterable[Path]
) -> tuple[list[tuple[int | None, list[QueueStats]]], list[Path]]:
    """Each file's owner and tallies, and the files that cannot be read."""
    files: list[tuple[int | None, list[QueueStats]]] = []
    unreadable = []
    for path in paths:
        owner = holder(lock_path(path))
        peek = spool.peek_stats if path.parent == group.events else peek_stats
        try:
            files.append((owner, peek(path, len(group.addresses))))
        except (*STORAGE_ERRORS, ValueError, LookupError, TypeError):
            unreadable += [] if owner else [path]  # A file in use may be just starting or ending.
    return files, unreadable


def stranded(state_dir: Path, own: SinkGroup) -> dict[str, SinkStats]:
    """What a service accepted in this state folder for other sets of sinks, and no process is sending."""
    by_sink: defaultdict[str, list[QueueStats]] = defaultdict(list)
    for folder, group in all_groups(state_dir):
        if group and folder != own.folder and (folder / RECEIPTS_FILE).exists():
            files, _ = _peek_at_files(group, group.outbox_files())
            for index, address in enumerate(group.addresses):
                by_sink[address.name] += [tallies[index] for owner, tallies in files if not owner]
    return {name: stats for name, some in by_sink.items() if (stats := as_stats(some)).accepted}


def _survey_outbox(group: SinkGroup, found: Survey) -> list[Path]:
    files, unreadable = _peek_at_files(group, [*group.outbox_files(), *group.spools()])
    for index, address in enumerate(group.addresses):
        stats = as_stats([tallies[index] for _, tallies in files])
        owners = sorted({owner for owner, tallies in files if owner and tallies[index].pending + tallies[index].dead})
        if stats.accepted:
            figures = (stats.pending, stats.dead, stats.backlog_bytes, stats.oldest_seconds, stats.error)
            found.sinks.append(Waiting(address.name, address.url, *figures, owners))
    return unreadable


def _survey_runs(group: SinkGroup, found: Survey) -> list[Path]:
    unreadable = []
    for path in group.journals():
        owner = holder(lock_path(path))
        try:
            state, samples = journal.peek(path)
        except (*STORAGE_ERRORS, ValueError):
            state = None
        if state is None:
            unreadable += [] if owner else [path]
            continue
        status: RunStatus = "interrupted" if state.status == "running" and not owner else state.status
        names = [address.name for address in group.addresses]
        found.runs.append(KeptRun(state.head.id, status, samples, ended_mark(path).exists(), owner, names))
    return unreadable


def groups_with_work(state_dir: Path) -> list[SinkGroup]:
    return [group for _, group in all_groups(state_dir) if group and group.work()]


def revive(state_dir: Path, sinks: Collection[str]) -> Changed:
    """Make dead letters pending again. No `sinks` means all."""
    return _change(state_dir, sinks, lambda file, chosen: sum(count for _, count in file.revive(chosen)))


def drop(state_dir: Path, sinks: Collection[str], *, pending_too: bool) -> Changed:
    total, owners = _change(state_dir, sinks, lambda file, chosen: file.drop(chosen, pending_too=pending_too))
    for group in groups_with_work(state_dir) if pending_too else ():
        # A spool is addressed to all of the group's sinks, so it stays while any of them is to have it.
        for path in group.spools() if all(is_chosen(address, sinks) for address in group.addresses) else ():
            with suppress(NewerFormatError):
                if claimed := spool.Spool.claim(path, create=False):
                    claimed.release(remove=True)
                    total += len(group.addresses)
                elif owner := holder(lock_path(path)):
                    owners = sorted({*owners, owner})
    return Changed(total, owners)


def is_chosen(address: SinkAddress, sinks: Collection[str]) -> bool:
    return not sinks or address.name in sinks or address.url in sinks


def _change(state_dir: Path, sinks: Collection[str], change: Callable[[SegmentFile, list[int]], int]) -> Changed:
    total, owners = 0, set()
    for group in groups_with_work(state_dir):
        chosen = [index for index, address in enumerate(group.addresses) if is_chosen(address, sinks)]
        for path in group.outbox_files() if chosen else ():
            with suppress(NewerFormatError):  # The survey names it.
                if file := SegmentFile.claim(path, len(group.addresses), create=False):
                    with closing(file):
                        total += change(file, chosen)
                elif owner := holder(lock_path(path)):
                    owners.add(owner)
    return Changed(total, sorted(owners))


def drop_runs(state_dir: Path, run_id: str | None, *, ended: bool) -> Changed:
    """Forget the samples of one run, or of all that have `ended`, so that they can be neither resumed nor recovered."""
    total, owners = 0, set()
    for group in (group for _, group in all_groups(state_dir) if group):
        for path in group.journals():
            is_named = run_id is not None and path.name.startswith(group.journal(run_id).stem)
            if not is_named and not (ended and ended_mark(path).exists()):
                continue
            if claimed := Journal.claim(path, create=False):
                claimed.close(remove=True)
                total += 1
            elif owner := holder(lock_path(path)):
                owners.add(owner)
    return Changed(total, sorted(owners))
