"""The overview of a million assessments, from files to page, against DuckDB reading and unnesting the same files."""

import tempfile
import time
from pathlib import Path

import duckdb

from evalsinks import Redactor
from evalsinks.analytics import find_dashboard, load_data, make_dashboard
from tests.benchmarks import Figure
from tests.benchmarks.workload import document

FILES, SAMPLES = 7, 48_700  # Each file is near report/v1's limit.

# DuckDB works out the types itself here. Stating them, or unnesting raw JSON, takes about twice the CPU time.
UNNEST = """
CREATE TABLE assessments AS
SELECT id, scenario_id, trial_index, unnest(assessment) FROM (
    SELECT id, sample.scenario_id, sample.trial_index, unnest(sample.assessments) AS assessment FROM (
        SELECT report.id, unnest(report.samples) AS sample FROM read_json(?, maximum_object_size = 67108864)))
"""


def duckdb_alone(paths):
    with duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""}) as connection:
        return connection.execute(UNNEST, [paths]).fetchone()[0]


def overview(paths):
    redactor = Redactor(key="for this benchmark only")
    dashboard = make_dashboard(find_dashboard("overview"), load_data(*paths, redactor=redactor), redactor=redactor)
    assert not dashboard.errors
    return dashboard.html()


def timed(call, paths):
    wall, cpu = time.perf_counter(), time.process_time()
    result = call(paths)
    return time.perf_counter() - wall, time.process_time() - cpu, result


def run():
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder, f"run-{index}.json")) for index in range(FILES)]
        for index, path in enumerate(paths):
            Path(path).write_bytes(document(SAMPLES, index, f"run-{index}"))
        rounds = [(timed(duckdb_alone, paths), timed(overview, paths)) for _ in range(2)]
    (*_, count), (*_, page) = rounds[0]
    for index, clock in enumerate(("elapsed", "CPU")):
        theirs, ours = (min(each[side][index] for each in rounds) for side in (0, 1))
        detail = f"{ours:.1f} s against {theirs:.1f} s"
        yield Figure(f"overview of {count:,} assessments, {clock} time", ours / theirs, "x DuckDB", 3, detail=detail)
    yield Figure("its page", len(page) / 1e6, "MB", at_most=10)
