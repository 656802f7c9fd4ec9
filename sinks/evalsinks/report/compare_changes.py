"""Classifying each case as worse, better or not comparable.

report/v1's classes do not: `failed` covers a case that failed before too, and one whose target crashed is `removed`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from evalsinks.report import scores
from evalsinks.report.compare_cases import Case
from evalsinks.report.model import Assessment, Report

ChangeKind = Literal["worse", "missing", "incompatible", "no verdict", "new failure", "still failing", "better"]
KINDS: tuple[ChangeKind, ...] = get_args(ChangeKind)


class TrialCounts(NamedTuple):
    """Trials by outcome. An `unverified` one is `scored` if it has a number, and otherwise `unscored`."""

    passed: int = 0
    failed: int = 0
    errors: int = 0
    scored: int = 0
    unscored: int = 0
    skipped: int = 0

    @property
    def assessed(self) -> int:
        return sum(self) - self.skipped

    @property
    def verdicts(self) -> int:
        return self.passed + self.failed

    @property
    def pass_rate(self) -> float | None:
        return self.passed / self.verdicts if self.verdicts else None


class CaseChange(NamedTuple):
    """How a case changed. For a scenario's target errors `case` is None, and `passed` counts the rest."""

    kind: ChangeKind
    scenario_id: str
    case: Case | None
    baseline: TrialCounts
    candidate: TrialCounts


_PLACE = {"pass": 0, "fail": 1, "error": 2, "unverified": 3, "skipped": 5}
_NO_TRIALS = TrialCounts()


def tally(trials: Iterable[Assessment]) -> TrialCounts:
    counts = [0] * 6
    for trial in trials:
        counts[4 if trial.status == "unverified" and not scores.scores(trial) else _PLACE[trial.status]] += 1
    return TrialCounts._make(counts)


def changes_of(baseline: Report, candidate: Report, cases: Iterable[Case]) -> list[CaseChange]:
    """In the order of `KINDS`, and then of scenario."""
    crashed = _target_errors(candidate)
    found = list(_target_changes(baseline, candidate, crashed))
    for case in cases:
        before, after = tally(case.baseline), tally(case.candidate)
        for kind in _kinds(before, after, crashed.get(case.scenario_id, 0), case.kind == "incompatible"):
            found.append(CaseChange(kind, case.scenario_id, case, before, after))
    return sorted(found, key=lambda change: (KINDS.index(change.kind), change.scenario_id))


def _target_errors(report: Report) -> Counter[str]:
    return Counter(sample.scenario_id for sample in report.samples if sample.target_error)


def _target_changes(baseline: Report, candidate: Report, crashed: Counter[str]) -> Iterator[CaseChange]:
    crashed_before = _target_errors(baseline)
    scenarios = crashed_before.keys() | crashed.keys()

    def tallies(report: Report, errors: Counter[str]) -> dict[str, TrialCounts]:
        trials = Counter(sample.scenario_id for sample in report.samples if sample.scenario_id in scenarios)
        return {name: TrialCounts(passed=count - errors[name], errors=errors[name]) for name, count in trials.items()}

    old, new = tallies(baseline, crashed_before), tallies(candidate, crashed)
    for scenario in scenarios:
        before, after = old.get(scenario, _NO_TRIALS), new.get(scenario, _NO_TRIALS)
        if _share(after.errors, after.assessed) > _share(before.errors, before.assessed):
            yield CaseChange("worse", scenario, None, before, after)
        elif after.errors:
            yield CaseChange("still failing", scenario, None, before, after)
        elif after.assessed:
            yield CaseChange("better", scenario, None, before, after)
        elif not before.passed:  # Otherwise each of its cases is reported as missing.
            yield CaseChange("missing", scenario, None, before, after)


def _share(part: int, whole: int) -> Fraction:
    return Fraction(part, whole or 1)


@lru_cache(maxsize=4096)
def _kinds(before: TrialCounts, after: TrialCounts, target_errors: int, incompatible: bool) -> tuple[ChangeKind, ...]:
    """A case can be several things at once, and allowing one of them must not hide the others."""
    kinds: list[ChangeKind] = []
    if after.assessed + target_errors < before.assessed:
        kinds.append("missing")
    if not after.assessed:
        return tuple(kinds)
    if incompatible:
        kinds.append("incompatible")
        before = _NO_TRIALS
    if after.scored or (after.failed and before.scored):
        kinds.append("no verdict")
    if direction := _direction(before, after):
        kinds.append(direction)
    return tuple(kinds)


def _direction(before: TrialCounts, after: TrialCounts) -> ChangeKind | None:
    """Shares are compared, not counts, since the sides may have run different numbers of trials."""
    old_broken, new_broken = (_share(side.errors + side.unscored, side.assessed) for side in (before, after))
    old_failed, new_failed = (_share(side.failed, side.verdicts) for side in (before, after))
    if new_broken > old_broken or (before.verdicts and new_failed > old_failed):
        return "worse"
    if after.failed and not before.verdicts:
        return None if before.scored else "new failure"
    if after.verdicts and (new_failed < old_failed or new_broken < old_broken):
        return "better"
    return "still failing" if new_broken or new_failed else None
