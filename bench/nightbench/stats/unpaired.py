"""Two stored runs. Their samples share a process, so they say little about the noise between processes."""

import functools
import math
import statistics
from collections.abc import Sequence

from nightbench.model.verdict import Finding, Outcome
from nightbench.stats.finding import from_interval, worsening

# Where nothing shows the noise between processes: this much, trusted as if measured on nine runs.
_ASSUMED_NOISE, _ASSUMED_FREEDOM = 0.05, 8
_ENOUGH_FREEDOM = 4
_MEDIAN_ERROR = 1.2533  # a median's standard error, over a mean's
MAD_TO_SD = 1.4826


def _within_t(t: float, freedom: int) -> float:
    """The probability that Student's t lies between -t and t."""
    angle = math.atan(t / math.sqrt(freedom))
    total, term = 0.0, math.cos(angle) if freedom % 2 else 1.0
    for power in range(freedom % 2, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if freedom % 2 else math.sin(angle) * total


@functools.cache
def t_quantile(error_rate: float, freedom: int) -> float:
    low, high = 0.0, 1e6
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if _within_t(middle, freedom) < 1 - error_rate else (low, middle)
    return high


def _error_within(samples: Sequence[float]) -> float:
    median = statistics.median(samples)
    deviation = statistics.median(abs(worsening(median, sample, "lower")) for sample in samples)
    return _MEDIAN_ERROR * MAD_TO_SD * deviation / math.sqrt(len(samples))


def judge_runs(
    sides: Sequence[Sequence[Sequence[float]]],
    better: str,
    history: tuple[float, int],
    error_rate: float,
    min_change: float,
) -> Finding:
    """Each side has the samples of each of its processes. `history` is the series' noise, and from how many runs."""
    medians = [[statistics.median(samples) for samples in side] for side in sides]
    centres = [statistics.median(side) for side in medians]
    change = worsening(centres[0], centres[1], better)
    if len({sample for side in sides for samples in side for sample in samples}) == 1:
        return Finding(Outcome.SAME, "exactly equal", 0.0, 0.0, 0.0)
    freedom = sum(len(side) - 1 for side in medians)
    if freedom >= _ENOUGH_FREEDOM:
        squares = (worsening(centres[side], value, better) ** 2 for side in (0, 1) for value in medians[side])
        noise, evidence = _MEDIAN_ERROR * math.sqrt(sum(squares) / freedom), "given the noise between their processes"
    elif history[1] > 2 * _ENOUGH_FREEDOM:
        # A median of changes is worth about half its number of runs.
        noise, freedom, evidence = history[0], history[1] // 2, f"given the noise of {history[1]} earlier runs"
    else:
        noise, freedom = _ASSUMED_NOISE, _ASSUMED_FREEDOM
        evidence = f"assuming {_ASSUMED_NOISE:.0%} of noise between processes"
    variance = sum(max(noise, statistics.fmean(map(_error_within, side))) ** 2 / len(side) for side in sides)
    reach = t_quantile(error_rate, min(freedom, 100)) * math.sqrt(variance)
    return from_interval(change, change - reach, change + reach, min_change, evidence)
