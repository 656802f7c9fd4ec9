"""Which of the batches under an id belong to a run: the one rule, for those who write reports and those who read.

An id can be used again, and each go at it leaves its batches in the same folder. No I/O.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from evalsinks.redaction.key import KEY_VARIABLE
from evalsinks.report import keys, times
from evalsinks.report.errors import ReportError
from evalsinks.report.runs import BatchHeader, DatedRunManifest, RunHead, RunManifest


class BatchSpan(NamedTuple):
    """Whose a batch is, and when its samples were added, in nanoseconds."""

    key: str
    head: RunHead
    first: int
    last: int

    @classmethod
    def of(cls, key: str, header: BatchHeader) -> "BatchSpan":
        added = header.added_nanos() or [0]
        return cls(key, header.run, min(added), max(added))


def belonging(manifest: RunManifest, batches: Collection[BatchSpan]) -> set[str]:
    """The keys of the batches whose writers had the run's suite and target, and were at work while it was open.

    A worker is at work from when it joins to its last sample, so give all of a worker's batches together.
    """
    opened, closed = open_interval(manifest)
    last_added = {batch.head: batch.last for batch in sorted(batches, key=lambda batch: batch.last)}

    def belongs(batch: BatchSpan) -> bool:
        head = batch.head
        if (head.suite, head.target) != (manifest.suite, manifest.target):
            return False
        if keys.is_joiners(batch.key):
            return start_of(head) <= closed and last_added[head] >= opened
        if isinstance(manifest, DatedRunManifest):  # A start that was chosen says nothing, and may recur.
            return batch.first <= closed and batch.last >= opened
        is_owners = head.started_at == manifest.started_at  # Whatever its clock has done since.
        return is_owners or (min(start_of(head), batch.first) <= closed and batch.last >= opened)

    return {batch.key for batch in batches if belongs(batch)}


def open_interval(manifest: RunManifest) -> tuple[int, float]:
    opened, closed = manifest.started_at, manifest.ended_at
    if isinstance(manifest, DatedRunManifest):
        opened, closed = manifest.opened_at, manifest.closed_at
    return times.to_nanos(opened) or 0, times.to_nanos(closed) or math.inf


def start_of(head: RunHead | RunManifest) -> int:
    return times.to_nanos(head.started_at) or 0


def require_agreement(heads: Iterable[RunHead | RunManifest], key_fingerprints: Collection[str]) -> None:
    """Raise unless batches with these heads, whose ids were masked under these keys, can be one report."""
    if len(key_fingerprints) > 1:
        raise ReportError(f"the run's workers masked ids under different keys; give them all the same {KEY_VARIABLE}")
    if len({(head.id, head.suite, head.target) for head in heads}) > 1:
        raise ReportError("the run's workers disagree on its id, suite or target")
