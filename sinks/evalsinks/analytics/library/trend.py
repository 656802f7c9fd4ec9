import pandas as pd
import plotly.graph_objects as go

from evalsinks.analytics import AnalyticsError, Column, Data, Frames, Job, Metric, ReportDefinition, estimates, query
from evalsinks.analytics.charts import MOST_NAMED_ROWS, PALETTE, intervals, row_labels
from evalsinks.analytics.toolkit import (
    SCORE_COLUMNS,
    VERDICT_COLUMNS,
    counted,
    declared,
    presented,
    score_estimates,
    some,
)

report = ReportDefinition(
    name="Trend",
    object_type="Pipeline",
    description="Pass rates and scores from run to run.",
    evaluation_methodology="Rule-based",
    group="Results",
    data_schema=[
        Column("run_id", True, "The run that the row belongs to.", "label"),
        Column("started_at", False, "When the run began, in ISO 8601. Without it, runs keep their order.", "label"),
        *VERDICT_COLUMNS,
        *SCORE_COLUMNS,
    ],
    safe_columns=["measurement"],
    example_data="runs.csv",
    formula="""
    Each point is one run's mean over scenarios, after averaging each scenario's trials, with its 95% interval.
    Runs are in the order that they started, after any that have no start time. They may differ in their scenarios;
    for a paired test of two runs, use the comparison report.
    """,
)


@report.computation
def compute(data: Data, job: Job) -> Frames:
    if len(data.filter("started_at NOTNULL AND try_cast(started_at AS TIMESTAMPTZ) ISNULL")):
        raise AnalyticsError("column started_at must hold times in ISO 8601, such as 2026-03-01 or 2026-03-01T09:30Z")
    runs = query(
        declared(data, report.data_schema).select("*, row_number() OVER () AS position"),
        """SELECT run_id, min(try_cast(started_at AS TIMESTAMPTZ)::TIMESTAMP) AS started, min(target) AS target,
            count(*) - count(passed) AS no_verdict
        FROM data WHERE run_id NOTNULL GROUP BY run_id ORDER BY started NULLS FIRST, min(position)""",
    )
    by = ["run_id", "evaluator"]
    return {
        "runs": runs.merge(estimates(data, "passed", ["run_id"])),
        "pass_rates": estimates(data.filter("passed NOTNULL"), "passed", by),
        "scores": score_estimates(data, by),
    }


def lines(points: pd.DataFrame, by: list[str], runs: pd.DataFrame, form: str) -> object:
    """Where lines would hide each other, there are only dots, whose names and intervals show on hovering."""
    points = runs[["run_id"]].merge(points).dropna(subset="value")
    points = points.assign(line=row_labels(points, by), interval=intervals(points, form.replace("~", "")))
    are_few = points["line"].nunique() <= len(PALETTE)
    hover = f"%{{x}}<br>%{{customdata[0]}}: %{{y:{form}}}, 95% interval %{{customdata[1]}}<extra></extra>"
    figure = go.Figure(layout={"height": 360, "scattermode": "group", "scattergap": 0.85})
    for name, line in points.groupby("line") if are_few else [("All", points)]:
        spread = {"array": line["high"] - line["value"], "arrayminus": line["value"] - line["low"]}
        joined = {"mode": "lines+markers", "error_y": spread | {"width": 0, "thickness": 1}}
        dots = {"mode": "markers", "marker": {"size": 4, "opacity": 0.6}}
        figure.add_scatter(
            x=line["run_id"],
            y=line["value"],
            name=name,
            customdata=line[["line", "interval"]].to_numpy(object),
            hovertemplate=hover,
            **(joined if are_few and len(runs) <= MOST_NAMED_ROWS else dots),
        )
    figure.update_xaxes(type="category", categoryarray=runs["run_id"], showgrid=False, nticks=12)
    return figure.update_yaxes(tickformat=form) if len(points) else None


@report.output("Latest pass rate")
def latest(raw_output: Frames, job: Job) -> Metric:
    return Metric.of(last := raw_output["runs"].tail(1), counted(last, "verdict"))


@report.output("First pass rate")
def first(raw_output: Frames, job: Job) -> Metric:
    return Metric.of(raw_output["runs"], f"In the first of {some(len(raw_output['runs']), 'run')}")


@report.output("Pass rate by run")
def pass_rate_chart(raw_output: Frames, job: Job) -> object:
    """Hover over a point for its 95% interval."""
    return lines(raw_output["pass_rates"], ["evaluator"], raw_output["runs"], ".1~%")


@report.output("Scores by run")
def score_chart(raw_output: Frames, job: Job) -> object:
    """Means of the scores that are ratios or have no unit."""
    ratios = raw_output["scores"].query("unit == 'ratio' or unit.isna()")
    return lines(ratios, ["evaluator", "measurement"], raw_output["runs"], ".3~g")


@report.output("Runs", percent=["pass_rate", "low", "high"])
def run_grid(raw_output: Frames, job: Job) -> object:
    """Low and high are the ends of the 95% interval."""
    return presented(raw_output["runs"], value="pass_rate", rows="verdicts")


@report.output("Scores")
def score_grid(raw_output: Frames, job: Job) -> object:
    """Low and high are the ends of the 95% interval."""
    return presented(raw_output["runs"][["run_id"]].merge(raw_output["scores"]), value="mean", rows="values")
