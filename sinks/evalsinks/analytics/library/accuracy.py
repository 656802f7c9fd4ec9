import numpy as np
import pandas as pd
import plotly.graph_objects as go

from evalsinks.analytics import (
    AnalyticsError,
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
from evalsinks.analytics.toolkit import CLUSTER, SCENARIO, counted, presented, some, words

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
    safe_columns=["challenger"],
    example_data="financial-services.csv",
    formula="""
    - Texts are compared as words and numbers, without case or punctuation. **Similarity** by `overlap` is their F1:
      2 x shared words ÷ (words in the response + words in the answer). By `exact` it is 1 for the same words in the
      same order, and by `contains` 1 if the response has the answer's words in a row; otherwise it is 0.
    - **Accuracy** is the share of responses whose similarity reaches the threshold, averaged within each scenario
      first. An empty response is wrong. A row with no expected answer is left out.
    - A challenger's **change** is its accuracy minus the current one, paired by scenario, with its 95% interval.
      Tables without scenarios pair row by row, and must list the same expected answers.
    - Words are not meaning: a good paraphrase scores low, and a missing "not" scores high.
    """,
)


def matches(output: object, answer: object, match: str) -> float:
    said, wanted = (f" {' '.join(words(text))} " for text in (output, answer))
    return float(said == wanted if match == "exact" else wanted in said)


def scored(data: Data, job: Job) -> pd.DataFrame:
    everything = data.select("row_number() OVER () AS row, scenario_id, cluster, segment, output, expected_answer")
    rows: pd.DataFrame = everything.filter("trim(expected_answer) <> ''").df()
    outputs, answers, match = rows["output"], rows["expected_answer"], job.parameters["match"]
    if match == "overlap":
        rows["similarity"] = similarity(outputs, answers)
    else:
        rows["similarity"] = np.array([matches(*pair, match) for pair in zip(outputs, answers, strict=True)], float)
    return rows.assign(correct=(rows["similarity"] >= job.parameters["threshold"]) & outputs.notna())


def paired(ours: pd.DataFrame, theirs: pd.DataFrame, name: str) -> tuple[pd.DataFrame, int]:
    """Each scenario that both sides have, with the share that each got right; and how many only one side has."""
    if ours["scenario_id"].isna().any() or theirs["scenario_id"].isna().any():
        if ours["expected_answer"].tolist() != theirs["expected_answer"].tolist():
            raise AnalyticsError(
                f"the responses of {name} cannot be paired: give every row of both tables a scenario_id, "
                "or list the same expected answers in the same order"
            )
        ours, theirs = (side.assign(scenario_id=ours["row"].to_numpy()) for side in (ours, theirs))
    before = ours.groupby("scenario_id").agg(cluster=("cluster", "first"), before=("correct", "mean"))
    after = theirs.groupby("scenario_id").agg(after=("correct", "mean"))
    both = before.join(after, how="inner").reset_index()
    both = both.assign(challenger=name, difference=both["after"] - both["before"])
    return both, len(before) + len(after) - 2 * len(both)


def compared(rows: pd.DataFrame, job: Job) -> Frames:
    changes, moved = [], []
    for each in job.challengers:
        both, unpaired = paired(rows, scored(each.data, job), each.name)
        change = estimates(both, "difference", kind="change").drop(columns="rows").assign(unpaired=unpaired)
        sides = {"challenger": each.name, "current": both["before"].mean(), "in_challenger": both["after"].mean()}
        changes.append(pd.DataFrame([sides]).join(change))
        moved.append(both[both["difference"] != 0].sort_values("difference", kind="stable"))
    listed = pd.concat(moved, ignore_index=True)[["challenger", "scenario_id", "before", "after"]]
    return {"changes": pd.concat(changes, ignore_index=True), "moved": listed}


@report.computation
def compute(data: Data, job: Job) -> Frames:
    rows = scored(data, job)
    figures = rows.drop(columns=["output", "expected_answer"])
    bins = rows.assign(start=(rows["similarity"] * 20 + 1e-9).astype(int).clip(upper=19) / 20)
    return {
        "accuracy": estimates(figures, "correct"),
        "similarity": estimates(figures, "similarity"),
        "segments": estimates(figures[figures["segment"].notna()], "correct", ["segment"]),
        "gaps": pd.DataFrame({"no_answer": [len(data) - len(rows)], "no_response": [rows["output"].isna().sum()]}),
        "distribution": bins.groupby(["correct", "start"]).size().reset_index(name="responses"),
        "responses": rows.drop(columns="cluster").sort_values("similarity", kind="stable"),
    } | (compared(rows, job) if job.challengers else {})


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


@report.output("Change in accuracy")
def change(raw_output: Frames, job: Job) -> Metric | None:
    if len(job.challengers) != 1:
        return None
    found = raw_output["changes"]
    note = (
        f"{job.challengers[0].name} against {job.current.name}, paired on {some(found['scenarios'].item(), 'scenario')}"
    )
    return Metric.of(found[["value", "low", "high"]].mul(100), note, percent=False, unit="points")


@report.output("Challengers", summary=True, percent=["current", "in_challenger", "change", "low", "high"])
def challengers(raw_output: Frames, job: Job) -> object:
    """Accuracy on the scenarios that both have. Low and high are the ends of the change's 95% interval."""
    return presented(raw_output["changes"], value="change") if job.challengers else None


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


@report.output("Scenarios that moved", percent=["current", "in_challenger"])
def moved(raw_output: Frames, job: Job) -> object:
    """The share of each scenario's responses that are right, worst change first. Without ids, a scenario is a row."""
    return presented(raw_output["moved"], before="current", after="in_challenger") if job.challengers else None


@report.output("Responses")
def responses(raw_output: Frames, job: Job) -> object:
    """The least similar come first."""
    return presented(raw_output["responses"])
