"""Runs as a table, with a row for each assessment."""

from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
import pandas as pd
from duckdb import DuckDBPyConnection

from evalsinks.report.model import Report
from evalsinks.report.scores import scores

RUN_COLUMNS = {
    "run_id": "VARCHAR",
    "suite": "VARCHAR",
    "target": "VARCHAR",
    "started_at": "TIMESTAMP",
    "scenario_id": "VARCHAR",
    "scenario_prefix": "VARCHAR",
    "trial_index": "BIGINT",
    "evaluator": "VARCHAR",
    "revision": "VARCHAR",
    "status": "VARCHAR",
    "passed": "BOOLEAN",
    "target_error": "VARCHAR",
    "score": "DOUBLE",
    "measurements": "STRUCT(name VARCHAR, value DOUBLE, unit VARCHAR)[]",
    "findings": "STRUCT(code VARCHAR, severity VARCHAR)[]",
    "latency_seconds": "DOUBLE",
    "model": "VARCHAR",
    "input_tokens": "DOUBLE",
    "output_tokens": "DOUBLE",
    "evaluator_seconds": "DOUBLE",
}

_BATCH_ROWS = 20_000
_GATHERED = (
    *("run", "scenario_id", "trial_index", "evaluator", "revision", "status", "target_error", "measured", "found"),
    *("timed", "model", "input_tokens", "output_tokens", "evaluator_seconds"),
)
_INSERT = """
INSERT INTO source BY NAME
SELECT $ids[run] AS run_id, $suites[run] AS suite, nullif($targets[run], '') AS target, $starts[run] AS started_at,
    * EXCLUDE (run, measured, found, timed),
    nullif(regexp_extract(scenario_id, '^([^/:]+)[/:]', 1), '') AS scenario_prefix,
    CASE status WHEN 'pass' THEN true WHEN 'fail' THEN false END AS passed,
    from_json(measured::VARCHAR, '[{"name": "VARCHAR", "value": "DOUBLE", "unit": "VARCHAR"}]') AS measurements,
    from_json(found::VARCHAR, '[{"code": "VARCHAR", "severity": "VARCHAR"}]') AS findings,
    coalesce([m.value FOR m IN measurements IF m.name = 'score'][1],
             [m.value FOR m IN measurements IF m.unit = 'ratio'][1]) AS score,
    coalesce(timed::DOUBLE,
             [m.value FOR m IN measurements IF m.unit = 'second' AND m.name ILIKE '%latency%'][1]) AS latency_seconds
FROM gathered
"""


class RunTableWriter:
    """Fills the table `source`. A statement costs as much as a thousand rows, so small runs share one."""

    def __init__(self, connection: DuckDBPyConnection) -> None:
        self._connection = connection
        self._heads: list[tuple[str, str, str, datetime | None]] = []
        self._rows: list[tuple[object, ...]] = []
        connection.execute(f"CREATE TABLE source ({', '.join(f'{name} {kind}' for name, kind in RUN_COLUMNS.items())})")

    def add(self, report: Report) -> None:
        started = report.started and report.started.astimezone(UTC).replace(tzinfo=None)
        self._heads.append((report.id, report.suite, report.target, started))
        self._rows += _rows(report, len(self._heads))
        if len(self._rows) >= _BATCH_ROWS:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            heads = zip(("ids", "suites", "targets", "starts"), map(list, zip(*self._heads, strict=True)), strict=True)
            self._connection.register("gathered", pd.DataFrame(self._rows, columns=_GATHERED, dtype=object))
            self._connection.execute(_INSERT, dict(heads))
            self._connection.unregister("gathered")
        self._heads, self._rows = [], []


def _rows(report: Report, run: int) -> Iterator[tuple[object, ...]]:
    """A sample with a target error, or with no assessment, still gets a row.

    Amounts are floats, since DuckDB chooses an integer's width from a sample of the rows.
    """
    encode = msgspec.json.Encoder(enc_hook=float).encode
    for sample in report.samples:
        scenario, trial = sample.scenario_id, sample.trial_index
        if not sample.assessments:
            status = "target_error" if sample.target_error else "skipped"
            yield run, scenario, trial, None, None, status, sample.target_error, *[None] * 7
        for each in sample.assessments:
            timed = model = read = written = None
            for entry in each.evidence:
                if entry.usage:
                    model = entry.usage.model if model in (None, entry.usage.model) else "several"
                    read = (read or 0.0) + entry.usage.tokens.input_tokens
                    written = (written or 0.0) + entry.usage.tokens.output_tokens
                elif entry.timing and entry.timing.label in ("target", "latency"):
                    timed = entry.timing.duration_nanos / 1e9
            measured = encode(values).decode() if (values := scores(each)) else None
            found = encode(each.findings).decode() if each.findings else None
            yield (
                *(run, scenario, trial, each.evaluator, each.revision, each.status, None, measured, found),
                *(timed, model, read, written, each.duration_nanos / 1e9),
            )
