"""The verdict on one metric: its newest values against the default branch's earlier ones."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median
from typing import NamedTuple

from nightbench.judge.baseline import OF_THE_BUILD, with_unusual_flags
from nightbench.model import units
from nightbench.model.incident import Acceptance, Change, Kind
from nightbench.model.run import Metric, Status
from nightbench.model.series import CaseHistory, Point, RunInfo, RunRef
from nightbench.model.verdict import Doubt, Outcome, Verdict, differing_packages
from nightbench.stats.drift import all_shifts
from nightbench.stats.exact import exact_shifts, judge_exact_history
from nightbench.stats.history import FEWEST_RUNS, WINDOW, Scale, costs_of, floor_for, judge_history, smallest_visible
from nightbench.stats.steps import SHORTEST_LEVEL, Shift
from nightbench.stats.sudden import noise

_NOISES = 2  # within so many of a level, a value is at that level


@dataclass
class Line:
    """One case on one branch."""

    history: CaseHistory
    branch: str | None  # none for the default branch
    points: list[Point]  # its own, oldest first
    baseline: list[Point] = field(default_factory=list)  # for another branch: the default branch's earlier ones
    acceptances: Sequence[Acceptance] | None = ()  # of the case on any branch. None for a table, which cannot hold any

    @cached_property
    def measured(self) -> list[Point]:
        """The points that have numbers, with only the flags that cast doubt on them."""
        return with_unusual_flags([point for point in (*self.baseline, *self.points) if point.status is Status.OK])

    def verdict(self, metric: str | None, outcome: Outcome = Outcome.INCONCLUSIVE, reason: str = "") -> Verdict:
        key, suffix = self.history.key, f" @ {self.branch}" if self.branch else ""
        where = self.history.where + suffix if key.suite else ""
        return Verdict(self.history.series(metric) + suffix, key.suite, key.case, metric, outcome, reason, where=where)

    def change(self, kind: Kind, verdict: Verdict, good: RunInfo | None, first: RunInfo, newest: RunRef) -> Change:
        packages = differing_packages(good.packages, first.packages) if good and first.built else {}
        return Change(
            series=self.history.key.for_metric(verdict.metric),
            branch=self.branch,
            apart=self.history.apart,
            kind=kind,
            verdict=dataclasses.replace(verdict, since=first.id, packages=packages),
            last_good=good,
            first_bad=first,
            newest=newest,
        )

    def accepted(self, kind: Kind, metric: str | None, branch: str | None) -> list[Acceptance]:
        fitting = (a for a in self.acceptances or () if (a.kind, a.series.metric, a.branch) == (kind, metric, branch))
        return [acceptance for acceptance in fitting if kind is not Kind.WORSE or self._holds(acceptance)]

    def _holds(self, acceptance: Acceptance) -> bool:
        """An acceptance is of a level. Where its runs are excluded, it holds only if the next ones have that level."""
        metric = acceptance.series.metric or ""
        points = [point for point in self.measured if metric in point.values and point.run.line == acceptance.branch]
        later = [point for point in points if point.run.time >= acceptance.since][:SHORTEST_LEVEL]
        if not later or later[0] is points[0] or later[0].run.time <= acceptance.until:
            return True
        level = self.in_own_unit(metric, acceptance.level, acceptance.unit)
        return abs(median(point.values[metric] for point in later) - level) <= abs(level) * self.tolerance(metric, 0.02)

    def in_own_unit(self, metric: str, value: float | None, unit: str) -> float:
        """NaN where it does not convert, so that every comparison with it fails."""
        scale = units.factor(unit, self.history.metrics[metric].unit)
        return value * scale if value is not None and scale else math.nan

    def tolerance(self, metric: str, min_change: float) -> float:
        """How far a value may lie from a level and still be at it, as a share of that level."""
        values = [point.values[metric] for point in self.measured if metric in point.values and not point.flags]
        return max(min_change, _NOISES * noise(Scale.of(values, None).costs(values))) if values else min_change


class LabelledShift(NamedTuple):
    before: RunRef
    first: RunRef
    base: float
    head: float
    gradual: bool


def _scale(values: Sequence[float], about: Metric) -> Scale:
    scale = Scale.of(values, about.better)
    return dataclasses.replace(scale, size=1.0) if about.is_exact else scale


def shifts_of(line: Line, metric: str, min_change: float, told: Sequence[tuple[Verdict, bool]]) -> list[LabelledShift]:
    """Every shift of a line, oldest first: also those that were mended or accepted. Each has its own two levels.

    `told` are today's verdicts, each with whether it is gradual. One of them may be too young to be found as a step.
    """
    about, points = line.history.metrics[metric], [p for p in line.measured if metric in p.values and not p.flags]
    values, least = [point.values[metric] for point in points], about.min_change or min_change
    if len(points) <= (1 if about.is_exact else FEWEST_RUNS):
        return []
    scale = _scale(values, about)
    costs = scale.costs(values)
    found = exact_shifts(costs, least) if about.is_exact else all_shifts(costs, math.log1p(least))
    shifts, places = {shift.start: shift for shift in found}, {point.run.id: at for at, point in enumerate(points)}
    for verdict, gradual in told:
        if (start := places.get(verdict.since or "")) and verdict.base is not None and verdict.head is not None:
            own = shifts.get(start)
            if gradual and (drifts := [shift.start for shift in shifts.values() if shift.gradual]):
                own = shifts.pop(min(drifts, key=lambda other: abs(other - start)))  # two fits of one drift
            before, now = scale.costs([verdict.base, verdict.head])
            reached = own.after if own else median(costs[start : start + SHORTEST_LEVEL])
            # A verdict tells what is left of a shift today. Where that is still the shift's size, the two agree.
            gap = reached - now if gradual else abs(reached - now)
            after = reached if gap > line.tolerance(metric, least) else now
            shifts[start] = Shift(start, before, after, gradual)
    return [
        LabelledShift(points[at - 1].run, points[at].run, scale.value(s.before), scale.value(s.after), s.gradual)
        for at, s in sorted(shifts.items())
    ]


@dataclass
class MetricJudge:
    line: Line
    metric: str
    last: int
    min_change: float

    def judge(self) -> tuple[Verdict, list[Change]]:
        """The verdict, and every shift for the worse that still lasts, oldest first.

        Flagged runs speak only where no clean run is new, and they neither begin nor end a regression.
        """
        points, last, since = self._chosen()
        earlier, new = [point for point in points[:-last] if not point.flags], points[-last:]
        if clean := [point for point in new if not point.flags]:
            verdict, changes = self._judge(earlier + clean, len(clean), since)
        elif earlier and (lasting := self._judge(earlier, 1, since))[1]:
            verdict, changes = lasting
        else:
            verdict, changes = _doubted(self._judge(earlier + new, len(new), since)[0]), []
        if len(earlier) < FEWEST_RUNS and verdict.ratio is None:
            verdict = verdict.noting(*self._why_so_few(len(earlier) + last))
        about, values = (
            self.line.history.metrics[self.metric],
            [point.values[self.metric] for point in earlier[-WINDOW:]],
        )
        min_change = about.min_change or self.min_change
        visible = smallest_visible(costs_of(values, about.better), last, min_change) if values else None
        visible = min_change if about.is_exact else visible
        sight = functools.partial(dataclasses.replace, visible=visible, blind=visible is None or visible > min_change)
        for change in changes:
            change.verdict = sight(change.verdict)
        return sight(verdict), changes

    def _chosen(self) -> tuple[list[Point], int, float]:
        """The points, how many of them are new, and the time since which the level has been accepted."""
        line, points = self.line, [point for point in self.line.measured if self.metric in point.values]
        since = self._accepted_since(None)
        if line.branch is None:
            return points, min(self.last, len(points)), since
        new = [point for point in points if point.run.line][-self.last :]
        if (own := self._accepted_since(line.branch)) > since:
            kept = [point for point in points if (point.run.line is None) == (point.run.time < own)]
            return sorted({p.run: p for p in (*kept, *new)}.values(), key=lambda p: p.run.time), len(new), own
        return [*(point for point in points if point.run.line is None), *new], len(new), since

    def _accepted_since(self, branch: str | None) -> float:
        return max((found.since for found in self.line.accepted(Kind.WORSE, self.metric, branch)), default=-math.inf)

    def _why_so_few(self, counted: int) -> list[str]:
        history, reasons = self.line.history, []
        if restart := history.restarts.get(self.metric):
            reasons.append(restart)
        if history.apart:
            reasons.append(f"it is a series of its own for {history.apart}")
        if (others := sum(self.metric in point.values for point in history.points) - counted) > 0:
            reasons.append(f"flagged, dirty or of another branch: {others} more")
        return reasons

    def _judge(self, points: list[Point], last: int, since: float) -> tuple[Verdict, list[Change]]:
        line, about = self.line, self.line.history.metrics[self.metric]
        min_change, runs = about.min_change or self.min_change, [point.run for point in points]
        scale = _scale(values := [point.values[self.metric] for point in points], about)
        floor = sum(run.time < since for run in runs) if runs[0].time < since <= runs[-1].time else 0
        persistent = line.acceptances is not None and line.branch is None
        judge = judge_exact_history if about.is_exact else judge_history
        result = judge(costs := scale.costs(values), last, min_change, persistent, floor)
        of_the_build = {name: text for name, text in line.points[-1].flags.items() if name in OF_THE_BUILD}
        verdict = dataclasses.replace(
            line.verdict(self.metric),
            unit=about.unit,
            better=about.better,
            base=None if result.before is None else scale.value(result.before),
            head=scale.value(result.now),
            flags=points[-1].flags | of_the_build,
            exact=about.is_exact,
        ).found(result.finding)
        if scale.size:
            verdict = dataclasses.replace(verdict, ratio=verdict.ratio and plain_ratio(verdict), interval=None)
        if result.start is not None and not result.unmended:  # it has improved
            verdict = line.change(Kind.WORSE, verdict, runs[result.start - 1], runs[result.start], runs[-1]).verdict
        changes: list[Change] = []
        for shift in reversed(result.unmended):
            own, newest, end = verdict, runs[-1], len(runs)
            if changes:
                own = dataclasses.replace(verdict, base=scale.value(shift.before), head=scale.value(shift.after))
                reason = "it is not mended, and a later shift came on top of it"
                own = dataclasses.replace(own, ratio=plain_ratio(own), interval=None, reason=reason)
                newest = runs[(end := max(shift.start + 1, result.unmended[-len(changes)].start)) - 1]
            change = line.change(Kind.WORSE, own, runs[shift.start - 1], runs[shift.start], newest)
            change.gradual, change.min_change = shift.gradual, min_change
            settled = shift.start if about.is_exact else floor_for(costs[:end], shift, min_change)
            change.settled = runs[settled].time  # a later one is not accepted with it
            changes.insert(0, change)
        return changes[-1].verdict if changes else verdict, changes


def plain_ratio(verdict: Verdict) -> float | None:
    base, head = verdict.base, verdict.head
    return head / base if base and head and min(base, head) > 0 and head / base < math.inf else None


def _doubted(verdict: Verdict) -> Verdict:
    if not (looks := {Outcome.REGRESSED: "worse", Outcome.IMPROVED: "better"}.get(verdict.verdict)):
        return verdict
    return verdict.held_back(f"it looks {looks}, but the run was flagged ({', '.join(verdict.flags)})", Doubt.FLAGGED)
