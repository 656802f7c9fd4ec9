from pathlib import Path

import pytest

from evalsinks import encode
from tests.analytics.helpers import numbers, run_of
from tests.analytics.test_statistics import FIRST_DRUG, SECOND_DRUG
from tests.cli.conftest import cli  # noqa: F401

# ruff: noqa: F811


def saved(baseline, candidate):
    for name, outcomes in (("a.json", baseline), ("b.json", candidate)):
        Path(name).write_bytes(encode(run_of({f"case-{index}": [each] for index, each in enumerate(outcomes)})))
    return "a.json", "b.json"


def test_compare_shows_the_paired_difference(cli):
    sides = saved(SECOND_DRUG, FIRST_DRUG)
    rate, score = cli("compare", *sides, "--json").json["paired"]
    assert (score["value"], score["low"], score["high"]) == pytest.approx((-1.58, -2.459886, -0.700114), abs=1e-6)
    assert (rate["score"], rate["value"], rate["n"]) == (None, pytest.approx(-0.3), 10)
    assert "-2.46 to -0.7001" in cli("compare", *sides).out


@pytest.mark.parametrize(
    ("scenarios", "broken", "reasons"), [(40, 1, []), (40, 10, ["significant"]), (1, 1, ["too_few"])]
)
def test_the_gate_tells_a_real_drop_from_noise(cli, scenarios, broken, reasons):
    sides = saved(["pass"] * scenarios, ["fail"] * broken + ["pass"] * (scenarios - broken))
    result = cli("compare", *sides, "--fail-on", "significant", "--json")
    assert (result.status, [each["code"] for each in result.json["gate"]["reasons"]]) == (bool(reasons), reasons)


@pytest.mark.parametrize("candidate", [[0, 0, 0, 0, 1], [1] * 5, [0.5, 0.25, 1, 1, 1]])
def test_the_comparison_report_gives_a_score_the_interval_that_compare_does(cli, candidate):
    sides = saved([1] * 5, candidate)
    _, score = cli("compare", *sides, "--json").json["paired"]
    [shown] = numbers("comparison", *sides)[1]["scores"]
    assert (shown["low"], shown["high"]) == pytest.approx((score["low"], score["high"]))
