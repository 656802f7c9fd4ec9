"""Which run ids have a completed report, so that recovering a later go at one does not replace it.

Each is an empty file whose modification time is the report's stamp. Every call blocks, and none raises.
"""

import os
from contextlib import suppress
from pathlib import Path

from evalsinks.delivery.groups import SinkGroup
from evalsinks.redaction import stamps

_REMEMBERED_NANOS = 90 * 86400 * 10**9


def _mark(group: SinkGroup, run_id: str) -> Path:
    return group.folder.parents[1] / "completed" / group.journal(run_id).stem  # Groups can share a destination.


def note(group: SinkGroup, run_id: str, stamp: int) -> None:
    mark = _mark(group, run_id)
    with suppress(OSError):
        mark.parent.mkdir(mode=0o700, exist_ok=True)
        mark.touch(mode=0o600)
        os.utime(mark, ns=(stamp, stamp))
        for other in mark.parent.iterdir() if stamp // stamps.STEP % 64 == 0 else ():  # Now and then.
            if other.stat().st_mtime_ns < stamp - _REMEMBERED_NANOS:
                other.unlink()


def forget(group: SinkGroup, run_id: str) -> None:
    with suppress(OSError):
        _mark(group, run_id).unlink()


def stamp_below(group: SinkGroup, run_id: str) -> int | None:
    with suppress(OSError):
        return _mark(group, run_id).stat().st_mtime_ns - stamps.STEP
    return None
