import json
from pathlib import Path

import msgspec
import pytest

from evalsinks import Redactor, ReportError, compare, decode
from tests.destinations.reading.helpers import report, sample
from tests.support import reports

VECTORS = [json.loads(line) for line in (Path(__file__).parent / "vectors/compare.jsonl").read_text().splitlines()]
ADDRESS = "ticket from ann@corp-mail.com"


def trials(*scores):
    return report(*(sample("a", score=score, trial=trial) for trial, score in enumerate(scores)))


@pytest.mark.parametrize("vector", VECTORS, ids=range(len(VECTORS)))
def test_the_classes_and_distributions_are_the_references(vector):
    sides = [decode(json.dumps(vector[side]).encode()) for side in ("baseline", "candidate")]
    cases = [case.as_json() for case in compare(*sides).cases]
    assert msgspec.json.decode(msgspec.json.encode(cases)) == vector["cases"]


@pytest.mark.parametrize(
    ("scores", "mean"),
    [([0.1] * 10, 0.9999999999999999 / 10), ([2**53, 1, 1], 2.0**53 / 3), ([1e308, 1e308], 1e308)],
)
def test_a_mean_is_added_left_to_right_in_doubles_and_stays_finite(scores, mean):
    [case] = compare(trials(*scores), trials(1)).cases
    assert case.measurements[0].baseline.mean == mean


def test_a_scenario_with_only_target_errors_has_no_cases():
    comparison = compare(report(sample("a"), sample("b", "timeout")), report(sample("a", "timeout"), sample("b")))
    assert [(case.scenario_id, case.kind) for case in comparison.cases] == [("a", "removed"), ("b", "added")]
    assert repr(comparison) == "<Comparison 1 added, 1 removed>"


def test_totals_cover_only_the_cases_on_both_sides_and_weigh_each_case_once():
    baseline = report(sample("a", score=1), sample("a", score=0, trial=1), sample("b", score=1), sample("c", score=9))
    candidate = report(sample("a", "fail", 0), sample("b", score=0.5), sample("d", score=9))
    [total] = compare(baseline, candidate).totals
    assert (total.cases, total.baseline.pass_rate, total.candidate.pass_rate) == (2, 1, 0.5)
    assert total.scores == [("score", 2, 0.75, 0.25, 0)]


def test_a_report_in_memory_matches_its_stored_self():
    plain = report(sample(ADDRESS), id="not/a file name")
    stored = decode(Redactor().seal(report(sample(ADDRESS))).body)
    [case] = compare(stored, plain).cases
    assert (case.kind, "ann@" in case.scenario_id) == ("unchanged", False)


def test_ids_masked_under_different_keys_are_refused():
    first, second = (decode(Redactor(key=key * 32).seal(report(sample(ADDRESS))).body) for key in "ab")
    for candidate in (second, report(sample(ADDRESS))):
        with pytest.raises(ReportError, match="EVALSINKS_REDACTION_KEY"):
            compare(first, candidate)
    assert compare(first, first).counts["unchanged"] == 1
    assert compare(first, report(sample(ADDRESS)), redactor=Redactor(key="a" * 32)).counts["unchanged"] == 1


def test_only_reports_are_compared():
    with pytest.raises(TypeError, match="expected a Report"):
        compare("a.json", "b.json")


@pytest.mark.parametrize(("scores", "interval"), [((0, 1), (-0.658, 0.658)), ((0.25, 7), (None, None))])
def test_scores_that_did_not_move_claim_no_certainty(scores, interval):
    side = reports.report_of(*(reports.sample(f"case-{score}", score=score) for score in scores))
    [change] = [each.change for each in compare(side, side).paired if each.score]
    assert (change.value, change.low, change.high) == pytest.approx((0, *interval), abs=0.001)
