"""A comparison, for programs."""

from evalsinks.report.compare import Comparison, Side
from evalsinks.report.compare_changes import CaseChange
from evalsinks.report.compare_totals import EvaluatorTotal, scores_of
from evalsinks.report.gate import Verdict


def as_json(comparison: Comparison, verdict: Verdict | None) -> dict[str, object]:
    return {
        "baseline": _side(comparison.baseline),
        "candidate": _side(comparison.candidate),
        "gate": None if verdict is None else {"ok": verdict.ok, "reasons": [r._asdict() for r in verdict.reasons]},
        "counts": comparison.counts,
        "evaluators": list(map(_total, comparison.totals)),
        "paired": [
            {"evaluator": name, "score": score, **change._asdict()} for name, score, change in comparison.paired
        ],
        "changes": list(map(_change, comparison.changes)),
        "cases": [case.as_json() for case in comparison.cases],
    }


def _side(side: Side) -> dict[str, object]:
    report = side.report
    return {"id": report.id, "status": side.status, "suite": report.suite, "target": report.target}


def _total(total: EvaluatorTotal) -> dict[str, object]:
    return {
        "evaluator": total.evaluator,
        "cases": total.cases,
        "baseline": {**total.baseline._asdict(), "pass_rate": total.baseline.pass_rate},
        "candidate": {**total.candidate._asdict(), "pass_rate": total.candidate.pass_rate},
        "scores": [score._asdict() for score in total.scores],
    }


def _change(change: CaseChange) -> dict[str, object]:
    return {
        "change": change.kind,
        "scenario_id": change.scenario_id,
        "evaluator": change.case and change.case.evaluator,
        "baseline": change.baseline._asdict(),
        "candidate": change.candidate._asdict(),
        "scores": scores_of(change.case) if change.case else (),
    }
