"""How far back the next `check` must read, so that its time does not grow with the store.

For each lane it holds the time from which runs are needed: a window before the newest run, or before the oldest change
that is open. It only saves time. When anything but new runs has changed, all runs are read again.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from nightbench.base import files
from nightbench.judge.night import Night
from nightbench.model.incident import Change, State
from nightbench.model.series import CaseHistory, Head, Histories
from nightbench.stats.history import WINDOW

_RUNS_OF_A_QUIET_LANE = 10
_RUNS_TO_SETTLE = 5  # what was mended may come back within so many, and is then judged against the level before it


@dataclass(frozen=True)
class Bookmark:
    since: dict[str, float] = field(default_factory=dict)  # by lane
    seal: str = ""  # of the rules, and of the runs before those times
    notes: Sequence[str] = ()  # the acceptances and incidents that it relies on

    @classmethod
    def after(cls, night: Night, runs: Sequence[Head], rules: object, notes: Sequence[str]) -> Self:
        changes: dict[CaseHistory, list[Change]] = {}
        for change in (change for incident in night.incidents for change in incident.changes if not change.branch):
            if history := night.histories.find(change.series, change.first_bad.time):
                changes.setdefault(history, []).append(change)
        needed: dict[str, float] = {}
        for history in {judged.line.history for judged in night.judged.values() if judged.checks} | changes.keys():
            time = _needed_from(history, changes.get(history, []))
            for lane in {point.run.lane for point in history.points}:
                needed[lane] = min(needed.get(lane, math.inf), time)
        lanes: dict[str, list[float]] = {}
        for run in runs:
            lanes.setdefault(run.lane, []).append(run.time)
        since = {lane: needed.get(lane, times[-_RUNS_OF_A_QUIET_LANE:][0]) for lane, times in lanes.items()}
        since = {lane: time for lane, time in since.items() if time > lanes[lane][0]}
        return cls(since, _seal(since, runs, rules), notes)

    def holds(self, runs: Sequence[Head], rules: object, notes: Sequence[str]) -> bool:
        return self.seal == _seal(self.since, runs, rules) and set(self.notes) <= set(notes)

    def is_before(self, run: Head) -> bool:
        return run.time < self.since.get(run.lane, 0)

    def close_gaps(self, histories: Histories) -> None:
        """A case that ran in several lanes is judged from where none of them lacks a run."""
        for history in histories.cases if self.since else ():
            since = max((self.since.get(point.run.lane, 0) for point in history.points), default=0)
            history.points = [point for point in history.points if point.run.time >= since]


def _seal(since: dict[str, float], runs: Sequence[Head], rules: object) -> str:
    return files.short_digest([rules, [run.id for run in runs if run.time < since.get(run.lane, 0)]])


def _needed_from(history: CaseHistory, changes: list[Change]) -> float:
    """A window of clean runs before what is needed, where they are to be had within two windows."""
    earlier = [point for point in history.points if point.run.line is None]
    for change in sorted(changes, key=lambda change: -change.first_bad.time):
        is_fresh = change.ended and earlier and change.ended >= earlier[-_RUNS_TO_SETTLE:][0].run.time
        if change.state is State.OPEN or (change.state is State.MENDED and is_fresh):
            earlier = [point for point in earlier if point.run.time < change.first_bad.time]
    clean = [point for point in earlier[-2 * WINDOW :] if point.values and not point.flags]
    needed = clean[-WINDOW:] if len(clean) >= WINDOW else earlier[-2 * WINDOW :] or history.points
    return needed[0].run.time if needed else math.inf
