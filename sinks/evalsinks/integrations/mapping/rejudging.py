"""Pass rules for a report that already exists, such as a stored baseline."""

import math

from msgspec.structs import replace

from evalsinks.integrations.mapping.verdicts import PassRules, Score
from evalsinks.report import building, scores
from evalsinks.report.model import Assessment, Report


def with_rules(report: Report, rules: PassRules) -> Report:
    """Scores without a verdict get one, and a named rule can fail a pass. A failure is never overturned."""
    samples = [
        replace(sample, assessments=tuple(_judged(each, rules) for each in sample.assessments))
        for sample in report.samples
    ]
    evaluators = {evaluator.name: evaluator.revision for evaluator in report.provenance.evaluators}
    head = (report.id, report.suite, report.target, report.started_at, report.ended_at)
    return building.build(*head, samples, evaluators)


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
    return replace(assessment, status=status, measurements=tuple(known))
