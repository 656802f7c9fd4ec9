"""An index of runs, so that a page of them costs the same however many the store has."""

import time
from collections.abc import Iterable, Mapping
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple, replace

from evalsinks.report.model import Summary
from evalsinks_service.intake.intake import JOINER
from evalsinks_service.registry.database import Registry
from evalsinks_service.registry.model import Page

FILTERS = ("id", "status", "suite", "target")


class Run(Struct, frozen=True):
    """`delivery` covers what this service took of the run. `seen` is the store's time for it at the last scan."""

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


def index(db: Registry, arrived: Iterable[Run]) -> list[Run]:
    """Take in what was accepted, or found in the store. Of two accounts of a run, the later stands."""
    merged: dict[str, Run] = {}
    with db.change():
        for run in arrived:
            old = merged.get(run.id) or next(iter(db.all(Run, "SELECT * FROM runs WHERE id = ?", run.id)), None)
            merged[run.id] = _merged(old, run) if old else run
        for run in merged.values():
            db.rows(f"REPLACE INTO runs VALUES (?{', ?' * 11})", *astuple(run))
    return list(merged.values())


def follow(db: Registry, run: Run, deliveries: Iterable[str]) -> None:
    db.rows("UPDATE runs SET delivery = ? WHERE id = ? AND delivery = ?", JOINER.join(deliveries), run.id, run.delivery)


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
    seen, is_live = new.seen or old.seen, old.status == "running"
    both = JOINER.join(filter(None, [old.delivery, new.delivery]))
    if not new.ended:  # A batch, which says nothing of a known run's status.
        return replace(old, delivery=both)
    on_its_way = new.status == "running" and not is_live and old.delivery
    if new.seen and (new.updated < old.updated or new.facts == old.facts or on_its_way):
        return replace(old, seen=seen)
    if new.updated < old.updated and (not is_live or new.status == "running"):
        return replace(old, delivery=both)
    return replace(new, seen=seen, delivery=both if is_live else new.delivery)


def seen(db: Registry) -> dict[str, float]:
    return dict(db.rows("SELECT id, seen FROM runs"))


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
