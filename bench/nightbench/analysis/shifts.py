"""Finds changes in a history of costs: logarithms, oldest first, turned so that higher is worse.

Noise on a benchmark machine mostly slows a run down, so levels are taken from the good side of their runs.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

FEWEST_RUNS = 5
WINDOW = 90
_RECENT, _NOISE_RUNS = 5, 30
# Levels wander between days by more than runs differ within one, so a noisy series needs at least this.
_WANDER, _WANDER_IN_NOISES = 0.042, 8.0
# How many noises the best of 1, 2, and 3 or more new runs must lie above the level.
_NOISES = (4.5, 2.2, 1.1)
_DRIFT_BLOCKS = (6, 8, 10, 15, 30)
_DRIFT_STEP, _DRIFT_STEP_NOISES = 0.025, 2.5


@dataclass(frozen=True)
class Shift:
    start: int  # the index of its first run
    change: float
    gradual: bool = False


def quantile(values: Sequence[float], share: float) -> float:
    ordered = sorted(values)
    index, part = divmod(share * (len(ordered) - 1), 1)
    return ordered[int(index)] + part * (ordered[min(int(index) + 1, len(ordered) - 1)] - ordered[int(index)])


def level(costs: Sequence[float]) -> float:
    return quantile(costs, 0.3)


def noise(costs: Sequence[float]) -> float:
    """The median change from one run to the next: about one standard deviation, and blind to shifts."""
    changes = [abs(after - before) for before, after in itertools.pairwise(costs[-_NOISE_RUNS:])]
    return statistics.median(changes) if changes else 0.0


def threshold(history: Sequence[float], new_runs: int, margin: float) -> float:
    typical = noise(history)
    # Few runs may understate the noise.
    doubt = 1 + 10 / len(history) ** 1.5 if len(history) < _NOISE_RUNS else 1
    needed = max(margin, min(_WANDER, _WANDER_IN_NOISES * typical), _NOISES[min(new_runs, 3) - 1] * typical * doubt)
    if new_runs < 3:
        # One or two runs must also exceed the spikes that came and went before.
        recent = history[-_NOISE_RUNS:]
        spikes = (
            min(recent[i : i + new_runs]) - max(recent[i - 1], recent[i + new_runs])
            for i in range(1, len(recent) - new_runs)
        )
        needed = max(needed, *sorted(spikes)[-2:-1], 0.0)
    return needed


def recent_level(history: Sequence[float]) -> float:
    return level(history[-_RECENT:])


def sudden_change(history: Sequence[float], new: Sequence[float], margin: float) -> int:
    """1 if the new runs are worse than the history allows, -1 if better, else 0. Of many, 70% must agree."""
    needed, base = threshold(history, len(new), margin), recent_level(history)
    ordered, agreeing = sorted(new), max(min(len(new), 3), math.ceil(len(new) * 0.7))
    if ordered[-agreeing] - base > needed:
        return 1
    return -1 if min(base, level(history[-_NOISE_RUNS:])) - ordered[agreeing - 1] > needed else 0


def drift(costs: Sequence[float], margin: float) -> Shift | None:
    """Three blocks of runs, each worse than the one before by a like amount. One step raises only one."""
    for size in (size for size in _DRIFT_BLOCKS if 3 * size <= len(costs)):
        window = costs[-3 * size :]
        first, second, third = (sorted(window[start : start + size])[size // 3] for start in (0, size, 2 * size))
        needed = max(margin, _DRIFT_STEP, _DRIFT_STEP_NOISES * noise(window) / math.sqrt(size))
        smaller, larger = sorted((second - first, third - second))
        if smaller > max(needed, larger / 4) and statistics.median(window[-3:]) > second + needed:
            return Shift(len(costs) - 3 * size + size // 2, third - first, gradual=True)
    return None


def start_of_change(costs: Sequence[float], new_runs: int, before: float, change: float) -> int:
    """The first of the closing runs that are nearer to the new level than to the old."""
    moved = [(cost - before) / change > 0.5 for cost in costs]
    start = next((index for index in range(len(costs) - new_runs, len(costs)) if moved[index]), len(costs) - 1)
    while start > 1 and moved[start - 1]:
        start -= 1
    return start


def lasting_shifts(costs: Sequence[float], margin: float) -> list[Shift]:
    """Steps between levels of several runs each, oldest first."""
    found: list[Shift] = []
    index = _RECENT
    while index < len(costs) - 1:
        change = _step_at(costs, found[-1].start if found else 0, index, margin)
        found += [Shift(index, change)] if change else []
        index += 3 if change else 1
    return found


def _step_at(costs: Sequence[float], level_start: int, index: int, margin: float) -> float | None:
    """Every night of a history gets this test, so it is stricter than the one for the newest runs."""
    history, after = costs[max(level_start, index - 2 * _RECENT) : index], costs[index : index + 2 * _RECENT]
    before = statistics.median(history[-_RECENT:])
    least = max(min(after[:3]) - before, before - max(after[:3]))
    if least <= margin:
        return None
    change = statistics.median(after) - statistics.median(history)
    around = noise(costs[max(0, index - _NOISE_RUNS // 2) : index + _NOISE_RUNS // 2])
    needed = max(margin, min(_WANDER, _WANDER_IN_NOISES * around), (3 if len(after) >= _RECENT else 4) * around)
    return change if min(abs(change), least) > needed and change * (after[0] - before) > 0 else None
