"""A confidence sequence for the centre of paired differences: valid however often it is looked at.

The two sides of a pair run in random order, so their difference is symmetric about the true change, whatever the
noise or drift. A gambler who bets that differences lie above some centre therefore cannot expect to gain if it is the
true one, and by Ville's inequality reaches 1/p times the stake with probability at most p. The interval holds the
centres against which neither direction has won that much.
"""

import math
from collections.abc import Sequence

import numpy as np

from nightbench.analysis.finding import Finding, from_interval

# The stake is spread over bets for quiet and noisy machines, bold and careful.
_SCALES = np.array([0.002, 0.01, 0.04, 0.15, 0.5])[:, None, None]
_BOLDNESS = np.array([0.98, 0.65])[None, :, None]
_FAR, _BISECTIONS = 10.0, 24


def _wealth(differences: np.ndarray, centre: float) -> float:
    gains = 1 + _BOLDNESS * np.tanh((differences - centre) / _SCALES)
    return float(gains.prod(axis=2).mean())


def _lower_bound(differences: np.ndarray, error_rate: float) -> float:
    low, high = differences.min() - _FAR, differences.max()
    if _wealth(differences, low) < 1 / error_rate:
        return -math.inf
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if _wealth(differences, middle) >= 1 / error_rate else (low, middle)
    return float(low)


def interval(differences: Sequence[float], error_rate: float) -> tuple[float, float]:
    values = np.array(differences)
    return _lower_bound(values, error_rate / 2), -_lower_bound(-values, error_rate / 2)


def estimate(differences: Sequence[float]) -> float:
    """Hodges and Lehmann's: nearly as exact as the mean, and deaf to outliers."""
    values = np.array(differences)
    return float(np.median(((values[:, None] + values) / 2)[np.triu_indices(len(values))]))


def judge_pairs(differences: Sequence[float], error_rate: float, min_change: float) -> Finding:
    low, high = interval(differences, error_rate)
    count = len(differences)
    return from_interval(estimate(differences), low, high, min_change, f"in {count} pair{'s' * (count != 1)}")
