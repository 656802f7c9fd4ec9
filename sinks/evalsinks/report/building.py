"""From a runner's samples to a valid report."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from msgspec.structs import force_setattr, replace

from evalsinks.report import numbers, rules, scores, strings
from evalsinks.report.errors import ReportError
from evalsinks.report.model import Assessment, Evaluator, Provenance, Report, Sample
from evalsinks.report.parsing import Parser

_MAX_MESSAGE_BYTES = 2048
_samples = Parser(tuple[Sample, ...], "samples")
_reports = Parser(Report)


def new_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(4)}"


def checked_report(report: Report) -> Report:
    """A valid, canonical copy."""
    copy = _reports.copy(report)
    _carry_over(report.samples, copy.samples)
    strings.check_lengths([copy])
    rules.canonicalize_samples(copy.samples)
    return rules.canonicalize_report(copy)


def checked_samples(samples: Iterable[Sample]) -> tuple[Sample, ...]:
    """Valid, canonical copies, in the order given. A NaN costs only its own assessment's verdict."""
    given = tuple(samples)
    copies = _samples.copy(given)
    _carry_over(given, copies)
    try:
        rules.canonicalize_samples(copies)
    except ReportError as error:
        if error.rule not in (numbers.NOT_FINITE, rules.MEASURED_WITHOUT_VERDICT):
            raise
        _set_aside_non_finite(copies)
        rules.canonicalize_samples(copies)
    strings.check_lengths(copies, "samples")
    return copies


def _set_aside_non_finite(samples: Sequence[Sample]) -> None:
    # A verdict worked out from NaN, as in `score > 0.5`, is an accident, so it goes too.
    def mended(assessment: Assessment) -> Assessment:
        finite = all(isinstance(m.value, int) or math.isfinite(m.value) for m in assessment.measurements)
        return assessment if finite else scores.without_verdict(assessment)

    for sample in samples:
        force_setattr(sample, "assessments", tuple(map(mended, sample.assessments)))


def _carry_over(given: Sequence[Sample], copies: Sequence[Sample]) -> None:
    """Give the copies what exists only in memory."""
    for index, (sample, copy) in enumerate(zip(given, copies, strict=True)):
        if not isinstance(sample, Sample):
            raise ReportError("must be a Sample", f"samples[{index}]")
        if sample.error is not None or sample.observation is not None:
            vars(copy).update(vars(sample))
        for position, assessment in enumerate(copy.assessments):
            if assessment.findings:
                _carry_messages(sample.assessments[position], assessment, f"samples[{index}].assessments[{position}]")


def _carry_messages(given: Assessment, copy: Assessment, path: str) -> None:
    for index, finding in enumerate(getattr(given, "findings", ())):
        if message := getattr(finding, "message", ""):
            if not isinstance(message, str) or len(message.encode(errors="replace")) > _MAX_MESSAGE_BYTES:
                rule = f"must be text of at most {_MAX_MESSAGE_BYTES:,} bytes"
                raise ReportError(rule, f"{path}.findings[{index}].message")
            vars(copy.findings[index])["message"] = message


def revisions_of(samples: Sequence[Sample], known: Mapping[str, str]) -> dict[str, str]:
    """The known evaluators and those of the samples, each with its one revision."""
    revisions = dict(known)
    for index, sample in enumerate(samples):
        for assessment in sample.assessments:
            if revisions.setdefault(assessment.evaluator, assessment.revision) != assessment.revision:
                rule = "an evaluator must have the same revision in every sample of a run"
                raise ReportError(rule, f"samples[{index}].assessments")
    return revisions


def build(
    id: str | None,
    suite: str,
    target: str,
    started_at: datetime | str | None,
    ended_at: datetime | str | None,
    samples: Sequence[Sample],
    evaluators: Mapping[str, str] = {},
) -> Report:
    """Make a report of samples that have passed the rules. `evaluators` adds any that these samples lack."""
    revisions = sorted(revisions_of(samples, evaluators).items())
    skipped = {name: Assessment(evaluator=name, revision=revision, status="skipped") for name, revision in revisions}
    filled = tuple(
        sample if len(sample.assessments) == len(skipped) or sample.target_error else _filled(sample, skipped)
        for sample in samples
    )
    summary = rules.summarize(filled)
    target = target if summary.samples > summary.target_errors else ""
    head = Report(
        id=new_id() if id is None else id,
        suite=suite,
        target=target,
        started_at=started_at,
        ended_at=ended_at,
        samples=(),
        summary=summary,
        provenance=Provenance(
            suite=suite, target=target, evaluators=tuple(Evaluator(name=n, revision=r) for n, r in revisions)
        ),
    )
    head = _reports.copy(head)
    strings.check_lengths([head])
    return rules.canonicalize_report(replace(head, samples=filled))


def _filled(sample: Sample, skipped: dict[str, Assessment]) -> Sample:
    own = {assessment.evaluator: assessment for assessment in sample.assessments}
    filled = replace(sample, assessments=tuple((skipped | own).values()))
    vars(filled).update(vars(sample))
    return filled
