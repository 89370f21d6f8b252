"""Judges a series' newest values against those before them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nightbench.analysis import shifts
from nightbench.analysis.finding import Finding

_LARGEST_SHOWN, _LARGEST_SAME = 20.0, 0.1  # as logarithms


@dataclass(frozen=True)
class Judgement:
    finding: Finding
    start: int | None = None  # the index of the shift's first run
    gradual: bool = False


def costs_of(values: Sequence[float], better: str | None) -> list[float]:
    sign = -1 if better == "higher" else 1
    if min(values) > 0:
        return [sign * math.log(value) for value in values]
    # With zeros or negative values there are no logarithms, so changes count on the series' own scale.
    scale = max(map(abs, values)) or 1.0
    return [sign * value / scale for value in values]


def rebased(costs: list[float], start: int) -> list[float]:
    """Moves the runs before an accepted shift to the new level. They still tell of the noise."""
    if not 0 < start < len(costs):
        return costs
    offset = statistics.median(costs[start : start + 10]) - statistics.median(costs[max(0, start - 5) : start])
    return [cost + offset for cost in costs[:start]] + costs[start:]


def judge_history(costs: Sequence[float], last: int, min_change: float, persistent: bool) -> Judgement:
    """With `persistent`, a shift that began before the newest runs is a regression for as long as it lasts."""
    history, new, margin = costs[:-last], costs[-last:], math.log1p(min_change)
    if len(history) < shifts.FEWEST_RUNS:
        return Judgement(
            Finding("inconclusive", f"it has {len(history)} of the {shifts.FEWEST_RUNS} earlier runs that it needs")
        )
    before, now = statistics.median(history[-5:]), statistics.median(new)
    reach = 2 * shifts.noise(history) * math.sqrt(1 / last + 1 / 5)

    def judged(verdict: str, reason: str, change: float, start: int | None = None, gradual: bool = False) -> Judgement:
        return Judgement(Finding(verdict, reason, change, change - reach, change + reach), start, gradual)

    allowed = f"{math.expm1(min(shifts.threshold(history, last, margin), _LARGEST_SHOWN)):.1%}"
    direction = shifts.sudden_change(history, new, margin)

    def step(verdict: str, word: str) -> Judgement:
        start = shifts.start_of_change(costs, last, base := shifts.recent_level(history), now - base)
        reason = f"{word} by more than the {allowed} that its noise allows"
        return judged(verdict, reason, now - _level_before(costs, start), start)

    if direction > 0:
        return step("regressed", "worse")
    if gradual := shifts.drift(costs, margin):
        return judged("regressed", "a steady drift for the worse", gradual.change, gradual.start, gradual=True)
    lasting = _lasting_regression(costs, last, margin)
    if lasting and persistent:
        return judged("regressed", "a shift that nobody has accepted", lasting.change, lasting.start)
    if direction < 0:
        return step("improved", "better")
    since = lasting and len(costs) - lasting.start
    earlier = (
        f"; it has been {math.expm1(min(lasting.change, _LARGEST_SHOWN)):.1%} worse for {since} runs" if lasting else ""
    )
    if abs(now - before) <= max(margin, min(reach, _LARGEST_SAME)):
        return judged("same", f"within {min_change:.1%} or its usual noise{earlier}", now - before)
    # Too little to raise an alarm can still be too much to call the same.
    return judged("inconclusive", f"not clearly beyond the {allowed} that its noise allows{earlier}", now - before)


def _level_before(costs: Sequence[float], start: int) -> float:
    return statistics.median(costs[max(0, start - 5) : start])


def _lasting_regression(costs: Sequence[float], last: int, margin: float) -> shifts.Shift | None:
    offset = max(0, len(costs) - shifts.WINDOW)
    now = statistics.median(costs[-last:]), statistics.median(costs[-max(last, 3) :])
    found = shifts.lasting_shifts(costs[offset:], margin)
    for earlier, shift in reversed(list(zip([None, *found], found, strict=False))):
        before = _level_before(costs, offset + shift.start)
        # The end of a brief good spell is no regression.
        ends_a_spell = (
            earlier and shift.start - earlier.start < 5 and abs(shift.change + earlier.change) < shift.change / 2
        )
        if shift.change > 0 and not ends_a_spell and min(now) - before > max(margin, shift.change / 2):
            return shifts.Shift(offset + shift.start, now[0] - before)
    return None
