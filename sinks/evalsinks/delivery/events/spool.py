"""Sealed events in the state folder, until they are an object in the outbox. Every call here blocks.

One file becomes one object, under the file's name. A process may go on with a file that another has left, so
short-lived workers fill one object between them.
"""

import re
import time
import zlib
from pathlib import Path

from evalsinks import logs
from evalsinks.delivery.database import Database, Schema, peek_at
from evalsinks.delivery.outbox_file import Tally
from evalsinks.redaction.events.sealing import seal_object
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.stamps import STEP

OBJECT_BYTES = 8 << 20
OBJECT_SECONDS = 60.0

_SCHEMA = Schema(
    1,
    """CREATE TABLE batches (
        id INTEGER PRIMARY KEY, added INTEGER NOT NULL, checksum INTEGER NOT NULL, lines BLOB NOT NULL);
    CREATE TABLE closed (id INTEGER PRIMARY KEY)""",
)
_TOTALS = "SELECT total(length(lines)), CAST(min(added) AS INTEGER) FROM batches"
_NAME = re.compile(r"([0-9a-f]+)-(\d+)")


def is_spool(path: Path) -> bool:
    return _NAME.fullmatch(path.stem) is not None


def peek_tallies(path: Path, sinks: int) -> list[Tally]:
    """A spool that may be in use, counted as the one pending payload that it will be."""
    [(size, since)] = peek_at(path, _TOTALS)
    return [Tally(pending=int(size > 0), size=int(size), oldest_pending=since) for _ in range(sinks)]


class Spool:
    def __init__(self, path: Path, database: Database) -> None:
        self.path, self._database = path, database
        [(size, since)] = database.query(_TOTALS)
        self._size: int = int(size)
        self._since: int | None = since
        self._is_closed = bool(database.query("SELECT 1 FROM closed"))

    @classmethod
    def claim(cls, path: Path, *, create: bool) -> "Spool | None":
        database = Database.claim(_SCHEMA, path, create=create)
        if database is None:
            return None
        try:
            return cls(path, database)
        except BaseException:
            database.close()
            raise

    @property
    def seconds_left(self) -> float:
        """Until it should become an object. It may take more events only while this is above zero."""
        age = 0.0 if self._since is None else abs(time.time_ns() - self._since) / 1e9  # The clock may step back.
        return 0.0 if self._is_closed or self._size >= OBJECT_BYTES else max(OBJECT_SECONDS - age, 0.0)

    def add(self, lines: bytes) -> None:
        self._database.require_room(len(lines))
        now = time.time_ns() // STEP * STEP
        row = (None, now, zlib.crc32(lines), lines)
        with self._database.transaction():
            self._database.insert("batches", [row])
        self._size, self._since = self._size + len(lines), self._since or now

    def as_payload(self) -> Payload | None:
        """Its object, or None if it holds nothing. Nothing is added afterwards, so a second try gives the same."""
        if not self._is_closed:
            with self._database.transaction():
                self._database.query("INSERT INTO closed VALUES (1)")
            self._is_closed = True
        rows = self._database.query("SELECT checksum, lines FROM batches ORDER BY id")
        intact = [lines for checksum, lines in rows if isinstance(lines, bytes) and zlib.crc32(lines) == checksum]
        if len(intact) < len(rows):
            self._database.keep_a_copy()
            logs.warn("some events were damaged in the state folder; they are left out, and a copy is kept")
        if not intact:
            return None
        writer, _, sequence = self.path.stem.partition("-")
        now = time.time_ns() // STEP * STEP
        stamp = self._since if self._since and 0 < self._since < 2 * now else now
        return seal_object(writer, int(sequence), b"".join(intact), stamp)

    def release(self, *, remove: bool = False) -> None:
        self._database.close(remove=remove or not self._size)
