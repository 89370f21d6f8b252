"""A confidence sequence for the centre of paired differences: valid however often it is looked at.

The two sides of a pair run in random order, so their difference is symmetric about the true change, whatever the
noise or drift. A gambler who bets that differences lie above some centre therefore cannot expect to gain if it is the
true one, and by Ville's inequality reaches 1/p times the stake with probability at most p. The interval holds the
centres against which neither direction has won that much.
"""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from nightbench.model.verdict import Finding, Outcome
from nightbench.stats.finding import from_interval
from nightbench.stats.unpaired import MAD_TO_SD, t_quantile

# The stake is spread over bets for quiet and noisy machines, bold and careful.
_SCALES = np.array([0.002, 0.01, 0.04, 0.15, 0.5])[:, None, None]
_BOLDNESS = np.array([0.98, 0.65])[None, :, None]
_FAR, _BISECTIONS = 10.0, 24
# From so many pairs on, a slowdown is large if every pair shows at least this much.
_LARGE = {3: math.log(1.5), 5: math.log(1.2)}
_LAST_LOOK = 10
_EXTRA_ERROR = 0.25  # what the rule for large slowdowns may add, as a share of the error rate
_MOST_FORESEEN = 500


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


def standard_error(differences: Sequence[float]) -> float:
    """Of the differences' centre, from the spread of the middle values."""
    values = np.array(differences)
    return float(MAD_TO_SD * np.median(abs(values - np.median(values))) / math.sqrt(len(values)))


def large_slowdown(differences: Sequence[float], error_rate: float) -> tuple[float, float] | None:
    """The interval of a slowdown that every pair shows, and that is large beside their scatter too.

    Symmetry alone can prove nothing in so few pairs. This is Student's test, which is exact for normal noise.
    """
    least = min((size for count, size in _LARGE.items() if len(differences) >= count), default=math.inf)
    if min(differences) < least:
        return None
    first = differences[:_LAST_LOOK]
    one_sided = _EXTRA_ERROR * error_rate / (_LAST_LOOK - min(_LARGE) + 1)
    reach = t_quantile(2 * one_sided, len(first) - 1) * statistics.stdev(first) / math.sqrt(len(first))
    mean = statistics.fmean(first)
    return (mean - reach, mean + reach) if mean > reach else None


def judge_pairs(differences: Sequence[float], error_rate: float, min_change: float) -> Finding:
    count, change = len(differences), estimate(differences)
    evidence = "in 1 pair" if count == 1 else f"in {count} pairs"
    finding = from_interval(change, *interval(differences, error_rate), min_change, evidence)
    is_open = finding.verdict is Outcome.INCONCLUSIVE and min(differences) >= math.log1p(min_change)
    if is_open and (bounds := large_slowdown(differences, error_rate)):
        low, high = min(bounds[0], change), max(bounds[1], change)
        return Finding(Outcome.REGRESSED, f"much worse {evidence}", change, low, high)
    return finding


def pairs_to_settle(differences: Sequence[float], error_rate: float, min_change: float) -> int | None:
    """How many more pairs would give a verdict, if they were like these. None if hundreds would not."""
    change, more = estimate(differences), 1
    while more <= _MOST_FORESEEN:
        foreseen = np.resize(differences, len(differences) + more).tolist()
        if from_interval(change, *interval(foreseen, error_rate), min_change, "").verdict is not Outcome.INCONCLUSIVE:
            return more
        more += 1 + more // 5
    return None
