"""An index of runs, so that a page of them costs the same however many the store has."""

import time
from collections.abc import Iterable, Mapping
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from evalsinks.report.model import Summary
from evalsinks_service.registry.database import Registry
from evalsinks_service.registry.model import Page

FILTERS = ("id", "status", "suite", "target")


class Run(Struct, frozen=True):
    """`delivery` is empty unless this service took the run. `seen` is the store's time for it at the last scan."""

    id: str
    status: str
    suite: str
    target: str
    samples: int
    passed: int
    assessed: int
    ended: str
    updated: float
    delivery: str = ""
    seen: float = 0
    due: int = 0

    @classmethod
    def of(cls, id: str, status: str, suite: str, target: str, summary: Summary, ended: object, updated: float) -> Self:
        counts = {each.status: each.count for each in summary.assessments if each.status != "skipped"}
        passed, assessed = counts.get("pass", 0), sum(counts.values())
        return cls(id, status, suite, target, summary.samples, passed, assessed, str(ended), updated)

    @property
    def facts(self) -> tuple[object, ...]:
        return astuple(self)[:8]


def index(db: Registry, arrived: Iterable[Run]) -> None:
    """Take in what was accepted, or found in the store. Of two accounts of a run, the later stands."""
    with db.change():
        for run in arrived:
            old = next(iter(db.all(Run, "SELECT * FROM runs WHERE id = ?", run.id)), None)
            db.rows(f"REPLACE INTO runs VALUES (?{', ?' * 11})", *astuple(_merged(old, run) if old else run))


def index_found(db: Registry, found: list[Run]) -> None:
    """Another program may have written the store, so its names are scrubbed, and a run with a masked id left out."""
    masked = db.redactor.scrubber.changes({text for run in found for text in (run.id, run.suite, run.target)})

    def clean(text: str) -> str:
        return masked[text].text if text in masked else text

    index(db, (replace(run, suite=clean(run.suite), target=clean(run.target)) for run in found if run.id not in masked))


def watched_since(db: Registry) -> float:
    """When the store was first scanned. What it held by then gets no automatic dashboard."""
    db.rows("INSERT OR IGNORE INTO facts VALUES ('watched since', ?)", time.time())
    return float(db.value("SELECT value FROM facts WHERE name = 'watched since'"))


def _merged(old: Run, new: Run) -> Run:
    seen = new.seen or old.seen
    if new.status == "running" and not new.seen and not new.ended:  # A batch says nothing of a known run's status.
        return replace(old, delivery=new.delivery, updated=new.updated) if old.status == "running" else old
    on_its_way = new.status == "running" and old.status != "running" and old.delivery
    if new.updated < old.updated or (new.seen and (new.facts == old.facts or on_its_way)):
        return replace(old, seen=seen)
    return replace(new, seen=seen, delivery=new.delivery or (old.delivery if new.status == "running" else ""))


def seen(db: Registry) -> dict[str, float]:
    return dict(db.rows("SELECT id, seen FROM runs"))


def find(db: Registry, id: str) -> Run:
    return db.one(Run, "run", "SELECT * FROM runs WHERE id = ?", id)


def listed(db: Registry, filters: Mapping[str, str] = {}, page: int = 1) -> Page[Run]:
    """Newest first. Each filter is an exact match, which an index answers."""
    given = {key: filters[key] for key in FILTERS if filters.get(key)}
    where = " AND ".join(f"{key} = ?" for key in given) or "1"
    return db.page(Run, page, f"SELECT * FROM runs WHERE {where} ORDER BY updated DESC", *given.values())


def due(db: Registry) -> list[Run]:
    """The oldest runs that still lack their automatic dashboard."""
    return db.page(Run, 1, "SELECT * FROM runs WHERE due ORDER BY updated").items


def settle(db: Registry, run: Run) -> None:
    db.rows("UPDATE runs SET due = 0 WHERE id = ? AND updated = ?", run.id, run.updated)
