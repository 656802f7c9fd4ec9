"""Every ready-made report through Python, the command line and a service's job, from files to page.

Then shapes that nobody tuned to, at their usual size and ten times that, and the overview of a million assessments
against DuckDB reading and unnesting the same files.
"""

import base64
import csv
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from evalsinks import Assessment, Measurement, Redactor, Report, Sample, encode
from evalsinks.analytics import find_dashboard, load_data, make_dashboard
from tests.benchmarks import Figure
from tests.benchmarks.workload import WORDS, document
from tests.registry.helpers import Site

ON_RUNS = ["overview", "comparison", "trend", "stability", "vulnerability", "latency"]
ON_TABLES = ["accuracy", "intents", "segments"]
SIZES = {"small": 60, "large": 21_000}  # Rows of a table, or assessments of a run.
FILES, SAMPLES = 7, 48_700  # Each file is near report/v1's limit.
REDACTOR = Redactor(key="for this benchmark only")

# DuckDB works out the types itself here. Stating them, or unnesting raw JSON, takes about twice the CPU time.
UNNEST = """
CREATE TABLE assessments AS
SELECT id, scenario_id, trial_index, unnest(assessment) FROM (
    SELECT id, sample.scenario_id, sample.trial_index, unnest(sample.assessments) AS assessment FROM (
        SELECT report.id, unnest(report.samples) AS sample FROM read_json(?, maximum_object_size = 67108864)))
"""


def write_run(folder, id, samples, seed=1, prefix="case"):
    (path := folder / f"{id}.json").write_bytes(document(samples, seed, id).replace(b'"case-', f'"{prefix}-'.encode()))
    return path


def write_table(path, rows, groups=8):
    rng = random.Random(1)
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(
            ["scenario_id", "segment", "output", "expected_answer", "expected_intent", "predicted_intent", "passed"]
        )
        for row in range(rows):
            answer, group = [*rng.choices(WORDS, k=11), str(row)], row // 2 % groups
            said = " ".join(answer[: rng.randrange(6, 13)]) + "."
            guess = group if rng.random() < 0.8 else rng.randrange(groups)
            labels = [f"intent-{group}", f"intent-{guess}", rng.random() < 0.8]
            table.writerow([f"case-{row // 2}", f"segment-{group}", said, " ".join(answer), *labels])
    return path


def non_ascii_ids(folder, scale):
    return [write_run(folder, f"non-ascii-{scale}", 2000 * scale, prefix="返金-çà-🙂")]


def many_evaluators(folder, scale):
    def judged(number):
        scores = [Measurement(name="score", value=(score := rng.random()), unit="ratio")]
        return Assessment(evaluator=f"judge-{number}", status="pass" if score > 0.3 else "fail", measurements=scores)

    rng, id = random.Random(1), f"evaluators-{scale}"
    samples = [
        Sample(scenario_id=f"case-{n // 2}", trial_index=n % 2, assessments=list(map(judged, range(200 * scale))))
        for n in range(20)
    ]
    (path := folder / f"{id}.json").write_bytes(encode(Report.build(id=id, suite="s", target="t", samples=samples)))
    return [path]


def tiny_runs(folder, scale):
    return [write_run(folder, f"tiny-{scale}-{number}", 5, number) for number in range(300 * scale)]


def many_segments(folder, scale):
    return [write_table(folder / f"segments-{scale}.csv", 4000 * scale, groups=500 * scale)]


SHAPES = [
    ("non-ASCII ids", non_ascii_ids, ["overview", "stability", "latency"]),
    ("200 evaluators", many_evaluators, ["overview", "stability", "vulnerability"]),
    ("300 tiny runs", tiny_runs, ["trend", "overview"]),
    ("500 segments and intents", many_segments, ["segments", "intents", "accuracy"]),
]


def in_python(names, paths, challenger=None):
    definition = find_dashboard(*names)
    sides = [load_data(*each, needs=definition.needs, redactor=REDACTOR) for each in (paths, challenger) if each]
    dashboard = make_dashboard(definition, sides[0], sides[1:], redactor=REDACTOR)
    assert not dashboard.errors
    return dashboard.html()


def on_command_line(site, name, paths, challenger):
    sources = [*(f"--data={path}" for path in paths), *(f"--challenger={path}" for path in challenger)]
    command = [sys.executable, "-m", "evalsinks_service", "report", "run", name, *sources, "--out=page.html"]
    subprocess.run(command, env=site.env, cwd=site.folder, capture_output=True, check=True)


def as_job(site, name, paths, challenger):
    order = {"use": name, "runs": [path.stem for path in paths], "challengers": [path.stem for path in challenger]}
    if paths[0].suffix == ".csv":
        order = {"use": name, "table": {"name": "t.csv", "content": base64.b64encode(paths[0].read_bytes()).decode()}}
    job = f"/jobs/{site.api('ana', 'POST', '/jobs', order).json['id']}"
    while (state := site.api("ana", "GET", job).json["state"]) in ("queued", "running"):
        time.sleep(0.03)
    assert (state, site.api("ana", "GET", f"{job}/dashboard").status) == ("completed", 200)


def timed(call, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    result = call(*arguments)
    return time.perf_counter() - wall, time.process_time() - cpu, result


def through_each(site, what, name, paths, challenger=()):
    """The service has had a job before, so it has a process ready."""
    python = timed(in_python, [name], paths, challenger)[0]
    command, job = (timed(way, site, name, paths, challenger)[0] for way in (on_command_line, as_job))
    return Figure(f"{name}, {what}, in Python", python, "s", detail=f"command {command:.2f} s, job {job:.2f} s")


def interfaces(site):
    site.reports.mkdir(exist_ok=True)
    first = [write_run(site.reports, "first", 20)]
    in_python(["overview"], first)
    imports = timed(subprocess.check_call, [sys.executable, "-c", "import duckdb, pandas, plotly.graph_objects"])[0]
    yield Figure("importing DuckDB, pandas and Plotly, as a process", imports, "s")
    yield Figure("a service's first job", timed(as_job, site, "overview", first, [])[0], "s")
    for size, rows in SIZES.items():
        ours, theirs = ([write_run(site.reports, f"{size}-{seed}", rows // 3, seed)] for seed in (1, 2))
        table = [write_table(site.folder / f"{size}.csv", rows)]
        for name in ON_RUNS + ON_TABLES:
            data = table if name in ON_TABLES else ours
            yield through_each(site, f"{rows:,} rows", name, data, theirs if name == "comparison" else ())
    for what, write, names in SHAPES:
        yield through_each(site, what, names[0], write(site.reports, 1))


def peak_bytes():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure_sizes(source, larger, *names):
    """In a process of its own: the CPU time, the rise in peak memory and the page's size, at each size."""
    in_python(["overview"], [find_dashboard("overview").example_data])
    before, found = peak_bytes(), []
    for path in (source, larger):
        _, cpu, page = timed(in_python, names, [path])
        found.append((cpu, peak_bytes() - before, len(page)))
    print(json.dumps(found))


def growth(folder):
    for what, write, names in SHAPES:
        sources = []
        for scale in (1, 10):
            (store := folder / f"{write.__name__}-{scale}").mkdir()
            paths = write(store, scale)
            sources.append(store if paths[1:] else paths[0])
        usual, larger = json.loads(subprocess.check_output([sys.executable, "-m", __name__, *sources, *names]))
        detail = f"{larger[0]:.1f} s against {usual[0]:.1f} s, for {', '.join(names)}"
        yield Figure(f"ten times {what}: CPU time", larger[0] / usual[0], "x", at_most=10, detail=detail)
        detail = f"{larger[1] >> 20} MiB against {usual[1] >> 20} MiB"
        yield Figure("  its memory, beyond a small report's", larger[1] / max(usual[1], 1), "x", 10, detail=detail)
        yield Figure("  its page", larger[2] / 1e6, "MB", at_most=10)


def duckdb_alone(paths):
    with duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""}) as connection:
        return connection.execute(UNNEST, [list(map(str, paths))]).fetchone()[0]


def million(folder):
    paths = [write_run(folder, f"run-{index}", SAMPLES, index) for index in range(FILES)]
    (*theirs, count), (*ours, page) = timed(duckdb_alone, paths), timed(in_python, ["overview"], paths)
    for clock, mine, its in zip(("elapsed", "CPU"), ours, theirs, strict=True):
        detail = f"{mine:.1f} s against {its:.1f} s"
        yield Figure(f"overview of {count:,} assessments, {clock} time", mine / its, "x DuckDB", 3, detail=detail)
    yield Figure("its page", len(page) / 1e6, "MB", at_most=10)


def run():
    with tempfile.TemporaryDirectory() as folder:
        with Site(Path(folder, "service")) as site:
            yield from interfaces(site)
        yield from growth(Path(folder))
        yield from million(Path(folder))


if __name__ == "__main__":
    measure_sizes(*sys.argv[1:])
