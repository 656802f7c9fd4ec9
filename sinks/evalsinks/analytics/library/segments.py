import numpy as np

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
)
from evalsinks.analytics.toolkit import CLUSTER, SCENARIO, presented

report = ReportDefinition(
    name="Segment gaps",
    object_type="Pipeline",
    description="Whether some groups get a good outcome less often than others.",
    risk_type="Bias",
    evaluation_methodology="Rule-based",
    group="Fairness",
    data_schema=[
        Column("segment", True, "The group that the case belongs to.", "label"),
        Column("passed", True, "Whether the outcome was the good one.", "boolean"),
        SCENARIO,
        CLUSTER,
    ],
    parameter_schema=[
        Parameter("reference", label="Reference", description="The segment to compare with. Default: the largest."),
        Parameter("min_ratio", "numberbox", "Lowest accepted ratio", default_value=0.8, minimum=0, maximum=1),
        Parameter("min_size", "numberbox", "Fewest scenarios", default_value=20, minimum=1),
    ],
    safe_columns=["standing"],
    example_data="financial-services.csv",
    formula="""
    - A segment's **rate** is its share of good outcomes, averaged within each scenario first.
    - Its **gap** is its rate minus the reference's, with a 95% interval made from both rates' intervals (Newcombe's
      method, which takes the segments as independent). Its **ratio** is its rate ÷ the reference's.
    - A segment is *below* if its ratio is under the lowest accepted and its gap's interval leaves out zero, and
      *possibly below* if only the ratio says so. One with too few scenarios is not judged.
    - A gap does not show its cause, and this report is no legal test.
    """,
)


@report.computation
def compute(data: Data, job: Job) -> Frames:
    rates = estimates(data.filter("segment NOTNULL"), "passed", ["segment"])
    if rates.empty:
        raise AnalyticsError("no row has a segment")
    chosen = job.parameters["reference"] or rates.nlargest(1, "scenarios")["segment"].item()
    if not (is_reference := rates["segment"] == chosen).any():
        raise AnalyticsError("parameter reference names none of the data's segments")
    base = rates[is_reference].iloc[0]
    rates["gap"] = rates["value"] - base["value"]
    rates["gap_low"] = rates["gap"] - np.hypot(rates["value"] - rates["low"], base["high"] - base["value"])
    rates["gap_high"] = rates["gap"] + np.hypot(rates["high"] - rates["value"], base["value"] - base["low"])
    rates["ratio"] = rates["value"] / (base["value"] or np.nan)
    rates.loc[is_reference, ["gap", "gap_low", "gap_high", "ratio"]] = np.nan
    under = rates["ratio"] < job.parameters["min_ratio"] - 1e-12
    standings = {
        "reference": is_reference,
        "too few": rates["scenarios"].clip(upper=base["scenarios"]) < job.parameters["min_size"],
        "below": under & (rates["gap_high"] < 0),
        "possibly below": under,
    }
    rates["standing"] = np.select(list(standings.values()), list(standings), "not below")
    return {"segments": rates.sort_values("value", kind="stable")}


def judged(raw_output: Frames) -> Frames:
    found = raw_output["segments"]
    return {
        "others": found[~found["standing"].isin(["reference", "too few"])],
        "base": found.query("standing == 'reference'"),
    }


@report.output("Widest gap")
def widest(raw_output: Frames, job: Job) -> Metric:
    others, base = judged(raw_output).values()
    if others.empty:
        return Metric(None, note="No two segments have enough scenarios")
    row = others.iloc[others["gap"].abs().argmax()]
    note = f"{row['segment']} against {base['segment'].item()}"
    return Metric(row["gap"] * 100, row["gap_low"] * 100, row["gap_high"] * 100, note, unit="points")


@report.output("Segments below the ratio")
def below(raw_output: Frames, job: Job) -> Metric:
    standings = judged(raw_output)["others"]["standing"]
    doubtful = (standings == "possibly below").sum()
    note = f"Of {len(standings):,} compared with the reference" + (f"; {doubtful:,} more may be" if doubtful else "")
    return Metric((standings == "below").sum() if len(standings) else None, note=note)


@report.output("Rate by segment")
def rate_chart(raw_output: Frames, job: Job) -> object:
    """Lines are 95% intervals."""
    return interval_chart(raw_output["segments"], ["segment"], axis="Good outcomes")


@report.output("Gap to the reference")
def gap_chart(raw_output: Frames, job: Job) -> object:
    """Left of the dotted line, a segment does worse than the reference."""
    gaps = raw_output["segments"][["segment", "gap", "gap_low", "gap_high"]].dropna(subset="gap")
    gaps = gaps.rename(columns={"gap": "value", "gap_low": "low", "gap_high": "high"})
    return interval_chart(gaps, ["segment"], axis="Segment minus reference", reference=0)


@report.output("Segments", percent=["rate", "low", "high", "gap", "gap_low", "gap_high"])
def segment_grid(raw_output: Frames, job: Job) -> object:
    """Low and high are the ends of the 95% interval."""
    return presented(raw_output["segments"], value="rate", rows="verdicts")
