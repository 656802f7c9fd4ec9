"""The quality gate. It fails closed: what cannot be judged fails, unless an option allows it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evalsinks.report.compare import Comparison
from evalsinks.report.compare_changes import CaseChange
from evalsinks.report.compare_totals import EvaluatorTotal, ScoreTotal
from evalsinks.report.errors import ReportError

CONDITIONS = ("regression", "failed", "errored", "unverified", "changed", "added", "removed", "incompatible")
SIGNIFICANT = "significant"

_STATUS_OF_CONDITION = {"failed": "fail", "errored": "error", "unverified": "unverified"}
_ROUNDING = 1e-9
_ALLOW_PARTIAL = "To judge what is there, give --allow-partial."


class Reason(NamedTuple):
    """Why a gate failed. `message` holds no text from the reports; the evaluators or scores meant are in `names`."""

    code: str
    message: str
    names: Sequence[str] = ()
    remedy: str = ""


class Verdict(NamedTuple):
    reasons: list[Reason]

    @property
    def ok(self) -> bool:
        return not self.reasons

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The conditions under which a comparison fails.

    `fail_on` takes `regression` and the classes. Whatever it holds, a case that got worse by an error fails.
    It also takes `significant`: a pass rate whose paired change has its whole 95% interval below zero.

    `max_drop` and `max_rise` bound the change in a score's mean. A key is an evaluator, a score, `evaluator.score`,
    or empty for the evaluators that have scores without a verdict.
    """

    fail_on: Collection[str] = ("regression",)
    max_drop: Mapping[str, float] = field(default_factory=dict)
    max_rise: Mapping[str, float] = field(default_factory=dict)
    allow_partial: bool = False
    allow_incompatible: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.fail_on, str):
            object.__setattr__(self, "fail_on", (self.fail_on,))
        if not set(self.fail_on) <= {*CONDITIONS, SIGNIFICANT}:
            raise ReportError(f"a gate can fail on {', '.join(CONDITIONS)}, {SIGNIFICANT}")
        if not all(0 <= bound < math.inf for bound in (*self.max_drop.values(), *self.max_rise.values())):
            raise ReportError("a threshold must be a number that is not negative")

    def judge(self, comparison: Comparison) -> Verdict:
        limits = list(self._limits(comparison.totals))
        covered = {limit.evaluator for limit in limits} - _partly_unbounded(comparison.totals, limits)
        if "" in self.max_drop or "" in self.max_rise:  # A new evaluator has no mean that could have moved.
            known = {evaluator.name for evaluator in comparison.baseline.report.provenance.evaluators}
            covered |= {evaluator.name for evaluator in comparison.candidate.report.provenance.evaluators} - known
        return Verdict(
            [
                *self._worse(comparison.changes),
                *self._conditions(comparison),
                *(_significant(comparison) if SIGNIFICANT in self.fail_on else ()),
                *self._thresholds(limits),
                *self._incomplete(comparison, limits),
                *self._unjudged(comparison, covered),
            ]
        )

    def _worse(self, changes: Iterable[CaseChange]) -> Iterator[Reason]:
        worse = [change for change in changes if change.kind == "worse"]
        if crashed := sum(change.case is None for change in worse):
            yield Reason("target_error", f"{_count(crashed, 'scenario')} got worse, with a target error")
        cases = [change for change in worse if change.case]
        if "regression" not in self.fail_on:
            cases = [change for change in cases if change.candidate.errors or change.candidate.unscored]
        if cases:
            yield Reason("regression", f"{_count(len(cases), 'case')} got worse")

    def _conditions(self, comparison: Comparison) -> Iterator[Reason]:
        for condition in (each for each in CONDITIONS[1:] if each in self.fail_on):
            # A case has only one class, but an added case, or one with an error, may have a failed trial too.
            if status := _STATUS_OF_CONDITION.get(condition):
                found = sum(any(trial.status == status for trial in case.candidate) for case in comparison.cases)
            else:
                found = sum(case.kind == condition for case in comparison.cases)
            if found:
                yield Reason(condition, f"there {'is' if found == 1 else 'are'} {_count(found, f'{condition} case')}")
        if "errored" in self.fail_on and (errors := comparison.candidate.report.summary.target_errors):
            yield Reason("errored", f"the candidate has {_count(errors, 'target error')}")

    def _limits(self, totals: Sequence[EvaluatorTotal]) -> Iterator["_Limit"]:
        for total in totals:
            for score in total.scores:
                names = {name.casefold() for name in (total.evaluator, score.name, f"{total.evaluator}.{score.name}")}
                own = [limit for limit in self._given() if limit[1].casefold() in names]
                if not own and (total.baseline.scored or total.candidate.scored):
                    own = [limit for limit in self._given() if not limit[1]]
                yield from (_Limit(*limit, total.evaluator, score) for limit in own)

    def _given(self) -> list[tuple[int, str, float]]:
        return [(sign, *each) for sign, bounds in ((-1, self.max_drop), (1, self.max_rise)) for each in bounds.items()]

    def _thresholds(self, limits: Sequence["_Limit"]) -> Iterator[Reason]:
        for limit in limits:
            moved = limit.sign * (limit.score.difference or 0)
            if moved > limit.bound and not math.isclose(moved, limit.bound, rel_tol=_ROUNDING, abs_tol=_ROUNDING**2):
                verb = "fell" if limit.sign < 0 else "rose"
                yield Reason(
                    "threshold", f"a mean {verb} by {moved:.4g}, past the limit of {limit.bound:g}", [limit.name]
                )
        used = {(limit.sign, limit.key) for limit in limits if limit.score.cases}
        unused = [key for sign, key, _ in self._given() if (sign, key) not in used]
        unused += [limit.name for limit in limits if not limit.score.cases and (limit.sign, limit.key) in used]
        if unused:
            remedy = "Check its name and the units. One without a name applies only to scores without a verdict."
            yield Reason("threshold_unused", "a threshold has nothing to compare", [*filter(None, unused)], remedy)

    def _incomplete(self, comparison: Comparison, limits: Iterable["_Limit"]) -> Iterator[Reason]:
        if self.allow_partial:
            return
        for name, side in (("baseline", comparison.baseline), ("candidate", comparison.candidate)):
            if side.status != "completed":
                yield Reason("uncompleted", f"the {name}'s run has not completed ({side.status})", (), _ALLOW_PARTIAL)
        if missing := sum(change.kind == "missing" for change in comparison.changes):
            message = f"the candidate lacks {_count(missing, 'case')} of the baseline, in whole or in part"
            yield Reason("missing", message, (), _ALLOW_PARTIAL)
        if lost := sorted({limit.name for limit in limits if limit.score.lost and limit.score.cases}):
            yield Reason("missing", "some cases lost a score that has a threshold", lost, _ALLOW_PARTIAL)
        if silent := [t.evaluator for t in comparison.totals if not (t.candidate.verdicts or t.candidate.scored)]:
            yield Reason("no_result", "an evaluator gave no verdict or score at all", silent, _ALLOW_PARTIAL)

    def _unjudged(self, comparison: Comparison, covered: Collection[str]) -> Iterator[Reason]:
        def evaluators(kind: str) -> set[str]:
            return {change.case.evaluator for change in comparison.changes if change.case and change.kind == kind}

        revised = evaluators("incompatible")
        if revised and not self.allow_incompatible:
            remedy = "Run the baseline again, or leave these out with --allow-incompatible."
            yield Reason("revision", "an evaluator's revision changed", sorted(revised), remedy)
        if unruled := sorted(evaluators("no verdict") - set(covered) - revised):
            remedy = "Give a rule, as in --pass-if 'NAME>=0.5', or a threshold, as in --max-drop NAME=0.01."
            yield Reason("no_verdict", "some scores have no verdict", unruled, remedy)
        if not any(_can_tell(total) for total in comparison.totals):
            yield Reason("nothing_in_common", "no case has a verdict or a score on both sides")


def _significant(comparison: Comparison) -> Iterator[Reason]:
    highs = {each.evaluator: each.change.high for each in comparison.paired if each.score is None}
    if fell := [name for name, high in highs.items() if high is not None and high < 0]:
        yield Reason(SIGNIFICANT, "a pass rate fell by more than chance explains", fell)
    if few := [name for name, high in highs.items() if high is None]:
        yield Reason("too_few", "one scenario gives no interval", few, "Add scenarios, or use --fail-on regression.")


class _Limit(NamedTuple):
    sign: int
    key: str
    bound: float
    evaluator: str
    score: ScoreTotal

    @property
    def name(self) -> str:
        return score_name(self.evaluator, self.score.name)


def score_name(evaluator: str, score: str) -> str:
    """The shortest name by which a threshold reaches this score."""
    return evaluator if score in ("score", evaluator) else f"{evaluator}.{score}"


def _partly_unbounded(totals: Iterable[EvaluatorTotal], limits: Iterable[_Limit]) -> set[str]:
    """The evaluators that have a score which no threshold covers."""
    bounded = {(limit.evaluator, limit.score.name) for limit in limits}
    return {t.evaluator for t in totals for score in t.scores if (t.evaluator, score.name) not in bounded}


def _can_tell(total: EvaluatorTotal) -> bool:
    return all(side.verdicts or side.scored for side in (total.baseline, total.candidate))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
