"""Stamps order writes to one key: the clock in nanoseconds, but always above the previous stamp."""

import os
import threading
import time

STEP = 1000  # Whole microseconds survive as a modification time on most file systems.

_lock = threading.Lock()
_latest = 0


def next_stamp() -> int:
    global _latest  # noqa: PLW0603
    with _lock:
        _latest = max(time.time_ns() // STEP * STEP, _latest + STEP)
        return _latest


def observe(stamp: int) -> None:
    """Stay above a stamp of an earlier process, in case the clock has stepped back since."""
    global _latest  # noqa: PLW0603
    with _lock:
        _latest = max(_latest, stamp // STEP * STEP)


def _renew_lock() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()  # A thread of the parent may have held the old one.


os.register_at_fork(after_in_child=_renew_lock)
