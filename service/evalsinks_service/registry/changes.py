"""How one snapshot differs from another."""

import difflib
from collections.abc import Iterator, Mapping

from msgspec import Struct

from evalsinks_service.registry.database import Registry
from evalsinks_service.registry.model import METADATA, Content, File
from evalsinks_service.registry.reports import last_approved, snapshot


class Change(Struct, frozen=True):
    """`lines` is a unified diff of the part."""

    part: str
    lines: list[str]


def differences(db: Registry, id: str | int, since: str | int | None = None) -> list[Change]:
    """How a snapshot differs from another. The default is the last approved version before it, or else nothing."""
    new = snapshot(db, id)
    if since is None and (approved := last_approved(db, new.snapshot.report, before=new.snapshot.version)):
        since = approved.snapshot
    before = {} if since is None else dict(_parts(db, snapshot(db, since).content))
    after = dict(_parts(db, new.content))
    diffs = {
        part: list(
            difflib.unified_diff(before.get(part, "").splitlines(), after.get(part, "").splitlines(), lineterm="")
        )
        for part in after | before
    }
    return [Change(part, lines[2:]) for part, lines in diffs.items() if lines]


def _parts(db: Registry, content: Content) -> Iterator[tuple[str, str]]:
    def listed(fields: Mapping[str, object]) -> str:
        return "\n".join(f"{key}: {value}" for key, value in fields.items() if value)

    def named(file: File) -> str:
        return f"{file.name}, {file.size:,} bytes, SHA-256 {file.digest}"

    labelled = {METADATA[key]: text for key, text in content.metadata.items()}
    yield "Metadata", listed(labelled | {"Workflow": content.workflow})
    yield "Notes", content.notes
    yield "Expected values", listed(content.expected)
    yield "Example data", named(content.example) + ", declared made up" * content.made_up if content.example else ""
    yield "Attachments", "\n".join(map(named, content.attachments))
    yield "Source", content.source
    for resource in content.resources:
        yield f"Resource {resource.name}", db.read(resource).decode()
