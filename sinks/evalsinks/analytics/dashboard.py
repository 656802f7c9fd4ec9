"""Running a dashboard's reports on data, and the forms that the outcome takes."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from evalsinks.analytics import outputs, page
from evalsinks.analytics.catalog import DashboardDefinition, Entry
from evalsinks.analytics.dataset import Bound, Dataset, quoted
from evalsinks.analytics.document import Document, Grid, Tile
from evalsinks.analytics.errors import AnalyticsError
from evalsinks.analytics.privacy import Guard
from evalsinks.analytics.running import Result, run_report
from evalsinks.analytics.schema import Column, Kind
from evalsinks.redaction.dashboards import scrubbed, seal_dashboard
from evalsinks.redaction.key import KEY_VARIABLE
from evalsinks.redaction.payload import Payload
from evalsinks.redaction.redactor import Redactor
from evalsinks.redaction.scrubbing import fingerprints

_MIXED_KEYS = f"Some of these runs' ids were masked under different keys, so they cannot match. Set {KEY_VARIABLE}."
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")


@dataclass
class Dashboard:
    """The outcome of `make_dashboard`. If it `shows_content`, only `html` gives it out."""

    results: Sequence[Result]
    shows_content: bool
    _document: Document
    _all_rows: Callable[[], pd.DataFrame]
    _redactor: Redactor

    @property
    def errors(self) -> list[str]:
        return [f"{result.entry.name}: {error}" for result in self.results for error in result.errors]

    @property
    def notices(self) -> list[str]:
        return list(self._clean["notices"])

    @cached_property
    def _clean(self) -> Any:
        return scrubbed(self._redactor, msgspec.to_builtins(self._document))[0]

    def html(self) -> bytes:
        """One page that loads nothing."""
        return page.render(self._clean)

    def seal(self, id: str, redactor: Redactor) -> Payload:
        """The page as a payload for `dashboards/<id>.html`, which has passed the given redactor too."""
        self._refuse_content()
        return seal_dashboard(redactor, id, self._clean, page.render)

    def headlines(self) -> list[tuple[str, str, str, str]]:
        """Each tile's report, title, value and interval, as text."""
        rows = [
            (result.title, tile.title, value if tile.value is None else f"{value} {tile.unit}".strip(), interval)
            for result in self.results
            for tile in result.blocks
            if isinstance(tile, Tile)
            for value, interval in [page.tile_text(tile)]
        ]
        return list(scrubbed(self._redactor, rows)[0])

    def numbers(self) -> dict[str, Any]:
        """Each report's parameters, errors, tiles and `raw_output`, in JSON's types. The same input gives the same."""
        self._refuse_content()
        numbers = {"title": self._document.title, "notices": self._document.notices}
        return dict(scrubbed(self._redactor, numbers | {"reports": [result.numbers() for result in self.results]})[0])

    def export(self, folder: Path, *, keep: Iterable[Path] = ()) -> list[Path]:
        """Write every grid, whole, as CSV. If that would replace one of the files to `keep`, nothing is written."""
        self._refuse_content()
        grids = [
            (f"{result.entry.name} {title}", frame) for result in self.results for title, frame in result.grids.items()
        ]
        grids.append((self._document.rows.title, self._all_rows()))
        names = _distinct(re.sub(r"\W+", "-", self._redactor.scrub(name).lower()).strip("-")[:80] for name, _ in grids)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{name.replace(' ', '-')}.csv" for name in names]
        if any(kept.exists() and path.exists() and path.samefile(kept) for kept in keep for path in paths):
            raise AnalyticsError("--export would replace one of the inputs; choose another folder")
        for path, (_, frame) in zip(paths, grids, strict=True):
            self._write_csv(path, outputs.flat(frame))
        return paths

    def _write_csv(self, path: Path, frame: pd.DataFrame) -> None:
        columns = [[name, *map(outputs.cell, values.tolist())] for name, values in frame.items()]
        path.touch(0o600)
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            for row in zip(*scrubbed(self._redactor, columns)[0], strict=True):
                # A spreadsheet would run text that starts like a formula.
                csv.writer(file).writerow(
                    f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row
                )

    def _refuse_content(self) -> None:
        if self.shows_content:
            raise AnalyticsError("a dashboard that shows content can only be written as a page, to a local file")


def make_dashboard(
    definition: DashboardDefinition,
    data: Dataset,
    challengers: Sequence[Dataset] = (),
    *,
    redactor: Redactor | None = None,
    show_content: bool = False,
) -> Dashboard:
    """Run the reports. This blocks. One that fails shows its error, and is named in the dashboard's `errors`.

    Raises `AnalyticsError`, before anything runs, for a bad parameter or for data that fits none of the reports.
    """
    redactor, datasets = redactor or Redactor(), [data, *challengers]
    definition = definition.given()
    names = _names(datasets, redactor)
    if challengers and _has_mixed_keys(datasets):
        raise AnalyticsError(_MIXED_KEYS)
    fits = [_fit(entry, datasets, names, redactor) for entry in definition.entries]
    if all(isinstance(fit, str) for fit in fits):
        raise AnalyticsError("\n".join(dict.fromkeys(map(str, fits))) or "the dashboard has no report")
    results = []
    for entry, fit in zip(definition.entries, fits, strict=True):
        if isinstance(fit, str):
            results.append(Result(entry))
            results[-1].fail("This report does not fit the data", fit)
        else:
            results.append(run_report(entry, names, fit, redactor, show_content=show_content))
    rows = _raw_rows(
        [(entry, not isinstance(fit, str)) for entry, fit in zip(definition.entries, fits, strict=True)], data
    )
    frame = partial(_guarded, rows, Guard(redactor, [rows], show_content=show_content))
    only = results[0] if len(results) == 1 else None
    document = Document(
        title=definition.title or (only.title if only else "Evaluation results"),
        description=definition.description or (only.entry.definition.metadata.description if only else ""),
        facts=_facts(datasets, names),
        notices=_notices(datasets, show_content),
        sections=[result.section() for result in results],
        rows=_raw_grid(data, frame(outputs.GRID_ROWS)),
    )
    return Dashboard(results, show_content, document, frame, redactor)


def _fit(entry: Entry, datasets: Sequence[Dataset], names: Sequence[str], redactor: Redactor) -> list[Bound] | str:
    bound = []
    for dataset, name in zip(datasets, names, strict=True):
        try:
            bound.append(dataset.bind(entry.definition.data_schema, entry.columns))
        except AnalyticsError as error:
            return redactor.scrub(f"{name}: {error}")
    return bound


def _names(datasets: Sequence[Dataset], redactor: Redactor) -> list[str]:
    """Runs of one target are told apart by their ids."""
    names = [dataset.name for dataset in datasets]
    if len(set(names)) < len(names):
        names = [dataset.runs[0].id if len(dataset.runs) == 1 else dataset.name for dataset in datasets]
    return _distinct(map(redactor.scrub, names))


def _distinct(names: Iterable[str]) -> list[str]:
    seen: Counter[str] = Counter()
    return [name if seen.update([name]) or seen[name] == 1 else f"{name} {seen[name]}" for name in names]


def _has_mixed_keys(datasets: Sequence[Dataset]) -> bool:
    sql = "SELECT DISTINCT concat(scenario_id, evaluator) AS id FROM source WHERE contains(id, '[')"
    masked = (text for each in datasets if each.runs for (text,) in each.connection.sql(sql).fetchall())
    return sum(len(each.runs) for each in datasets) > 1 and len(fingerprints(masked)) > 1


def _raw_rows(entries: Sequence[tuple[Entry, bool]], data: Dataset) -> Bound:
    """The data under its own names, typed as the reports that fit it say. What any report calls content is content."""
    kinds: dict[str, Kind] = {}
    for entry, fits in entries:
        schema = entry.definition.data_schema
        matched = data.match(schema, entry.columns) if fits else {}
        for column in schema:
            if column.kind == "text":
                with suppress(AnalyticsError):
                    kinds |= dict.fromkeys(data.match([column], entry.columns).values(), column.kind)
            elif (
                column.kind and (found := matched.get(column.column_name)) and kinds.get(found) not in ("text", "label")
            ):
                kinds[found] = column.kind
    if not data.runs:
        bound = data.bind([Column(name, kind=kind) for name, kind in kinds.items()])
        return bound._replace(relation=bound.relation.select(", ".join(map(quoted, data.source.columns))))
    bound = data.bind([])
    counts = data.source.aggregate("count(COLUMNS(*))").fetchall()[0]
    idle = [
        "passed",
        "score",
        "scenario_prefix",
        *(["run_id", "suite", "target", "started_at"] if len(data.runs) == 1 else []),
    ]
    shown = [name for name, count in zip(data.source.columns, counts, strict=True) if count and name not in idle]
    ordered = bound.relation.order("status IN ('pass', 'skipped'), run_id, scenario_id, trial_index, evaluator")
    return bound._replace(relation=ordered.select(", ".join(map(quoted, shown or ["run_id"]))))


def _guarded(rows: Bound, guard: Guard, limit: int | None = None) -> pd.DataFrame:
    return guard.frame((rows.relation if limit is None else rows.relation.limit(limit)).df())


def _raw_grid(data: Dataset, head: pd.DataFrame) -> Grid:
    grid = outputs.grid(head, *(("Assessments", "Those that did not pass come first.") if data.runs else ("Rows", "")))
    grid.total = len(data.source)
    return grid


def _facts(datasets: Sequence[Dataset], names: Sequence[str]) -> list[tuple[str, str]]:
    data = datasets[0]
    if data.runs:
        listed = {"Run": [run.id for run in data.runs], "Target": [run.target for run in data.runs]}
        listed["Suite"] = [run.suite for run in data.runs]
        facts = [_fact(label, values) for label, values in listed.items()]
        days = data.source.aggregate("min(started_at)::DATE::VARCHAR, max(started_at)::DATE::VARCHAR").fetchall()[0]
        facts.append(("Started", " to ".join(filter(None, dict.fromkeys(days)))))
    else:
        facts = [("Data", names[0]), ("Rows", f"{len(data.source):,}")]
    return [(label, value) for label, value in [*facts, ("Challengers", ", ".join(names[1:]))] if value]


def _fact(label: str, values: Sequence[str]) -> tuple[str, str]:
    distinct = list(filter(None, dict.fromkeys(values)))
    return label + "s" * (len(distinct) > 1), ", ".join(distinct) if len(distinct) <= 3 else f"{len(distinct):,}"


def _notices(datasets: Sequence[Dataset], show_content: bool) -> list[str]:
    notices = [f"Note: {notice}." for dataset in datasets for notice in dataset.notices]
    if partial_runs := [
        f"{run.id} ({run.status})" for each in datasets for run in each.runs if run.status != "completed"
    ]:
        notices.append(f"Results are partial. Not completed: {', '.join(partial_runs)}.")
    if len({run.target for run in datasets[0].runs} - {""}) > 1:
        notices.append("The data has several targets. A figure that names no target or run is over all of them.")
    if _has_mixed_keys(datasets):
        notices.append(_MIXED_KEYS)
    if show_content:
        notices.append("This page shows content, scrubbed of credentials and personal data that patterns can find.")
    return list(dict.fromkeys(notices))
