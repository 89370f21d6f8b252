"""Whether a series' newest runs left its level. Costs are logarithms, oldest first, turned so that higher is worse."""

import math
from collections.abc import Sequence
from itertools import combinations
from operator import sub
from statistics import median

NOISE_RUNS, LEVEL_RUNS = 30, 12
# For 1, 2, and 3 or more new runs. They must always lie this many noises above the level.
_NOISES = (2.3, 1.7, 1.1)
# Real noise has long tails, so they must also top this many noises and this earlier spike, by rank.
_TAIL_NOISES, _SPIKE_RANK = (6.0, 2.0, 0.0), (1, 1, 2)
# Rare spikes must not blind a series for a month, so they raise the threshold only this far. Frequent ones have no cap.
_TAIL_CAP, _FREQUENT = 0.065, 6
_FEWEST_FLICKERS, _MOST_OUT_OF_ORDER = 2, 5
_SHARE_OF_MARGIN = 0.75  # for the best of the new runs; their median must pass the whole margin


def noise(costs: Sequence[float], runs: int = NOISE_RUNS) -> float:
    """The median change from one run to the next: about one standard deviation, and blind to shifts."""
    recent = costs[-runs:]
    return (median(map(abs, map(sub, recent[1:], recent))) or _rounding(recent)) if len(recent) > 1 else 0.0


def _rounding(costs: Sequence[float]) -> float:
    """Values with few digits mostly tie. Their noise shows in single runs that are one digit off."""
    flickers = [abs(b - a) for a, b, c in zip(costs, costs[1:], costs[2:], strict=False) if a == c != b]
    return min(flickers) if len(flickers) >= _FEWEST_FLICKERS else 0.0


def has_been_falling(costs: Sequence[float], margin: float) -> bool:
    """Whether the last nine runs got better nearly one by one. Noise does that three times in a thousand."""
    if len(runs := costs[-9:]) < 9 or (first := median(runs[:3])) - median(runs[3:6]) <= margin:
        return False
    return first - median(runs[6:]) > 2 * margin and sum(a < b for a, b in combinations(runs, 2)) <= _MOST_OUT_OF_ORDER


def doubt(runs: int) -> float:
    """The factor by which to raise a noise that few runs may understate."""
    return 1 + 10 / runs**1.5 if runs < NOISE_RUNS else 1.0


def _spikes(costs: Sequence[float], width: int) -> list[float]:
    """How far each stretch of `width` runs stood above both its neighbours, the highest first."""
    heights = (min(costs[i : i + width]) - max(costs[i - 1], costs[i + width]) for i in range(1, len(costs) - width))
    return [*sorted(heights, reverse=True), *[0.0] * _FREQUENT]


def threshold(history: Sequence[float], new_runs: int, level_runs: int, margin: float) -> float:
    """How far the new runs must lie from the level to count as a change."""
    kind, typical = min(new_runs, 3) - 1, noise(history)
    spikes = _spikes(history[-NOISE_RUNS:], kind + 1)
    tail = min(_TAIL_CAP, max(_TAIL_NOISES[kind] * typical, spikes[_SPIKE_RANK[kind] - 1]))
    unsure = doubt(len(history)) * math.sqrt(1 + 2 * (1 / level_runs - 1 / LEVEL_RUNS))
    return max(_SHARE_OF_MARGIN * margin, _NOISES[kind] * typical * unsure, tail, spikes[_FREQUENT - 1])


def exceeds(new: Sequence[float], level: float, needed: float) -> bool:
    """Up to three runs must all agree. Of more, 70% must."""
    agreeing = max(min(len(new), 3), math.ceil(len(new) * 0.7))
    return sorted(new)[-agreeing] - level > needed
