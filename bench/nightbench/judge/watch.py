"""Which builds `triage` compares where a history is blind, and what it makes of each answer."""

import dataclasses
import math
from collections.abc import Iterator

from nightbench.base import files
from nightbench.judge.incidents import ONE_DRIFT, add_paired
from nightbench.judge.night import Judged, Night
from nightbench.model.dates import DAY
from nightbench.model.incident import Change, End, Ending, Incident, Kind, Retest, State
from nightbench.model.metrics import comes_and_goes
from nightbench.model.run import Status
from nightbench.model.series import RunInfo, RunRef
from nightbench.model.verdict import Outcome, Verdict, differing_packages
from nightbench.model.watch import Watched
from nightbench.stats.history import FEWEST_RUNS

_OLDEST_ANCHOR = 30 * DAY  # PyTorch deletes its nightlies after about two months
_OLDER_BUILDS_TRIED = 2
_DOUBT_PER_STEP = 0.25  # of the smallest change that matters, so the anchor is measured at every fourth build at least


def due_series(night: Night, watchlist: dict[str, Watched]) -> list["Due"]:
    """Those with a build to judge, the longest waiting first. Each one's state is put on the `watchlist`."""
    due = []
    for judged in night.judged.values():
        for own in _candidates(judged, night):
            key = judged.line.history.key.for_metric(own.metric)
            if judged.line.history.is_on_cpu:
                key = dataclasses.replace(key, setting=key.setting.on_any_cpu())
            name = files.short_digest([dataclasses.asdict(key), judged.newest.machine])[:16]
            stored, followed = watchlist.get(name), list(_followed(judged, own, night))
            is_unseen = own.blind or judged.line.measured[-1].flags
            if not (is_unseen or followed or (stored and stored.is_owed)):
                continue
            series = Due(night, judged, own, followed, stored)
            if series.base or stored:
                watchlist[name], series.state.is_owed = series.state, bool(series.base)
            if series.base:
                due.append(series)
    return sorted(due, key=lambda series: series.waiting_since)


def _candidates(judged: Judged, night: Night) -> list[Verdict]:
    """The case's series that pairs could judge."""
    line = judged.line
    if line.branch or not line.points or judged.has_ended or judged.elsewhere or not night.shows(judged):
        return []
    newest = line.points[-1]
    if newest.status is not Status.OK or newest.run.ingested or not newest.run.build:
        return []
    # Compile times depend on the state of a cache, and would make every machine measure.
    metrics = [name for name in newest.values if not comes_and_goes(name) and night.chooses(line.history, name)]
    return [checked.own for checked in judged.checks if checked.own.metric in metrics and not checked.own.muted]


def _confirmed(judged: Judged, own: Verdict, night: Night) -> Iterator[tuple[Incident, Change]]:
    for incident, change in night.changes_in_pool(judged, own.metric):
        if change.state is State.OPEN and change.kind is Kind.WORSE and incident.state_of(change) is State.CONFIRMED:
            yield incident, change


def _followed(judged: Judged, own: Verdict, night: Night) -> Iterator[tuple[Incident, Change]]:
    """The confirmed slowdowns whose end tonight's series would not show."""
    for incident, change in _confirmed(judged, own, night):
        if change.paired or own.blind or change.series.setting.differs_in(judged.line.history.key.setting):
            yield incident, change


class Due:
    """One series tonight. It is compared with its `base`, and told the `answer`, until it has no base left."""

    def __init__(
        self, night: Night, judged: Judged, own: Verdict, followed: list[tuple[Incident, Change]], was: Watched | None
    ) -> None:
        self._night, self._judged, self.own, self._followed = night, judged, own, followed
        self._to_recheck, self._failed_builds, self._floor = list(followed), set[str](), -math.inf
        self._may_give_up = bool(was and was.failed_on not in (None, judged.newest.id))
        self._move: Verdict | None = None  # tonight's comparison that made a recheck due
        self._min_change = judged.line.history.metrics[str(own.metric)].min_change or night.rules.min_change
        self._margin, self.tonight = math.log1p(self._min_change), judged.line.points[-1].run
        self._runs = {point.run.id: point.run for point in judged.pooled_points if own.metric in point.values}
        self.state = self._brought_up_to_date(was)
        self.waiting_since = (not (was and was.is_owed), self._runs[self.state.last].time)

    def _brought_up_to_date(self, was: Watched | None) -> Watched:
        runs, line = list(self._runs.values()), self._judged.line
        if was and was.last in self._runs:
            state = dataclasses.replace(was, anchor=was.anchor if was.anchor in self._runs else was.last)
        else:  # as far back as a young history goes
            first = runs[-FEWEST_RUNS - 1 :][0] if self.own.blind else self._newest_clean()
            state = Watched(last=first.id, anchor=first.id)
        if not (self.own.blind or state.is_owed or self._followed):
            state.last = max(self._runs[state.last], self._newest_clean(), key=lambda run: run.time).id
        # What has been reported or accepted is not found a second time.
        confirmed = _confirmed(self._judged, self.own, self._night)
        told = [retest.bad.time for incident, change in confirmed if (retest := incident.retest_of(change))]
        for history in (line.history, *self._judged.pool):
            told += [found.until for found in self._night.levels_accepted(history, self.own.metric)]
        floor = next((run for run in reversed(runs) if run.time <= max(told, default=-math.inf)), runs[0])
        self._floor = floor.time
        if self._runs[state.last].time < floor.time:
            state.last = floor.id
        if self._runs[state.anchor].time < floor.time:
            state.anchor, state.drift = floor.id, 0.0
        if self.tonight.time - self._newest_alike(state.anchor).time > _OLDEST_ANCHOR:
            state.anchor, state.drift, state.steps = state.last, 0.0, 0
        return state

    def _newest_clean(self) -> RunInfo:
        """The newest run that a history which is not blind has judged. It may not have seen an incident's mend."""
        measured = self._judged.line.measured[: -1 if self._followed else None]
        return next((p.run for p in reversed(measured) if not p.flags and p.run.id in self._runs), self.tonight)

    def _newest_alike(self, name: str) -> RunInfo:
        """The newest run of the same build as the named one."""
        return next(run for run in reversed(self._runs.values()) if run.build == self._runs[name].build)

    @property
    def _is_stepping(self) -> bool:
        return self._runs[self.state.last].build != self.tonight.build

    @property
    def _needs_anchor(self) -> bool:
        state = self.state
        may_have_moved = abs(state.drift) + state.steps * _DOUBT_PER_STEP * self._margin >= self._margin
        return state.steps > 0 and may_have_moved and self._runs[state.anchor].build != self.tonight.build

    @property
    def base(self) -> RunRef | None:
        """The last build that was judged; then the anchor; then the last good build of each open incident."""
        if self._is_stepping:
            return next((run for run in self._stand_ins() if run.build not in self._failed_builds), None)
        if self._needs_anchor:
            return self._newest_alike(self.state.anchor)
        return self._to_recheck[0][1].last_good if self.state.recheck_since and self._to_recheck else None

    def _stand_ins(self) -> list[RunInfo]:
        """The last build; older ones, if it cannot be repeated; and on a second such night, newer ones."""
        last = self._newest_alike(self.state.last)
        builds = {run.build: run for run in self._runs.values() if run.build != self.tonight.build}
        runs = sorted((run for run in builds.values() if run.time >= self._floor), key=lambda run: run.time)
        older, newer = [run for run in runs if run.time < last.time], [run for run in runs if run.time > last.time]
        return [last, *older[::-1][:_OLDER_BUILDS_TRIED], *(newer if self._may_give_up else ())]

    def is_clear(self, verdict: Verdict, margins: float = 1) -> bool:
        """Whether it has a verdict, or a slowdown of so many times the smallest that matters is ruled out."""
        is_small = abs(verdict.worsening) < self._margin and verdict.worst_case < margins * self._margin
        return verdict.verdict is not Outcome.INCONCLUSIVE or is_small or self._continues_a_drift(verdict)

    def _continues_a_drift(self, verdict: Verdict) -> bool:
        """A small step after others. The anchor settles them together, and sooner than pairs could settle this one."""
        has_drifted = self._runs[self.state.anchor].build != self._runs[self.state.last].build
        has_drifted &= self._is_stepping and self.state.drift >= self._margin / 2
        is_small = self._margin / 2 <= verdict.worsening < 1.5 * self._margin and verdict.worst_case < 3 * self._margin
        return has_drifted and is_small

    def answer(self, verdict: Verdict, cpu: str) -> bool:
        """Says whether the verdict settles anything. One near the margin does, as the anchor will show if it grows."""
        if not (self.is_clear(verdict, margins=2) or verdict.worst_case < self._margin):
            return False
        verdict = dataclasses.replace(verdict, series=self.own.series, where=self.own.where, advice=None, doubt=None)
        if self._is_stepping or self._needs_anchor:
            self._note_step(verdict, cpu)
        else:
            self._note_recheck(verdict, cpu)
        self._note_if_done()
        return True

    def _note_if_done(self) -> None:
        if not (self._is_stepping or self.base):
            self.state.recheck_since, self.state.is_owed, self.state.failed_on = None, False, None

    def _note_step(self, verdict: Verdict, cpu: str) -> None:
        state, base, is_gradual = self.state, self.base, not self._is_stepping
        assert isinstance(base, RunInfo)
        if self._continues_a_drift(verdict):
            verdict = verdict.held_back("the anchor decides")
        if base.build == self._runs[state.anchor].build:
            state.drift, state.steps = verdict.worsening, 0
        else:
            state.drift, state.steps = state.drift + verdict.worsening, state.steps + 1
        state.last = self.tonight.id
        if verdict.verdict in (Outcome.REGRESSED, Outcome.IMPROVED):
            state.anchor, state.drift, state.steps = self.tonight.id, 0.0, 0
        if verdict.verdict is Outcome.REGRESSED:
            if not (drifting := self._drifting(verdict, is_gradual)):
                change = self._judged.line.change(Kind.WORSE, verdict, base, self.tonight, self.tonight)
                change.gradual, change.min_change = is_gradual, self._min_change
                add_paired(self._night, self._judged, change, cpu)
                return
            drifting.gradual, drifting.newest = True, self.tonight
        elif verdict.verdict is not Outcome.IMPROVED and verdict.worsening > -self._margin / 2:
            return
        if self._followed and not state.recheck_since:
            state.recheck_since, self._move = base.id, verdict

    def _drifting(self, verdict: Verdict, is_gradual: bool) -> Change | None:
        """Small steps soon after one another are one incident."""
        if not is_gradual and verdict.severity >= 2 * self._margin:
            return None
        recent = (c for _, c in self._followed if c.paired and self.tonight.time - c.newest.time <= ONE_DRIFT)
        return next((c for c in recent if c.gradual or c.verdict.severity < 2 * self._margin), None)

    def _note_recheck(self, verdict: Verdict, cpu: str) -> None:
        incident, change = self._to_recheck.pop(0)
        # Tonight's --min-change may be larger than the one that found it.
        is_small = verdict.worsening < math.log1p(min(change.min_change or math.inf, self._min_change))
        is_gone = verdict.verdict is not Outcome.INCONCLUSIVE or verdict.worst_case < change.verdict.severity
        if verdict.verdict is not Outcome.REGRESSED and is_small and is_gone:
            self._mend(change)
        elif verdict.verdict is Outcome.REGRESSED and change.paired and self._is_newest_drift_or_alone(change):
            figures = {name: getattr(verdict, name) for name in ("ratio", "interval", "base", "head", "reason")}
            change.verdict = dataclasses.replace(change.verdict, **figures, cause=verdict.cause or change.verdict.cause)
            incident.findings.note(Retest(change.series, State.CONFIRMED, change.verdict, change.newest, cpu))
            if change.gradual:
                incident.findings.forget_bisection()

    def _is_newest_drift_or_alone(self, change: Change) -> bool:
        """Otherwise tonight's figure holds other incidents too."""
        return len(self._followed) == 1 or (change.gradual and change.newest is self.tonight)

    def _mend(self, change: Change) -> None:
        before, move = self._runs.get(str(self.state.recheck_since)), self._move
        packages = differing_packages(before.packages, self.tonight.packages) if before else {}
        values = [move.base, move.head] if move else [None, None]
        change.paired = True
        change.end(Ending(End.MENDED, before, self.tonight, values, self.own.unit, packages), self.tonight.time)

    def note_failure(self) -> bool:
        """Says whether it can go on. A base that fails on two nights is given up, as its nightly may have expired."""
        state, base, move = self.state, self.base, self._move
        assert base
        state.failed_on = state.failed_on or self.tonight.id
        if self._is_stepping:
            self._failed_builds.add(base.build)
        elif self._needs_anchor and self._may_give_up:
            state.anchor, state.drift, state.steps = state.last, 0.0, 0
        elif not self._needs_anchor:
            change = self._to_recheck[0][1]
            gain = move.severity if move and move.verdict is Outcome.IMPROVED else None
            is_undone = gain is not None and change.verdict.severity - gain < self._margin
            if is_undone:
                self._mend(change)
            if is_undone or self._may_give_up:
                del self._to_recheck[0]
        self._note_if_done()
        return self.base is not base
