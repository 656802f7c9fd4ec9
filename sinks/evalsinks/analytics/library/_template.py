import plotly.express as px

from evalsinks.analytics import Column, Data, Frames, Job, Metric, Parameter, ReportDefinition, estimates, similarity

report = ReportDefinition(
    name="My report",
    object_type="Pipeline",
    description="How closely responses match the expected answers, by topic.",
    data_schema=[
        # Text is content, which outputs do not see, unless it is a label.
        Column("output", description="The response.", kind="text"),
        Column("expected_answer", description="The right answer.", kind="text"),
        Column("topic", description="What the question is about.", kind="label"),
    ],
    parameter_schema=[Parameter("threshold", "numberbox", label="Threshold", default_value=0.7, minimum=0, maximum=1)],
    formula="A response is correct if the F1 of its words against the answer's reaches the threshold.",
    example_data="_template.csv",
)


@report.computation
def compute(data: Data, job: Job) -> Frames:
    rows = data.df()
    rows["similarity"] = similarity(rows["output"], rows["expected_answer"])
    rows["correct"] = rows["similarity"] >= job.parameters["threshold"]
    return {"overall": estimates(rows, "correct"), "topics": estimates(rows, "correct", by=["topic"])}


@report.output("Accuracy")
def accuracy(raw_output: Frames, job: Job) -> Metric:
    return Metric.of(raw_output["overall"], f"Of {raw_output['overall']['rows'].item()} responses")


@report.output("Summary", summary=True)
def summary(raw_output: Frames, job: Job) -> str:
    weakest = raw_output["topics"].sort_values("value").iloc[0]
    return f"The weakest topic of {job.current.name} is **{weakest['topic']}**, at {weakest['value']:.0%}."


@report.output("Accuracy by topic")
def chart(raw_output: Frames, job: Job) -> object:
    figure = px.bar(raw_output["topics"], x="topic", y="value", labels={"value": "accuracy"})
    return figure.update_yaxes(tickformat=".0%")


@report.output("Topics", percent=["value", "low", "high"])
def topics(raw_output: Frames, job: Job) -> object:
    """A docstring becomes the caption."""
    return raw_output["topics"]
