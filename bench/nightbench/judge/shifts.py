"""The verdict on one metric: its newest values against the default branch's earlier ones."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from nightbench.history.accepted import Accepted, entries_for
from nightbench.judge.baseline import OF_THE_BUILD, with_unusual_flags
from nightbench.judge.checked import Checked
from nightbench.model.dates import moment
from nightbench.model.series import CaseHistory, Point, RunInfo
from nightbench.model.verdict import Doubt, Outcome, Verdict, differing_packages
from nightbench.stats.drift import all_shifts
from nightbench.stats.history import FEWEST_RUNS, Scale, floor_for, judge_history
from nightbench.stats.steps import Shift


@dataclass(frozen=True)
class Line:
    """One case on one branch."""

    history: CaseHistory
    name: str | None  # none for the default branch
    points: list[Point]  # its own, oldest first
    baseline: list[Point]  # for another branch: the default branch's
    accepted: Accepted | None

    @property
    def suffix(self) -> str:
        return f" @ {self.name}" if self.name else ""

    def verdict(
        self, metric: str | None, word: Outcome = Outcome.INCONCLUSIVE, reason: str = "", **figures: Any
    ) -> Verdict:
        history = self.history
        return Verdict(
            history.series(metric) + self.suffix,
            history.suite,
            history.name,
            metric,
            word,
            reason,
            where=" @ ".join(filter(None, (str(history.setting), self.name))),
            **figures,
        )

    def accepted_at(self, metric: str | None, kinds: tuple[str, ...], suffix: str, what: str | None = None) -> float:
        """The time of the newest run that an acceptance of these kinds concerns."""
        entries = entries_for(self.accepted or {}, self.history, metric, suffix)
        fitting = (e for e in entries if e["kind"] in kinds and (what is None or e.get("what", what) == what))
        return max((moment(entry["run"]).timestamp() for entry in fitting), default=-math.inf)


class LabelledShift(NamedTuple):
    before: RunInfo
    first: RunInfo
    base: float
    head: float
    gradual: bool
    worse: bool


def shifts_of(history: CaseHistory, metric: str, min_change: float) -> list[LabelledShift]:
    """Every shift on the default branch, oldest first: also those that were mended or accepted."""
    measured = [point for point in history.points if point.run.line is None and metric in point.values]
    points, about = [point for point in with_unusual_flags(measured) if not point.flags], history.metrics[metric]
    if len(points) <= FEWEST_RUNS:
        return []
    scale = Scale.of(values := [point.values[metric] for point in points], about.better)
    return [
        LabelledShift(
            points[s.start - 1].run,
            points[s.start].run,
            scale.value(s.before),
            scale.value(s.after),
            s.gradual,
            s.change > 0,
        )
        for s in all_shifts(scale.costs(values), math.log1p(about.min_change or min_change))
    ]


class MetricJudge:
    def __init__(self, line: Line, last: int, min_change: float) -> None:
        self._line, self._last, self._min_change = line, last, min_change
        good = [point for point in (*line.baseline, *line.points) if point.status == "ok"]
        self._points = with_unusual_flags(good)
        self._has_flags = any(point.flags for point in self._points)
        self._of_the_build = {name: text for name, text in line.points[-1].flags.items() if name in OF_THE_BUILD}

    def check(self, metric: str) -> Checked:
        """Flagged runs speak only where no clean run is new, and they neither begin nor end a regression."""
        points, last, floor = self._chosen(metric)
        earlier, new = points[:-last], points[-last:]
        if self._has_flags:
            earlier = [point for point in earlier if not point.flags]
        if clean := [point for point in new if not point.flags]:
            checked = self._judge(metric, earlier + clean, len(clean), floor)
        elif earlier and (lasting := self._judge(metric, earlier, 1, floor)).verdict.verdict is Outcome.REGRESSED:
            checked = lasting
        else:
            checked = _held_back(self._judge(metric, earlier + new, len(new), floor))
        if self._of_the_build:
            verdict = dataclasses.replace(checked.verdict, flags={**checked.verdict.flags, **self._of_the_build})
            checked = dataclasses.replace(checked, verdict=verdict)
        if len(earlier) < FEWEST_RUNS and checked.verdict.ratio is None:
            reason = "; ".join([checked.verdict.reason, *self._why_so_few(metric, len(earlier) + last)])
            checked = dataclasses.replace(checked, verdict=dataclasses.replace(checked.verdict, reason=reason))
        return checked

    def _chosen(self, metric: str) -> tuple[list[Point], int, float]:
        """The points, how many of them are new, and the time since which the level has been accepted."""
        line, points = self._line, [point for point in self._points if metric in point.values]
        floor = line.accepted_at(metric, ("shift", "drift"), "")
        if line.name is None:
            return points, min(self._last, len(points)), floor
        own = [point for point in points if point.run.line]
        new = own[-self._last :]
        if (since := line.accepted_at(metric, ("shift", "drift"), line.suffix)) > floor:
            kept = [point for point in points if (point.run.line is None) == (point.run.time < since)]
            return sorted({p.run: p for p in (*kept, *new)}.values(), key=lambda p: p.run.time), len(new), since
        return [*(point for point in points if point.run.line is None), *new], len(new), floor

    def _why_so_few(self, metric: str, counted: int) -> list[str]:
        history = self._line.history
        others = sum(metric in point.values for point in history.points) - counted
        reasons = [
            history.restarts.get(metric),
            history.setting.apart and f"it is a series of its own for {history.setting.apart}",
            others > 0 and f"flagged, dirty or of another branch: {others} more",
        ]
        return [reason for reason in reasons if isinstance(reason, str) and reason]

    def _judge(self, metric: str, points: list[Point], last: int, since: float) -> Checked:
        line, about = self._line, self._line.history.metrics[metric]
        scale = Scale.of(values := [point.values[metric] for point in points], about.better)
        floor = sum(point.run.time < since for point in points) if since > points[0].run.time else 0
        persistent = line.accepted is not None and line.name is None
        min_change = about.min_change or self._min_change
        result = judge_history(
            costs := scale.costs(values), last, min_change, persistent, floor * (floor < len(points))
        )
        verdict = line.verdict(
            metric,
            unit=about.unit,
            better=about.better,
            base=None if result.before is None else scale.value(result.before),
            head=scale.value(result.now),
            flags=points[-1].flags,
        ).found(result.finding)
        if scale.size:
            verdict = dataclasses.replace(
                verdict, ratio=verdict.ratio and _ratio(verdict.base, verdict.head), interval=None
            )
        if result.start is None:
            return Checked(verdict, line.history, points[-1].run)
        if not result.unmended:
            return self._shift(verdict, points, result.start)
        *older, newest = (
            dataclasses.replace(
                self._shift(
                    verdict if shift is result.unmended[-1] else _older(verdict, scale, shift), points, shift.start
                ),
                acceptance=_acceptance(points[floor_for(costs, shift, min_change)].run, shift),
                gradual=shift.gradual,
            )
            for shift in result.unmended
        )
        return dataclasses.replace(newest, older=tuple(older))

    def _shift(self, verdict: Verdict, points: list[Point], start: int) -> Checked:
        before, first = points[start - 1].run, points[start].run
        verdict = dataclasses.replace(
            verdict, since=first.id, packages=differing_packages(before.packages, first.packages)
        )
        return Checked(verdict, self._line.history, points[-1].run, before, first=first)


def _acceptance(run: RunInfo, shift: Shift) -> dict[str, str]:
    return {"kind": "drift" if shift.gradual else "shift", "run": run.started, "what": "regressed"}


def _ratio(base: float | None, head: float | None) -> float | None:
    return head / base if base and head and min(base, head) > 0 and head / base < math.inf else None


def _older(newest: Verdict, scale: Scale, shift: Shift) -> Verdict:
    base, head = scale.value(shift.before), scale.value(shift.after)
    reason = "it is not mended, and a later shift came on top of it"
    return dataclasses.replace(newest, base=base, head=head, ratio=_ratio(base, head), interval=None, reason=reason)


def _held_back(checked: Checked) -> Checked:
    verdict = checked.verdict
    if verdict.verdict not in (Outcome.REGRESSED, Outcome.IMPROVED):
        return checked
    looks = "worse" if verdict.verdict is Outcome.REGRESSED else "better"
    reason = f"it looks {looks}, but the run was flagged ({', '.join(verdict.flags)})"
    return dataclasses.replace(checked, verdict=verdict.held_back(reason, Doubt.FLAGGED), acceptance=None)
