"""An index of runs, so that a page of them costs the same however many the store has."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from evalsinks.report.model import Summary
from evalsinks_service.intake.intake import JOINER
from evalsinks_service.registry.database import Registry, as_body
from evalsinks_service.registry.model import Page

FILTERS = ("id", "status", "suite", "target")
_MAX_TRIES = 3


class Run(Struct, frozen=True):
    """`delivery` covers what this service took of the run. `seen` is the store's time for it at the last scan.

    `due` numbers the next try at its automatic dashboard; while negative, that waits for a scan to find the run.
    Times are in microseconds since 1970.
    """

    id: str
    status: str
    suite: str
    target: str
    samples: int
    passed: int
    assessed: int
    ended: str
    updated: int
    delivery: str = ""
    seen: int = 0
    due: int = 0

    @classmethod
    def of(cls, id: str, status: str, suite: str, target: str, summary: Summary, ended: object, updated: int) -> Self:
        counts = {each.status: each.count for each in summary.assessments if each.status != "skipped"}
        passed, assessed = counts.get("pass", 0), sum(counts.values())
        return cls(id, status, suite, target, summary.samples, passed, assessed, str(ended), updated)

    @property
    def facts(self) -> tuple[object, ...]:
        return astuple(self)[:8]


_COLUMNS = Run.__struct_fields__
_READ = f"""
    SELECT json_group_array(json_array({", ".join(_COLUMNS)})) FROM runs WHERE id IN (SELECT value FROM json_each(?))"""
_CELLS = ", ".join(f"json_extract(value, '$[{place}]')" for place in range(len(_COLUMNS)))
_WRITE = f"REPLACE INTO runs SELECT {_CELLS} FROM json_each(?)"


def index(db: Registry, arrived: Sequence[Run]) -> list[Run]:
    """Upsert runs that were accepted, or found in the store. Of two records of a run, the newer wins.

    It uses two statements in all, since sqlite3 releases the GIL at each row and a busy event loop is slow to yield it.
    """
    with db.change():
        known = db.value(_READ, as_body([run.id for run in arrived]))
        merged = {row[0]: Run(*row) for row in msgspec.json.decode(known)}
        for run in arrived:
            merged[run.id] = _merged(merged[run.id], run) if run.id in merged else run
        db.rows(_WRITE, as_body(list(map(astuple, merged.values()))))
    return list(merged.values())


def follow(db: Registry, run: Run, deliveries: Iterable[str]) -> None:
    db.rows("UPDATE runs SET delivery = ? WHERE id = ? AND delivery = ?", JOINER.join(deliveries), run.id, run.delivery)


def index_found(db: Registry, found: list[Run]) -> None:
    """Another program may have written the store, so its names are scrubbed, and a run with a masked id left out."""
    masked = db.redactor.scrubber.changes({text for run in found for text in (run.id, run.suite, run.target)})

    def clean(text: str) -> str:
        return masked[text].text if text in masked else text

    index(db, [replace(run, suite=clean(run.suite), target=clean(run.target)) for run in found if run.id not in masked])


def watched_since(db: Registry) -> int:
    """When the store was first scanned. What it held by then gets no automatic dashboard."""
    db.rows("INSERT OR IGNORE INTO facts VALUES ('watched since', ?)", time.time_ns() // 1000)
    return int(db.value("SELECT value FROM facts WHERE name = 'watched since'"))


def _merged(old: Run, new: Run) -> Run:
    seen, is_live = new.seen or old.seen, old.status == "running"
    both = JOINER.join(filter(None, [old.delivery, new.delivery]))
    if not new.ended:  # A batch, which says nothing of a known run's status.
        return replace(old, delivery=both)
    if not (new.seen or is_live) and new.status == "completed" != old.status and new.facts[2:] == old.facts[2:]:
        return replace(old, delivery=both)  # The report of a run that ended early follows its status.
    on_its_way = new.status == "running" and not is_live and old.delivery
    if new.seen and (new.updated < old.updated or new.facts == old.facts or on_its_way):
        return replace(old, seen=seen, due=1 - old.due if old.due < 0 else old.due)
    if new.updated < old.updated and (not is_live or new.status == "running"):
        return replace(old, delivery=both)
    return replace(new, seen=seen, delivery=both if is_live else new.delivery)


def seen(db: Registry) -> dict[str, int]:
    return msgspec.json.decode(db.value("SELECT json_group_object(id, seen) FROM runs"), type=dict[str, int])


def listed(db: Registry, filters: Mapping[str, str] = {}, page: int = 1) -> Page[Run]:
    """Newest first. Each filter is an exact match, which an index answers."""
    given = {key: filters[key] for key in FILTERS if filters.get(key)}
    where = " AND ".join(f"{key} = ?" for key in given) or "1"
    return db.page(Run, page, f"SELECT * FROM runs WHERE {where} ORDER BY updated DESC", *given.values())


def due(db: Registry) -> list[Run]:
    """The oldest runs that still lack their automatic dashboard."""
    return db.page(Run, 1, "SELECT * FROM runs WHERE due AND due > 0 ORDER BY updated").items


def postpone(db: Registry, run: Run) -> None:
    """Defer the run's dashboard until a scan finds the run: the store was down, or the run is a dead letter."""
    due = -run.due if run.due < _MAX_TRIES else 0
    db.rows("UPDATE runs SET due = ?, seen = 0 WHERE id = ? AND updated = ?", due, run.id, run.updated)


def settle(db: Registry, run: Run) -> None:
    db.rows("UPDATE runs SET due = 0 WHERE id = ? AND updated = ?", run.id, run.updated)
