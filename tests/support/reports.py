"""Reports for tests: one that fills every field, and Hypothesis strategies for arbitrary valid ones."""

from datetime import UTC, datetime, timedelta
from typing import get_args

import msgspec
from hypothesis import strategies as st

from evalsinks import (
    Assessment,
    ConversationExcerpt,
    Diagnostic,
    Evidence,
    Finding,
    Measurement,
    Reference,
    Report,
    Sample,
    StructuredError,
    StructuredOutput,
    Timing,
    ToolOperation,
    Usage,
)
from evalsinks.report.record import Unit


def sample(scenario_id="case", trial_index=0, *, status="pass", score=0.5, evaluator="judge", revision="v1"):
    measurements = [Measurement(name="score", value=score, unit="ratio")]
    assessment = Assessment(evaluator=evaluator, revision=revision, status=status, measurements=measurements)
    return Sample(scenario_id=scenario_id, trial_index=trial_index, assessments=[assessment])


def report_of(*samples, id="run-1", **fields):
    return Report.build(id=id, suite="suite", target="target", samples=samples, **fields)


def every_evidence(text):
    """`text(name)` gives each string."""
    excerpt = ConversationExcerpt(message_index=1, role=text("role"), hash=text("hash"), redacted=text("excerpt"))
    tool = ToolOperation(tool_name=text("tool"), tool_use_id=text("use"), args_hash=text("args"), is_error=True)
    error = StructuredError(schema=text("schema"), reason="out_of_range", detail_hash=text("detail"))
    output = StructuredOutput(schema_name=text("schema_name"), schema_revision=text("schema_revision"))
    return [
        Evidence(id=text("e0"), conversation_excerpt=excerpt),
        Evidence(id=text("e1"), message_index=2),
        Evidence(id=text("e2"), timing=Timing(label=text("label"), duration=timedelta(milliseconds=3))),
        Evidence(id=text("e3"), usage=Usage(model=text("model"), input_tokens=2**64 - 1)),
        Evidence(id=text("e4"), tool_operation=tool),
        Evidence(id=text("e5"), structured_error=error),
        Evidence(id=text("e6"), structured_output=output),
        Evidence(id=text("e7"), diagnostic=Diagnostic(code=text("diagnostic"), message=text("message"))),
    ]


def full_report(text=lambda name: name):
    references = [text("e3"), Reference(message_index=0), Reference(evidence=text("e0"), message_index=1)]
    assessments = [
        Assessment(
            evaluator=text(evaluator),
            revision=text("revision"),
            status="fail",
            measurements=[Measurement(name=text(name), value=0.25, unit="ratio") for name in ("m1", "m2")],
            findings=[Finding(code=text(code), severity="high", evidence=references) for code in ("f1", "f2")],
            evidence=every_evidence(text),
        )
        for evaluator in ("first", "second")
    ]
    samples = [Sample(scenario_id=text(f"case{n}"), assessments=assessments) for n in range(3)]
    return Report.build(
        id=text("id"),
        suite=text("suite"),
        target=text("target"),
        started_at=datetime(2026, 3, 1, tzinfo=UTC),
        samples=[*samples, Sample(scenario_id=text("broken"), error=TimeoutError())],
    )


def strings_in(value):
    """Every string in a report, found without the library's help."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    if isinstance(value, tuple):
        return [text for item in value for text in strings_in(item)]
    return [value] if isinstance(value, str) else []


names = st.text(st.characters(codec="utf-8") | st.sampled_from('<>&"\\\u2028\u2029\x00\x7f'), min_size=1, max_size=12)
values = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(2**70), 2**70)
measurements = st.builds(Measurement, name=names, value=values, unit=st.sampled_from(get_args(Unit)))


@st.composite
def assessments(draw, evaluator):
    status, ending = draw(st.sampled_from(["pass", "fail", "fail", "unverified", "error"])), draw(names)
    evidence = draw(st.lists(st.sampled_from(every_evidence(lambda name: name + ending)), unique=True, max_size=3))
    references = st.lists(st.sampled_from([Reference(message_index=1), *(entry.id for entry in evidence)]), max_size=2)
    findings = st.builds(Finding, code=names, evidence=references)
    measured = st.lists(measurements, unique_by=lambda m: m.name, max_size=3 * (status in ("pass", "fail")))
    return Assessment(
        evaluator=evaluator,
        status=status,
        measurements=draw(measured),
        findings=draw(st.lists(findings, unique_by=lambda finding: finding.code, max_size=2)),
        evidence=evidence,
        duration_nanos=draw(st.integers(0, 2**63 - 1)),
    )


@st.composite
def sample_lists(draw):
    evaluators = draw(st.lists(names, unique=True, max_size=3))
    return [
        Sample(scenario_id=id, trial_index=trial, error=OSError())
        if draw(st.integers(0, 5)) == 5
        else Sample(scenario_id=id, trial_index=trial, assessments=[draw(assessments(name)) for name in evaluators])
        for id, trial in draw(st.lists(st.tuples(names, st.integers(0, 11)), unique=True, max_size=4))
    ]
