"""Whether an incident that people were told of is over.

That `check` no longer reports it proves nothing: this runner may lack the bad run, or flags may hide the incident.
"""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

from nightbench.history.accepted import entries_for
from nightbench.judge.baseline import with_unusual_flags
from nightbench.judge.checked import Checked
from nightbench.judge.incidents import kind_of
from nightbench.judge.night import Checker
from nightbench.judge.shifts import Line
from nightbench.judge.silence import RETIRED
from nightbench.model import units
from nightbench.model.run import Status
from nightbench.model.series import CaseHistory, Point


class Wrong(NamedTuple):
    """What was wrong with one series when people were told. A note holds it as a list."""

    case: str
    metric: str | None
    branch: str | None
    kind: str  # as of an incident
    first: str  # the first bad run
    since: float  # its time
    acceptances: int  # that the series had by then
    unit: str
    base: float | None
    head: float | None
    min_change: float


class Endings:
    def __init__(self, checker: Checker, excluded: set[str]) -> None:
        self._checker, self._excluded = checker, excluded

    def describe(self, change: Checked) -> Wrong:
        verdict, first = change.verdict, change.first or change.newest
        line = Line(change.history, change.newest.line, [], [], self._checker.accepted)
        what = (change.history.series(None), verdict.metric, line.name, kind_of(change))
        levels = (verdict.unit, verdict.base, verdict.head, self._checker.min_change)
        return Wrong(*what, first.id, first.time, _acceptances(line, verdict.metric), *levels)

    def is_over(self, incident: str, wrongs: list[list[Any]]) -> bool:
        return all(self._has_ended(Wrong(*wrong)) for wrong in wrongs) and incident not in self._standing

    @cached_property
    def _widest(self) -> Checker:
        """The judgement that no --last or --where narrows. It is made only when something may be closed."""
        checker = dataclasses.replace(self._checker, last=1, where=["branch=*"])
        checker.judged = checker.check()
        return checker

    @cached_property
    def _standing(self) -> set[str]:
        return {incident.id for incident in self._widest.incidents(self._widest.judged)}

    @cached_property
    def _histories(self) -> dict[str, CaseHistory]:
        histories = self._checker.histories
        return {h.series(None, name): h for h in histories for name in h.former} | {
            h.series(None): h for h in histories
        }

    def _has_ended(self, wrong: Wrong) -> bool:
        if wrong.first in self._excluded:
            return True
        if not (history := self._histories.get(wrong.case)):
            return False
        own = [point for point in history.points if point.run.line == wrong.branch]
        line = Line(history, wrong.branch, own, [], self._checker.accepted)
        is_muted = line.verdict(wrong.metric).matches(self._checker.mute)
        is_unjudged = wrong.metric in history.metrics and not history.metrics[wrong.metric].better
        if is_muted or is_unjudged or _acceptances(line, wrong.metric) > wrong.acceptances:
            return True
        return _is_mended(wrong, line) or self._is_dropped(line)

    def _is_dropped(self, line: Line) -> bool:
        """A later run of the same suites lacks the case, and `check` has nothing left of it that one could accept."""
        if not line.points:
            return False
        last = line.points[-1].run
        later = (run for run in self._checker.runs if run.time > last.time and run.built)
        if not any((run.track, run.line) == (last.track, last.line) and run.status != "interrupted" for run in later):
            return False
        return not any(c.history is line.history and c.newest.line == line.name for c in self._widest.judged)


def _acceptances(line: Line, metric: str | None) -> int:
    """Those of the whole case count too, as when it is gone or retired."""
    names = {(metric, line.suffix), (None, line.suffix), (None, RETIRED)}
    return sum(len(entries_for(line.accepted or {}, line.history, *name)) for name in names)


def _is_mended(wrong: Wrong, line: Line) -> bool:
    """By the newest run that can tell, if it came after the first bad one."""
    points = [point for point in line.points if point.run.built and point.status not in ("pending", "interrupted")]
    if is_shift := wrong.kind not in ("not built", "overdue", "failed", "missing"):
        measured = with_unusual_flags([point for point in points if point.status is Status.OK])
        points = [point for point in measured if wrong.metric in point.values and not point.flags]
    if not points or (newest := points[-1]).run.time <= wrong.since:
        return False
    if is_shift:
        return _is_back(wrong, newest, line.history)
    if wrong.kind == "missing":
        return newest.status is Status.OK and (wrong.metric is None or wrong.metric in newest.values)
    return wrong.kind != "failed" or newest.status not in ("failed", "oom", "timeout")


def _is_back(wrong: Wrong, point: Point, history: CaseHistory) -> bool:
    """Nearer to the good level than to the bad one is enough, as a noisy series never reads `same`."""
    assert wrong.metric and wrong.base is not None and wrong.head is not None
    about = history.metrics[wrong.metric]
    value = point.values[wrong.metric] * (units.factor(about.unit, wrong.unit) or 1.0)
    worse_by = value - wrong.base if about.better == "lower" else wrong.base - value
    return worse_by <= max(abs(wrong.head - wrong.base) / 2, abs(wrong.base) * (about.min_change or wrong.min_change))
