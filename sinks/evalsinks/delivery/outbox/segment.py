"""One file of the outbox as the event loop sees it: running counts, and its blocking calls moved to a thread."""

import asyncio
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from evalsinks.delivery.groups import SinkGroup
from evalsinks.delivery.outbox.file import NewRecord, OutboxRecord, SegmentFile
from evalsinks.delivery.outbox.stats import QueueStats
from evalsinks.delivery.outcomes import Delivery, Outcome
from evalsinks.runtime.executor import DaemonExecutor

P = ParamSpec("P")
T = TypeVar("T")

_RECORD_DELAY = 0.05


class Segment:
    """An open file, with a queue for each sink of its group.

    Outcomes are written a little later, in groups. Losing them to a crash only repeats a harmless write.
    """

    def __init__(self, group: SinkGroup, file: SegmentFile, stats: list[QueueStats], thread: DaemonExecutor) -> None:
        self.group, self.file, self.stats = group, file, stats
        self.last_id = file.last_id
        """The last id that the workers have been told of."""
        self.watchers: WeakValueDictionary[int, Delivery] = WeakValueDictionary()
        self.has_free_space = self.is_closed = False
        self._thread = thread
        self._told_dead: set[tuple[int, int]] = set()  # A receipt stays final, even if its dead letter is retried.
        self._outcomes: dict[tuple[int, int], Outcome | None] = {}
        self._timer: asyncio.TimerHandle | None = None

    @property
    def size(self) -> int:
        return max(stats.size for stats in self.stats)

    def record(self, record: OutboxRecord, position: int, name: str, outcome: Outcome, *, keep: bool = True) -> None:
        is_done = outcome.state == "delivered" or not keep
        self.stats[position].settle(record.stamp, record.size if is_done else 0, outcome)
        self.has_free_space |= is_done
        self._outcomes[record.id, position] = None if is_done else outcome
        self._timer = self._timer or asyncio.get_running_loop().call_later(_RECORD_DELAY, self._flush)
        if (watcher := self.watchers.get(record.id)) and (record.id, position) not in self._told_dead:
            watcher._record(name, outcome)
            if outcome.state == "dead":
                self._told_dead.add((record.id, position))

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            outcomes, self._outcomes, self._timer = self._outcomes, {}, None
            self._thread.submit(self.file.record, outcomes)

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Call the file on its thread, after every outcome so far has been written."""
        self._flush()
        return self._thread.run(function, *args, **kwargs)

    def flushed(self) -> asyncio.Future[None]:
        return self.run(lambda: None)

    def append(self, entries: Sequence[NewRecord]) -> asyncio.Future[list[OutboxRecord]]:
        def append() -> list[OutboxRecord]:
            records = self.file.append(entries)
            self.group.remember_stamp(max(record.stamp for record in records))
            return records

        return self._thread.run(append)

    def close(self) -> asyncio.Future[None]:
        """The file is let go whether or not the future is awaited."""
        self.is_closed = True
        is_empty = not any(stats.pending or stats.dead for stats in self.stats)
        return asyncio.shield(self.run(self.file.close, all_delivered=is_empty))
