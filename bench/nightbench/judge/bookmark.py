"""How far back the next `check` must read, so that its time does not grow with the store.

For each lane it holds the time from which runs are needed: a window before the newest run, or before the oldest thing
that is still wrong. It only saves time. When anything but new runs has changed, all runs are read again.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from nightbench.base import files
from nightbench.judge.checked import Checked
from nightbench.judge.night import Checker
from nightbench.model.dates import moment
from nightbench.model.series import CaseHistory
from nightbench.stats.history import WINDOW

_RUNS_OF_A_QUIET_LANE, _SETTLED = 10, 5


class Stored(NamedTuple):
    id: str
    time: float
    lane: str


def _needed(checker: Checker) -> dict[str, float]:
    """By lane, the time from which today's verdicts need the runs."""
    starts: dict[CaseHistory, float] = {}
    for checked in checker.judged:
        began = [] if checker.mute and checked.verdict.matches(checker.mute) else map(_root, checked.alerts())
        starts[checked.history] = min([starts.get(checked.history, math.inf), *began])
    needed: dict[str, float] = {}
    for history, start in starts.items():
        time = _needed_from(history, start)
        for lane in {point.run.lane for point in history.points}:
            needed[lane] = min(needed.get(lane, math.inf), time)
    return needed


def _root(alert: Checked) -> float:
    """When the series was last settled at its good level: before a relapse, that is before the first shift."""
    assert alert.first
    base, head, metric, good = alert.verdict.base, alert.verdict.head, alert.verdict.metric, 0
    if base is None or head is None or metric is None:
        return alert.first.time
    for point in reversed(alert.history.points):
        if point.run.time < alert.first.time and point.run.line is None and metric in point.values:
            good = good + 1 if abs(point.values[metric] - base) < abs(point.values[metric] - head) else 0
            if good == _SETTLED:
                return point.run.time
    return alert.first.time


def _needed_from(history: CaseHistory, start: float) -> float:
    """A window of clean runs before `start`, where they are to be had within two windows."""
    earlier = [point for point in history.points if point.run.line is None and point.run.time < start][-2 * WINDOW :]
    clean = [point for point in earlier if point.values and not point.flags]
    return (clean[-WINDOW:] if len(clean) >= WINDOW else earlier or history.points)[0].run.time


@dataclass(frozen=True)
class Bookmark:
    runs: Sequence[Stored]  # all, oldest first
    rules: object  # the settings that bear on verdicts
    acceptances: Sequence[str]
    since: dict[str, float] = field(default_factory=dict)
    needs: dict[str, list[tuple[int, float]]] = field(default_factory=dict)  # of the last checks: runs then, and time

    @classmethod
    def of(cls, runs: Iterable[tuple[str, str, str]], rules: object, acceptances: Sequence[str]) -> Self:
        """One that needs all these runs, each given by its id, its start and its lane."""
        return cls(
            [Stored(name, moment(started).timestamp(), lane) for name, started, lane in runs], rules, acceptances
        )

    def recalled(self, saved: Any) -> Self:
        try:
            found = dataclasses.replace(self, since=dict(saved["since"]), needs=dict(saved["needs"]))
            holds = saved["seal"] == found._seal() and set(saved["acceptances"]) <= set(self.acceptances)
        except (TypeError, LookupError, ValueError):
            return self
        return found if holds else self

    def wanted(self) -> set[str]:
        """Each lane's first run is among them, as it decides the names of series."""
        firsts = {run.lane: run.id for run in reversed(self.runs)}
        return {run.id for run in self.runs if run.time >= self.since.get(run.lane, 0)} | set(firsts.values())

    def after(self, checker: Checker) -> dict[str, Any]:
        """What to save for the next time."""
        needed, lanes = _needed(checker), dict[str, list[float]]()
        for run in self.runs:
            lanes.setdefault(run.lane, []).append(run.time)
        since, needs = {}, {}
        for lane, times in lanes.items():
            # What was mended in the last few runs may come back, and is then judged against the level before it.
            lately = [(count, time) for count, time in self.needs.get(lane, []) if 0 < len(times) - count <= _SETTLED]
            needs[lane] = [*lately, (len(times), needed.get(lane, times[-_RUNS_OF_A_QUIET_LANE:][0]))]
            time = max(self.since.get(lane, 0), min(time for _, time in needs[lane]))
            if time > times[0]:  # a lane that is read whole leaves no gap in any history
                since[lane] = time
        seal = dataclasses.replace(self, since=since)._seal()
        return {"since": since, "needs": needs, "seal": seal, "acceptances": list(self.acceptances)}

    def _seal(self) -> str:
        return files.short_digest([self.rules, [run.id for run in self.runs if run.time < self.since.get(run.lane, 0)]])
