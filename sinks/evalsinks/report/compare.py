"""Comparing a candidate report with a baseline."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

from evalsinks.report import codec
from evalsinks.report.compare_cases import CLASSES, Case, CaseClass, cases_of
from evalsinks.report.compare_changes import CaseChange, changes_of
from evalsinks.report.compare_paired import Paired, paired_of
from evalsinks.report.compare_totals import EvaluatorTotal, totals_of
from evalsinks.report.model import Report
from evalsinks.report.runs import RunStatus


class Side(NamedTuple):
    report: Report
    status: RunStatus = "completed"


class Comparison:
    """Two reports compared. `cases` is sorted by scenario and evaluator, whose ids must match exactly."""

    def __init__(self, baseline: Side, candidate: Side) -> None:
        self.baseline = Side(codec.canonical(baseline.report), baseline.status)
        self.candidate = Side(codec.canonical(candidate.report), candidate.status)
        self.cases: list[Case] = cases_of(self.baseline.report, self.candidate.report)

    def __repr__(self) -> str:
        return f"<Comparison {', '.join(f'{n} {kind}' for kind, n in self.counts.items() if n) or 'of no cases'}>"

    @cached_property
    def counts(self) -> dict[CaseClass, int]:
        found = Counter(case.kind for case in self.cases)
        return {kind: found[kind] for kind in CLASSES}

    @cached_property
    def changes(self) -> list[CaseChange]:
        """The cases and target errors that changed, still fail or cannot be judged, with regressions first."""
        return changes_of(self.baseline.report, self.candidate.report, self.cases)

    @cached_property
    def totals(self) -> list[EvaluatorTotal]:
        """Each evaluator's verdicts and mean scores, over the cases that it assessed on both sides."""
        return totals_of(self.cases)

    @cached_property
    def paired(self) -> list[Paired]:
        """The change in each pass rate and score, with its 95% interval."""
        return paired_of(self.cases)
