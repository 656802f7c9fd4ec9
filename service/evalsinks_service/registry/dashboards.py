"""Named dashboards, and what any name stands for when it is run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from evalsinks import SettingsError
from evalsinks_service.registry import code, reports
from evalsinks_service.registry.database import Registry, as_body, paged
from evalsinks_service.registry.model import (
    Actor,
    ConflictError,
    Dashboard,
    NotFoundError,
    Page,
    Pin,
    RegistryError,
    Use,
    Value,
    Version,
)

MAX_REPORTS = 50


class Plan(NamedTuple):
    """A dashboard, with the version of each of its reports. A report alone is a dashboard of one."""

    dashboard: Dashboard
    versions: list[Version]

    @property
    def parts(self) -> list[tuple[Pin, Version]]:
        return list(zip(self.dashboard.reports, self.versions, strict=True))

    def plus(self, other: "Plan") -> "Plan":
        pins = [*self.dashboard.reports, *other.dashboard.reports]
        return Plan(replace(self.dashboard, reports=pins), [*self.versions, *other.versions])


def save(db: Registry, actor: Actor, dashboard: Dashboard) -> Dashboard:
    """Make or replace it. Each report stays on the version that it has now, until the dashboard is saved again."""
    if not 0 < len(dashboard.reports) <= MAX_REPORTS:
        raise RegistryError(f"a dashboard has from 1 to {MAX_REPORTS} reports")
    name, pins = db.name(dashboard.name), []
    for pin in dashboard.reports:
        version = reports.find(db, pin.use, prefer_approved=True)
        _resolved(db, pin, version, complete=False)
        pins.append(replace(pin, use=version.reference, title=db.text(pin.title)))
    saved = Dashboard(name, db.text(dashboard.title) or name, db.text(dashboard.description), pins)
    with db.change():
        if code.is_built_in(name) or db.value("SELECT 1 FROM versions WHERE report = ?", name):
            raise ConflictError("a report or a built-in dashboard has this name; choose another")
        db.rows("REPLACE INTO dashboards VALUES (?, ?)", name, as_body(saved))
        if name in automatic_names(db):
            _check_automatic(db, name)
        db.note(actor, "saved dashboard", name, note=", ".join(pin.use for pin in pins))
    return saved


def automatic_names(db: Registry) -> list[str]:
    wanted = db.settings.dashboard
    return [wanted] if wanted and isinstance(wanted, str) else list(wanted)


def _check_automatic(db: Registry, name: str) -> None:
    """A change that the service could not run would hold up every automatic dashboard."""
    try:
        uses(db, approved_plan(db, [name]), {}, {})
    except SettingsError:
        raise ConflictError(
            "the service runs this dashboard by itself, so it needs approved reports and all their required parameters"
        ) from None


def listed(db: Registry, page: int = 1) -> Page[Dashboard]:
    return paged(_every(db), page)


def _every(db: Registry) -> list[Dashboard]:
    ours = map(code.built_in_dashboard, code.built_in_names(".toml"))
    return [*db.all(Dashboard, "SELECT body FROM dashboards ORDER BY name"), *ours]


def plan(db: Registry, name: str) -> Plan:
    """A dashboard's name, or a report's, which without `@VERSION` means its latest approved one if it has any."""
    code.require_analytics()
    found = db.all(Dashboard, "SELECT body FROM dashboards WHERE name = ?", name)
    if name in code.built_in_names(".toml"):
        found = [code.built_in_dashboard(name)]
    if found:
        return Plan(found[0], [reports.find(db, pin.use) for pin in found[0].reports])
    try:
        return plan_of(reports.find(db, name, prefer_approved=True))
    except NotFoundError:
        raise NotFoundError("there is no such report, version or dashboard in the registry") from None


def plan_of(version: Version) -> Plan:
    about = version.content.metadata
    return Plan(Dashboard(version.report, about["name"], about["description"], [Pin(version.reference)]), [version])


def fitting_runs(db: Registry, page: int = 1) -> Page[Dashboard]:
    """The reports and dashboards that can be run on a stored run as they are."""
    code.require_analytics()
    from evalsinks.analytics.runs import RUN_COLUMNS

    def fits(pin: Pin, version: Version) -> bool:
        needed = (column["columnName"] for column in version.content.data_schema if column["mandatory"])
        return all(pin.columns.get(name, name) in RUN_COLUMNS for name in needed)

    names = [each.name for each in reports.every(db)] + [each.name for each in _every(db)]
    plans = (plan(db, name) for name in names)
    return paged([each.dashboard for each in plans if all(fits(*part) for part in each.parts)], page)


def approved_plan(db: Registry, names: Sequence[str]) -> Plan:
    """What the service may run by itself: nothing but approved and built-in reports."""
    try:
        whole, *others = (plan(db, name) for name in dict.fromkeys(names))
    except NotFoundError:
        raise RegistryError(
            "`dashboard` in the settings must name approved or built-in reports, or dashboards of them"
        ) from None
    for other in others:
        whole = whole.plus(other)
        whole = whole._replace(dashboard=replace(whole.dashboard, title="Evaluation results", description=""))
    for version in whole.versions:
        if version.state not in ("approved", "built in"):
            raise RegistryError(f"`dashboard` in the settings uses {version.reference}, which is not approved")
    return whole


def uses(db: Registry, plan: Plan, parameters: Mapping[str, Value], columns: Mapping[str, str]) -> list[Use]:
    """`key` sets every report that has it, `REPORT.key` that report, and `PLACE.key` the one at that place, from 1."""
    found, taken = [], set[tuple[str, str]]()

    def share(given: Mapping[str, Any], schema: list[dict[str, Any]], field: str, *prefixes: str) -> dict[str, Any]:
        spelled = {f"{prefix}{entry[field]}": entry[field] for prefix in prefixes for entry in schema}
        taken.update((field, written) for written in spelled)
        return {key: given[written] for written, key in spelled.items() if written in given}

    for place, (pin, version) in enumerate(plan.parts, 1):
        content, prefixes = version.content, ("", f"{version.report}.", f"{place}.")
        given = replace(
            pin,
            parameters=pin.parameters | share(parameters, content.parameter_schema, "key", *prefixes),
            columns=pin.columns | share(columns, content.data_schema, "columnName", *prefixes),
        )
        values, title = _resolved(db, given, version, complete=True), pin.title or content.metadata["name"]
        identity = version.report, version.number, version.state, version.snapshot, version.digest
        found.append(Use(*identity, title, values, given.columns))
    for what, field, names in (("parameter", "key", parameters), ("column", "columnName", columns)):
        if any((field, name) not in taken for name in names):
            known = sorted(name for kind, name in taken if kind == field and "." not in name)
            raise RegistryError(f"no report here takes such a {what}; they take {', '.join(known) or 'none'}")
    return found


def _resolved(db: Registry, pin: Pin, version: Version, *, complete: bool) -> dict[str, Value]:
    """Checked from the stored schema, so that none of the report's code runs here."""
    code.require_analytics()
    from evalsinks.analytics import Parameter

    db.parameters(pin.parameters)
    db.exact(pin.columns, "a column's name")
    schema = {each.key: each for each in msgspec.convert(version.content.parameter_schema, list[Parameter])}
    columns = {column["columnName"] for column in version.content.data_schema}
    if not (pin.parameters.keys() <= schema.keys() and pin.columns.keys() <= columns):
        raise RegistryError(f"{version.reference} has no such parameter or column")
    return {key: schema[key].resolve(pin.parameters.get(key)) for key in (schema if complete else pin.parameters)}
