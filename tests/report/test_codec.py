import base64
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from evalsinks import Report, ReportError, UnknownVersionError, decode, encode
from evalsinks.report.codec import MAX_BYTES, decode_samples, encode_samples
from evalsinks.report.errors import TooLargeError
from tests.support.reports import full_report, report_of, sample, sample_lists

CANARY = "canary7f3a"


def vectors(name):
    lines = (Path(__file__).parent / "vectors" / name).read_bytes().split(b"\n")[:-1]
    return [pytest.param(vector, id=vector["name"]) for vector in map(json.loads, lines)]


def refusal(data):
    with pytest.raises(ReportError) as caught:
        decode(data)
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    return caught.value


def places(value, path=()):
    yield path
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield from places(child, (*path, key))


def changed(document, path, change):
    copy = json.loads(document)
    parent = copy
    for key in path[:-1]:
        parent = parent[key]
    change(parent, path[-1])
    return json.dumps(copy).encode()


FULL = encode(full_report())
SMALL = encode(report_of(full_report().samples[1]))
PLACES = list(places(json.loads(SMALL)))[1:]


@pytest.mark.parametrize("vector", vectors("valid.jsonl"))
def test_a_valid_vector_gives_its_canonical_bytes(vector):
    canonical = vector["canonical"].encode()
    assert encode(decode(vector["input"].encode())) == canonical
    assert encode(decode(canonical)) == canonical
    assert encode(replace(decode(canonical))) == canonical  # A copy is checked again, as a hand-made report is.


@pytest.mark.parametrize("vector", vectors("invalid.jsonl"))
def test_an_invalid_vector_is_refused(vector):
    error = refusal(base64.b64decode(vector["input_base64"]))
    assert isinstance(error, UnknownVersionError) == vector["unknown_version"]


@given(sample_lists())
def test_a_round_trip_is_a_fixed_point(samples):
    report = report_of(*samples)
    assert decode(encode(report)) == report
    assert encode(decode(encode(report))) == encode(report)


@given(sample_lists(), st.randoms(use_true_random=False))
def test_input_order_never_changes_the_bytes(samples, random):
    def shuffled(items):
        return tuple(random.sample(items, len(items)))

    def mixed(a):
        return replace(
            a, measurements=shuffled(a.measurements), findings=shuffled(a.findings), evidence=shuffled(a.evidence)
        )

    others = shuffled([replace(s, assessments=shuffled([mixed(a) for a in s.assessments])) for s in samples])
    assert encode(report_of(*others)) == encode(report_of(*samples))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)
spliced = st.builds(
    lambda at, cut, new: SMALL[:at] + new + SMALL[at + cut :],
    st.integers(0, len(SMALL)),
    st.integers(0, 9),
    st.binary(max_size=4),
)
swapped = st.builds(
    lambda path, new: changed(SMALL, path, lambda parent, key: parent.__setitem__(key, new)),
    st.sampled_from(PLACES),
    json_values,
)


@settings(max_examples=600)
@given(st.binary() | spliced | swapped)
def test_any_bytes_give_a_report_or_a_report_error(data):
    try:
        report = decode(data)
    except ReportError:
        return
    assert decode(encode(report)) == report


def test_no_error_quotes_content():
    spoof = f"{CANARY}` - at `$.{CANARY}"
    changes = [
        lambda parent, key: parent.__setitem__(key, spoof * 60),
        lambda parent, key: parent.__setitem__(key, {spoof: spoof}),
    ]
    errors = []
    for path in PLACES:
        for change in changes:
            try:
                decode(changed(SMALL, path, change))
            except ReportError as error:
                errors.append(f"{error} {error!r} {error.args} {error.__cause__} {error.__context__}")
    assert CANARY not in "".join(errors)
    assert len(errors) >= 2 * len(PLACES) - 4  # Only Role and ToolUseID take text of any length.


def test_an_error_names_the_rule_and_the_place_as_given():
    document = json.loads(encode(report_of(*(sample(f"case-{n:02}") for n in range(20)))))
    document["report"]["samples"].reverse()
    document["report"]["samples"][12]["assessments"][0]["status"] = "passed"
    error = refusal(json.dumps(document).encode())
    assert error.path == "samples[12].assessments[0].status"
    assert str(error) == f"{error.path}: must be one of error, fail, pass, skipped, unverified"


def test_a_null_or_missing_field_reads_as_empty():
    document = json.loads(encode(report_of(sample(score=0))))
    first = document["report"]["samples"][0]
    first.update(trial_index=None, target_error=None)
    first["assessments"][0].update(findings=None, duration_nanos=None)
    del first["assessments"][0]["measurements"][0]["value"], document["report"]["started_at"]
    assert decode(json.dumps(document).encode()) == report_of(sample(score=0))


@pytest.mark.parametrize("value", [b'"value":null,', b""])
def test_outside_report_v1_a_measurement_without_a_value_is_refused(value):
    [line] = encode_samples(report_of(sample(score=7)).samples)
    with pytest.raises(ReportError) as caught:
        decode_samples([line.replace(b'"value":7,', value)])
    assert str(caught.value) == "samples[0].assessments[0].measurements[0].value: must be a finite number"


@pytest.mark.parametrize(
    "data",
    [
        FULL.replace(b'"suite"', b'"Suite"', 1),
        FULL[:-1] + b',"extra":1}',
        FULL + b"]",
        FULL.replace(b"2026-03-01T00", b"2026-03-01T24"),
        FULL.replace(b"2026-03-01T00", b"2026-03-01 00"),
    ],
    ids=["letter case", "envelope key", "stray bracket", "hour 24", "space for T"],
)
def test_near_misses_are_refused(data):
    refusal(data)


def test_a_document_past_the_limit_is_refused_unread():
    assert isinstance(refusal(b" " * (MAX_BYTES + 1)), TooLargeError)
    assert decode(FULL.ljust(MAX_BYTES)) == full_report()


@pytest.mark.parametrize("start", [b"", b'{"version":"report/v1","report":{"samples":'])
def test_absurd_nesting_is_refused(start):
    assert "nested too deeply" in str(refusal(start + b"[" * 5_000_000))


def test_encode_refuses_what_is_not_a_report():
    with pytest.raises(TypeError):
        encode({"id": "x"})
    assert isinstance(decode(bytearray(FULL)), Report)


def test_text_that_looks_like_negative_zero_is_read_the_quick_way(monkeypatch):
    data = encode(report_of(sample("won 2-0, then tier-0 case")))
    monkeypatch.delattr("evalsinks.report.parsing._load")
    assert encode(decode(data)) == data


def test_a_status_counted_twice_is_refused():
    data = encode(report_of(sample())).replace(
        b'"assessments":[{"status"', b'"assessments":[{"status":"pass","count":9},{"status"'
    )
    assert refusal(data).path == "summary.assessments[1]"
