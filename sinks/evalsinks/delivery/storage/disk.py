"""The state folder's disk: what it raises, whether it has room, and where damaged files are kept."""

import errno
import os
import sqlite3
from pathlib import Path

from evalsinks.runtime.locks import NO_LOCKS
from evalsinks.state import make_private_folder

STORAGE_ERRORS = (OSError, sqlite3.Error)
_MAX_RESERVE = 256 << 20


class OutboxFullError(OSError):
    """The payload had to be durable, and the state folder is full or cannot be written. Nothing was accepted."""

    def __init__(self, message: str = "the state folder is full or cannot be written") -> None:
        super().__init__(message)


def require_room(path: Path, size: int) -> None:
    """Leave the disk some room for others."""
    disk = os.statvfs(path)  # It also fails if the file has been removed, and would keep nothing.
    reserve = min(_MAX_RESERVE, disk.f_blocks * disk.f_frsize // 20)
    if disk.f_bavail * disk.f_frsize - size < reserve:
        raise OSError(errno.ENOSPC, "the disk is nearly full")


def why_not_durable(error: BaseException) -> str:
    code = getattr(error, "errno", None)
    if code == errno.EFBIG:
        return "the outbox has reached its size cap"
    if code in (errno.ENOSPC, errno.EDQUOT) or getattr(error, "sqlite_errorname", "") == "SQLITE_FULL":
        return "the state folder's disk is nearly full"
    if code in NO_LOCKS:
        return "the state folder's file system has no locks; set EVALSINKS_STATE_DIR to a folder on a local disk"
    return "the state folder cannot be written; set EVALSINKS_STATE_DIR to one that can"


def place_for_damaged(path: Path) -> Path:
    make_private_folder(path.parent / "damaged")
    return path.parent / "damaged" / f"{path.stem}-{os.urandom(4).hex()}{path.suffix}"


def was_damaged(path: Path) -> bool:
    return any(path.parent.glob(f"damaged/{path.stem}-*.db"))
