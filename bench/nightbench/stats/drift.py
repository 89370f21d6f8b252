"""Finds where a history of costs got worse with no clear jump.

A drift is dated from the runs up to the one that first showed it, so later runs do not move its start.
"""

import itertools
from collections.abc import Sequence
from operator import sub
from statistics import median

from nightbench.stats.steps import Shift, at_their_edges, find_steps, is_jump, medians_of_three, noise_around
from nightbench.stats.sudden import LEVEL_RUNS

LOOKBACK = 50  # runs
_WIDTH = 9  # runs in a running median
_MARGINS, _NOISES = 1.5, 3.4  # how far that must rise above its lowest
_LOOKAHEAD = 20  # runs that tell a slope from a step
_SHORTEST_SLOPE, _BETTER_FIT = 4, 12.0  # in runs, and in squared noises


def find_drifts(costs: Sequence[float], steps: Sequence[Shift], margin: float, floor: int = 0) -> list[Shift]:
    """Oldest first, each with the highest level that it reached. A step that `steps` lacks is among them."""
    rest = list(costs)
    for step in steps:
        if step.change > 0 and is_jump(costs, step):
            rest[step.start :] = [cost - step.change for cost in rest[step.start :]]
    if not _may_rise(rest[floor:], margin):
        return []
    levels = {end: _level(rest, end) for end in range(floor + _WIDTH, len(rest) + 1)}
    found, end = [], floor + _WIDTH + 1
    while end <= len(rest):
        low = min(range(max(floor + _WIDTH, end - LOOKBACK), end), key=levels.__getitem__)
        rise = levels[end] - levels[low]
        if rise > _MARGINS * margin and rise > _NOISES * noise_around(rest, end - 10):
            first = max(floor, low - 2 * _WIDTH, *(s.start for s in steps if s.change < 0 and s.start < low))
            start, gradual = fitted_start(rest, first, end)
            since = max(first, start - LEVEL_RUNS, *(step.start for step in steps if step.start < start - 3))
            before = median(costs[since:start])
            if gradual:
                over = next((i for i in range(end, len(rest)) if levels[i] - levels[low] < rise / 2), len(rest))
                highest = max(range(end, over + 1), key=levels.__getitem__)
                found.append(Shift(start, before, _level(costs, highest), True))
            elif not any(abs(step.start - start) <= _WIDTH for step in steps):
                found.append(Shift(start, before, median(costs[start : start + LEVEL_RUNS])))
            floor = over if gradual else start
            end = max(end, floor + _WIDTH)
        end += 1
    return found


def all_shifts(costs: Sequence[float], margin: float, floor: int = 0) -> list[Shift]:
    """Steps either way, and drifts for the worse, oldest first."""
    steps = find_steps(costs, margin, floor)
    return at_their_edges(costs, merged(costs, steps, find_drifts(costs, steps, margin, floor)), margin, floor)


def merged(costs: Sequence[float], steps: list[Shift], drifts: list[Shift]) -> list[Shift]:
    """Noise makes parts of a drift look like small steps."""
    found = list(steps)
    for drift in drifts:
        if parts := [step for step in found if drift.gradual and is_part(costs, step, drift)]:
            found = [step for step in found if step not in parts]
            if parts[0].start < drift.start and is_jump(costs, parts[0]):
                drift = drift._replace(start=parts[0].start, before=parts[0].before)
        found.append(drift)
    return sorted(found)


def is_part(costs: Sequence[float], step: Shift, drift: Shift) -> bool:
    within = drift.start - 3 <= step.start and step.before < drift.after and step.change > 0
    return within and (step.change < drift.change / 4 or not is_jump(costs, step))


def _level(costs: Sequence[float], end: int) -> float:
    return sorted(costs[end - _WIDTH : end])[_WIDTH // 2]


def _may_rise(costs: Sequence[float], margin: float) -> bool:
    """A quick look at every fourth level, which spares most series the search."""
    levels = [_level(costs, end) for end in range(len(costs), _WIDTH - 1, -4)]  # newest first
    rise = max(map(sub, itertools.accumulate(levels, max), levels), default=0)
    return rise > margin and rise > 2.5 * noise_around(costs, len(costs) - 10)


def fitted_start(costs: Sequence[float], first: int, end: int) -> tuple[int, bool]:
    """Where the rise between `first` and `end` began, by least squares, and whether it is a slope or a step."""
    fit = _Ramps(costs[first : end + _LOOKAHEAD])
    starts = range(1, end - first)
    of_step, step_start = max((fit.explained(start, 1), start) for start in starts)
    slopes = ((start, length) for start in starts for length in range(fit.count - start, _SHORTEST_SLOPE - 1, -3))
    of_slope = max(itertools.starmap(fit.explained, slopes), default=0)
    if of_slope - of_step <= _BETTER_FIT * noise_around(costs, end - 10) ** 2:
        return first + step_start, False
    fit = _Ramps(costs[first:end])
    return first + max(starts, key=lambda start: fit.explained(start, fit.count - start)), True


class _Ramps:
    """Fits a level, a straight rise and another level to the runs, whose single spikes are smoothed away."""

    def __init__(self, costs: Sequence[float]) -> None:
        runs = [costs[0], *medians_of_three(costs), costs[-1]]
        self.count, mean = len(runs), sum(runs) / len(runs)
        tails = itertools.accumulate(cost - mean for cost in reversed(runs))
        self._hinges = [*reversed(list(itertools.accumulate(tails))), 0.0]

    def explained(self, start: int, length: int) -> float:
        """The sum of squares that a rise over `length` runs accounts for."""
        flat = self.count - start - length
        total = length * (length + 1) / 2 + flat * length
        squares = length * (length + 1) * (2 * length + 1) / 6 + flat * length**2
        return max(0.0, self._hinges[start] - self._hinges[start + length]) ** 2 / (squares - total**2 / self.count)
