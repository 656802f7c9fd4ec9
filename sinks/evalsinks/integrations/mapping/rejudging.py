"""Pass rules and new names for a report that already exists, such as a stored baseline."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from evalsinks.integrations.mapping.verdicts import PassRules, Score
from evalsinks.report import keys, model, scores
from evalsinks.report.model import Assessment, Report, Sample
from evalsinks.report.rules import checked_samples


def with_rules(report: Report, rules: PassRules) -> Report:
    """Scores without a verdict get one, and a named rule can fail a pass. A failure is never overturned."""
    samples = [
        replace(sample, assessments=tuple(_judged(each, rules) for each in sample.assessments))
        for sample in report.samples
    ]
    return report if samples == list(report.samples) else _rebuilt(report, checked_samples(samples))


def with_names(report: Report, id: str | None, suite: str | None, target: str | None) -> Report:
    if id is None and not suite and not target:
        return report
    id = report.id if id is None else keys.checked_id(id)
    return _rebuilt(replace(report, id=id, suite=suite or report.suite, target=target or report.target), report.samples)


def _rebuilt(report: Report, samples: Sequence[Sample]) -> Report:
    evaluators = {evaluator.name: evaluator.revision for evaluator in report.provenance.evaluators}
    head = (report.id, report.suite, report.target, report.started_at, report.ended_at)
    return model.build(*head, samples, evaluators)


def _judged(assessment: Assessment, rules: PassRules) -> Assessment:
    if assessment.status not in ("pass", "fail", "unverified") or not (known := scores.scores(assessment)):
        return assessment
    passed = None if assessment.status == "unverified" else True
    values = [Score(score.name, score.value, passed, score.unit) for score in known]
    if passed is None:
        diagnosed = [(entry.id, entry.diagnostic.code) for entry in assessment.evidence if entry.diagnostic]
        values += [Score(name, math.nan) for name, code in diagnosed if code == scores.NOT_FINITE_CODE]
    status = rules.assess(assessment.evaluator, values)[0].status
    is_grave = any(finding.severity in ("high", "critical") for finding in assessment.findings)
    if status == assessment.status or assessment.status == "fail" or (status == "pass" and is_grave):
        return assessment
    # A score that becomes a measurement is no longer kept as evidence too, as on an import with the same rules.
    moved = {scores.as_evidence(score) for score in known} if passed is None else set()
    cited = {reference.evidence for finding in assessment.findings for reference in finding.evidence}
    evidence = tuple(entry for entry in assessment.evidence if entry not in moved or entry.id in cited)
    return replace(assessment, status=status, measurements=tuple(known), evidence=evidence)
