import random

import pytest
from scipy import stats

from evalsinks.report.statistics import mean, pass_all_k, pass_at_k, rate, rate_change, t_quantile, wilson

# tau-bench, gpt-4o, airline: how many of 4 trials each of the 50 tasks passed.
TAU_PASSES = [0] * 14 + [1] * 12 + [2] * 10 + [3] * 4 + [4] * 10
# Student's sleep data.
FIRST_DRUG = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0, 2]
SECOND_DRUG = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]


def test_pass_all_k_gives_the_published_tau_bench_figures():
    figures = [mean([pass_all_k(passes, 4, k) for passes in TAU_PASSES]).value for k in (1, 2, 3, 4)]
    assert figures == pytest.approx([0.420, 0.273, 0.220, 0.200], abs=5e-4)


def test_trials_are_averaged_before_the_standard_error():
    assert rate([passes / 4 for passes in TAU_PASSES]).standard_error == pytest.approx(0.052216, abs=1e-6)


def test_pass_at_k():
    assert pass_at_k(1, 4, 2) == 0.5
    assert pass_at_k(0, 4, 4) == 0
    assert pass_at_k(1, 2, 3) is pass_all_k(1, 2, 3) is None


def test_clustered_standard_error():
    estimate = mean(range(20), [index % 4 for index in range(20)])
    assert estimate.standard_error == pytest.approx(0.645497, abs=1e-6)
    assert estimate.high == pytest.approx(9.5 + stats.t.ppf(0.975, 3) * 0.645497)


def test_paired_differences():
    estimate = mean([first - second for first, second in zip(FIRST_DRUG, SECOND_DRUG, strict=True)])
    assert estimate[:3] == pytest.approx((-1.58, -2.459886, -0.700114), abs=1e-6)


def test_a_few_cases_that_move_alike_prove_nothing():
    assert rate_change([-1] * 2).high > 0 > rate_change([-1] * 20).high
    assert rate_change([0] * 20)[1:3] == pytest.approx((-0.1611, 0.1611), abs=5e-5)


@pytest.mark.parametrize(("passes", "n", "interval"), [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))])
def test_wilson(passes, n, interval):
    assert wilson(passes, n)[1:3] == pytest.approx(interval, abs=5e-5)
    assert rate([1] * passes + [0] * (n - passes)) == wilson(passes, n)


def test_too_little_data_is_not_zero():
    assert mean([]) == rate([]) == (None, None, None, None, 0)
    assert mean([3]) == (3, None, None, None, 1)
    assert mean([1, 2], ["one", "one"]).low is None


def test_a_rate_that_does_not_vary_is_still_uncertain():
    assert rate([1] * 20, [index % 4 for index in range(20)]).low == wilson(4, 4).low
    assert rate([0.5] * 10)[1:3] == wilson(5, 10)[1:3]


def test_one_flaky_trial_does_not_make_a_rate_more_certain():
    assert rate([1] * 19 + [0.8]).low < rate([1] * 20).low
    assert rate([0] * 19 + [0.2]).high > rate([0] * 20).high
    assert rate_change([0] * 19 + [-0.2]).low < rate_change([0] * 20).low
    assert rate_change([-1, -0.9]).high > rate_change([-1, -1]).high > 0


def test_clusters_of_one_give_wilsons_limit():
    assert rate([1] * 19 + [0], range(20)).low == pytest.approx(wilson(19, 20).low)


@pytest.mark.parametrize("scenarios", [6, 10, 20])
@pytest.mark.parametrize(
    ("estimate", "values", "weights"),
    [(rate, [0, 0.8, 1], [0.1, 0.1, 0.8]), (rate_change, [-0.2, 0, 1], [0.5, 0.4, 0.1])],
)
def test_intervals_hold_the_truth_when_a_few_scenarios_are_extreme(estimate, values, weights, scenarios):
    draw, truth = random.Random(0), sum(value * weight for value, weight in zip(values, weights, strict=True))
    found = [estimate(draw.choices(values, weights, k=scenarios)) for _ in range(500)]
    assert sum(each.low <= truth <= each.high for each in found) >= 0.95 * len(found)


def test_t_quantile_agrees_with_scipy():
    freedoms = [*range(1, 60), 199, 200, 201, 1000, 10**6]
    assert [t_quantile(freedom) for freedom in freedoms] == pytest.approx(stats.t.ppf(0.975, freedoms), rel=1e-8)
