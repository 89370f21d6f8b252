"""The detector of `check`, on seeded simulations."""

import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightbench.stats.drift import all_shifts
from nightbench.stats.history import WINDOW, costs_of, judge_history


def noisy(levels, noise, seed=0):
    chance = random.Random(seed)
    return [math.log(level) + chance.gauss(0, noise) for level in levels]


def judged(costs, last=1):
    return judge_history(costs, last, 0.02, persistent=True)


@pytest.mark.parametrize("noise", [0.05, 0.15])
@pytest.mark.parametrize(("last", "most"), [(1, 0.04), (3, 0.02)])
@pytest.mark.slow
def test_pure_noise_seldom_alerts(noise, last, most):
    verdicts = [judged(noisy([1] * 33, noise, seed), last).finding.verdict for seed in range(1000)]
    assert verdicts.count("regressed") <= most * len(verdicts)


def test_a_long_history_of_noise_is_not_taken_for_a_lasting_step():
    assert sum(judged(noisy([1] * 200, 0.1, seed), 3).finding.verdict == "regressed" for seed in range(300)) <= 6


def test_a_slowdown_beyond_min_change_is_never_the_same():
    for seed in range(300):
        result = judged(noisy([1] * (6 + seed % 30), 0.04, seed))
        assert result.finding.verdict != "same" or result.now - result.before <= math.log(1.02)


def test_the_threshold_follows_the_series_own_noise_and_spikes():
    assert judged(noisy([100] * 30 + [103], 0.001)).finding.verdict == "regressed"
    assert judged([*noisy([100] * 30, 0.03), math.log(103)]).finding.verdict == "inconclusive"
    assert judged(noisy([100, 120, 100, 100] * 8 + [119], 0.001)).finding.verdict == "inconclusive"


def test_a_step_keeps_its_start_night_after_night_and_needs_no_more_than_a_window():
    costs = noisy([100] * 150 + [112] * 150, 0.01)
    assert {judged(costs[:night]).start for night in (*range(151, 165), 200, 300)} == {150}
    assert judged(costs[150 - WINDOW :]).finding == judged(costs).finding


def test_each_of_two_steps_lasts_until_the_series_is_back_below_it():
    costs = noisy([100] * 20 + [110] * 10 + [140] * 10 + [110] * 10 + [100], 0.003)
    assert [[shift.start for shift in judged(costs[:n]).unmended] for n in (31, 40, 41, 50, 51)] == [
        [20, 30],
        [20, 30],
        [20],
        [20],
        [],
    ]
    assert [shift.start for shift in all_shifts(costs[:50], 0.02)] == [20, 30, 40]


@pytest.mark.parametrize(
    ("good_runs", "then", "verdict"), [(3, 100, "inconclusive"), (3, 85, "regressed"), (8, 100, "regressed")]
)
def test_only_the_end_of_a_brief_good_spell_is_no_regression(good_runs, then, verdict):
    assert judged(noisy([100] * 20 + [70] * good_runs + [then], 0.003)).finding.verdict == verdict


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize("last", [1, 3])
def test_a_regression_is_mended_on_the_morning_after_the_fix(noise, last):
    for slow_runs, good_runs in itertools.product(range(1, 15), range(last, 8)):
        assert not judged(noisy([10] * 8 + [15] * slow_runs + [10] * good_runs, noise), last).unmended, slow_runs


@pytest.mark.parametrize(("slow_runs", "good_runs"), [(1, 1), (2, 1), (6, 1), (6, 3), (20, 6)])
def test_a_rise_after_a_mended_night_is_a_new_shift(slow_runs, good_runs):
    earlier = [10] * 6 + [15] * slow_runs + [10] * good_runs
    for count in range(1, 16):
        result = judged(noisy([*earlier, *[16, *[14.5] * 14][:count]], 0.002))
        assert [shift.start for shift in result.unmended] == [len(earlier)], count


def test_a_partial_fix_leaves_the_rest_of_the_regression():
    for slow_runs in range(1, 8):
        result = judged(noisy([10] * 8 + [15] * slow_runs + [12], 0))
        assert (result.finding.verdict, result.start, math.exp(result.now)) == ("regressed", 8, pytest.approx(12))


@pytest.mark.parametrize("flat", [0, 30])
@pytest.mark.parametrize("plateau", [0, 120])
def test_a_drift_has_its_true_start_and_size(flat, plateau):
    levels = [1.004 ** min(50, max(0, night - flat)) for night in range(flat + 51 + plateau)]
    for seed in range(5):
        result = judged(costs := noisy(levels, 0.003, seed))
        assert (result.gradual, len(result.unmended)) == (True, 1)
        assert (result.start, math.exp(result.finding.change)) == (
            pytest.approx(flat + 1, abs=2),
            pytest.approx(1.215, abs=0.02),
        )
        assert judged(costs[: flat + 25]).start == result.start


@pytest.mark.parametrize("noise", [0.002, 0.01, 0.03])
@pytest.mark.parametrize("last", [1, 3])
def test_a_drift_of_half_a_percent_a_night_is_caught_within_30_nights(noise, last):
    chance = random.Random(4)
    for _ in range(5):
        costs = [max(0, night - 29) * math.log(1.005) + chance.gauss(0, noise) for night in range(60)]
        judged = (judge_history(costs[:night], last, 0.02, persistent=True) for night in range(31, 61))
        assert any(result.finding.verdict == "regressed" for result in judged)


@pytest.mark.parametrize(("last", "verdict"), [(11, "same"), (20, "inconclusive"), (100, "regressed")])
def test_a_large_change_in_a_short_noisy_history_is_never_the_same(last, verdict):
    costs = costs_of([10, 12, 9, 13, 10, 12, last], "lower")
    assert judge_history(costs, 1, 0.02, persistent=False).finding.verdict == verdict


def test_a_large_step_after_a_small_one_is_dated_and_is_no_drift():
    result = judge_history(costs_of([10] * 8 + [11] * 6 + [50] * 6, "lower"), 1, 0.02, persistent=True)
    assert (result.finding.verdict, result.start, result.gradual) == ("regressed", 14, False)


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=50), st.integers(1, 5), st.sampled_from(["higher", "lower"]))
def test_any_history_gets_a_verdict(values, last, better):
    result = judge_history(costs_of(values, better), min(last, len(values)), 0.02, persistent=True)
    assert (result.start is not None) == (result.finding.verdict in ("regressed", "improved"))
    assert result.start is None or 0 < result.start < len(values)


@pytest.mark.parametrize(("rate", "nights", "slowdown"), [(0.95, 10, 1.3), (0.9, 8, 1.3), (0.98, 24, 1.15)])
def test_a_slowdown_after_a_gradual_improvement_counts_from_the_improved_level(rate, nights, slowdown):
    falling = [10 * rate ** max(0, night - 29) for night in range(30 + nights)]
    for seed in range(10):
        costs = noisy([*falling, *[falling[-1] * slowdown] * 20], 0.005, seed)
        assert not judged(costs[: len(falling)]).unmended
        for count in (1, 2, 3, 5, 20):
            assert [shift.start for shift in judged(costs[: len(falling) + count]).unmended] == [len(falling)]


@pytest.mark.parametrize("seconds", [0.08, 0.083])
def test_values_with_few_digits_seldom_alert(seconds):
    series = ([math.log(round(math.exp(cost), 2)) for cost in noisy([seconds] * 33, 0.05, seed)] for seed in range(300))
    assert sum(judged(costs).finding.verdict == "regressed" for costs in series) <= 0.04 * 300


@pytest.mark.parametrize(("first", "then"), [(13, 17), (12, 17), (11, 20)])
def test_slowdowns_on_two_nights_running_keep_the_first_as_their_start(first, then):
    for seed in range(10):
        costs = noisy([10] * 30 + [first] + [then] * 30, 0.005, seed)
        assert {judged(costs[:night]).unmended[0].start for night in (31, 32, 33, 35, 40, 60)} == {30}


@pytest.mark.parametrize("noise", [0.002, 0.015])
def test_a_large_gain_is_improved_until_it_is_the_level_and_never_the_same_with_a_large_change(noise):
    chance = random.Random(1)
    costs = [chance.gauss(math.log(0.7) if night >= 30 else 0, noise) for night in range(40)]
    findings = [judge_history(costs[:end], 1, 0.02, True).finding for end in range(31, 41)]
    assert [finding.verdict for finding in findings[:3]] == ["improved"] * 3
    assert all(abs(finding.change) < 0.05 for finding in findings[3:])
