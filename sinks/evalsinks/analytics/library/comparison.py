import numpy as np
import pandas as pd

from evalsinks.analytics import (
    AnalyticsError,
    Data,
    Frames,
    Job,
    Metric,
    Parameter,
    ReportDefinition,
    estimates,
    interval_chart,
    literal,
    query,
)
from evalsinks.analytics.toolkit import SCORE_COLUMNS, VERDICT_COLUMNS, Kind, presented, scores, some

report = ReportDefinition(
    name="Comparison",
    object_type="Pipeline",
    description="How each challenger differs from the current data on the same cases, and which cases moved.",
    evaluation_methodology="Rule-based",
    group="Results",
    data_schema=[*VERDICT_COLUMNS, *SCORE_COLUMNS],
    parameter_schema=[
        Parameter(
            "baseline",
            label="Baseline",
            description="With no challenger: the target to compare the data's other targets with. Default: the first.",
        )
    ],
    safe_columns=["baseline", "challenger", "measure", "reason", "change"],
    example_data="runs.csv",
    formula="""
    - A **case** is a scenario and an evaluator at one revision. Its value is the mean of its trials.
    - A **difference** is the challenger's value minus the baseline's, averaged over the scenarios that both have,
      with Student's 95% interval on those paired differences. For a rate, it is widened to allow for scenarios that
      a small sample misses. A change is called better or worse only where its interval leaves out zero.
      With many comparisons, one in twenty does so by chance.
    - A case with no verdict on one side, through an error say, **does not pair** and is listed apart.
    """,
)

CASE = ["scenario_id", "evaluator", "revision"]
MEASURE = ["measure", "unit"]
PASS_RATE = "pass rate"


def sides(data: Data, job: Job) -> list[tuple[str, Data]]:
    if job.challengers:
        return [(job.current.name, data), *((each.name, each.data) for each in job.challengers)]
    targets = list(dict.fromkeys(query(data, "SELECT target FROM data WHERE target NOTNULL")["target"]))
    if len(targets) < 2:
        raise AnalyticsError("there is nothing to compare with; add --challenger")
    if (first := job.parameters["baseline"] or targets[0]) not in targets:
        raise AnalyticsError("parameter baseline names none of the data's targets")
    return [(name, data.filter(f"target = {literal(name)}")) for name in dict.fromkeys([first, *targets])]


def cases(data: Data) -> pd.DataFrame:
    keys = ", ".join(CASE)
    verdicts = data.select(f"{keys}, cluster, '{PASS_RATE}' AS measure, NULL AS unit, passed::DOUBLE AS value")
    values = verdicts.union(scores(data).select(f"{keys}, cluster, measurement, unit, value"))
    sql = f"SELECT {keys}, measure, unit, min(cluster) AS cluster, avg(value) AS value"
    graded = "count(*) FILTER (value NOT IN (0, 1)) AS graded"
    found = query(values, f"{sql}, {graded} FROM data WHERE scenario_id NOTNULL GROUP BY ALL ORDER BY ALL")
    return found.astype(dict.fromkeys([*CASE, *MEASURE], object))


def not_paired(both: pd.DataFrame) -> pd.DataFrame:
    """The cases that have a value on one side, and none that pairs."""
    both = both.assign(ours=both["value"].notna(), theirs=both["new"].notna(), paired=both["difference"].notna())
    both["other_revision"] = both.groupby(CASE[:2], dropna=False)["revision"].transform("nunique") > 1
    flags = both.groupby(CASE[:2], dropna=False)[["ours", "theirs", "paired", "other_revision"]].any()
    lone = flags[~flags["paired"] & (flags["ours"] | flags["theirs"])]
    reasons = ["another revision", "other measures", "no result in the challenger"]
    chosen = np.select([lone["other_revision"], lone["ours"] & lone["theirs"], lone["ours"]], reasons, "")
    return lone.assign(reason=[reason or "no result in the baseline" for reason in chosen])[["reason"]].reset_index()


@report.computation
def compute(data: Data, job: Job) -> Frames:
    (baseline, ours), *others = ((name, cases(side)) for name, side in sides(data, job))
    pairs, lone = [], []
    for name, theirs in others:
        renamed = theirs.drop(columns="cluster").rename(columns={"value": "new", "graded": "new_graded"})
        both = ours.merge(renamed, "outer", CASE + MEASURE)
        both["difference"] = both["new"] - both["value"]
        pairs.append(both.dropna(subset="difference").assign(challenger=name))
        lone.append(not_paired(both).assign(challenger=name))
    paired = pd.concat(pairs, ignore_index=True).rename(columns={"value": "before", "new": "after"})
    verdicts = paired[paired["measure"] == PASS_RATE]

    def differences(rows: pd.DataFrame, by: list[str], kind: Kind = "change") -> pd.DataFrame:
        found = estimates(rows, "difference", by, kind=kind).drop(columns="rows")
        found.insert(len(by), "before", estimates(rows, "before", by, kind="mean")["value"])
        found.insert(len(by) + 1, "after", found["before"] + found["value"])
        return found

    def score_differences(rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
        """A score of only 0 and 1 is a rate."""
        graded = (rows["graded"] + rows["new_graded"]).groupby([rows[name] for name in by], dropna=False)
        is_rate = graded.transform("sum") == 0
        means = differences(rows[~is_rate], by, "mean")
        return pd.concat([differences(rows[is_rate], by), means], ignore_index=True) if is_rate.any() else means

    moved = verdicts[verdicts["difference"] != 0].sort_values("difference", kind="stable")
    moved["change"] = np.where(moved["difference"] > 0, "better", "worse")
    return {
        "sides": pd.DataFrame({"baseline": baseline, "challenger": [name for name, _ in others]}),
        "overall": differences(verdicts, ["challenger"]),
        "pass_rates": differences(verdicts, ["challenger", "evaluator"]),
        "scores": score_differences(paired[paired["measure"] != PASS_RATE], ["challenger", "evaluator", *MEASURE]),
        "moved": moved[["challenger", *CASE[:2], "change", "before", "after"]],
        "unpaired": pd.concat(lone, ignore_index=True)[["challenger", *CASE[:2], "reason"]],
    }


@report.output("Change in pass rate")
def change(raw_output: Frames, job: Job) -> Metric | None:
    if len(raw_output["sides"]) > 1:
        return None
    found = raw_output["overall"]
    points = found[["value", "low", "high"]].mul(100)
    return Metric.of(points, f"Paired on {some(found['scenarios'].sum(), 'scenario')}", percent=False, unit="points")


@report.output("Cases that got worse")
def worse(raw_output: Frames, job: Job) -> Metric:
    moved = raw_output["moved"]["change"]
    count = (moved == "worse").sum() if len(raw_output["overall"]) else None
    return Metric(
        count,
        note=f"Of {raw_output['pass_rates']['scenarios'].sum():,} paired; {(moved == 'better').sum():,} got better",
    )


@report.output("Cases that did not pair")
def unpaired_count(raw_output: Frames, job: Job) -> Metric:
    return Metric(len(raw_output["unpaired"]), note="A result on one side only")


@report.output("Verdict", summary=True)
def verdict(raw_output: Frames, job: Job) -> str:
    found, lines = raw_output["overall"].set_index("challenger").to_dict("index"), []
    for baseline, name in raw_output["sides"].itertuples(index=False):
        if name not in found or pd.isna((row := found[name])["low"]):
            lines.append(f"- **{name}** has too few verdicts in common with **{baseline}** to compare pass rates.")
            continue
        word = "better than" if row["low"] > 0 else "worse than" if row["high"] < 0 else "not clearly different from"
        lines.append(
            f"- **{name}** is {word} **{baseline}**: it passes {row['after']:.1%} against {row['before']:.1%}"
            f" (95% interval of the change: {row['low'] * 100:+.1f} to {row['high'] * 100:+.1f} points)."
        )
    return "\n".join(lines) if len(lines) > 1 else lines[0].removeprefix("- ")


@report.output("Change in pass rate by evaluator")
def pass_rate_chart(raw_output: Frames, job: Job) -> object:
    """Right of the dotted line, the challenger passes more. Lines are 95% intervals."""
    by = ["challenger", "evaluator"]
    return interval_chart(raw_output["pass_rates"], by, axis="Challenger minus baseline", reference=0)


def as_grid(frame: pd.DataFrame, raw_output: Frames) -> object:
    frame = frame if len(raw_output["sides"]) > 1 else frame.drop(columns="challenger")
    return presented(frame, before="in_baseline", after="in_challenger", value="difference")


@report.output("Pass rates", percent=["in_baseline", "in_challenger", "difference", "low", "high"])
def pass_rates(raw_output: Frames, job: Job) -> object:
    """Low and high are the ends of the 95% interval."""
    return as_grid(raw_output["pass_rates"], raw_output)


@report.output("Scores")
def score_grid(raw_output: Frames, job: Job) -> object:
    """Low and high are the ends of the 95% interval."""
    return as_grid(raw_output["scores"], raw_output)


@report.output("Cases that moved", percent=["in_baseline", "in_challenger"])
def moved(raw_output: Frames, job: Job) -> object:
    """The share of each case's trials that passed. The worst come first."""
    return as_grid(raw_output["moved"], raw_output)


@report.output("What did not pair")
def unpaired(raw_output: Frames, job: Job) -> object:
    return as_grid(raw_output["unpaired"], raw_output)
