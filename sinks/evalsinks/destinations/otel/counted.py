"""Which payloads are in some process's totals, kept in the state folder. Every call here blocks.

A total is a cumulative point of one instance. Sending that same point again changes nothing, but adding the payload
to a second instance doubles it. So each export is noted before it leaves, and stays until it is answered. A process
that takes over a noted payload does not count it: it repeats the export, if that is still unanswered.
"""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from evalsinks.runtime.forks import fork_gate
from evalsinks.state import make_private_folder

T = TypeVar("T")

FILE_NAME = "otlp-totals.db"
MAX_PAYLOADS = 100_000

# Many processes write here, so it has a rollback journal. Unsynced, it outlasts a kill but not a power cut.
_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = PERSIST;
CREATE TABLE IF NOT EXISTS counted_v1 (id INTEGER PRIMARY KEY, payload BLOB UNIQUE, instance TEXT);
CREATE TABLE IF NOT EXISTS unanswered_v1 (instance TEXT PRIMARY KEY, export BLOB, latest INTEGER);
"""
_LOCK_SECONDS = 2


class Export(NamedTuple):
    """Serialised, with the instance's id and the points' times."""

    instance: str
    resource: bytes
    metrics: list[bytes]


class Counted:
    """For one recipient. Without a usable file it knows nothing, its writes return False, and delivery goes on."""

    def __init__(self, state_dir: Path | None, recipient: str) -> None:
        self._path = state_dir and state_dir / FILE_NAME
        self._recipient = recipient.encode(errors="backslashreplace")
        self._connection: sqlite3.Connection | None = None

    def find(self, digests: Iterable[str]) -> dict[str, Export | None]:
        """Those that are counted, each with its instance's unanswered export."""
        by_key = {self._key(digest): digest for digest in digests}
        query = "SELECT payload, export FROM counted_v1 LEFT JOIN unanswered_v1 USING (instance) WHERE payload IN ({})"

        def read(database: sqlite3.Connection) -> dict[str, Export | None]:
            rows = database.execute(query.format(",".join("?" * len(by_key))), list(by_key))
            return {by_key[key]: export and msgspec.msgpack.decode(export, type=Export) for key, export in rows}

        return self._transact(read) or {}

    def note(self, digests: Iterable[str], export: Export) -> bool:
        """Before the export leaves. It must cover all that its instance's last unanswered one did."""

        def write(database: sqlite3.Connection) -> bool:
            rows = [(self._key(digest), export.instance) for digest in digests]
            database.executemany("INSERT OR IGNORE INTO counted_v1 VALUES (NULL, ?, ?)", rows)
            latest = _keep(database, export)
            if latest % 1024 < len(rows):
                database.execute("DELETE FROM counted_v1 WHERE id <= ?", [latest - MAX_PAYLOADS])
                database.execute("DELETE FROM unanswered_v1 WHERE latest <= ?", [latest - MAX_PAYLOADS])
            return True

        return bool(self._transact(write))

    def answered(self, export: Export) -> None:
        self._transact(lambda database: _drop(database, export))

    def undo(self, digests: Iterable[str], export: Export, previous: Export | None) -> bool:
        """Take back a note whose export certainly did not arrive."""

        def write(database: sqlite3.Connection) -> bool:
            rows = [(self._key(digest), export.instance) for digest in digests]
            database.executemany("DELETE FROM counted_v1 WHERE payload = ? AND instance = ?", rows)
            _keep(database, previous) if previous else _drop(database, export)
            return True

        return bool(self._transact(write))

    @fork_gate
    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _key(self, digest: str) -> bytes:
        return hashlib.blake2b(self._recipient + digest.encode(), digest_size=16).digest()

    @fork_gate
    def _transact(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        if self._path is None:
            return None
        try:
            with self._connection or self._connect(self._path) as database:
                return work(database)
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            self.close()
            if not isinstance(error, OSError | sqlite3.OperationalError):  # It is damaged, not busy or full.
                with suppress(OSError):
                    self._path.unlink()
        return None

    def _connect(self, path: Path) -> sqlite3.Connection:
        make_private_folder(path.parent)
        with suppress(FileExistsError):  # Never an existing file: closing it would drop this process's locks on it.
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self._connection = sqlite3.connect(path, timeout=_LOCK_SECONDS, check_same_thread=False)
        self._connection.executescript(_SCHEMA)
        return self._connection


def _keep(database: sqlite3.Connection, export: Export) -> int:
    latest: int = database.execute("SELECT coalesce(max(id), 0) FROM counted_v1").fetchone()[0]
    row = (export.instance, msgspec.msgpack.encode(export), latest)
    database.execute("REPLACE INTO unanswered_v1 VALUES (?, ?, ?)", row)
    return latest


def _drop(database: sqlite3.Connection, export: Export) -> None:
    """Only this very export: its instance may be alive, and have noted a later one."""
    row = (export.instance, msgspec.msgpack.encode(export))
    database.execute("DELETE FROM unanswered_v1 WHERE instance = ? AND export = ?", row)
