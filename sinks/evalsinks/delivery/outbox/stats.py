"""How much a segment holds for each sink."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from evalsinks.delivery.outcomes import Failure, Outcome, SinkStats
from evalsinks.delivery.storage.connections import peek_at

FIGURES = """
    SELECT sink, dead, count(*), sum(size), min(stamp), max(error)
    FROM deliveries JOIN payloads ON payloads.id = payload GROUP BY sink, dead ORDER BY dead DESC"""


@dataclass(slots=True)
class QueueStats:
    """What a file holds for one sink."""

    pending: int = 0
    dead: int = 0
    size: int = 0
    oldest_pending: int | None = None
    oldest_dead: int | None = None
    error: Failure | None = None

    def add(self, stamp: int, size: int) -> None:
        self.pending, self.size = self.pending + 1, self.size + size
        self.oldest_pending = self.oldest_pending or stamp

    def settle(self, stamp: int, freed: int, outcome: Outcome) -> None:
        self.size -= freed
        if outcome.state != "pending":
            self.pending -= 1
            self.oldest_pending = self.oldest_pending if self.pending else None
        if outcome.state == "dead":
            self.dead += 1
            self.oldest_dead, self.error = self.oldest_dead or stamp, outcome.error

    def revive(self, count: int) -> None:
        self.pending, self.dead = self.pending + count, self.dead - count
        self.oldest_pending, self.oldest_dead, self.error = self.oldest_dead, None, None


def peek_stats(path: Path, sinks: int) -> list[QueueStats]:
    return stats_of(peek_at(path, FIGURES), sinks)


def as_stats(queues: Sequence[QueueStats]) -> SinkStats:
    """One sink's figures over several files."""
    pending, dead = sum(queue.pending for queue in queues), sum(queue.dead for queue in queues)
    oldest = min(
        (stamp for queue in queues for stamp in (queue.oldest_pending, queue.oldest_dead) if stamp), default=None
    )
    return SinkStats(
        accepted=pending + dead,
        pending=pending,
        dead=dead,
        backlog_bytes=sum(queue.size for queue in queues),
        oldest_seconds=oldest and max(0.0, time.time() - oldest / 1e9),
        error=next((queue.error for queue in queues if queue.error and (queue.pending or queue.dead)), None),
    )


def stats_of(rows: Sequence[Any], sinks: int) -> list[QueueStats]:
    queues = [QueueStats() for _ in range(sinks)]
    for sink, dead, count, size, stamp, error in rows:
        queue = queues[sink]
        queue.size += int(size or 0)
        queue.error = stored_failure(error) or queue.error
        oldest = stamp if isinstance(stamp, int) else None
        if dead:
            queue.dead, queue.oldest_dead = queue.dead + count, oldest
        else:
            queue.pending, queue.oldest_pending = count, oldest
    return queues


def stored_failure(stored: Any) -> Failure | None:
    try:
        return msgspec.json.decode(stored, type=Failure)
    except (msgspec.DecodeError, TypeError, UnicodeDecodeError):
        return None
