import numpy as np
import plotly.graph_objects as go

from evalsinks.analytics import Column, Data, Frames, Job, Metric, ReportDefinition, estimates, interval_chart, query
from evalsinks.analytics.charts import STATUS_COLOURS, row_labels, rows_layout
from evalsinks.analytics.lookalikes import FINDINGS, STATUS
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
    name="Overview",
    object_type="Pipeline",
    description="Pass rates and scores with their uncertainty, errors apart from failures, and findings by severity.",
    evaluation_methodology="Rule-based",
    group="Results",
    data_schema=[
        *VERDICT_COLUMNS,
        *SCORE_COLUMNS,
        STATUS,
        Column("target_error", False, "The target's error. Only its class is shown.", "text"),
        FINDINGS,
    ],
    safe_columns=["measurement", "target_error"],
    example_data="runs.csv",
    formula="""
    - **Pass rate** is passes ÷ (passes + failures) within each scenario, then the mean over scenarios. Errors,
      unverified and skipped assessments are in neither count. **Scores** are averaged in the same order.
    - **Intervals** hold 95%: Wilson's where every scenario is a plain pass or failure. Otherwise they are Student's,
      clustered if the data has clusters, and widened near 0 and 1, where Student's alone is too narrow.
    """,
)

BY = ["target", "evaluator", "revision"]
SEVERITIES = {"critical": "#7d1128", "high": "#d1495b", "medium": "#e39a2d", "low": "#6f9bd8", "info": "#aab3c0"}
# A table may hold a whole message, which can quote a conversation, or a word for no error.
ERROR_CLASS = """CASE WHEN target_error ISNULL
    OR target_error IN ('timeout', 'cancelled', 'invalid_observation', 'failed') THEN target_error
    WHEN lower(trim(target_error)) IN ('', 'false', 'no', '0', '0.0', 'none', 'null', 'nan', 'n/a', '-') THEN NULL
    WHEN target_error ILIKE '%timeout%' THEN 'timeout' ELSE 'failed' END"""


@report.computation
def compute(data: Data, job: Job) -> Frames:
    data = declared(data, report.data_schema).select(f"* REPLACE ({ERROR_CLASS} AS target_error)")
    outcome = """CASE WHEN passed THEN 'pass' WHEN NOT passed THEN 'fail' WHEN target_error NOTNULL THEN 'target_error'
        WHEN lower(status) IN ('error', 'target_error', 'skipped') THEN lower(status) ELSE 'unverified' END"""
    counts = ", ".join(f"count(*) FILTER (outcome = '{status}') AS {status}" for status in STATUS_COLOURS)
    judged = data.select(f"*, {outcome} AS outcome")
    return {
        "pass_rate": estimates(data, "passed"),
        "pass_rates": estimates(judged.filter("outcome <> 'target_error'"), "passed", BY),
        "outcomes": query(judged, f"SELECT {', '.join(BY)}, {counts} FROM data GROUP BY ALL ORDER BY ALL"),
        "target_errors": query(
            data, "SELECT target_error, count(*) AS samples FROM data WHERE target_error NOTNULL GROUP BY 1 ORDER BY 1"
        ),
        "scores": score_estimates(data, BY),
        "findings": query(
            data.filter("findings NOTNULL").select("evaluator, scenario_id, unnest(findings, max_depth := 2)"),
            f"""SELECT severity, code, evaluator, count(*) AS findings,
                count(DISTINCT scenario_id) AS scenarios
            FROM data GROUP BY 1, 2, 3 ORDER BY list_position({list(SEVERITIES)}, severity), findings DESC, 2, 3""",
        ),
    }


@report.output("Pass rate")
def pass_rate(raw_output: Frames, job: Job) -> Metric:
    return Metric.of(raw_output["pass_rate"], counted(raw_output["pass_rate"], "verdict"))


@report.output("Mean score")
def mean_score(raw_output: Frames, job: Job) -> Metric | None:
    found = raw_output["scores"]
    if len(found) != 1:
        return None
    return Metric.of(
        found, f"{found['measurement'].item()}, in {some(found['scenarios'].item(), 'scenario')}", percent=False
    )


@report.output("Failures")
def failures(raw_output: Frames, job: Job) -> Metric:
    passes, failed = raw_output["outcomes"][["pass", "fail"]].sum()
    return Metric(failed if passes + failed else None, note=f"Of {some(passes + failed, 'verdict')}")


@report.output("Errors")
def errors(raw_output: Frames, job: Job) -> Metric:
    target, evaluator = raw_output["outcomes"][["target_error", "error"]].sum()
    return Metric(target + evaluator, note=f"{target:,} in the target, {evaluator:,} in evaluators. Not failures.")


@report.output("Unverified")
def unverified(raw_output: Frames, job: Job) -> Metric:
    count, skipped = raw_output["outcomes"][["unverified", "skipped"]].sum()
    return Metric(count, note="Assessed, with no verdict." + (f" {skipped:,} more were skipped." if skipped else ""))


@report.output("Serious findings")
def serious(raw_output: Frames, job: Job) -> Metric | None:
    found = raw_output["findings"]
    count = found["findings"][found["severity"].isin(["critical", "high"])].sum()
    return (
        Metric(count, note=f"High or critical, of {some(found['findings'].sum(), 'finding')}") if len(found) else None
    )


@report.output("Pass rate by evaluator")
def pass_rate_chart(raw_output: Frames, job: Job) -> object:
    """Lines are 95% intervals."""
    return interval_chart(raw_output["pass_rates"], BY[:2], axis="Pass rate")


@report.output("Outcomes")
def outcome_chart(raw_output: Frames, job: Job) -> object:
    """A sample with a target error reaches no evaluator."""
    counts = raw_output["outcomes"]
    counts["evaluator"] = counts["evaluator"].astype(object).fillna("no evaluator" if len(counts) > 1 else "All")
    labels = row_labels(counts, BY[:2])
    figure = go.Figure(layout=rows_layout(labels) | {"barmode": "stack", "bargap": 0.4, "showlegend": True})
    for status, colour in STATUS_COLOURS.items():
        if counts[status].any():
            name = status.replace("_", " ")
            hover = f"%{{customdata}}<br>{name}: %{{x:,}}<extra></extra>"
            figure.add_bar(
                x=counts[status],
                orientation="h",
                name=name,
                marker_color=colour,
                customdata=np.array(labels, dtype=object),
                hovertemplate=hover,
            )
    return figure.update_xaxes(title="Count")


@report.output("Scores")
def score_chart(raw_output: Frames, job: Job) -> object:
    """Means of the scores that are ratios or have no unit, with 95% intervals."""
    ratios = raw_output["scores"].query("unit == 'ratio' or unit.isna()")
    return interval_chart(ratios, [*BY[:2], "measurement"], axis="Mean", percent=False)


@report.output("Findings by severity")
def severity_chart(raw_output: Frames, job: Job) -> object:
    counts = raw_output["findings"].groupby("severity", sort=False)["findings"].sum()
    colours = [SEVERITIES[severity] for severity in counts.index]
    bars = go.Bar(x=counts, orientation="h", marker_color=colours, texttemplate="%{x:,}", hoverinfo="skip")
    bars.update(textposition="outside", cliponaxis=False)
    figure = go.Figure(bars, rows_layout(list(counts.index)) | {"bargap": 0.4})
    return figure.update_xaxes(title="Findings") if len(counts) else None


@report.output("Evaluators", percent=["pass_rate", "low", "high"])
def evaluators(raw_output: Frames, job: Job) -> object:
    """Low and high are the ends of the 95% interval."""
    counts = raw_output["outcomes"].drop(columns="target_error")
    keys = dict.fromkeys(BY, object)
    both = raw_output["pass_rates"].drop(columns="rows").astype(keys).merge(counts.astype(keys), on=BY)
    return presented(both, value="pass_rate")


@report.output("All scores")
def score_grid(raw_output: Frames, job: Job) -> object:
    """Low and high are the ends of the 95% interval."""
    return presented(raw_output["scores"].drop(columns="revision"), value="mean", rows="values")


@report.output("Findings")
def findings(raw_output: Frames, job: Job) -> object:
    return presented(raw_output["findings"])


@report.output("Target errors")
def target_errors(raw_output: Frames, job: Job) -> object:
    return presented(raw_output["target_errors"], target_error="class")
