"""What reading a store gives."""

from datetime import datetime
from typing import Literal, NamedTuple

from evalsinks.report.errors import ReportError
from evalsinks.report.model import Report, Summary
from evalsinks.report.runs import RunStatus

Source = Literal["report", "parts", "batches"]


class NoSuchResultError(ReportError):
    """The store has no report or run with this id."""


class Entry(NamedTuple):
    """One stored result, without its samples. A report that was written with no status is `completed`.

    `updated` is when its last object was stored. `source` is `batches` for a run under way, and for one that ended
    early with its report withheld.
    """

    id: str
    status: RunStatus
    suite: str
    target: str
    summary: Summary
    started: datetime | None
    ended: datetime | None
    updated: datetime
    source: Source


class Skipped(NamedTuple):
    """Something that is named like a result, and is broken or not one."""

    id: str
    reason: str


class Listing(NamedTuple):
    """A page of entries, newest first. Pass `next` as `after` for the following page; on the last it is None."""

    entries: list[Entry]
    skipped: list[Skipped]
    next: str | None


class Result(NamedTuple):
    """A stored result with its samples. Unless `status` is `completed`, the report holds only part of the run."""

    entry: Entry
    report: Report

    @property
    def status(self) -> RunStatus:
        return self.entry.status
