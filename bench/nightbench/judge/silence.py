"""Series that no new run has: gone from their suite, overdue, or no longer run."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from statistics import median

from nightbench.judge.cases import news, on_top_of
from nightbench.judge.checked import Checked
from nightbench.judge.shifts import Line
from nightbench.model.series import CaseHistory, Point, RunInfo
from nightbench.model.verdict import Outcome

DAY = 86400
RETIRED = " (retired)"  # after the series' name, among the acceptances
_USUAL_GAPS, _FEWEST_DAYS, _DAYS_WITHOUT_RHYTHM = 3, 3, 7
_DAYS_TO_END = 14


class Silence:
    """Collects the overdue series while it amends their verdicts."""

    def __init__(self, runs: Sequence[RunInfo], max_age: float | None) -> None:
        self.overdue: dict[CaseHistory, RunInfo] = {}  # with its newest run
        self.retired: list[CaseHistory] = []
        self._max_age, self._now = max_age, time.time()
        self._newest = {run.setting.repo: run.time for run in runs if run.line is None}
        self._tracks: dict[tuple[object, str | None], list[RunInfo]] = {}
        for run in runs:
            if run.track and run.built and run.status != "interrupted":
                self._tracks.setdefault((run.track, run.line), []).append(run)

    def amend(self, line: Line, points: Sequence[Point], checks: list[Checked]) -> list[Checked]:
        """`points` has every run of this line that has the case. One that never got to it makes it no younger."""
        if later := self._runs_without(points[-1].run):
            checks = _gone(line, points[-1].run, later, checks)
        seen = [point.run for point in points if point.status not in ("pending", "interrupted")]
        newest = seen[-1] if seen else points[0].run
        if (not checks and (seen or later)) or not newest.started:
            return checks
        gaps = [after.time - before.time for before, after in itertools.pairwise(seen[-11:])]
        usual = max(_FEWEST_DAYS * DAY, _USUAL_GAPS * median(gaps)) if len(gaps) > 1 else _DAYS_WITHOUT_RHYTHM * DAY
        behind, age = self._newest.get(newest.setting.repo, 0.0) - newest.time, self._now - newest.time
        has_ended = behind > max(usual, _DAYS_TO_END * DAY) and line.accepted is not None
        if line.name is not None or (later and not has_ended):
            return [] if has_ended and not line.baseline else checks
        is_missing = self._max_age is not None and age > self._max_age
        if not (is_missing or has_ended or (self._max_age is None and age > usual and line.accepted is not None)):
            return checks
        if line.accepted_at(None, ("retired",), RETIRED) >= newest.time:
            self.retired.append(line.history)
            return [] if is_missing or behind > usual else checks
        self.overdue[line.history] = newest
        if has_ended:
            checks = [_ended(checked, newest) for checked in checks]
        return [on_top_of(_too_old(line, newest, age), checks)] if is_missing else checks

    def _runs_without(self, last: RunInfo) -> list[RunInfo]:
        """The later runs that were asked for the same cases. Two ingested files with no case in common were not."""
        track = self._tracks.get((last.track, last.line), [])
        later = list(itertools.takewhile(lambda run: run.time > last.time, reversed(track)))[::-1]
        return [run for run in later if not (last.ingested and last.cases.isdisjoint(run.cases))]


def retirement(newest: RunInfo) -> dict[str, str]:
    """The acceptance of a series that is no longer run. It holds until the series runs again."""
    return {"kind": "retired", "run": newest.started, "what": "overdue"}


def describe_age(seconds: float) -> str:
    return f"{seconds / DAY:.0f} days" if seconds >= 2 * DAY else f"{seconds / 3600:.3g} hours"


def _gone(line: Line, newest: RunInfo, later: list[RunInfo], checks: list[Checked]) -> list[Checked]:
    """Later runs were asked for the same cases, and lack this one."""
    goes_on = (line.history.suite, line.history.name) in later[0].cases  # with other parameters, as a new series
    last = next((point for point in reversed(line.points) if point.run.built), None)
    if goes_on or not last or (last.status != "ok" and not any(any(checked.alerts()) for checked in checks)):
        return []
    checked = on_top_of(news(line, None, "gone", "the case is gone", last.run, later[0], later[-1]), checks)
    return [checked] if checked.acceptance or len(later) == 1 else []


def _ended(checked: Checked, newest: RunInfo) -> Checked:
    was = checked.verdict
    reason = f"no longer run since {newest.started[:10]}; it was {was.verdict} then"
    verdict = dataclasses.replace(
        was, verdict=Outcome.SAME if was.verdict is Outcome.SAME else Outcome.INCONCLUSIVE, reason=reason, since=None
    )
    return Checked(verdict, checked.history, checked.newest)


def _too_old(line: Line, newest: RunInfo, age: float) -> Checked:
    reason = f"its newest run, of {newest.started[:10]}, is {describe_age(age)} old: more than --max-age"
    verdict = dataclasses.replace(line.verdict(None, Outcome.MISSING, reason), since=newest.id)
    return Checked(verdict, line.history, newest, newest, first=newest)
