"""Statistics, checked against scipy and statsmodels."""

import random
from statistics import mean, variance

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

from benchmarks.power import simulate_alarm_rates
from engine.statistics import (
    PairedCounts,
    compute_pass_rate_interval,
    compute_score_interval,
    compute_t_value,
)
from tests.support.runs import build_live_suite, build_recorded_suite


@given(st.integers(0, 500), st.integers(0, 500), st.sampled_from([0.8, 0.95, 0.99]))
@example(1, 0, 0.95)
@example(50, 0, 0.95)
@example(0, 50, 0.95)
def test_pass_rate_interval_matches_wilson(passed, failed, confidence):
    actual = compute_pass_rate_interval(passed, 0, passed + failed, confidence)

    if passed + failed:
        expected = proportion_confint(passed, passed + failed, 1 - confidence, "wilson")
        assert actual == pytest.approx(expected, abs=1e-12)
    else:
        assert actual is None


def test_undecided_cases_widen_both_interval_ends():
    assert compute_pass_rate_interval(5, 3, 10) == (
        compute_pass_rate_interval(5, 0, 10)[0],
        compute_pass_rate_interval(8, 0, 10)[1],
    )
    assert compute_pass_rate_interval(0, 3, 3) is None


@pytest.mark.parametrize("freedom", [*range(1, 40), 100, 10**6])
def test_t_value_matches_scipy(freedom):
    assert compute_t_value(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), abs=1e-6)


def test_score_interval_matches_student_t():
    rng = random.Random(0)
    scores = [rng.uniform(20, 80) for _ in range(12)]

    expected = stats.ttest_1samp(scores, 0).confidence_interval()

    assert compute_score_interval(mean(scores), variance(scores), 12) == pytest.approx(
        expected, abs=1e-5
    )


def test_one_score_has_no_interval_and_equal_scores_have_nonzero_width():
    assert compute_score_interval(80, 0, 1) is None
    assert compute_score_interval(100, 0, 10) == pytest.approx(
        (100 * compute_pass_rate_interval(10, 0, 10)[0], 100)
    )


@given(st.integers(0, 300), st.integers(0, 300))
@example(0, 0)
@example(1, 0)
@example(107, 79)
def test_p_value_matches_mcnemar(regressed, improved):
    counts = PairedCounts(regressed + improved + 1, regressed, improved)

    expected = mcnemar([[1, regressed], [improved, 0]], exact=True).pvalue

    assert counts.p_value == pytest.approx(expected, rel=1e-9)
    assert counts.interval[0] < counts.difference < counts.interval[1]


def test_zero_pairs_have_no_statistics():
    counts = PairedCounts(0, 0, 0)

    assert (counts.difference, counts.interval, counts.p_value, counts.is_worse) == (
        None,
        None,
        None,
        False,
    )


def test_the_paired_interval_covers_the_true_difference():
    rng, covered = random.Random(1), 0
    for _ in range(2000):
        draws = rng.choices("ri-", [0.08, 0.03, 0.89], k=60)
        low, high = PairedCounts(60, draws.count("r"), draws.count("i")).interval
        covered += low <= -0.05 <= high

    assert covered >= 0.95 * 2000


@pytest.mark.parametrize("samples", [1, 3])
def test_equally_good_noisy_targets_rarely_raise_an_alarm(samples):
    alarms, _ = simulate_alarm_rates(cases=200, drop=0, samples=samples, trials=400)

    assert 0 < alarms <= 0.05


def test_run_intervals_count_cases_not_samples(run_suite, mock_provider):
    inputs = ["yes"] * 7 + ["no"] * 3
    once = run_suite(build_recorded_suite(*inputs))

    repeated = run_suite(build_live_suite(mock_provider.url, *inputs, sampling={"samples": 5}))

    scores = stats.ttest_1samp([100] * 7 + [0] * 3, 0).confidence_interval()
    for summary in (once.summary, repeated.summary):
        assert summary["pass_rate_interval"] == pytest.approx(
            proportion_confint(7, 10, method="wilson")
        )
        assert summary["score_interval"] == pytest.approx((scores.low, 100), abs=1e-5)
