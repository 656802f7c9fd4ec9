import numpy as np
import pandas as pd
import plotly.graph_objects as go

from evalsinks.analytics import (
    Column,
    Data,
    Frames,
    Job,
    Metric,
    Parameter,
    ReportDefinition,
    estimates,
    interval_chart,
    similarity,
)
from evalsinks.analytics.charts import STATUS_COLOURS
from evalsinks.analytics.toolkit import CLUSTER, SCENARIO, counted, presented, words

report = ReportDefinition(
    name="Response accuracy",
    object_type="Pipeline",
    description="How closely responses match the expected answers.",
    risk_type="Accuracy",
    task_type="Generation",
    evaluation_methodology="NLP / ML Algorithms",
    group="Quality",
    data_schema=[
        Column("output", True, "The response.", "text"),
        Column("expected_answer", True, "The answer that it should have given.", "text"),
        Column("segment", False, "A group to break the result down by.", "label"),
        SCENARIO,
        CLUSTER,
    ],
    parameter_schema=[
        Parameter(
            "threshold",
            "numberbox",
            "Threshold",
            description="The least similarity that counts as correct.",
            default_value=0.7,
            minimum=0,
            maximum=1,
        ),
        Parameter("match", "selectbutton", "Match", options=["overlap", "exact", "contains"], default_value="overlap"),
    ],
    example_data="financial-services.csv",
    formula="""
    - Texts are compared as words and numbers, without case or punctuation. **Similarity** by `overlap` is their F1:
      2 x shared words ÷ (words in the response + words in the answer). By `exact` it is 1 for the same words in the
      same order, and by `contains` 1 if the response has the answer's words in a row; otherwise it is 0.
    - **Accuracy** is the share of responses whose similarity reaches the threshold, averaged within each scenario
      first. An empty response is wrong. A row with no expected answer is left out.
    - Words are not meaning: a good paraphrase scores low, and a missing "not" scores high.
    """,
)


def matches(output: object, answer: object, match: str) -> float:
    said, wanted = (f" {' '.join(words(text))} " for text in (output, answer))
    return float(said == wanted if match == "exact" else wanted in said)


@report.computation
def compute(data: Data, job: Job) -> Frames:
    everything = data.select("row_number() OVER () AS row, scenario_id, cluster, segment, output, expected_answer")
    rows, match = everything.filter("trim(expected_answer) <> ''").df(), job.parameters["match"]
    outputs, answers = rows["output"], rows["expected_answer"]
    if match == "overlap":
        rows["similarity"] = similarity(outputs, answers)
    else:
        rows["similarity"] = np.array([matches(*pair, match) for pair in zip(outputs, answers, strict=True)], float)
    rows["correct"] = (rows["similarity"] >= job.parameters["threshold"]) & outputs.notna()
    scored = rows.drop(columns=["output", "expected_answer"])
    bins = rows.assign(start=(rows["similarity"] * 20 + 1e-9).astype(int).clip(upper=19) / 20)
    return {
        "accuracy": estimates(scored, "correct"),
        "similarity": estimates(scored, "similarity"),
        "segments": estimates(scored[scored["segment"].notna()], "correct", ["segment"]),
        "gaps": pd.DataFrame({"no_answer": [len(data) - len(rows)], "no_response": [outputs.isna().sum()]}),
        "distribution": bins.groupby(["correct", "start"]).size().reset_index(name="responses"),
        "responses": rows.drop(columns="cluster").sort_values("similarity", kind="stable"),
    }


@report.output("Accuracy")
def accuracy(raw_output: Frames, job: Job) -> Metric:
    return Metric.of(raw_output["accuracy"], counted(raw_output["accuracy"], "response"))


@report.output("Mean similarity")
def mean_similarity(raw_output: Frames, job: Job) -> Metric:
    return Metric.of(raw_output["similarity"], "From 0 to 1", percent=False)


@report.output("Wrong responses")
def wrong(raw_output: Frames, job: Job) -> Metric:
    left_out, empty = raw_output["gaps"].iloc[0]
    note = f"Of {len(raw_output['responses']):,} scored" + (f"; {empty:,} empty" if empty else "")
    note += f". Left out for having no expected answer: {left_out:,}." if left_out else ""
    return Metric((~raw_output["responses"]["correct"]).sum() if len(raw_output["responses"]) else None, note=note)


@report.output("Similarity to the expected answer")
def distribution(raw_output: Frames, job: Job) -> object:
    """The dotted line is the threshold."""
    axes = {"xaxis": {"title": "Similarity", "range": [-0.01, 1.01]}, "yaxis": {"title": "Responses"}}
    figure = go.Figure(layout=axes | {"barmode": "stack"})
    for correct, bars in raw_output["distribution"].groupby("correct"):
        name, colour = ("correct", STATUS_COLOURS["pass"]) if correct else ("wrong", STATUS_COLOURS["fail"])
        shape = {"offset": 0.002, "width": 0.046, "hovertemplate": "From %{x:.2f}: %{y:,}<extra></extra>"}
        figure.add_bar(x=bars["start"], y=bars["responses"], name=name, marker_color=colour, **shape)
    return figure.add_vline(job.parameters["threshold"], line={"width": 1.5, "dash": "dot"}) if figure.data else None


@report.output("Accuracy by segment")
def segments(raw_output: Frames, job: Job) -> object:
    """Lines are 95% intervals."""
    return interval_chart(raw_output["segments"], ["segment"], axis="Accuracy")


@report.output("Responses")
def responses(raw_output: Frames, job: Job) -> object:
    """The least similar come first."""
    return presented(raw_output["responses"])
