"""A SQLite file with one owner, as the outbox and the runs' journals use. Every call here blocks."""

import errno
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from evalsinks import logs
from evalsinks.delivery import salvage
from evalsinks.delivery.locks import Lock, keep_for_ever, read_note
from evalsinks.forks import fork_gate
from evalsinks.state import make_private_folder, sync_folder

STORAGE_ERRORS = (OSError, sqlite3.Error)
_PAGE_SIZE = 16384
_ROWS_PER_STATEMENT = 128
_MAX_RESERVE = 256 << 20
_SETTINGS = """
    PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
    PRAGMA secure_delete = OFF; -- What is deleted was redacted, so overwriting it would only double the writes.
    PRAGMA temp_store = MEMORY; -- A run must be able to end on a full disk.
"""

_open: dict[sqlite3.Connection, Path | None] = {}
_inherited: set[Path | None] = set()


class Schema(NamedTuple):
    version: int
    tables: str
    intact: str = "SELECT 1"
    """A query that gives false where rows contradict each other."""
    repair: str = ""
    """A script that makes salvaged rows consistent."""


class NewerFormatError(OSError):
    """The file is from a later release, and is left alone."""


class Database:
    """Without a path it is in memory or, with `spill`, in a private temporary file that no crash leaves behind."""

    def __init__(
        self, schema: Schema, path: Path | None = None, lock: Lock | None = None, *, spill: bool = False
    ) -> None:
        self.path = path
        self._lock = lock
        self._connection = _connect(path, spill=spill)
        try:
            if self.query("PRAGMA user_version") == [(0,)]:
                self._create(schema)
            self._commits: int = self.query("SELECT commits FROM meta")[0][0]
        except BaseException:
            _disconnect(self._connection)
            raise
        if lock:
            lock.note(self._commits)

    @classmethod
    def claim(cls, schema: Schema, path: Path, *, create: bool) -> "Database | None":
        """Own the file, or return None if someone else does or there is none. Damage is salvaged first."""
        make_private_folder(path.parent)
        # SQLite's view of a file that the parent had open is the parent's, locks included.
        lock = None if path in _inherited and path.exists() else Lock.take(lock_path(path))
        if lock is None:
            return None
        is_new = False
        try:
            is_new = not path.exists()
            if not is_new:
                _salvage_if_damaged(schema, path)
            elif create:
                _create_empty(path)
            else:
                lock.release(remove=True)
                return None
            return cls(schema, path, lock)
        except BaseException:
            with suppress(OSError):
                if is_new:
                    _remove(path)
            lock.release(remove=is_new)
            raise

    def _create(self, schema: Schema) -> None:
        with fork_gate:
            self._connection.executescript(f"""
                PRAGMA journal_mode = MEMORY; -- A crash now must leave no journal, which only a writer could undo.
                PRAGMA page_size = {_PAGE_SIZE}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;
                BEGIN;
                CREATE TABLE meta (commits INTEGER NOT NULL); INSERT INTO meta VALUES (0);
                {schema.tables};
                PRAGMA user_version = {schema.version};
                COMMIT;""")

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with fork_gate:
            return self._connection.execute(sql, parameters).fetchall()

    def define(self, name: str, function: Callable[[object], int]) -> None:
        with fork_gate:
            self._connection.create_function(name, 1, function, deterministic=True)

    def keep_a_copy(self) -> None:
        if self.path:
            aside = place_for_damaged(self.path)
            aside.touch(mode=0o600)
            self.query("VACUUM INTO ?", str(aside))

    def insert(self, into: str, rows: Sequence[tuple[object, ...]]) -> None:
        """Many go in one statement, since each statement gives up the interpreter's lock."""
        for start in range(0, len(rows), _ROWS_PER_STATEMENT):
            some = rows[start : start + _ROWS_PER_STATEMENT]
            places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self.query(f"INSERT INTO {into} VALUES {places}", *chain.from_iterable(some))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """What is done inside is on the disk when this ends without an error."""
        with fork_gate:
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
        with fork_gate, suppress(sqlite3.Error):
            self._connection.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")

    def close(self, *, remove: bool = False) -> None:
        _disconnect(self._connection)
        if remove and self.path:
            with suppress(OSError):
                _remove(self.path)
        if self._lock:
            self._lock.release(remove=remove)


def require_room(path: Path, size: int) -> None:
    """Leave the disk some room for others."""
    disk = os.statvfs(path)  # It also fails if the file has been removed, and would keep nothing.
    reserve = min(_MAX_RESERVE, disk.f_blocks * disk.f_frsize // 20)
    if disk.f_bavail * disk.f_frsize - size < reserve:
        raise OSError(errno.ENOSPC, "the disk is nearly full")


def lock_path(path: Path) -> Path:
    return path.with_suffix(".lock")


def peek_at(path: Path, sql: str) -> list[Any]:
    """Query a file that may be in use."""
    connection = _connect(path, read_only=True)
    try:
        with fork_gate:
            return connection.execute(sql).fetchall()
    finally:
        _disconnect(connection)


def _connect(path: Path | None, *, read_only: bool = False, spill: bool = False) -> sqlite3.Connection:
    address = f"{path.as_uri()}?mode={'ro' if read_only else 'rw'}" if path else "" if spill else ":memory:"
    try:
        return _connect_to(address, path, "")
    except sqlite3.OperationalError as error:
        if path is None or error.sqlite_errorname not in ("SQLITE_IOERR_SHMOPEN", "SQLITE_IOERR_SHMSIZE"):
            raise
    # With no room on the disk for the log's shared index, this keeps it in memory, so a backlog can still be sent.
    return _connect_to(f"{path.as_uri()}?mode=rw", path, "PRAGMA locking_mode = EXCLUSIVE;")


def _connect_to(address: str, path: Path | None, first: str) -> sqlite3.Connection:
    with fork_gate:
        connection = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
        _open[connection] = path
        try:
            connection.executescript(first + _SETTINGS)
        except sqlite3.Error as error:
            # Damage shows again at the first query, and a salvage needs the connection.
            if not salvage.is_damage(error):
                _disconnect(connection)
                raise
        except UnicodeDecodeError:
            pass
    return connection


def _disconnect(connection: sqlite3.Connection) -> None:
    with fork_gate:
        if connection in _open:
            del _open[connection]
            connection.close()


def _files(path: Path) -> list[Path]:
    return [path, path.with_name(f"{path.name}-wal"), path.with_name(f"{path.name}-shm")]


def _remove(path: Path) -> None:
    for file in _files(path):
        file.unlink(missing_ok=True)


def _create_empty(path: Path) -> None:
    _remove(path)  # A log left by an earlier file of this name would be replayed into this one.
    path.touch(mode=0o600)  # SQLite gives its log the same mode.
    sync_folder(path.parent)


def _salvage_if_damaged(schema: Schema, path: Path) -> None:
    _, noted_commits = read_note(lock_path(path))
    try:
        [(version,)] = peek_at(path, "PRAGMA user_version")
        if version > schema.version:
            raise NewerFormatError("the file is from a later release")
        if version == 0 and noted_commits == 0 and not peek_at(path, "SELECT 1 FROM sqlite_master"):
            return  # Its owner died while making it.
        checks = f"SELECT commits >= {noted_commits} AND ({schema.intact}) FROM meta"
        if peek_at(path, "PRAGMA quick_check(1)") == [("ok",)] and peek_at(path, checks) == [(1,)]:
            return
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if not salvage.is_damage(error):
            raise
    _salvage(schema, path)


def place_for_damaged(path: Path) -> Path:
    make_private_folder(path.parent / "damaged")
    return path.parent / "damaged" / f"{path.stem}-{os.urandom(4).hex()}{path.suffix}"


def was_damaged(path: Path) -> bool:
    return any(path.parent.glob(f"damaged/{path.stem}-*.db"))


def _salvage(schema: Schema, path: Path) -> None:
    """Replace the file with what can be read of it. The original is kept under `damaged/`."""
    aside, rebuilt = place_for_damaged(path), path.with_suffix(".new")
    folded = path.with_suffix(".old")
    _create_empty(folded)
    shutil.copyfile(path, folded)
    with suppress(FileNotFoundError), folded.open("r+b") as copy:
        salvage.fold_log(_files(path)[1].read_bytes(), copy, _PAGE_SIZE)
    _create_empty(rebuilt)
    with closing(Database(schema, rebuilt)) as fresh, fork_gate:
        damaged = _connect(folded, read_only=True)
        try:
            salvage.copy_rows(damaged, fresh._connection)
        finally:
            _disconnect(damaged)
            _remove(folded)
        fresh._connection.executescript(schema.repair)
    for file, kept in zip(_files(path)[:2], _files(aside), strict=False):
        with suppress(FileNotFoundError):
            os.link(file, kept)
    for log in _files(path)[1:]:
        log.unlink(missing_ok=True)
    rebuilt.replace(path)
    sync_folder(path.parent)
    logs.warn("a file in the state folder was damaged; what is intact is sent, and the file is kept", file=aside.name)


def _abandon_in_child() -> None:
    """Even closing an inherited connection could fold a stale log into the parent's file, so none is ever freed."""
    if _open:
        keep_for_ever(list(_open))
        _inherited.update(_open.values())
        _open.clear()


os.register_at_fork(after_in_child=_abandon_in_child)
