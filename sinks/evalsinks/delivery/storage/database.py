"""A SQLite file with one owner, as the outbox and the runs' journals use. Every call here blocks."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from evalsinks.delivery.storage.connections import Schema, connect, create_empty, disconnect, is_inherited, remove_files
from evalsinks.delivery.storage.disk import place_for_damaged, require_room
from evalsinks.delivery.storage.salvage import salvage_if_damaged
from evalsinks.runtime.forks import fork_gate
from evalsinks.runtime.locks import Lock, lock_path
from evalsinks.state import make_private_folder

_ROWS_PER_STATEMENT = 128


class Database:
    """Without a path it is in memory or, with `spill`, in a private temporary file that no crash leaves behind.

    Threads take turns, so it can be closed while a call that was abandoned is still using it.
    """

    def __init__(
        self, schema: Schema, path: Path | None = None, lock: Lock | None = None, *, spill: bool = False
    ) -> None:
        self.path = path
        self._lock, self._turn = lock, threading.RLock()
        self._connection = connect(path, spill=spill)
        try:
            if self.query("PRAGMA user_version") == [(0,)]:
                with fork_gate:
                    self._connection.executescript(schema.creation)
            self._commits: int = self.query("SELECT commits FROM meta")[0][0]
        except BaseException:
            disconnect(self._connection)
            raise
        if lock:
            lock.note(self._commits)

    @classmethod
    def claim(cls, schema: Schema, path: Path, *, create: bool) -> "Database | None":
        """Own the file, or return None if someone else does or there is none. Damage is salvaged first."""
        make_private_folder(path.parent)
        lock = None if is_inherited(path) else Lock.take(lock_path(path))
        if lock is None:
            return None
        is_new = False
        try:
            is_new = not path.exists()
            if not is_new:
                salvage_if_damaged(schema, path)
            elif create:
                create_empty(path)
            else:
                lock.release(remove=True)
                return None
            return cls(schema, path, lock)
        except BaseException:
            with suppress(OSError):
                if is_new:
                    remove_files(path)
            lock.release(remove=is_new)
            raise

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with fork_gate, self._turn:
            return self._connection.execute(sql, parameters).fetchall()

    def define(self, name: str, function: Callable[[object], int]) -> None:
        with fork_gate, self._turn:
            self._connection.create_function(name, 1, function, deterministic=True)

    def keep_a_copy(self) -> None:
        if self.path:
            aside = place_for_damaged(self.path)
            aside.touch(mode=0o600)
            self.query("VACUUM INTO ?", str(aside))

    def insert(self, into: str, rows: Sequence[tuple[object, ...]]) -> None:
        """Within a transaction. Many go in one statement, since each statement releases the GIL."""
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            some = rows[start : start + _ROWS_PER_STATEMENT]
            places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self._connection.execute(f"INSERT INTO {into} VALUES {places}", [*chain.from_iterable(some)])

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """What is done inside is on the disk when this ends without an error."""
        with fork_gate, self._turn:
            try:
                self._connection.execute("BEGIN IMMEDIATE")
                yield
                self._connection.execute("UPDATE meta SET commits = ?", [self._commits + 1])
                self._connection.execute("COMMIT")
            except BaseException:
                with suppress(sqlite3.Error):
                    self._connection.rollback()
                raise
            self._commits += 1
            if self._lock:
                self._lock.note(self._commits)

    def require_room(self, size: int) -> None:
        """What is written takes twice its size until the log is folded in."""
        if self.path:
            require_room(self.path, 2 * size)

    def shrink(self) -> None:
        with fork_gate, self._turn, suppress(sqlite3.Error):
            self._connection.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")

    def close(self, *, remove: bool = False) -> None:
        with fork_gate, self._turn:
            disconnect(self._connection)
        if remove and self.path:
            with suppress(OSError):
                remove_files(self.path)
        if self._lock:
            self._lock.release(remove=remove)
