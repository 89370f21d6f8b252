"""Judges every series of a history: on the default branch, and on each other branch that is current."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from nightbench.base.errors import BadInput, suggest
from nightbench.base.words import listed
from nightbench.judge.baseline import FUTURE, OnBranch, assign_lines
from nightbench.judge.cases import Checked, judge_case, mends
from nightbench.judge.outputs.nights import ReadOutput, judge_outputs
from nightbench.judge.pools import find_pools
from nightbench.judge.shifts import Line
from nightbench.judge.silence import Successors, describe_age, usual_silence
from nightbench.judge.where import Where
from nightbench.model.digest import LARGEST_VALUE
from nightbench.model.incident import Acceptance, Change, Incident, Kind
from nightbench.model.metrics import comes_and_goes
from nightbench.model.run import Status
from nightbench.model.series import CaseHistory, Histories, Point, RunInfo
from nightbench.model.verdict import Outcome, Verdict

_KEYS = ("repo", "env", "variant", "hardware", "gpu", "suite", "case", "metric", "series", "branch")
_MOST_NAMED = 3


@dataclass(frozen=True)
class Rules:
    now: float
    min_change: float
    last: int = 1
    where: Where = field(default_factory=Where)
    default_branch: str | None = None
    mute: Sequence[str] = ()
    max_age: float | None = None
    on_branch: OnBranch = lambda sha, branch: False
    read_output: ReadOutput = lambda run, digest: None


@dataclass(eq=False)
class Judged:
    """All that is known of one case on one branch."""

    line: Line
    is_current: bool  # another branch is of interest until the default branch has run again
    checks: list[Checked] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    later: Sequence[RunInfo] = ()  # the runs that should have continued it
    has_ended: bool = False  # the project has gone on without it
    is_overdue: bool = False
    is_retired: bool = False
    pool: Sequence[CaseHistory] = ()  # the case on the other CPU models of its pool

    @cached_property
    def pooled_points(self) -> list[Point]:
        """Its own and the pool's, oldest first."""
        theirs = (p for history in self.pool for p in history.points if p.run.line is None and not p.was_finished)
        return sorted([*self.line.points, *theirs], key=lambda point: point.run.time) if self.pool else self.line.points

    @property
    def elsewhere(self) -> list[Point]:
        """The pool's points since its own newest."""
        return [point for point in self.pooled_points if point.run.time > self.newest.time] if self.pool else []

    def mended_elsewhere(self, change: Change) -> Point | None:
        """A failure ends on any model with another build, unless it has already come back on this one."""
        if not self.elsewhere or change.kind.is_a_level or change.kind is Kind.OVERDUE:
            return None
        since = (point for point in self.pooled_points if point.run.time > change.first_bad.time)
        working = [point for point in since if mends(point, change.kind, change.series.metric)]
        if working and working[0] not in self.elsewhere:
            return None
        return next((point for point in working if point.run.build != self.newest.build), None)

    @property
    def newest(self) -> RunInfo:
        return next(point.run for point in reversed(self.line.history.points) if point.run.line == self.line.branch)


class Night:
    """`--where` chooses only what is shown. Everything is judged, so that no flag closes an incident."""

    def __init__(self, histories: Histories, rules: Rules, acceptances: Sequence[Acceptance] | None) -> None:
        """A table has no `acceptances`, so only its newest runs can regress."""
        self.histories, self.rules, self.runs = histories, rules, histories.runs
        self.incidents: list[Incident] = []  # all, also those that are over. `judge.incidents` sets them
        self.unreadable: Sequence[str] = ()  # what is wrong with each run of last night that cannot be read
        self.acceptances = acceptances
        rules.where.require_keys_among([*_KEYS, *(key for history in histories.cases for key in history.params)])
        self._defaults = assign_lines(self.runs, rules.default_branch, rules.on_branch)
        self._successors = Successors([run for run in self.runs if run.line != FUTURE])
        self._newest = {run.repo: run.time for run in self.runs if run.line is None}
        self._accepted: dict[CaseHistory | None, list[Acceptance]] = {}
        for acceptance in acceptances or ():
            self._accepted.setdefault(histories.find(acceptance.series, acceptance.until), []).append(acceptance)
        self._namesakes: dict[tuple[str, str], list[CaseHistory]] = {}
        for history in (history for history in histories.cases if history.points):
            self._namesakes.setdefault((history.where, history.key.title), []).append(history)
        self._pools = find_pools(histories.cases)
        self.stored: dict[CaseHistory | None, list[tuple[Incident, Change]]] = {}  # by case. Set with the incidents
        self.judged = {(j.line.history, j.line.branch): j for history in histories.cases for j in self._judge(history)}

    @property
    def checks(self) -> list[Checked]:
        chosen = (judged for judged in self.judged.values() if self.shows(judged))
        return [c for judged in chosen for c in judged.checks if self.chooses(c.line.history, c.own.metric)]

    @property
    def has_series(self) -> bool:
        """Whether anything that is chosen could be judged, even if it has been accepted since."""
        chosen = (j.line.history for j in self.judged.values() if self.shows(j))
        directed = ((history, name) for history in chosen for name, about in history.metrics.items() if about.better)
        return any(self.chooses(*series) for series in directed) or bool(self.checks or self.shown)

    @property
    def verdicts(self) -> list[Verdict]:
        return [checked.verdict for checked in self.checks]

    @property
    def shown(self) -> list[Incident]:
        """The worst first."""
        return sorted((incident for incident in self.incidents if incident.shown), key=lambda i: i.shown[0].rank)

    @property
    def standing(self) -> list[Incident]:
        return [incident for incident in self.shown if incident.standing]

    def chooses(self, history: CaseHistory, metric: str | None) -> bool:
        if not (where := self.rules.where).globs:
            return True
        key, setting = history.key, history.key.setting
        facts = dict.fromkeys(where.globs.keys() - {"branch", "metric"}) | history.params
        facts |= {"repo": setting.repo, "env": setting.env, "variant": setting.variant, "suite": key.suite}
        facts |= {"gpu": setting.hardware, "hardware": setting.hardware, "case": key.case}
        return where.allows(facts | {"series": history.series(metric)} | ({"metric": metric} if metric else {}))

    def shows(self, judged: Judged) -> bool:
        line = judged.line
        branch = self._defaults.get(line.history.key.setting.repo)
        if line.branch:
            branch = line.points[-1].run.branch if line.points else line.branch
        return judged.is_current and self.rules.where.allows({"branch": branch})

    def chooses_run(self, run: RunInfo) -> bool:
        return self.rules.where.allows({"branch": run.branch if run.line else self._defaults.get(run.repo)})

    def judged_for(self, change: Change) -> Judged:
        """The case of a stored change, even if the history has none of its runs any more."""
        key = change.series.for_metric(None)
        history = self.histories.find(key, change.first_bad.time)
        if not history or (history, change.branch) not in self.judged:
            acceptances = [a for a in self._accepted.get(history, ()) if history or a.series.for_metric(None) == key]
            line = Line(history or CaseHistory(key, apart=change.apart), change.branch, [], [], acceptances)
            history = line.history
            self.judged[history, change.branch] = Judged(line, not change.branch or "branch" in self.rules.where.globs)
        return self.judged[history, change.branch]

    def note_mended_outputs(self, stored: Iterable[Change]) -> None:
        """Where the runs before a change are no longer read, its mend would look like another change."""
        mends: dict[Judged, float] = {}  # the time of the newest
        for change in stored:
            if change.kind is Kind.CHANGED and change.ending and change.ending.after:
                judged = self.judged_for(change)
                mends[judged] = max(mends.get(judged, -math.inf), change.ending.after.time)
        for judged, time in mends.items():
            checked = next((checked for checked in judged.checks if checked.own.is_of_output), None)
            if checked and (found := judge_outputs(judged.line, self.rules.read_output, time)):
                for new in found[1]:
                    new.verdict = self.described(new.verdict, judged)
                judged.changes = [*(other for other in judged.changes if other not in checked.changes), *found[1]]
                checked.own, checked.changes = self.described(found[0], judged), found[1]

    def changes_in_pool(self, judged: Judged, metric: str | None) -> list[tuple[Incident, Change]]:
        """Of the default branch, also those that are over."""
        found = (pair for history in (judged.line.history, *judged.pool) for pair in self.stored.get(history, ()))
        return [(incident, c) for incident, c in found if c.series.metric == metric and c in incident.changes]

    def levels_accepted(self, history: CaseHistory, metric: str | None) -> list[Acceptance]:
        """On the default branch."""
        found = self._accepted.get(history, ())
        return [each for each in found if each.kind.is_a_level and (each.series.metric, each.branch) == (metric, None)]

    @property
    def blind(self) -> list[Checked]:
        """The blindest first. Of a pool, only the model that ran last is named."""

        def is_named(own: Verdict, judged: Judged) -> bool:
            is_current = not (judged.line.branch or judged.has_ended or judged.elsewhere)
            return is_current and not (own.muted or comes_and_goes(own.metric or ""))

        found = [c for c in self.checks if c.own.blind and is_named(c.own, self.judged[c.line.history, c.line.branch])]
        return sorted(found, key=lambda checked: -(checked.own.visible or math.inf))

    def overdue(self) -> list[Judged]:
        return [
            j for j in self.judged.values() if j.is_overdue and self.shows(j) and self.chooses(j.line.history, None)
        ]

    def show_only(self, name: str) -> None:
        """One incident, by its id. It is shown whatever its branch."""
        incidents = {incident.id: incident for incident in self.incidents}
        if not (chosen := incidents.get(name.strip().lower())):
            raise BadInput(f"this history has no incident {name}. {suggest(name, [each.id for each in self.shown])}")
        for incident in self.incidents:
            for change in incident.open:
                history = self.judged_for(change).line.history
                change.is_shown = incident is chosen and self.chooses(history, change.series.metric)

    def to_accept(self, is_all: bool) -> list[Acceptance]:
        """For what is shown. With `is_all`, overdue series are retired too, unless only some metrics are chosen."""
        changes = (c for incident in self.shown for c in incident.standing if c.kind is not Kind.OVERDUE or not is_all)
        found = [change.acceptance() for change in changes]
        for judged in self.overdue() if is_all and "metric" not in self.rules.where.globs else ():
            time = judged.newest.time
            found.append(Acceptance(series=judged.line.history.key, kind=Kind.OVERDUE, since=time, until=time))
        return found

    @property
    def unreadable_notice(self) -> str | None:
        reasons = "; ".join(self.unreadable)
        return f"last night was not judged: {reasons}. Mend or delete that run, or `exclude` it" if reasons else None

    def wrong_dates(self) -> Iterator[str]:
        for run in (run for run in self.runs if run.line == FUTURE):
            yield (
                f"the run {run.id} is dated {run.started[:16]}, in the future, so it is in no baseline. "
                "Mend that machine's clock; `exclude` removes the run from the history"
            )

    def warnings(self) -> Iterator[str]:
        yield from self.wrong_dates()
        chosen = [history for history in self.histories.cases if history.points and self.chooses(history, None)]
        undirected = {history.points[-1].run for history in chosen if history.points[-1].status is Status.OK}
        for history in chosen:
            if any(about.better for about in history.metrics.values()):
                undirected.discard(history.points[-1].run)
            for (run, metric), value in history.strays.items():
                if not abs(value) < LARGEST_VALUE:
                    yield f"'{metric}' of {history.key.title} in the run {run.id} is left out: no usable number"
        for run in sorted(undirected.intersection({run.lane: run for run in self.runs}.values()), key=lambda r: r.time):
            yield (
                f"nothing of the run {run.id} is judged: none of its metrics is known to be better higher or lower. "
                "Say which with `ingest --better`, or in the suite's [metrics]"
            )
        late: dict[tuple[str, RunInfo], list[str]] = {}
        for judged in self.overdue():
            late.setdefault((judged.line.history.where, judged.newest), []).append(judged.line.history.key.title)
        for (where, run), titles in late.items():
            yield (
                f"overdue: {listed(titles, _MOST_NAMED)} ({where}) last ran on {run.started[:10]}, "
                f"{describe_age(self.rules.now - run.time)} ago. `check --accept` retires what is no longer run"
            )

    def _judge(self, history: CaseHistory) -> Iterator[Judged]:
        by_branch: dict[str | None, list[Point]] = {}
        for point in history.points:
            by_branch.setdefault(point.run.line, []).append(point)
        mainline = [point for point in by_branch.get(None, ()) if not point.was_finished]
        acceptances = None if self.acceptances is None else self._accepted.get(history, [])
        known: set[object] = set()  # the changes of the default branch, which comes before the future
        for branch, points in by_branch.items():
            newest, ran = points[-1].run, [point for point in points if not point.was_finished]
            baseline = [point for point in mainline if point.run.time < newest.time] if branch else []
            is_current = not branch or len(baseline) == len(mainline) or "branch" in self.rules.where.globs
            judged = Judged(Line(history, branch, ran, baseline, acceptances), is_current)
            judged.pool = () if branch else self._pools.get(history, ())
            if is_current:
                self._judge_line(judged, points)
            starts = {change: (change.kind, change.series.metric, change.first_bad) for change in judged.changes}
            if branch is None:
                known.update(starts.values())
            elif branch == FUTURE and mainline:  # a wrong date must not hide bad news, but what is missing is unsure
                judged.changes = [c for c in judged.changes if c.kind is not Kind.MISSING and starts[c] not in known]
                judged.checks = [checked for checked in judged.checks if set(checked.changes) & set(judged.changes)]
            yield judged

    def _judge_line(self, judged: Judged, points: list[Point]) -> None:
        line, later = judged.line, self._successors.after(points)
        if later and not any(line.history.key.title in run.titles for run in later):
            line.points = [*line.points, *(Point(run, None, {}, {}) for run in later)]
        judged.later, judged.has_ended = later, bool(later)
        judged.checks, judged.changes = judge_case(line, self.rules.last, self.rules.min_change, self.rules.read_output)
        if later:  # the environment builds again, even if the cases that were planned then have other parameters now
            judged.changes = [change for change in judged.changes if change.kind is not Kind.NOT_BUILT]
        if over := [change for change in judged.changes if judged.mended_elsewhere(change)]:
            judged.changes = [change for change in judged.changes if change not in over]
            judged.checks = [checked for checked in judged.checks if not set(checked.changes).intersection(over)]
        namesakes = self._namesakes[line.history.where, line.history.key.title]
        is_replaced = any(point.run is run for run in later[:1] for other in namesakes for point in other.points)
        if is_replaced or (later and not points[-1].run.built):
            judged.checks = [c for c in judged.checks if c.own.verdict.is_bad and c.changes[-1] in judged.changes]
        elif judged.checks and line.branch is None and points[-1].run.started and line.points[-1].status:
            self._judge_age(judged, [point.run for point in points])
        for checked in judged.checks:
            checked.own = self.described(checked.own, judged)
        for change in judged.changes:
            change.verdict = self.described(change.verdict, judged)

    def _judge_age(self, judged: Judged, runs: list[RunInfo]) -> None:
        line, newest, usual, max_age = judged.line, runs[-1], usual_silence(runs), self.rules.max_age
        age = self.rules.now - newest.time
        if age <= (usual if max_age is None else max_age) or (max_age is None and line.acceptances is None):
            return
        if judged.elsewhere:  # a pool goes on without one of its models
            judged.checks = [checked for checked in judged.checks if checked.changes]
            return
        judged.has_ended |= (is_behind := self._newest[newest.repo] - newest.time > usual)
        if not any(found.until >= newest.time for found in line.accepted(Kind.OVERDUE, None, None)):
            judged.is_overdue = True
        elif max_age is not None or is_behind:
            judged.is_retired, judged.checks, judged.changes = True, [], []
        if judged.is_overdue and max_age is not None:
            reason = f"its newest run, of {newest.started[:10]}, is {describe_age(age)} old: more than --max-age"
            change = line.change(Kind.OVERDUE, line.verdict(None, Outcome.MISSING, reason), newest, newest, newest)
            judged.checks, judged.changes = [Checked(line, change.verdict, [change])], [*judged.changes, change]

    def described(self, verdict: Verdict, judged: Judged) -> Verdict:
        """`--set` makes another series under the same name, so a verdict gets the parameters in which it differs."""
        history = judged.line.history
        others = self._namesakes.get((history.where, history.key.title), ())
        own = {key: value for key, value in history.params.items() if any(o.params.get(key) != value for o in others)}
        if own or self.rules.mute:
            verdict = dataclasses.replace(verdict, differs_in=own, muted=verdict.matches(self.rules.mute))
        if judged.has_ended and verdict.verdict in (Outcome.CHANGED, Outcome.REGRESSED, Outcome.FAILED):
            return verdict.noting(f"its series has ended, with the run of {judged.newest.started[:10]}")
        return verdict
