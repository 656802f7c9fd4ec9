"""Workflows, requests for approval, and reviews."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from evalsinks_service.registry import jobs, reports
from evalsinks_service.registry.changes import Change, differences
from evalsinks_service.registry.database import Registry, as_body, as_id, now
from evalsinks_service.registry.model import (
    Actor,
    ConflictError,
    Event,
    ForbiddenError,
    Job,
    Page,
    RegistryError,
    Request,
    Verdict,
    Version,
    Workflow,
)

DONE = {
    "accept": "accepted",
    "reject": "rejected",
    "ask-information": "asked for information",
    "ask-changes": "asked for changes",
    "comment": "commented",
}


class Review(Struct, frozen=True):
    """All that a reviewer needs. `changes` are those since the version `since`, or the whole report.

    `earlier` is the record of this version's earlier requests, with what was asked for and why they were rejected.
    """

    request: Request
    evidence: Job
    since: int | None
    changes: list[Change]
    record: list[Event]
    earlier: list[Event]


def save_workflow(db: Registry, actor: Actor, name: str, responsibilities: Mapping[str, Sequence[str]]) -> Workflow:
    """Make or replace a workflow. Open requests keep their own copy of it."""
    duties = {db.text(duty): sorted(set(map(db.person, names))) for duty, names in responsibilities.items()}
    if not (duties and all(duties) and all(duties.values()) and len(duties) == len(responsibilities)):
        raise RegistryError("a workflow needs a responsibility, and each needs its own name and a reviewer")
    workflow = Workflow(db.name(name), duties)
    with db.change():
        db.rows("REPLACE INTO workflows VALUES (?, ?)", name, as_body(workflow))
        db.note(actor, "saved workflow", name, note="; ".join(f"{k}: {', '.join(v)}" for k, v in duties.items()))
    return workflow


def workflows(db: Registry) -> list[Workflow]:
    return db.all(Workflow, "SELECT body FROM workflows ORDER BY name")


def evidence_for(db: Registry, version: Version) -> Job | None:
    """The latest simulation of this very snapshot that has ended, if it passed."""
    sql = "SELECT body FROM jobs WHERE simulates = ? AND owner IS NULL ORDER BY id DESC LIMIT 1"
    return next((job for job in db.all(Job, sql, version.snapshot) if job.passed), None)


def request(db: Registry, actor: Actor, reference: str, note: str = "") -> Request:
    with db.change():
        version = reports.changeable(db, reference)
        if version.state == "rejected":
            raise ConflictError(f"{version.reference} was rejected as it stands; change it, and simulate it again")
        if version.state != "draft":
            raise ConflictError(f"{version.reference} is already {version.state}")
        if not version.content.workflow:
            raise ConflictError("the report has no workflow; edit it and choose one")
        if (evidence := evidence_for(db, version)) is None:
            raise ConflictError(f"a request needs a passing simulation of snapshot {version.snapshot}; simulate it")
        workflow = db.one(Workflow, "workflow", "SELECT body FROM workflows WHERE name = ?", version.content.workflow)
        made = Request(
            id=db.value("SELECT coalesce(max(id), 0) + 1 FROM requests"),
            report=version.report,
            version=version.number,
            snapshot=version.snapshot,
            evidence=evidence.id,
            requester=actor.name,
            authors=_authors(db, version),
            at=now(),
            workflow=workflow,
        )
        for duty, names in workflow.responsibilities.items():
            if made.reviewers.isdisjoint(names):
                raise ForbiddenError(
                    f"every reviewer for {duty} changed this draft or is requesting it, and nobody approves their own "
                    "work; add another to the workflow"
                )
        return _kept(db, actor, made, "requested approval", note)


def _authors(db: Registry, version: Version) -> list[str]:
    """Who changed this version. Cloning it does not count.

    Restoring an earlier version's snapshot that was never approved brings that version's authors along.
    """
    sql = """
        WITH own AS (SELECT id, version, digest FROM snapshots WHERE report = ?),
        unapproved AS (
            SELECT digest FROM own WHERE version = ?
            EXCEPT SELECT digest FROM own JOIN versions ON snapshot = id WHERE state = 'approved'
        )
        SELECT DISTINCT actor FROM record WHERE subject = ? AND action IN ('registered', 'edited', 'restored')
        AND (version = ? OR version IN (SELECT version FROM own WHERE digest IN unapproved)) ORDER BY actor"""
    return [name for (name,) in db.rows(sql, *(version.report, version.number) * 2)]


def review(db: Registry, actor: Actor, id: str | int, verdict: Verdict, note: str = "") -> Request:
    """Record a verdict, which may change while the request is open. The requester and authors may only comment."""
    with db.change():
        found = _open(db, id)
        if actor.name == found.requester and verdict != "comment":
            raise ForbiddenError("nobody reviews their own request; you can comment on it, or withdraw it")
        if actor.name in found.authors and verdict != "comment":
            raise ForbiddenError("nobody reviews a draft that they changed; you can comment on it")
        if actor.name not in found.parties | found.reviewers:
            raise ForbiddenError("you are not one of this request's reviewers")
        if verdict != "accept" and not note.strip():
            raise RegistryError("say why, or what you need, in a note")
        if verdict != "comment":
            found.verdicts[actor.name] = verdict
        if verdict == "reject":
            found.state = "rejected"
        elif all(found.verdicts.get(name) == "accept" for name in found.reviewers):
            found.state = "approved"
        _kept(db, actor, found, DONE[verdict], note)
        if found.state == "approved":
            db.note(actor, "completed the approval", found.report, found.version, request=found.id)
        return found


def withdraw(db: Registry, actor: Actor, id: str | int, note: str = "") -> Request:
    with db.change():
        found = _open(db, id)
        if actor.name != found.requester:
            raise ForbiddenError("only the requester can withdraw a request")
        found.state = "withdrawn"
        return _kept(db, actor, found, "withdrew", note)


def requests(db: Registry, report: str = "", page: int = 1) -> Page[Request]:
    """Requests for approval, the open ones first."""
    sql = "SELECT body FROM requests WHERE ? IN ('', report) ORDER BY state != 'open', id DESC"
    return db.page(Request, page, sql, report)


def details(db: Registry, id: str | int) -> Review:
    found = _find(db, id)
    since = reports.last_approved(db, found.report, before=found.version)
    record = db.all(Event, "SELECT * FROM record WHERE request = ? ORDER BY id", found.id)
    before = "SELECT * FROM record WHERE subject = ? AND version = ? AND request < ? ORDER BY id"
    earlier = db.all(Event, before, found.report, found.version, found.id)
    changes = differences(db, found.snapshot)
    return Review(found, jobs.find(db, found.evidence), since.number if since else None, changes, record, earlier)


def _find(db: Registry, id: str | int) -> Request:
    return db.one(Request, "request", "SELECT body FROM requests WHERE id = ?", as_id(id))


def _open(db: Registry, id: str | int) -> Request:
    if (found := _find(db, id)).state != "open":
        raise ConflictError(f"request {found.id} is already {found.state}")
    return found


def _kept(db: Registry, actor: Actor, request: Request, action: str, note: str) -> Request:
    reports.keep_request(db, request)
    db.note(actor, action, request.report, request.version, request=request.id, note=note)
    return request
