"""What a report uses and what uses it, from recorded references. A job holds its own lineage."""

from msgspec import Struct

from evalsinks_service.registry import code, jobs, reports
from evalsinks_service.registry.database import Registry
from evalsinks_service.registry.model import Dashboard, File, Job, Page


class Resource(Struct, frozen=True):
    """`shared_with` names the other reports' versions that have the same code."""

    file: File
    shared_with: list[str]


class Lineage(Struct, frozen=True):
    """`runs` are those that this page of `jobs` read."""

    report: str
    example: File | None
    resources: list[Resource]
    dashboards: list[Dashboard]
    jobs: Page[Job]
    runs: list[str]


def of_report(db: Registry, reference: str, page: int = 1) -> Lineage:
    """What uses that version, or with a plain name any version."""
    version = reports.find(db, reference)
    name, number = version.report, version.number if "@" in reference else None
    pinning = """
        SELECT body FROM dashboards WHERE EXISTS (
            SELECT 1 FROM json_each(body, '$.reports') WHERE json_extract(value, '$.use') || '@' GLOB ?
        ) ORDER BY name"""
    only = f"AND version = {number:d}" if number else ""
    using = f"SELECT body FROM job_reports JOIN jobs ON id = job WHERE report = ? {only} GROUP BY job ORDER BY job DESC"
    sharing = """
        SELECT v.report || '@' || number FROM versions v JOIN snapshots ON snapshots.id = snapshot,
        json_each(body, '$.resources') WHERE json_extract(value, '$.digest') = ? AND v.report != ? ORDER BY 1"""
    resources = [
        Resource(file, [other for (other,) in db.rows(sharing, file.digest, name)])
        for file in version.content.resources
    ]
    jobs.fail_abandoned(db)
    found = db.page(Job, page, using, name)
    runs = list(dict.fromkeys(run for job in found.items for data in job.data for run in data.runs))
    pinned = db.all(Dashboard, pinning, f"{version.reference if number else name}@*")
    if version.state == "built in":
        ours = map(code.built_in_dashboard, code.built_in_names(".toml"))
        pinned += [each for each in ours if any(pin.use == name for pin in each.reports)]
    return Lineage(name, version.content.example, resources, pinned, found, runs)
