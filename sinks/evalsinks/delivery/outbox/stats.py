"""How much an outbox file holds for each sink."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from evalsinks.delivery.outcomes import Failure, SinkStats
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

    def revive(self, count: int) -> None:
        self.pending, self.dead = self.pending + count, self.dead - count
        self.oldest_pending, self.oldest_dead, self.error = self.oldest_dead, None, None


def peek_stats(path: Path, sinks: int) -> list[QueueStats]:
    return stats_of(peek_at(path, FIGURES), sinks)


def as_stats(tallies: Sequence[QueueStats]) -> SinkStats:
    """One sink's figures over several files."""
    pending, dead = sum(tally.pending for tally in tallies), sum(tally.dead for tally in tallies)
    oldest = min((stamp for t in tallies for stamp in (t.oldest_pending, t.oldest_dead) if stamp), default=None)
    return SinkStats(
        accepted=pending + dead,
        pending=pending,
        dead=dead,
        backlog_bytes=sum(tally.size for tally in tallies),
        oldest_seconds=oldest and max(0.0, time.time() - oldest / 1e9),
        error=next((tally.error for tally in tallies if tally.error and (tally.pending or tally.dead)), None),
    )


def stats_of(rows: Sequence[Any], sinks: int) -> list[QueueStats]:
    tallies = [QueueStats() for _ in range(sinks)]
    for sink, dead, count, size, stamp, error in rows:
        tally = tallies[sink]
        tally.size += int(size or 0)
        tally.error = stored_failure(error) or tally.error
        oldest = stamp if isinstance(stamp, int) else None
        if dead:
            tally.dead, tally.oldest_dead = tally.dead + count, oldest
        else:
            tally.pending, tally.oldest_pending = count, oldest
    return tallies


def stored_failure(stored: Any) -> Failure | None:
    try:
        return msgspec.json.decode(stored, type=Failure)
    except (msgspec.DecodeError, TypeError, UnicodeDecodeError):
        return None
