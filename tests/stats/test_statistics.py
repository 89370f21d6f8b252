"""Seeded simulations: the stated error rate holds under early stopping, heavy tails and drift."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nightbench.stats import comparison
from nightbench.stats.comparison import ERROR_RATE, error_shares, judge_runs, t_quantile

NOISES = {
    "normal": lambda chance, step: chance.gauss(0, 0.04),
    "heavy tails": lambda chance, step: 0.01 * chance.paretovariate(1.1),
    "two modes": lambda chance, step: chance.choice([0, 0, 0.3]) + chance.gauss(0, 0.002),
    "drift": lambda chance, step: 0.03 * step + chance.gauss(0, 0.01),
}


def look_after_every_pair(chance, noise, change, error_rate, most=40):
    differences = []
    for pair in range(most):
        first, second = noise(chance, 2 * pair), noise(chance, 2 * pair + 1)
        differences.append(change + chance.choice([first - second, second - first]))
        if pair >= 5 and (finding := comparison.judge_pairs(differences, error_rate, 0.02)).verdict != "inconclusive":
            break
    return finding


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.slow
def test_identical_sides_are_called_different_within_the_error_rate(noise):
    chance = random.Random(noise)
    verdicts = [look_after_every_pair(chance, NOISES[noise], 0, ERROR_RATE).verdict for _ in range(100)]
    # A true rate of 2% gives more than 5 in 100 once in 65 seeds.
    assert verdicts.count("regressed") + verdicts.count("improved") <= 5


@pytest.mark.parametrize("noise", NOISES)
def test_ten_percent_is_found_and_lies_in_the_interval(noise):
    chance = random.Random(noise)
    findings = [look_after_every_pair(chance, NOISES[noise], 0.1, ERROR_RATE, most=100) for _ in range(40)]
    assert sum(finding.verdict == "regressed" for finding in findings) >= (20 if noise == "two modes" else 38)
    assert sum(finding.low <= 0.1 <= finding.high for finding in findings) >= 38


@pytest.mark.slow
def test_the_error_rate_holds_across_many_cases():
    chance, [share] = random.Random(0), error_shares(cases=10, metrics=1)
    suites = [
        [look_after_every_pair(chance, NOISES["normal"], 0, share, most=15) for _ in range(10)] for _ in range(40)
    ]
    assert sum(any(f.verdict in ("regressed", "improved") for f in suite) for suite in suites) <= 2
    assert 7 * sum(error_shares(cases=7, metrics=5)) == pytest.approx(ERROR_RATE)


def test_a_quiet_machine_is_called_same_and_a_tiny_change_is_no_regression():
    finding = look_after_every_pair(random.Random(1), lambda chance, _: chance.gauss(0, 0.001), 0.01, ERROR_RATE)
    assert (finding.verdict, finding.change) == ("same", pytest.approx(0.01, abs=0.002))


@given(st.lists(st.floats(-2, 2), min_size=1, max_size=30), st.floats(-1, 1))
def test_the_interval_moves_and_mirrors_with_the_data(differences, offset):
    low, high = comparison.interval(differences, 0.05)
    assert comparison.interval([offset - value for value in differences], 0.05) == pytest.approx(
        (offset - high, offset - low), abs=1e-4
    )


def test_stored_runs_allow_for_the_noise_between_processes():
    chance = random.Random(3)

    def process(level):
        centre = level * math.exp(chance.gauss(0, 0.05))
        return [[centre * chance.gauss(1, 0.001) for _ in range(50)]]

    def verdicts(level):
        return [judge_runs([process(1), process(level)], "lower", (0, 0), 0.05, 0.02).verdict for _ in range(200)]

    assert verdicts(1).count("inconclusive") >= 190
    assert verdicts(1.5).count("regressed") >= 195
    assert [t_quantile(0.05, n) for n in (1, 2, 5, 30)] == pytest.approx([12.706, 4.303, 2.571, 2.042], abs=1e-3)
