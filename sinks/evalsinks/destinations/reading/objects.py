"""Which of a store's objects belong to which result, going by their keys alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from evalsinks.delivery.sink import StoredObject


@dataclass
class Objects:
    id: str
    report: StoredObject | None = None
    manifest: StoredObject | None = None
    batches: list[StoredObject] = field(default_factory=list)

    @property
    def of_run(self) -> list[StoredObject]:
        return [self.manifest, *self.batches] if self.manifest else self.batches

    @property
    def updated(self) -> datetime:
        return max(stored.modified for stored in (self.report, *self.of_run) if stored)

    @property
    def report_is_newest(self) -> bool:
        return self.report is not None and all(self.report.modified > stored.modified for stored in self.of_run)


def by_id(listed: Iterable[StoredObject]) -> dict[str, Objects]:
    found: dict[str, Objects] = {}

    def of(id: str) -> Objects:
        return found.get(id) or found.setdefault(id, Objects(id))

    for stored in listed:
        match stored.key.split("/"):
            case [name] if name.endswith(".json"):
                of(name.removesuffix(".json")).report = stored
            case ["runs", id, "run.json"]:
                of(id).manifest = stored
            case ["runs", id, name] if name.endswith(".jsonl"):
                of(id).batches.append(stored)
    return found
