"""Reading what can still be read of a damaged database. Rows carry checksums, which are judged when they are used."""

import os
import sqlite3
import struct
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from typing import BinaryIO

_UNREADABLE = (sqlite3.Error, UnicodeDecodeError, MemoryError)
_LOG_HEADER = 32
_FRAME = struct.Struct(">II4s4s8x")  # Page number, non-zero for a commit, and two salts.
_SLACK_PAGES = 1 << 16
_MAX_PROBES = 10_000_000
_TRANSIENT = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR}
_NO_ACCESS = {sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM, sqlite3.SQLITE_PROTOCOL}


def is_damage(error: BaseException) -> bool:
    """Whether the file's contents are at fault, rather than its disk or permissions."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return not isinstance(error, OSError) and code not in _TRANSIENT | _NO_ACCESS


def fold_log(log: bytes, database: BinaryIO, page_size: int) -> None:
    """Write a write-ahead log's committed pages into a copy of its database.

    SQLite ignores everything after a damaged page of the log, although the rows there are mostly intact.
    """
    frames = [
        at for at in range(_LOG_HEADER, len(log), _FRAME.size + page_size) if at + _FRAME.size + page_size <= len(log)
    ]
    if not frames:
        return
    # Frames left from before the log was last reused have other salts. One damaged copy of a salt must not matter.
    salts = {log[16:20], log[20:24], *_FRAME.unpack_from(log, frames[0])[2:]}
    current = list(takewhile(lambda at: not salts.isdisjoint(_FRAME.unpack_from(log, at)[2:]), frames))
    while current and not _FRAME.unpack_from(log, current[-1])[1]:  # Not committed.
        current.pop()
    last_possible_page = database.seek(0, os.SEEK_END) // page_size + len(current) + _SLACK_PAGES
    for at in current:
        if 0 < (page := _FRAME.unpack_from(log, at)[0]) <= last_possible_page:
            database.seek((page - 1) * page_size)
            database.write(log[at + _FRAME.size : at + _FRAME.size + page_size])


def copy_rows(damaged: sqlite3.Connection, fresh: sqlite3.Connection) -> None:
    with suppress(*_UNREADABLE):
        damaged.execute("PRAGMA writable_schema = ON")  # It also lets SQLite read a file that is cut short.
    tables = fresh.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'meta'").fetchall()
    fresh.execute("BEGIN")
    for (table,) in tables:
        for rowid in _likely_rowids(damaged, table):
            row = None
            with suppress(*_UNREADABLE):
                row = damaged.execute(f"SELECT * FROM {table} WHERE rowid = ?", [rowid]).fetchone()
            if row is not None:
                with suppress(sqlite3.IntegrityError):
                    fresh.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)
    fresh.execute("COMMIT")


def _likely_rowids(damaged: sqlite3.Connection, table: str) -> Iterable[int]:
    """A scan stops at the first bad page, so scan from both ends and then try every number between."""
    seen: set[int] = set()
    for direction in ("ASC", "DESC"):
        with suppress(*_UNREADABLE):
            for (rowid,) in damaged.execute(f"SELECT rowid FROM {table} NOT INDEXED ORDER BY rowid {direction}"):
                seen.add(rowid)
    # Python reads one row ahead, so the last good row before a bad page is not among those seen.
    first, last = min(seen, default=1) - 1, max(seen, default=1) + 1
    return range(first, last + 1) if last - first < _MAX_PROBES else sorted(seen)
