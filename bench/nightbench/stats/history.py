"""Judges a series' newest values against those before them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from nightbench.model.verdict import Finding, Outcome
from nightbench.stats import sudden
from nightbench.stats.drift import LOOKBACK, find_drifts, fitted_start, is_part, merged
from nightbench.stats.steps import (
    SHORTEST_LEVEL,
    Shift,
    at_their_edges,
    best_split,
    error_between,
    find_steps,
    is_jump,
    noise_around,
    smallest_step,
)

STAYED_WORSE = "it has stayed worse, and nobody has accepted that"
FEWEST_RUNS = 5
WINDOW = LOOKBACK + 20  # no judgement depends on runs further than this before the shift that it finds
_BRIEF = 5  # runs: a shorter good spell makes no baseline to return from
_CLEARLY = 4.0  # noises
_LARGEST_SHOWN = 20.0  # as a logarithm


@dataclass(frozen=True)
class Scale:
    """Turns values into costs, in which higher is worse and a difference is a relative change."""

    sign: int
    size: float | None  # with zeros or negative values there are no logarithms, so changes count against this

    @classmethod
    def of(cls, values: Sequence[float], better: str | None) -> "Scale":
        size = None if min(values) > 0 else median([abs(value) for value in values if value] or [1.0])
        return cls(-1 if better == "higher" else 1, size and max(size, 1e-100))

    def costs(self, values: Sequence[float]) -> list[float]:
        costs = [value / self.size for value in values] if self.size else list(map(math.log, values))
        return costs if self.sign > 0 else [-cost for cost in costs]

    def value(self, cost: float) -> float:
        exact = self.sign * cost * self.size if self.size else math.exp(self.sign * cost)
        return float(f"{exact:.12g}")


def costs_of(values: Sequence[float], better: str | None) -> list[float]:
    return Scale.of(values, better).costs(values)


@dataclass(frozen=True)
class Judgement:
    finding: Finding
    before: float | None
    now: float
    start: int | None = None  # the index of the first run of the shift that the finding is about
    gradual: bool = False
    unmended: Sequence[Shift] = ()  # every shift for the worse that still lasts, oldest first


def judge_history(costs: Sequence[float], last: int, min_change: float, persistent: bool, floor: int = 0) -> Judgement:
    """With `persistent`, a shift that began before the newest runs is a regression for as long as it lasts.

    The run at `floor` has been accepted as the level, so those before it only tell of the noise.
    """
    if floor and (last := min(last, len(costs) - floor - 1)) == 0:
        return Judgement(Finding(Outcome.SAME, "its new level was accepted", 0.0, 0.0, 0.0), costs[-1], costs[-1])
    if (earlier := len(costs) - last) < FEWEST_RUNS:
        finding = Finding(Outcome.INCONCLUSIVE, f"it has {earlier} of the {FEWEST_RUNS} earlier runs that it needs")
        return Judgement(finding, median(costs[:earlier]) if earlier else None, median(costs[earlier:]))
    return _Judge(costs, earlier, math.log1p(min_change), floor).judge(persistent)


def smallest_visible(costs: Sequence[float], last: int, min_change: float) -> float | None:
    """The smallest lasting slowdown that would be reported after these runs, as a share. None if they are too few."""
    if len(costs) < FEWEST_RUNS:
        return None
    if (needed := smallest_step(costs)) > (margin := math.log1p(min_change)):
        needed = min(needed, sudden.threshold(costs, last, min(len(costs), sudden.LEVEL_RUNS), margin))
    return max(min_change, math.expm1(min(needed, _LARGEST_SHOWN)))


def floor_for(costs: Sequence[float], shift: Shift, min_change: float) -> int:
    """The `floor` with which nothing is left of this shift: where the series reached the level that it has now."""
    floor = max(shift.start, len(costs) - 2) if shift.gradual else shift.start
    while unmended := judge_history(costs, 1, min_change, True, floor).unmended:
        floor = max(floor + 1, unmended[-1].start)
    return floor


class _Judge:
    def __init__(self, costs: Sequence[float], first_new: int, margin: float, floor: int) -> None:
        self.costs, self.first_new, self.margin, self.floor = costs, first_new, margin, floor
        self.history, self.new = costs[:first_new], costs[first_new:]
        self.is_flat = max(costs) - min(costs) <= margin  # as most series are, which then need no search
        self.steps = [] if self.is_flat else find_steps(costs, margin, floor)
        settled = [step.start for step in self.steps if step.start <= first_new - SHORTEST_LEVEL]
        # A level of twelve runs would still hold the slower ones from before a fall.
        ends = range(first_new - SHORTEST_LEVEL + 1, first_new + 1) if not self.is_flat else ()
        fallen = [end - SHORTEST_LEVEL for end in ends if sudden.has_been_falling(costs[:end], margin)]
        self.level_start = max([floor, first_new - sudden.LEVEL_RUNS, *settled, *fallen])
        self.level, self.now = median(costs[self.level_start : first_new]), median(self.new)
        self.noise = sudden.noise(self.history)

    def judge(self, persistent: bool) -> Judgement:
        leap = self._leap()
        unmended = [] if self.is_flat else self._unmended(leap)
        newest = unmended[-1] if unmended else None
        if newest and newest.gradual and (persistent or leap or self._is_rising()):
            return self._about(newest, Outcome.REGRESSED, "a steady drift for the worse", unmended)
        if newest and ((leap and leap.change > 0) or (len(self.new) > 3 and newest.start >= self.first_new)):
            return self._about(newest, Outcome.REGRESSED, "worse by more than its noise allows", unmended)
        if newest and persistent:
            return self._about(newest, Outcome.REGRESSED, STAYED_WORSE, unmended)
        if leap and leap.change < 0:
            return self._about(leap, Outcome.IMPROVED, "better by more than its noise allows")
        if newest:
            reason = f"it has been worse for {len(self.costs) - newest.start} runs"
            return Judgement(self._finding(Outcome.INCONCLUSIVE, reason, newest.change), newest.before, newest.after)
        falls = [step for step in self.steps if step.change < 0 and step.start > self.level_start]
        if falls and self.level - self.now > max(self.margin, self._needed()):  # until it has become the level
            return self._about(falls[-1]._replace(after=self.now), Outcome.IMPROVED, "it has stayed better")
        return Judgement(self._quiet(), self.level, self.now)

    def _quiet(self) -> Finding:
        change, newest = self.now - self.level, self.new[-1] - self.level
        if change <= self.margin < newest and newest > self._needed(1):
            reason = f"the newest run is worse, but most of the last {len(self.new)} are not"
            return self._finding(Outcome.INCONCLUSIVE, reason, change)
        if abs(change) <= self.margin:
            return self._finding(Outcome.SAME, f"within {_percent(self.margin)}", change)
        if change < 0:
            return self._finding(Outcome.SAME, "no worse than its level", change)
        reason = f"not clearly beyond the {_percent(self._needed())} that its noise allows"
        return self._finding(Outcome.INCONCLUSIVE, reason, change)

    def _needed(self, new_runs: int = 0) -> float:
        return sudden.threshold(self.history, new_runs or len(self.new), self.first_new - self.level_start, self.margin)

    def _finding(self, verdict: Outcome, reason: str, change: float) -> Finding:
        reach = 2 * error_between(self.noise, len(self.new), self.first_new - self.level_start)
        return Finding(verdict, reason, change, change - reach, change + reach)

    def _about(self, shift: Shift, verdict: Outcome, reason: str, unmended: Sequence[Shift] = ()) -> Judgement:
        finding = self._finding(verdict, reason, shift.change)
        return Judgement(finding, shift.before, shift.after, shift.start, shift.gradual, unmended)

    def _leap(self) -> Shift | None:
        """The newest runs' move away from the level, if it is more than noise."""
        change = self.now - self.level
        if abs(change) <= self.margin:
            return None
        if change > 0:
            moved = sudden.exceeds(self.new, self.level, self._needed())
        else:
            # Noise mostly slows a run down, so a good run must beat the good side of the last five.
            recent = sorted(self.costs[max(self.level_start, self.first_new - 5) : self.first_new])
            moved = sudden.exceeds([-c for c in self.new], -min(self.level, recent[len(recent) // 3]), self._needed())
        if not moved:
            return None
        start = self.level_start + best_split(self.costs[self.level_start :], self.level, self.now)
        start = min(max(start, self.level_start + 1), len(self.costs) - 1)
        return Shift(start, median(self.costs[self.level_start : start]), self.now)

    def _is_rising(self) -> bool:
        return median(self.costs[-5:]) - median(self.costs[-15:-5]) > self.margin

    def _unmended(self, leap: Shift | None) -> list[Shift]:
        """Every shift for the worse that still lasts, oldest first."""
        steps = self.steps
        drifts = find_drifts(self.costs, steps, self.margin, self.floor)
        if leap and not any(step.start > self.level_start and step.change * leap.change > 0 for step in steps):
            steps = sorted([*steps, leap])
        drifts = [drift._replace(after=max(drift.after, self.now)) for drift in drifts if self._lasting(drift, steps)]
        if leap and leap.change > 0 and not drifts and not is_jump(self.costs, leap):
            drifts = self._young_drift()
        in_spells = {step for pair in itertools.pairwise(steps) if self._is_spell(*pair) for step in pair}
        steps = [step for step in steps if step not in in_spells]
        drifts = [d for d in drifts if d.gradual or not any(abs(d.start - step.start) < _BRIEF for step in steps)]
        shifts = merged(self.costs, steps, drifts)
        worse = [shift for shift in shifts if shift.change > 0 and (shift is leap or self._is_borne_out(shift))]
        found = [lasting for shift in worse if (lasting := self._lasting(shift, steps))]
        found = sorted({shift.start: shift for shift in reversed(found)}.values())  # two may have relapsed together
        if leap and leap.change > 0 and not found and not any(self._is_spell(step, leap) for step in self.steps):
            return [leap]
        return at_their_edges(self.costs, found, self.margin, self.floor)

    def _is_borne_out(self, shift: Shift) -> bool:
        """In a long history, noise sooner or later looks like a small step. A real one also shows over more runs."""
        typical = noise_around(self.costs, shift.start)
        if shift.gradual or shift.change > _CLEARLY * typical:
            return True
        edges = [step.start for step in self.steps if abs(step.change) > _CLEARLY * typical]
        first = max([0, self.floor, shift.start - sudden.NOISE_RUNS, *(edge for edge in edges if edge < shift.start)])
        before, since = self.costs[first : shift.start], self.costs[shift.start : shift.start + sudden.NOISE_RUNS]
        return median(since) - median(before) > _CLEARLY * error_between(typical, len(before), len(since))

    def _young_drift(self) -> list[Shift]:
        """The newest runs can be worse than their level some nights before a running median shows the slope."""
        jumps = [step.start for step in self.steps if is_jump(self.costs, step)]
        first = max([self.floor, len(self.costs) - sudden.NOISE_RUNS, *jumps])
        start, gradual = fitted_start(self.costs, first, len(self.costs))
        if not gradual:
            return []
        return [Shift(start, median(self.costs[max(first, start - sudden.LEVEL_RUNS) : start]), self.now, True)]

    def _is_spell(self, down: Shift, up: Shift) -> bool:
        """Whether `up` only ends a brief good spell that began with `down`."""
        returns = abs(up.after - down.before) <= max(self.margin, min(3 * self.noise, up.change / 3))
        is_brief = down.change < 0 < up.change and 0 < up.start - down.start < _BRIEF
        return is_brief and returns and not sudden.has_been_falling(self.costs[: up.start], self.margin)

    def _lasting(self, shift: Shift, steps: list[Shift]) -> Shift | None:
        """The shift with what is left of it, unless the series has since been back at the level before it."""
        typical = noise_around(self.costs, shift.start)
        back = shift.before + max(self.margin, min(shift.change / 2, 2 * typical))
        clearly = max(self.margin, _CLEARLY * typical)
        if any(step.start > shift.start and step.after <= back for step in steps):
            return None
        if not shift.gradual:
            # A few ups and downs after a shift pass for noise, so the noise before it gets a say too.
            earlier = sudden.noise(self.costs[: shift.start]) if shift.start >= FEWEST_RUNS else typical
            as_before = min(shift.before + self.margin, shift.after - max(self.margin, 2 * _CLEARLY * earlier))
            good = max(min(back, shift.after - clearly), as_before)
            shift = shift._replace(start=self._relapse(shift.start, good, back))
        later = [step for step in steps if step.start > shift.start]
        if shift.gradual:
            later = [step for step in later if not is_part(self.costs, step, shift)]
        if not (since := self.costs[later[-1].start if later else shift.start :]):
            return None
        recent = median(since[-(_BRIEF if shift.gradual else sudden.LEVEL_RUNS) :])
        if recent <= back:
            return None
        # Later steps for the worse are shifts of their own.
        levels = [step.before for step in later if step.change > 0]
        now = median(new := since[-len(self.new) :])
        if max(new) <= back and recent - max(new) > clearly:
            return None
        left = min([*levels, now if now > back else recent])  # one lucky run of a noisy series mends nothing
        return shift._replace(after=left) if left > back else None

    def _relapse(self, start: int, good: float, back: float) -> int:
        """A shift that was clearly mended on some night stays mended: what is worse now began after that night."""
        width, count = len(self.new), len(self.costs)
        ends = (end for end in range(count, start + width, -1) if max(self.costs[end - width : end]) <= good)
        if (mended := next(ends, None)) is None:
            return start
        return next((index for index in range(mended, count) if self.costs[index] > back), count)


def _percent(change: float) -> str:
    return f"{math.expm1(min(change, _LARGEST_SHOWN)):.1%}"
