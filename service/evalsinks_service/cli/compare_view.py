"""A comparison, for people. Each function makes one section, and `sections` puts them in order."""

from collections.abc import Sequence

from evalsinks.report.compare import Comparison, Side
from evalsinks.report.compare_cases import Difference
from evalsinks.report.compare_changes import KINDS, CaseChange, ChangeKind, TrialCounts
from evalsinks.report.compare_totals import scores_of
from evalsinks.report.gate import Verdict, score_name
from evalsinks_service.cli import document, output
from evalsinks_service.cli.document import Line, Name, Section, TableBlock, Text, decimal, heading, line, whole
from evalsinks_service.cli.tables import Number

_TITLES: dict[ChangeKind, tuple[str, str]] = {
    "worse": ("Worse", "red"),
    "missing": ("Missing from the candidate", "yellow"),
    "new failure": ("Failing, with nothing to compare in the baseline", "yellow"),
    "better": ("Better", "green"),
}
_OUTCOMES = ("pass", "fail", "error", "unverified", "no score", "skipped")
_BETTER_SHOWN = 5


def sections(comparison: Comparison, labels: Sequence[str], limit: int) -> list[Section]:
    """`labels` name the baseline and the candidate."""
    by_kind: dict[ChangeKind, list[CaseChange]] = {kind: [] for kind in KINDS}
    for change in comparison.changes:
        by_kind[change.kind].append(change)
    return [
        [_side("Baseline:  ", labels[0], comparison.baseline), _side("Candidate: ", labels[1], comparison.candidate)],
        *(_changes(kind, by_kind[kind], limit) for kind in ("worse", "missing", "new failure")),
        _revisions(comparison),
        _without_verdict(by_kind["no verdict"], limit),
        _changes("better", by_kind["better"], min(limit, _BETTER_SHOWN)),
        _pass_rates(comparison) if comparison.totals else [],
        _means(comparison),
        _paired(comparison),
        _counts(comparison, by_kind),
    ]


def verdict(found: Verdict | None) -> Section:
    if found is None:
        return []
    if found.ok:
        return [heading("Gate passed", "green")]
    reasons = [
        document.item(
            reason.message[0].upper() + reason.message[1:],
            *([": ", *document.names(reason.names)] if reason.names else []),
            f". {reason.remedy}".rstrip(),
        )
        for reason in found.reasons
    ]
    return [heading("Gate failed", "red"), *reasons]


def _side(role: str, label: str, side: Side) -> Line:
    report = side.report
    facts = output.count(len(report.samples), "sample") + ("" if side.status == "completed" else f", {side.status}")
    return line(role, Name(label), " (", *document.names([*filter(None, (report.suite, report.target))]), f", {facts})")


def _changes(kind: ChangeKind, changes: Sequence[CaseChange], limit: int) -> Section:
    if not changes:
        return []
    shown = sorted(changes, key=_prominence)[: limit or None]
    rows = [
        [
            Name(change.scenario_id),
            Name(change.case.evaluator) if change.case else "(target)",
            _outcome(change, change.baseline, "baseline"),
            _outcome(change, change.candidate, "candidate"),
        ]
        for change in shown
    ]
    title, style = _TITLES[kind]
    table = document.shortened(["Scenario", "Evaluator", "Baseline", "Candidate"], rows, len(changes))
    return [heading(f"{title} ({len(changes):,})", style), *table]


def _prominence(change: CaseChange) -> tuple[bool, float]:
    """Target errors lead, and then the cases whose share of passes moved most."""
    before, after = (side.passed / (side.assessed or 1) for side in (change.baseline, change.candidate))
    return change.case is not None, 0 if change.kind == "missing" else -abs(after - before)


def _outcome(change: CaseChange, trials: TrialCounts, side: str) -> str:
    words = _OUTCOMES if change.case else ("ran", "", "target error")
    counted = [(count, word) for count, word in zip(trials, words, strict=False) if count]
    if sum(trials) != 1:
        return ", ".join(output.count(n, w) if w.endswith("error") else f"{n:,} {w}" for n, w in counted) or "-"
    scores = scores_of(change.case) if change.case else ()
    own = getattr(scores[0], side) if len(scores) == 1 else None
    return f"{counted[0][1]} {decimal(own.mean)}" if own and own.count else counted[0][1]


def _revisions(comparison: Comparison) -> Section:
    old, new = (
        {each.name: each.revision for each in side.report.provenance.evaluators}
        for side in (comparison.baseline, comparison.candidate)
    )
    rows = [
        [Name(name), Name(old[name]), Name(new[name])] for name in sorted(old) if new.get(name, old[name]) != old[name]
    ]
    table = TableBlock(["Evaluator", "Baseline", "Candidate"], rows)
    return [heading("Not compared, because the revision changed", "yellow"), table] if rows else []


def _without_verdict(changes: Sequence[CaseChange], limit: int) -> Section:
    moved = [
        (change.scenario_id, score_name(change.case.evaluator, score.name), score)
        for change in changes
        if change.case
        for score in scores_of(change.case)
        if _difference(score)
    ]
    moved.sort(key=lambda each: -abs(_difference(each[2])))
    rows: list[list[Text]] = [
        [Name(scenario), Name(name), *_moved(score.baseline.mean, score.candidate.mean)]
        for scenario, name, score in moved[: limit or None]
    ]
    table = document.shortened(["Scenario", "Score", "Baseline", "Candidate", "Change"], rows, len(moved))
    return [heading(f"Scores without a verdict that moved ({len(moved):,})", "yellow"), *table] if moved else []


def _difference(score: Difference) -> float:
    is_comparable = score.baseline.count and score.candidate.count and not score.unit_mismatch
    return score.candidate.mean - score.baseline.mean if is_comparable else 0


def _moved(before: float | None, after: float | None) -> list[Text]:
    difference = None if before is None or after is None else after - before
    if difference and before and abs(difference / before) < 1e-12:  # The same values, added in another order.
        difference = 0
    return [decimal(before), decimal(after), decimal(difference, "+")]


def _pass_rates(comparison: Comparison) -> Section:
    rows = []
    for total in comparison.totals:
        before, after = total.baseline.pass_rate, total.candidate.pass_rate
        if before is not None or after is not None:
            points = "-" if before is None or after is None else f"{(after - before) * 100:+.1f} pt"
            rates = [document.percent(before), document.percent(after), Number("0" if before == after else points)]
            rows.append([Name(total.evaluator), whole(total.cases), *rates])
    table = [TableBlock(["Pass rate", "Cases", "Baseline", "Candidate", "Change"], rows)] if rows else []
    return [heading("Over the cases on both sides"), *table]


def _means(comparison: Comparison) -> Section:
    rows = [
        [Name(score_name(total.evaluator, score.name)), whole(score.cases), *_moved(score.baseline, score.candidate)]
        for total in comparison.totals
        for score in total.scores
    ]
    return [TableBlock(["Mean score", "Cases", "Baseline", "Candidate", "Change"], rows)] if rows else []


def _paired(comparison: Comparison) -> Section:
    rows: list[list[Text]] = []
    for evaluator, score, change in comparison.paired:
        value, low, high = (
            decimal(each, "+") if score or each is None else Number(f"{each * 100:+.1f} pt") for each in change[:3]
        )
        name = score_name(evaluator, score) if score else evaluator
        interval = Number("not available" if change.low is None else f"{low} to {high}")
        rows.append([Name(name), "mean score" if score else "pass rate", whole(change.n), value, interval])
    return [TableBlock(["Paired", "Of", "Scenarios", "Change", "95% interval"], rows)] if rows else []


def _counts(comparison: Comparison, by_kind: dict[ChangeKind, list[CaseChange]]) -> Section:
    classes = ", ".join(f"{count:,} {kind}" for kind, count in comparison.counts.items() if count)
    section: Section = [line(output.count(len(comparison.cases), "case"), f": {classes}." if classes else ".")]
    standing = by_kind["still failing"]
    crashed = sum(change.case is None for change in standing)
    counted = [output.count(n, noun) for n, noun in ((len(standing) - crashed, "case"), (crashed, "target error")) if n]
    if counted:
        section.append(line(f"Failing in the baseline too, so not worse: {' and '.join(counted)}."))
    if not comparison.totals:
        section.append(line("No case was assessed on both sides by the same evaluator and revision."))
    return section
