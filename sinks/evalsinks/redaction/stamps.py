"""Stamps order the writes to one key: the clock in nanoseconds, but always above the previous stamp.

A stamp is a whole number of microseconds, which survives as a modification time on most file systems. That of a
partial report is half a microsecond more, so every queue and store that carries stamps also carries that fact.
"""

import threading
import time
from typing import NamedTuple

from evalsinks.runtime.forks import in_forked_child

STEP = 1000
MAX_SECONDS_AHEAD = 300
EARLIEST = 946_684_800 * 10**9  # The year 2000. Anything lower was not counted in nanoseconds.
_PARTIAL = STEP // 2

_lock = threading.Lock()
_latest = 0
_trusted_since = time.time_ns() // STEP * STEP


class Rank(NamedTuple):
    """Of two contents for one key, the higher stays."""

    is_complete: bool
    is_plausible: bool
    stamp: int


UNSTAMPED = Rank(True, False, -1)


def stamp_rank(stamp: int) -> Rank:
    """A completed report outranks a partial one, then a right clock outranks a wrong one, then the later wins."""
    return Rank(not is_partial(stamp), is_plausible(stamp), stamp)


def is_stamp(nanos: int) -> bool:
    return nanos % _PARTIAL == 0


def is_partial(stamp: int) -> bool:
    return stamp % STEP == _PARTIAL


def as_partial(stamp: int) -> int:
    return stamp // STEP * STEP + _PARTIAL


def is_plausible(stamp: int) -> bool:
    """False for one that, going by the clock now, came from a wrong clock."""
    return EARLIEST <= stamp <= time.time_ns() + MAX_SECONDS_AHEAD * 10**9


def next_stamp() -> int:
    global _latest, _trusted_since  # noqa: PLW0603
    with _lock:
        now = time.time_ns() // STEP * STEP
        if _latest and not EARLIEST <= _latest <= now + MAX_SECONDS_AHEAD * 10**9:  # The clock has been set right.
            _latest, _trusted_since = 0, now
        _latest = max(now, _latest + STEP)
        return _latest


def trusted_since() -> int:
    """When this process started, or last saw its clock set right. Every stamp since then is higher."""
    latest = next_stamp()
    return min(_trusted_since, latest) - STEP


def observe(stamp: int) -> None:
    """Stay above a stamp of an earlier process, in case the clock has stepped back a little since."""
    global _latest  # noqa: PLW0603
    if is_plausible(stamp):
        with _lock:
            _latest = max(_latest, stamp // STEP * STEP)


@in_forked_child
def _renew_lock() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()  # A thread of the parent may have held the old one.
