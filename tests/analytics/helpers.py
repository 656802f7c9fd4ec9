import csv
import json
import textwrap

from evalsinks import Assessment, Measurement, Report, Sample
from evalsinks.analytics import (
    DashboardDefinition,
    Dataset,
    Entry,
    find_dashboard,
    load_data,
    load_definition,
    make_dashboard,
)

IMPORTS = "import pandas as pd, plotly.express as px; from evalsinks.analytics import *\n"


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split() if isinstance(header, str) else header, *rows])
    return path


def run_of(cases, id="run", target="agent", revision="v1", **times):
    """`cases` maps a scenario to its trials: a status, a score that passes from 0.5, or "timeout"."""

    def sample(scenario, trial, outcome):
        if outcome == "timeout":
            return Sample(scenario_id=scenario, trial_index=trial, target_error="timeout")
        scores = [] if isinstance(outcome, str) else [Measurement(name="score", value=outcome, unit="ratio")]
        status = outcome if isinstance(outcome, str) else "pass" if outcome >= 0.5 else "fail"
        judged = Assessment(evaluator="judge", revision=revision, status=status, measurements=scores)
        return Sample(scenario_id=scenario, trial_index=trial, assessments=[judged])

    samples = [sample(name, *trial) for name, trials in cases.items() for trial in enumerate(trials)]
    return Report.build(id=id, suite="suite", target=target, samples=samples, **times)


def define(source):
    """A dashboard of one definition, whose source starts at line 2."""
    definition = load_definition(IMPORTS + textwrap.dedent(source).strip(), "mine.py")
    return DashboardDefinition([Entry("mine", definition)])


def build(what, data, *challengers, parameters=None, columns=None, **options):
    definition = (find_dashboard(*what.split()) if isinstance(what, str) else what).given(
        parameters or {}, columns or {}
    )

    def dataset(source):
        if isinstance(source, Report | list):
            return Dataset.from_reports(source if isinstance(source, list) else [source])
        return source if isinstance(source, Dataset) else load_data(source, needs=definition.needs)

    return make_dashboard(definition, dataset(data), list(map(dataset, challengers)), **options)


def numbers(*arguments, **options):
    """The first report's tiles as (value, low, high), and its tables. It must not have failed."""
    dashboard = build(*arguments, **options)
    assert dashboard.errors == []
    first = json.loads(json.dumps(dashboard.numbers(), allow_nan=False))["reports"][0]
    return {title: tuple(tile.values()) for title, tile in first["metrics"].items()}, first["tables"]


def read(page):
    """The data that a page holds."""
    return json.loads(page.partition(b'id="document">')[2].partition(b"</script>")[0])


def blocks(dashboard):
    """What the page holds of the first report, by title."""
    return {block["title"]: block for block in read(dashboard.html())["sections"][0]["blocks"]}
