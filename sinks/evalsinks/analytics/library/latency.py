import math

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from evalsinks.analytics import Column, Data, Frames, Job, Metric, Parameter, ReportDefinition, estimates, query
from evalsinks.analytics.toolkit import CLUSTER, SCENARIO, counted, presented, some

report = ReportDefinition(
    name="Latency and tokens",
    object_type="Pipeline",
    description="How long responses take, and how many tokens they use.",
    evaluation_methodology="Rule-based",
    group="Operations",
    data_schema=[
        Column("latency_seconds", True, "How long the target took.", "number"),
        Column("input_tokens", False, "Tokens read.", "number"),
        Column("output_tokens", False, "Tokens written.", "number"),
        Column("model", False, "The model that used the tokens.", "label"),
        SCENARIO,
        CLUSTER,
    ],
    parameter_schema=[Parameter("budget", "numberbox", "Latency budget in seconds", placeholder="2.5", minimum=0)],
    example_data="financial-services.csv",
    formula="""
    - A **percentile** is the smallest latency that at least that share of the `n` responses do not exceed. Its 95%
      interval lies between the ranks `nq ± 1.96 √(nq(1-q))`, and takes responses as independent.
    - **Within budget** averages each scenario's trials first. In a run, a sample counts once however many
      evaluators saw it, and one with a target error, a timeout too, has no latency.
    - **Tokens** are summed as recorded, so they include a judge's if the run records them.
    """,
)


def percentile(ordered: np.ndarray, share: float) -> tuple[float | None, ...]:
    n = len(ordered)
    margin = 1.96 * math.sqrt(n * share * (1 - share))
    value, low, high = math.ceil(n * share - 1e-9), math.floor(n * share - margin), math.ceil(n * share + margin) + 1
    if low < 1 or high > n:
        return share, ordered[value - 1] if n else None, None, None
    return share, ordered[value - 1], ordered[low - 1], ordered[high - 1]


@report.computation
def compute(data: Data, job: Job) -> Frames:
    timed = data.filter("isfinite(latency_seconds)")
    if {"run_id", "trial_index", "evaluator"} <= set(data.columns):
        timed = timed.aggregate("run_id, scenario_id, trial_index, cluster, max(latency_seconds) AS latency_seconds")
    samples = timed.select("scenario_id, cluster, latency_seconds").df()
    seconds = np.sort(samples["latency_seconds"].to_numpy(float))
    counts, edges = np.histogram(seconds, bins=min(40, max(1, math.isqrt(len(seconds)) * 2)))
    percentiles = [percentile(seconds, share) for share in (0.5, 0.9, 0.95, 0.99)]
    budget = math.inf if job.parameters["budget"] is None else job.parameters["budget"]
    return {
        "percentiles": pd.DataFrame(percentiles, columns=["percentile", "value", "low", "high"], dtype=float),
        "distribution": pd.DataFrame({"start": edges[:-1], "width": np.diff(edges), "responses": counts}),
        "within_budget": estimates(samples.assign(within=samples["latency_seconds"] <= budget), "within"),
        "tokens": query(
            data.filter("coalesce(input_tokens, output_tokens) NOTNULL"),
            """SELECT model, count(*) AS records, sum(input_tokens) AS total_input, sum(output_tokens) AS total_output,
                avg(input_tokens) AS mean_input, avg(output_tokens) AS mean_output FROM data GROUP BY 1 ORDER BY 1""",
        ),
    }


@report.output("Median latency")
def median(raw_output: Frames, job: Job) -> Metric:
    note = f"Of {some(raw_output['distribution']['responses'].sum(), 'response')}"
    return Metric.of(raw_output["percentiles"], note, percent=False, unit="s")


@report.output("95th percentile")
def tail(raw_output: Frames, job: Job) -> Metric:
    row = raw_output["percentiles"].query("percentile == 0.95")
    return Metric.of(row, "One response in 20 is slower", percent=False, unit="s")


@report.output("Within budget")
def within(raw_output: Frames, job: Job) -> Metric | None:
    found, budget = raw_output["within_budget"], job.parameters["budget"]
    return None if budget is None else Metric.of(found, f"{counted(found, 'response')}, in {budget:g}\xa0s")


@report.output("Tokens")
def tokens(raw_output: Frames, job: Job) -> Metric:
    totals = raw_output["tokens"][["total_input", "total_output"]].sum(min_count=1).set_axis(["in", "out"]).dropna()
    return Metric(totals.sum(min_count=1), note=", ".join(f"{count:,.0f} {way}" for way, count in totals.items()))


@report.output("Latency")
def distribution(raw_output: Frames, job: Job) -> object:
    bins = raw_output["distribution"]
    hover = "From %{x:.3g} s: %{y:,}<extra></extra>"
    bars = go.Bar(x=bins["start"], y=bins["responses"], width=bins["width"] * 0.92, offset=0, hovertemplate=hover)
    figure = go.Figure(bars, {"xaxis": {"title": "Seconds"}, "yaxis": {"title": "Responses"}, "height": 280})
    if (budget := job.parameters["budget"]) is not None:
        figure.add_vline(budget, line={"width": 1.5, "dash": "dot"}, annotation_text="budget")
    return figure if bins["responses"].any() else None


@report.output("Percentiles", percent=["percentile"])
def percentile_grid(raw_output: Frames, job: Job) -> object:
    """Low and high are the ends of the 95% interval."""
    return presented(raw_output["percentiles"].dropna(subset="value"), value="seconds")


@report.output("Tokens by model")
def token_grid(raw_output: Frames, job: Job) -> object:
    return presented(raw_output["tokens"])
