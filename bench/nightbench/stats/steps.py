"""Finds the steps in a history of costs.

Every night of a history gets this test, so it is far stricter than the one for the newest runs.
"""

import math
from collections.abc import Iterator, Sequence
from operator import sub
from statistics import median
from typing import NamedTuple

from nightbench.stats.sudden import LEVEL_RUNS, doubt, has_been_falling, noise

SHORTEST_LEVEL = 3
_SIZES = (SHORTEST_LEVEL, 8, 20)  # a large step shows in three runs, and a small one only in many
_ERRORS = 4.5  # standard errors between two levels
_PLAIN = 4.0  # noises


class Shift(NamedTuple):
    start: int  # the index of its first run
    before: float
    after: float
    gradual: bool = False

    @property
    def change(self) -> float:
        return self.after - self.before


def noise_around(costs: Sequence[float], index: int) -> float:
    near = costs[max(0, index - 50) : index + 10]
    return noise(near, len(near)) * doubt(len(near))


def error_between(typical: float, runs: int, other_runs: int) -> float:
    """The standard error of the difference between two medians."""
    return 1.3 * typical * math.sqrt(1 / runs + 1 / other_runs)


def smallest_step(costs: Sequence[float]) -> float:
    """The smallest step that would be found after these runs, once it has lasted for eight more."""
    return _ERRORS * error_between(noise_around(costs, len(costs)), _SIZES[1], min(len(costs), _SIZES[-1]))


def medians_of_three(costs: Sequence[float]) -> list[float]:
    return [  # three times as fast as sorting, and most of the detector's time is spent here
        (b if b < c else c if a < c else a) if a < b else (a if a < c else c if b < c else b)
        for a, b, c in zip(costs, costs[1:], costs[2:], strict=False)
    ]


def find_steps(costs: Sequence[float], margin: float, floor: int = 0) -> list[Shift]:
    """Oldest first. Runs before `floor` only tell of the noise."""
    found: list[Shift] = []
    for index, typical in _suspects(costs, margin, max(floor + 1, SHORTEST_LEVEL)):
        if found and index < found[-1].start + SHORTEST_LEVEL:
            continue
        since = found[-1].start if found else floor
        if costs[index] - costs[index - 1] > margin and has_been_falling(costs[max(0, index - 9) : index], margin):
            since, typical = max(since, index - SHORTEST_LEVEL), min(typical, _noise_of_slope(costs[index - 9 : index]))
        if step := _step_near(costs, since, index, margin, typical):
            if found and not _stands_alone(costs, found[-1], step.start, typical):
                found.pop()
                begin = max(found[-1].start if found else floor, step.start - LEVEL_RUNS)
                step = step._replace(before=median(costs[begin : step.start]))
            found.append(step)
    return found


def _noise_of_slope(costs: Sequence[float]) -> float:
    changes: list[float] = list(map(sub, costs[1:], costs))
    return median(abs(change - median(changes)) for change in changes) * doubt(len(costs))


def _stands_alone(costs: Sequence[float], step: Shift, end: int, typical: float) -> bool:
    """A step may have been found only with the help of the runs after the next one."""
    own = costs[step.start : min(end, step.start + _SIZES[-1])]
    return bool(own) and abs(median(own) - step.before) > (_ERRORS - 1) * error_between(typical, len(own), LEVEL_RUNS)


def _suspects(costs: Sequence[float], margin: float, first: int) -> Iterator[tuple[int, float]]:
    """Where the next three runs differ from the last three, with the noise there. It spares most runs the real test."""
    middles = medians_of_three(costs)
    typical, measured_at = 0.0, -math.inf
    for index, change in enumerate(map(abs, map(sub, middles[first:], middles[first - 3 :])), first):
        if change > margin:
            if index - measured_at > 10:
                typical, measured_at = noise_around(costs, index), index
            if change > 1.5 * typical:
                yield index, typical


def _step_near(costs: Sequence[float], floor: int, index: int, margin: float, typical: float) -> Shift | None:
    for size in _SIZES:
        first = max(floor, index - max(size, LEVEL_RUNS))
        before, after = costs[first:index], costs[index : index + size]
        old, new = median(before), median(after)
        if abs(new - old) <= max(margin, _ERRORS * error_between(typical, len(before), len(after))):
            continue
        start = first + best_split(costs[first : index + size], old, new)
        end = min(len(costs), start + size)
        if start <= floor or end - start < SHORTEST_LEVEL:
            continue
        step = Shift(start, median(costs[max(floor, start - LEVEL_RUNS) : start]), median(costs[start:end]))
        holds = end - start > SHORTEST_LEVEL or all((cost - old) / (new - old) > 0.5 for cost in costs[start:end])
        if holds and abs(step.change) > margin and (is_jump(costs, step) or _is_between_levels(costs, floor, step)):
            return step
    return None


def best_split(costs: Sequence[float], old: float, new: float) -> int:
    """The index that puts most runs on the side whose level they are nearer to."""
    total, least, split = 0.0, 0.0, 0
    for index, cost in enumerate(costs, 1):
        total += abs(cost - old) - abs(cost - new)
        if total < least:
            least, split = total, index
    return split


def is_jump(costs: Sequence[float], step: Shift) -> bool:
    """Whether most of the change came from one run to the next, and stands well clear of the noise."""
    jump = (costs[step.start] - costs[step.start - 1]) * math.copysign(1, step.change)
    across = abs(median(costs[step.start : step.start + 3]) - median(costs[max(0, step.start - 3) : step.start]))
    return jump > 0.6 * abs(step.change) and min(jump, across) > 4.5 * noise_around(costs, step.start)


def at_their_edges(costs: Sequence[float], shifts: Sequence[Shift], margin: float, floor: int) -> list[Shift]:
    """A fit may miss the start by a run or two. Where one run plainly left the old level for good, that is it.

    If the fitted start is plainly worse again, these are two shifts.
    """
    found: list[Shift] = []
    for shift, end in zip(shifts, [*(later.start for later in shifts[1:]), len(costs)], strict=False):
        typical = noise_around(costs, shift.start)
        level, plainly = shift.before + max(margin, 3 * typical), 2 * max(margin, _PLAIN * typical)
        near = range(max(shift.start - 2, (found[-1].start if found else floor) + 1), min(shift.start + 3, end))
        worse = shift.before + plainly
        edges = (i for i in near if costs[i - 1] <= level and min(costs[i : i + SHORTEST_LEVEL]) > worse)
        start = next(edges, shift.start) if shift.change > 0 else shift.start
        between = max(costs[start : shift.start], default=math.inf)
        if not shift.gradual and min(costs[shift.start], shift.after) > between + plainly:
            found += [Shift(start, shift.before, between), shift._replace(before=between)]
        else:
            found.append(shift._replace(start=start))
    return found


def _is_between_levels(costs: Sequence[float], floor: int, step: Shift) -> bool:
    """Whether two levels describe the runs around it better than a slope does."""
    before = costs[max(floor, step.start - LEVEL_RUNS) : step.start]
    after = costs[step.start : step.start + LEVEL_RUNS]
    old, new, runs = median(before), median(after), [*before, *after]
    slope, middle = 2 * (new - old) / len(runs), (len(before) - 1) / 2
    off_the_line = sum(abs(cost - old - slope * (index - middle)) for index, cost in enumerate(runs))
    return sum(abs(cost - old) for cost in before) + sum(abs(cost - new) for cost in after) <= off_the_line
