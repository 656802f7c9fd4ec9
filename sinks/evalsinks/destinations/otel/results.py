"""Runs and samples as spans, and assessments as events. Only names, statuses and numbers go out."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from msgspec.structs import astuple
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.logs.v1.logs_pb2 import SEVERITY_NUMBER_ERROR, SEVERITY_NUMBER_INFO, LogRecord
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from evalsinks.destinations.otel import names
from evalsinks.destinations.otel.wire import AttributeEncoder, AttributeValue, before_fixed, pack_double
from evalsinks.report.model import Assessment, Measurement, Sample, Summary
from evalsinks.report.runs import RunStatus
from evalsinks.report.scores import scores

_SAMPLED = 1
_WORST_FIRST = ("error", "fail", "unverified", "pass", "skipped")

_on_span = AttributeEncoder(Span.ATTRIBUTES_FIELD_NUMBER)
_on_event = AttributeEncoder(LogRecord.ATTRIBUTES_FIELD_NUMBER)
_BEFORE_DURATION = _on_event.before_double(names.DURATION)

# The fields that differ from sample to sample have fixed sizes, so one call packs them with their tags.
_ID = bytes(8)
_SPAN_ID, _START, _END = map(
    before_fixed, [Span(span_id=_ID), Span(start_time_unix_nano=1), Span(end_time_unix_nano=1)]
)
_EVENT_SPAN, _TIME = map(before_fixed, [LogRecord(span_id=_ID), LogRecord(time_unix_nano=1)])
_pack_span = struct.Struct("<2s8ssQsQ").pack
_pack_event = struct.Struct("<2s8ssQ").pack


class RunTrace(NamedTuple):
    """A run as a trace. The ids of the trace and of every span in it derive from `identity`."""

    identity: str
    id: str
    suite: str
    target: str

    @property
    def trace_id(self) -> bytes:
        return blake2b(self.identity.encode(), digest_size=16).digest()

    @property
    def span_id(self) -> bytes:
        return blake2b(self.identity.encode(), digest_size=8).digest()

    @property
    def attributes(self) -> dict[str, AttributeValue]:
        return {names.RUN_ID: self.id, names.SUITE: self.suite, names.TARGET: self.target}


def sample_status(sample: Sample) -> str:
    """The worst of its assessments' statuses, or `error` if the target failed."""
    if sample.target_error:
        return "error"
    statuses = [assessment.status for assessment in sample.assessments]
    for status in _WORST_FIRST:
        if status in statuses:
            return status
    return "unverified"


def run_span(run: RunTrace, status: RunStatus, summary: Summary, start: int, end: int) -> bytes:
    counts = {entry.status: entry.count for entry in summary.assessments}
    attributes = run.attributes | {
        names.RUN_STATUS: status,
        names.RUN_SAMPLES: summary.samples,
        names.RUN_TARGET_ERRORS: summary.target_errors,
        **{names.RUN_ASSESSMENTS.format(name): count for name, count in counts.items()},
    }
    if status in ("cancelled", "interrupted"):
        attributes[names.SUITE_STATUS] = "aborted"
    elif status == "failed" or summary.target_errors or counts.get("fail") or counts.get("error"):
        attributes[names.SUITE_STATUS] = "failure"
    elif counts.get("pass"):
        attributes[names.SUITE_STATUS] = "success"
    span = Span(name=names.RUN_SPAN, kind=Span.SPAN_KIND_INTERNAL, flags=_SAMPLED)
    span.trace_id, span.span_id = run.trace_id, run.span_id
    span.start_time_unix_nano, span.end_time_unix_nano = start, end
    if status in ("failed", "interrupted"):
        span.status.code = Status.STATUS_CODE_ERROR
        attributes[names.ERROR_TYPE] = status
    return span.SerializeToString() + _on_span.all(attributes)


class SampleEncoder:
    """Encodes samples. Sample n's span lasts as long as its assessments and ends, with its events, at `ends[n]`."""

    def __init__(self, run: RunTrace, samples: Sequence[Sample], ends: Sequence[int], observed: int) -> None:
        self._samples, self._ends = samples, ends
        trace_id, attributes = run.trace_id, run.attributes
        span = Span(name=names.SAMPLE_SPAN, kind=Span.SPAN_KIND_INTERNAL, flags=_SAMPLED)
        span.trace_id, span.parent_span_id = trace_id, run.span_id
        event = LogRecord(trace_id=trace_id, flags=_SAMPLED, observed_time_unix_nano=observed)
        self._of_spans = span.SerializeToString() + _on_span.all(attributes)
        self._of_events = event.SerializeToString() + _on_event.all(attributes)
        self._span_ids = [
            blake2b(b"%b%d:%b" % (trace_id, each.trial_index, each.scenario_id.encode()), digest_size=8).digest()
            for each in samples
        ]

    def span(self, index: int) -> list[bytes]:
        sample = self._samples[index]
        parts = [
            self._of_spans,
            _on_span.text(names.CASE, sample.scenario_id),
            _span_outcome(sample.trial_index, sample_status(sample), sample.target_error),
        ]
        duration, usages = 0, []
        for assessment in sample.assessments:
            duration += assessment.duration_nanos
            parts.append(_span_status(assessment.evaluator, assessment.status))
            for score in scores(assessment):
                parts += _before_span_score(assessment.evaluator, score.name), pack_double(score.value)
            for entry in assessment.evidence:
                if entry.usage:
                    usages.append(astuple(entry.usage.tokens))
        if usages:
            counts = usages[0] if len(usages) == 1 else map(sum, zip(*usages, strict=True))
            parts += [_on_span.integer(key, count) for key, count in zip(names.TOKENS, counts, strict=True) if count]
        end = self._ends[index]
        start = end - duration if duration < end else end
        parts.append(_pack_span(_SPAN_ID, self._span_ids[index], _START, start, _END, end))
        return [b"".join(parts)]

    def events(self, index: int) -> list[bytes]:
        sample = self._samples[index]
        case = _on_event.text(names.CASE, sample.scenario_id) + _on_event.cached(names.TRIAL, sample.trial_index)
        shared = self._of_events + case + _pack_event(_EVENT_SPAN, self._span_ids[index], _TIME, self._ends[index])
        return [_event(shared, assessment) for assessment in sample.assessments]


@lru_cache(1024)
def _span_outcome(trial: int, status: str, target_error: str | None) -> bytes:
    attributes: dict[str, AttributeValue] = {names.TRIAL: trial, names.SAMPLE_STATUS: status}
    if status in ("pass", "fail", "error"):
        attributes[names.CASE_STATUS] = "pass" if status == "pass" else "fail"
    if status != "error":
        return _on_span.all(attributes)
    attributes[names.ERROR_TYPE] = target_error or "evaluator_error"
    return Span(status=Status(code=Status.STATUS_CODE_ERROR)).SerializeToString() + _on_span.all(attributes)


@lru_cache(1024)
def _span_status(evaluator: str, status: str) -> bytes:
    return _on_span.one(names.status_of(evaluator), status)


@lru_cache(1024)
def _before_span_score(evaluator: str, name: str) -> bytes:
    return _on_span.before_double(names.score_of(evaluator, name))


def _event(shared: bytes, assessment: Assessment) -> bytes:
    parts = [shared, _verdict(assessment.evaluator, assessment.revision, assessment.status)]
    if assessment.duration_nanos:
        parts += _BEFORE_DURATION, pack_double(assessment.duration_nanos / 1e9)
    if assessment.findings:
        parts.append(_on_event.cached(names.FINDINGS, tuple([finding.code for finding in assessment.findings])))
    if found := scores(assessment):
        main = found[0] if len(found) == 1 else min(found, key=_rank)
        parts += _before_main_score(main.name, main.unit), pack_double(main.value)
        if len(found) > 1:
            for score in found:
                key = names.score_of(assessment.evaluator, score.name)
                parts += _on_event.before_double(key), pack_double(score.value)
    return b"".join(parts)


def _rank(score: Measurement) -> tuple[bool, bool]:
    return score.name != "score", score.unit != "ratio"


@lru_cache(1024)
def _before_main_score(name: str, unit: str) -> bytes:
    return _on_event.all({names.SCORE_NAME: name, names.SCORE_UNIT: unit}) + _on_event.before_double(names.SCORE_VALUE)


@lru_cache(1024)
def _verdict(evaluator: str, revision: str, status: str) -> bytes:
    attributes: dict[str, AttributeValue] = {
        names.EVALUATOR: evaluator,
        names.REVISION: revision,
        names.SCORE_LABEL: status,
    }
    event = LogRecord(event_name=names.RESULT_EVENT, body=AnyValue(string_value=f"{evaluator}: {status}"))
    event.severity_number = SEVERITY_NUMBER_ERROR if status == "error" else SEVERITY_NUMBER_INFO
    if status == "error":
        attributes[names.ERROR_TYPE] = "evaluator_error"
    return event.SerializeToString() + _on_event.all(attributes)
