"""What became of a payload that an earlier process accepted, for a service's receipts. Every call blocks."""

import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from evalsinks.delivery.outbox.stats import stored_failure
from evalsinks.delivery.outcomes import Outcome
from evalsinks.delivery.storage.connections import peek_at
from evalsinks.delivery.storage.disk import was_damaged

RECEIPTS_FILE = "receipts.id"  # Beside the files, if a service answers for their payloads.


class RecordId(NamedTuple):
    """A payload's segment and row. Unlike a `Delivery`, it outlives the process."""

    segment: str
    row: int


def _dropped_mark(path: Path) -> Path:
    """It outlives the file, and says that a row which is gone need not have been delivered."""
    return path.with_suffix(".dropped")


def note_dropping(path: Path) -> None:
    if path.with_name(RECEIPTS_FILE).exists():
        with suppress(OSError):  # Dropping is the way out of a full disk.
            _dropped_mark(path).touch(mode=0o600)


def peek_outcomes(folder: Path, record: RecordId, sinks: int) -> list[Outcome] | None:
    """Each sink's, by the file, which keeps a row only for a sink that lacks the payload. Raises `OSError`.

    None if a row is gone that may have been dropped, damaged or removed with its folder instead.
    """
    path, first = folder / f"{record.segment}.db", record.row * sinks
    sql = f"SELECT sink, dead, attempts, error FROM deliveries WHERE id BETWEEN {first} AND {first + sinks - 1}"
    try:
        rows = peek_at(path, sql)
    except sqlite3.Error:
        if path.exists():
            raise OSError("the outbox cannot be read") from None
        rows = []  # A file is removed once it is empty.
    if len(rows) < sinks and (
        _dropped_mark(path).exists() or was_damaged(path) or not (folder / RECEIPTS_FILE).exists()
    ):
        return None
    lacking = {
        sink: Outcome("dead" if dead else "pending", tries, stored_failure(error)) for sink, dead, tries, error in rows
    }
    return [lacking.get(sink, Outcome("delivered")) for sink in range(sinks)]
