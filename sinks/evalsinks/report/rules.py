"""The rules of report/v1 that types cannot state, and canonical order.

These functions sort in place, so they only get records fresh from a `Parser`. Each checks before it sorts, so that
an error's index is the one that the user gave.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar, get_args

from msgspec.structs import astuple, force_setattr

from evalsinks.report import numbers, times
from evalsinks.report.errors import ReportError
from evalsinks.report.evidence import SLOT_OF_KIND, Evidence
from evalsinks.report.model import Assessment, Finding, Report, Sample, StatusCount, Summary
from evalsinks.report.record import Status

T = TypeVar("T")

STATUSES: tuple[Status, ...] = get_args(Status)
MEASURED_WITHOUT_VERDICT = "only an assessment that is pass or fail can have measurements"
sample_key = attrgetter("scenario_id", "trial_index")
evaluator_of = attrgetter("evaluator")
_identity = attrgetter("evaluator", "revision")
_assessments = attrgetter("assessments")
_name, _code, _id = attrgetter("name"), attrgetter("code"), attrgetter("id")
_SLOT_POSITIONS = {kind: Evidence.__struct_fields__.index(slot) for kind, slot in SLOT_OF_KIND.items()}


def _at(field: str, items: Sequence[object], item: object) -> str:
    return f"{field}[{next(index for index, other in enumerate(items) if other is item)}]"


def in_order(items: tuple[T, ...], key: Callable[[T], Any], field: str, unique_by: str) -> tuple[T, ...]:
    if len(set(map(key, items))) < len(items):
        keys = list(map(key, items))
        first: dict[Any, int] = {}
        repeat = next(index for index, each in enumerate(keys) if first.setdefault(each, index) != index)
        raise ReportError(f"repeats the {unique_by} of {field}[{first[keys[repeat]]}]", f"{field}[{repeat}]")
    return tuple(sorted(items, key=key))


def canonicalize_samples(samples: Sequence[Sample]) -> None:
    """Apply the rules that concern one sample alone."""
    for sample in samples:
        assessments, previous, ordered = sample.assessments, "", True
        if sample.target_error is not None and assessments:
            raise ReportError("a sample with a target error can have no assessments", _at("samples", samples, sample))
        try:
            for assessment in assessments:
                try:
                    if assessment.measurements:
                        _canonicalize_measurements(assessment)
                    if assessment.evidence:
                        _canonicalize_evidence(assessment)
                    if assessment.findings:
                        _canonicalize_findings(assessment)
                except ReportError as error:
                    raise error.within(_at("assessments", assessments, assessment)) from None
                if assessment.evaluator <= previous:
                    ordered = False
                previous = assessment.evaluator
            if not ordered:
                force_setattr(sample, "assessments", in_order(assessments, evaluator_of, "assessments", "evaluator"))
        except ReportError as error:
            raise error.within(_at("samples", samples, sample)) from None


def _canonicalize_measurements(assessment: Assessment) -> None:
    measurements = assessment.measurements
    if assessment.status != "pass" and assessment.status != "fail":
        raise ReportError(MEASURED_WITHOUT_VERDICT, "measurements")
    for measurement in measurements:
        value = measurement.value
        # msgspec spells fractions from 0.00001 up, and integers that a double holds, as the format does.
        if abs(value) <= numbers.EXACT_INTEGERS and (type(value) is int or (value % 1 and abs(value) >= 1e-5)):
            continue
        try:
            force_setattr(measurement, "value", numbers.canonical(value))
        except ReportError as error:
            raise error.within(_at("measurements", measurements, measurement)) from None
    if len(measurements) > 1:
        force_setattr(assessment, "measurements", in_order(measurements, _name, "measurements", "name"))


def _canonicalize_evidence(assessment: Assessment) -> None:
    entries = assessment.evidence
    for entry in entries:
        slots = astuple(entry)
        if slots.count(None) != 7 or slots[_SLOT_POSITIONS[entry.kind]] is None:
            raise ReportError("must hold exactly one payload, of its own kind", _at("evidence", entries, entry))
        if entry.usage is not None and sum(counts := astuple(entry.usage.tokens)) >> 64 and max(counts) >> 64:
            raise ReportError("a count must fit 64 bits", _at("evidence", entries, entry) + ".usage.tokens")
    if len(entries) > 1:
        force_setattr(assessment, "evidence", in_order(entries, _id, "evidence", "id"))


def _canonicalize_findings(assessment: Assessment) -> None:
    findings, known = assessment.findings, set(map(_id, assessment.evidence))
    for finding in findings:
        try:
            _check_finding(finding, assessment.status, known)
        except ReportError as error:
            raise error.within(_at("findings", findings, finding)) from None
    if len(findings) > 1:
        force_setattr(assessment, "findings", in_order(findings, _code, "findings", "code"))


def _check_finding(finding: Finding, status: Status, evidence_ids: set[str]) -> None:
    if status == "pass" and finding.severity in ("high", "critical"):
        raise ReportError("an assessment that passes can have no high or critical finding", "severity")
    for reference in finding.evidence:
        if reference.evidence not in evidence_ids and (reference.evidence or reference.message_index is None):
            rule = "must name evidence of the same assessment, or a message index, or both"
            raise ReportError(rule, _at("evidence", finding.evidence, reference))


def canonicalize_report(report: Report) -> Report:
    """Apply the rules that span samples, to a report whose samples have passed `canonicalize_samples`."""
    _canonicalize_times(report)
    samples = report.samples
    assessed = [sample for sample in samples if sample.target_error is None]
    assessments = [assessment for sample in assessed for assessment in sample.assessments]
    if bool(report.target) != bool(assessed):
        raise ReportError("must be set exactly when some sample has no target error", "target")
    _check_provenance(report, assessed, assessments)
    _canonicalize_summary(report.summary, len(samples), len(samples) - len(assessed), assessments)
    force_setattr(report, "samples", in_order(samples, sample_key, "samples", "scenario id and trial"))
    vars(report)["_canonical"] = True
    return report


def _canonicalize_times(report: Report) -> None:
    started_at, start = times.parse(report.started_at, "started_at")
    ended_at, end = times.parse(report.ended_at, "ended_at")
    if start is not None and end is not None and end < start:
        raise ReportError("must not be before started_at", "ended_at")
    force_setattr(report, "started_at", started_at)
    force_setattr(report, "ended_at", ended_at)


def _check_provenance(report: Report, assessed: list[Sample], assessments: list[Assessment]) -> None:
    provenance = report.provenance
    if provenance.suite != report.suite or provenance.target != report.target:
        raise ReportError("must repeat the report's suite and target", "provenance")
    revisions = {evaluator.name: evaluator.revision for evaluator in provenance.evaluators}
    if len(revisions) < len(provenance.evaluators):
        in_order(provenance.evaluators, _name, "provenance.evaluators", "name")
    # No sample repeats an evaluator, so the whole can match only if each sample does.
    strangers = [each for each in assessments if revisions.get(each.evaluator) != each.revision]
    if strangers or len(assessments) != len(revisions) * len(assessed):
        odd = next(sample for sample in assessed if dict(map(_identity, sample.assessments)) != revisions)
        rule = "must have exactly the provenance's evaluators, each at the provenance's revision"
        raise ReportError(rule, _at("samples", report.samples, odd) + ".assessments")


def _status_counts(assessments: Iterable[Assessment]) -> list[tuple[Status, int]]:
    statuses = [assessment.status for assessment in assessments]
    present = set(statuses)
    return [(status, statuses.count(status)) for status in STATUSES if status in present]


def summarize(samples: Sequence[Sample]) -> Summary:
    counts = _status_counts(chain.from_iterable(map(_assessments, samples)))
    return Summary(
        samples=len(samples),
        target_errors=sum([sample.target_error is not None for sample in samples]),
        assessments=tuple(StatusCount(status=status, count=count) for status, count in counts),
    )


def _canonicalize_summary(summary: Summary, samples: int, target_errors: int, assessments: list[Assessment]) -> None:
    counts, given = _status_counts(assessments), [(entry.status, entry.count) for entry in summary.assessments]
    if given != counts:
        # They may be in another order, and a count of zero that was written out is kept.
        in_order(summary.assessments, attrgetter("status"), "summary.assessments", "status")
        entries = {entry.status: entry for entry in summary.assessments}
        force_setattr(summary, "assessments", tuple(entries[status] for status in STATUSES if status in entries))
        given = [(entry.status, entry.count) for entry in summary.assessments if entry.count]
    if (summary.samples, summary.target_errors, given) != (samples, target_errors, counts):
        raise ReportError(f"must equal a recount: {samples=}, {target_errors=}, assessments={dict(counts)}", "summary")
