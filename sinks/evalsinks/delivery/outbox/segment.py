"""An outbox file as the event loop sees it: running counts, and its blocking calls moved to a thread."""

import asyncio
from collections.abc import Callable
from typing import ParamSpec, TypeVar
from weakref import WeakValueDictionary

from evalsinks.delivery.outbox.file import OutboxRecord, SegmentFile
from evalsinks.delivery.outbox.stats import QueueStats
from evalsinks.delivery.outcomes import Delivery, Outcome
from evalsinks.delivery.storage.disk import STORAGE_ERRORS
from evalsinks.runtime.executor import DaemonExecutor as Threads

P = ParamSpec("P")
T = TypeVar("T")

_RECORD_DELAY = 0.05


class Segment:
    """Outcomes are written a little later, in groups. Losing them to a crash only repeats a harmless write."""

    def __init__(self, file: SegmentFile, tallies: list[QueueStats], thread: Threads) -> None:
        self.file = file
        self.tallies = tallies
        self.last_id = file.last_id
        """The last id that the lanes have been told of."""
        self.watchers: WeakValueDictionary[int, Delivery] = WeakValueDictionary()
        self.has_free_space = False
        self.thread = thread
        self._told_dead: set[tuple[int, int]] = set()  # A receipt stays final, even if its dead letter is retried.
        self._outcomes: dict[tuple[int, int], Outcome | None] = {}
        self._unwritten: dict[tuple[int, int], Outcome | None] = {}  # The thread's alone.
        self._timer: asyncio.TimerHandle | None = None

    @property
    def pending(self) -> int:
        return sum(tally.pending for tally in self.tallies)

    @property
    def size(self) -> int:
        """Near enough for the cap: the sinks that are behind are mostly behind on the same payloads."""
        return max(tally.size for tally in self.tallies)

    def added(self, entry: OutboxRecord, delivery: Delivery) -> None:
        self.last_id = entry.id
        self.watchers[entry.id] = delivery
        for tally in self.tallies:
            tally.pending += 1
            tally.size += entry.size
            tally.oldest_pending = tally.oldest_pending or entry.stamp

    def record(self, entry: OutboxRecord, sink: int, name: str, outcome: Outcome, *, keep: bool = True) -> None:
        tally, done = self.tallies[sink], outcome.state == "delivered" or not keep
        if outcome.state != "pending":
            tally.pending -= 1
            tally.oldest_pending = tally.oldest_pending if tally.pending else None
        if outcome.state == "dead":
            tally.dead += 1
            tally.oldest_dead, tally.error = tally.oldest_dead or entry.stamp, outcome.error
        if done:
            tally.size -= entry.size
            self.has_free_space = True
        self._outcomes[entry.id, sink] = None if done else outcome
        self._timer = self._timer or asyncio.get_running_loop().call_later(_RECORD_DELAY, self.flush)
        if (watcher := self.watchers.get(entry.id)) and (entry.id, sink) not in self._told_dead:
            watcher._record(name, outcome)
            if outcome.state == "dead":
                self._told_dead.add((entry.id, sink))

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        outcomes, self._outcomes, self._timer = self._outcomes, {}, None
        self.thread.submit(self._write, outcomes)

    def _write(self, outcomes: dict[tuple[int, int], Outcome | None]) -> None:
        self._unwritten.update(outcomes)
        if self._unwritten:
            try:
                self.file.record(self._unwritten)
            except STORAGE_ERRORS:
                return  # Tried again with the next group.
            self._unwritten.clear()

    def is_settled_unwritten(self, id: int, sink: int) -> bool:
        outcome = self._unwritten.get((id, sink), Outcome("pending"))
        return outcome is None or outcome.state == "dead"

    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Call the file on its thread, after every outcome so far has been written."""
        if self._outcomes:
            self.flush()
        return self.thread.run(function, *args, **kwargs)

    async def close(self) -> None:
        self.flush()
        await self.thread.run(self.file.close, all_delivered=not any(t.pending or t.dead for t in self.tallies))
