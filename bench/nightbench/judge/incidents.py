"""Brings the stored incidents up to date with tonight's verdicts.

A stored change keeps its incident while the history shows it, even if its start is dated anew. That the history no
longer shows it proves nothing: a runner may lack its runs, or a flag may hide it. It ends only on evidence.
What one CPU model of a pool shows after another, or a history after pairs, is an echo of the same change.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from nightbench.base import files
from nightbench.judge.cases import Checked, mends
from nightbench.judge.night import Judged, Night
from nightbench.judge.outputs.nights import first_back
from nightbench.judge.pools import largest_move
from nightbench.judge.shifts import Line
from nightbench.model.dates import DAY
from nightbench.model.incident import Change, End, Ending, Findings, Incident, Kind, Retest, State
from nightbench.model.run import Status
from nightbench.model.series import Point
from nightbench.model.verdict import Doubt, differing_packages, worsening_of

_NEARLY_ALL, _FEWEST_CASES = 0.8, 3
_MUCH_LARGER = 1.5  # than the change that it would repeat, and so it holds another
ONE_DRIFT = 10 * DAY  # noise blurs where each series of a drift began, by up to so long


def update_incidents(night: Night, stored: Iterable[Incident], excluded: Collection[str] = ()) -> None:
    incidents = {incident.id: incident for incident in stored}
    owners = {c: incident for incident in incidents.values() for c in incident.changes if c.state is not State.MENDED}
    cases = {old: night.judged_for(old) for old in owners}
    for old, incident in owners.items():
        _conclude(old, incident, cases[old], night, excluded)
    night.note_mended_outputs(change for incident in incidents.values() for change in incident.changes)
    tonight = {change: judged for judged in night.judged.values() for change in judged.changes}
    found = dict.fromkeys(change for change in tonight if change.state is State.OPEN and not change.verdict.muted)
    cases |= tonight
    for is_same in (_has_same_start, _has_moved):
        for old, incident in [(old, incident) for old, incident in owners.items() if not old.paired]:
            alike = (c for c in cases[old].changes if (c.kind, c.series.metric) == (old.kind, old.series.metric))
            if new := next((c for c in alike if c in found and is_same(old, c, cases[old].line)), None):
                incident.changes[incident.changes.index(old)], new.series = new, old.series
                del found[new], owners[old]
    night.incidents = list(incidents.values())
    for incident in night.incidents:
        for change in (change for change in incident.changes if not change.branch):
            history = night.histories.find(change.series, change.first_bad.time)
            night.stored.setdefault(history, []).append((incident, change))
    for new in sorted(found, key=lambda change: change.first_bad.time):
        if not _is_echo(new, cases[new], night):
            name = _identifier(new, night.incidents)
            _add(night, cases[new], new, incidents.setdefault(name, Incident(name)))
    for incident in night.incidents:
        for change in incident.open:
            judged = cases[change]
            if change not in owners or _stands(change, judged, night, bool(incident.deliveries)):
                change.is_shown = night.shows(judged) and night.chooses(judged.line.history, change.series.metric)
            _place_in_pool(change, judged, night)
        _drop_outdated_findings(incident, excluded)
    _blame_machines(night)


def _add(night: Night, judged: Judged, new: Change, incident: Incident) -> None:
    if not incident.changes and incident not in night.incidents:
        night.incidents.append(incident)
    incident.changes = [*(c for c in incident.changes if (c.series, c.kind) != (new.series, new.kind)), new]
    if not new.branch:
        night.stored.setdefault(judged.line.history, []).append((incident, new))


def add_paired(night: Night, judged: Judged, new: Change, cpu: str, incident: Incident | None = None) -> None:
    """Adds a slowdown that pairs have found. It takes the place of the history's suspicion, if that has one."""
    suspected = [
        (other, old)
        for other, old in night.changes_in_pool(judged, new.series.metric)
        if old in other.open and old.kind is Kind.WORSE and other.state_of(old) is State.OPEN and old.overlaps(new)
    ]
    for other, old in suspected:
        other.changes.remove(old)
        incident = incident or (other if other.deliveries else None)
    name = _identifier(dataclasses.replace(new, gradual=False), ())
    incident = incident or next((other for other in night.incidents if _has_same_builds(other, new, night)), None)
    incident = incident or next((other for other in night.incidents if other.id == name), Incident(name))
    new.paired = new.is_shown = True
    new.verdict = new.verdict.noting("found in pairs")
    _add(night, judged, new, incident)
    incident.findings.note(Retest(new.series, State.CONFIRMED, new.verdict, new.first_bad, cpu))


def _place_of(change: Change, night: Night) -> object:
    """Its environment, on its machine or its pool."""
    setting, run = change.series.setting, night.histories.by_id.get(change.first_bad.id)
    return setting.on_any_cpu() if run and setting.hardware == run.cpu else setting, run and run.machine, change.branch


def _has_same_builds(incident: Incident, new: Change, night: Night) -> bool:
    """A night may be several runs, as one for each shard."""

    def builds(change: Change) -> object:
        return change.last_good and change.last_good.build, change.first_bad.build, _place_of(change, night)

    return any(change.paired and builds(change) == builds(new) for change in incident.open)


def join_by_culprit(incident: Incident, night: Night) -> Incident | None:
    """Moves an incident that nobody has heard of into an open one with the same culprit, and returns that."""

    def culprit(of: Incident) -> object:
        if not (of.open and (found := of.findings.bisection)) or found.is_spread or found.untested:
            return None
        return (
            found.last_good.commit,
            found.first_bad.commit,
            found.packages,
            found.culprit.files,
            _place_of(of.open[0], night),
        )

    own = None if incident.deliveries else culprit(incident)
    if same := next(
        (other for other in night.incidents if other is not incident and own and culprit(other) == own), None
    ):
        for change in incident.changes:
            _add(night, night.judged_for(change), change, same)
        for retest in incident.findings.retests:
            same.findings.note(retest)
        incident.changes, incident.findings = [], Findings()
    return same


def _others_in_pool(change: Change, judged: Judged, night: Night) -> list[tuple[Incident, Change]]:
    """The changes of its kind that the case has on other models, or that pairs found, and that are not dismissed."""
    own = [c for _, c in night.stored.get(judged.line.history, ())]
    return [
        (incident, other)
        for incident, other in ([] if change.branch else night.changes_in_pool(judged, change.series.metric))
        if other is not change and other.kind is change.kind and (other.paired or other not in own)
        if incident.state_of(other) is not State.DISMISSED
    ]


def _is_echo(new: Change, judged: Judged, night: Night) -> bool:
    """If so, it shares the fate of the change that it repeats."""

    def covers(old: Change) -> bool:
        if old.state is not State.MENDED or old.ended is None:
            return old.overlaps(new)
        is_outlived = new.newest.time >= old.ended and not (old.paired and new.verdict.blind)
        return old.overlaps(new) and new.first_bad.time < old.ended and not is_outlived

    if not (covering := [pair for pair in _others_in_pool(new, judged, night) if covers(pair[1])]):
        return False
    incident, old = max(covering, key=lambda pair: (pair[1].state is State.OPEN, pair[1].first_bad.time))
    is_all_measured = old.paired and (new.verdict.blind or old.bad_end.time >= new.bad_end.time)
    known = sum(change.verdict.severity for _, change in covering) + math.log1p(new.verdict.visible or 0)
    if new.kind is Kind.WORSE and not is_all_measured and new.verdict.severity > _MUCH_LARGER * known:
        return False
    if old.state is not State.OPEN:
        new.verdict = new.verdict.held_back(f"it belongs to the incident {incident.id}, which is {old.state}")
    elif night.judged_for(old) is judged:
        for checked in judged.checks:
            checked.changes = [change for change in checked.changes if change is not new]
    else:
        incident.echoes.append(new)
    return True


def _place_in_pool(change: Change, judged: Judged, night: Night) -> None:
    change.is_pooled = bool(judged.pool)
    earlier = [point for point in judged.pooled_points if point.run.time < change.first_bad.time]
    if change.kind in (Kind.FAILED, Kind.NOT_BUILT) and not change.last_good:  # as on a model's first night
        change.last_good = next((point.run for point in reversed(earlier) if mends(point, change.kind, None)), None)
    if change.kind is Kind.WORSE and change.last_good:
        change.largest_move = largest_move(earlier, change.series.metric or "")
        others = _others_in_pool(change, judged, night)
        ends = (old.bad_end for incident, old in others if incident.state_of(old) is State.CONFIRMED)
        change.reported = [run for run in ends if change.last_good.time < run.time <= change.newest.time]


def hold_back_dismissed(night: Night) -> None:
    """For `triage` and the report. `check` goes on reporting a slowdown that lasts, whatever its cause."""
    for incident in night.shown:
        for change in (change for change in incident.shown if incident.state_of(change) is State.DISMISSED):
            change.verdict = change.verdict.held_back(
                "not confirmed: measured again, it shows no change", Doubt.CLEARED
            )


def _has_same_start(old: Change, new: Change, _: Line) -> bool:
    return old.first_bad.id == new.first_bad.id


def _has_moved(old: Change, new: Change, line: Line) -> bool:
    """More runs, or an exclusion, can date a change anew. One that came after a good run, or on top, is another."""
    if old.state is State.ACCEPTED:
        return False
    if not new.last_good or new.last_good.time < old.first_bad.time:
        return old.kind is not Kind.OVERDUE
    if old.kind is not Kind.WORSE or old.verdict.base is None or old.verdict.head is None:
        return False
    between = [point for point in _since(old, line) if point.run.time < new.first_bad.time]
    was_back = not (old.gradual or new.gradual) and any(_is_back(old, point, line) for point in between)
    base, head = (
        line.in_own_unit(old.series.metric or "", v, old.verdict.unit) for v in (old.verdict.base, old.verdict.head)
    )
    return not was_back and abs((new.verdict.base or 0) - base) < abs((new.verdict.base or 0) - head)


def _since(change: Change, line: Line) -> list[Point]:
    """The points that can tell what became of it, from its first bad run on."""
    points = line.points
    if change.kind is Kind.WORSE:
        own = (point for point in line.measured if point.run.line == line.branch)
        points = [point for point in own if change.series.metric in point.values and not point.flags]
    return [point for point in points if point.run.time >= change.first_bad.time]


def _is_back(change: Change, point: Point, line: Line) -> bool:
    """Better than the bad level, and within its noise of the good one."""
    metric, was = change.series.metric or "", change.verdict
    base, head = (line.in_own_unit(metric, level, was.unit) for level in (was.base, was.head))
    worse_by = math.copysign(1, head - base) * (point.values[metric] - base)
    return worse_by <= abs(base) * line.tolerance(metric, change.min_change) and worse_by < abs(head - base)


def _conclude(change: Change, incident: Incident, judged: Judged, night: Night, excluded: Collection[str]) -> None:
    """Sets the state that a stored change has unless the history shows it again. An acceptance can be undone."""
    line, kind, metric = judged.line, change.kind, change.series.metric
    acceptances = line.accepted(kind, metric, change.branch)
    if kind.is_a_level:
        acceptances += [found for history in judged.pool for found in night.levels_accepted(history, metric)]
    accepted = {
        End.ACCEPTED: any(found.until >= change.first_bad.time for found in acceptances),
        End.UNJUDGED: (metric in line.history.metrics and not line.history.metrics[metric].better)
        or (kind is Kind.CHANGED and bool(line.measured) and not line.measured[-1].output),
        End.RETIRED: judged.is_retired,
        End.MUTED: change.verdict.matches(night.rules.mute),
    }
    later = _since(change, line)  # with the first bad run, which may have been resumed since
    if how := next((how for how, holds in accepted.items() if holds), None):
        change.end(Ending(how))
    elif change.first_bad.id in excluded and not change.paired:  # pairs made no use of that run's values
        change.end(Ending(End.EXCLUDED), later[-1].run.time if later else change.first_bad.time)
    elif not _needs_pairs(change, incident) and (good := _first_good(change, later, judged, night)):
        change.end(_mend(change, good, judged), max(point.run.time for point in (good, *later)))
    else:
        change.state, change.ending = State.OPEN, None


def _needs_pairs(change: Change, incident: Incident) -> bool:
    """In a blind series, a quiet night looks like the end of any slowdown that is not far beyond its noise."""
    if change.paired or incident.state_of(change) is not State.CONFIRMED or not change.verdict.blind:
        return change.paired
    return incident.verdict_of(change).severity < 2 * math.log1p(change.verdict.visible or math.inf)


def _first_good(change: Change, later: list[Point], judged: Judged, night: Night) -> Point | None:
    """The run with which it was mended, if it is."""
    line, kind, metric = judged.line, change.kind, change.series.metric
    if kind is Kind.CHANGED:
        return first_back(change, line, night.rules.read_output)
    if kind is Kind.WORSE:
        before_others = {other.last_good for other in judged.changes if other.series.metric == metric}
        first = None
        for point in later:
            first = (first or point) if _is_back(change, point, line) else None
            if first and (point is later[-1] or point.run in before_others):
                return first
        return None
    if kind is Kind.OVERDUE:
        newer = (p for p in (*line.history.points, *judged.elsewhere) if p.run.time > change.first_bad.time)
        return next((point for point in newer if point.run.line == line.branch), None)
    if kind is Kind.MISSING and not change.last_good and not metric:  # it had only not been reached
        return next((point for point in later if point.status is not Status.PENDING), None)
    if kind is Kind.NOT_BUILT and judged.later:
        later = [*later, Point(judged.later[0], None, {}, {})]
    return next((point for point in later if mends(point, kind, metric)), judged.mended_elsewhere(change))


def _mend(change: Change, good: Point, judged: Judged) -> Ending:
    metric, points = change.series.metric or "", judged.pooled_points
    if change.kind is Kind.WORSE:
        points = _since(change, judged.line)
    if not (bad := next((point for point in reversed(points) if point.run.time < good.run.time), None)):
        return Ending(End.MENDED, None, good.run)
    packages = differing_packages(bad.run.packages, good.run.packages) if bad.run.built else {}
    unit = about.unit if (about := judged.line.history.metrics.get(metric)) else ""
    return Ending(End.MENDED, bad.run, good.run, [bad.values.get(metric), good.values.get(metric)], unit, packages)


def _stands(change: Change, judged: Judged, night: Night, was_told: bool) -> bool:
    """Adds an open change that the history does not show to tonight's verdicts, unless today's flags hide it.

    One that nobody has heard of also waits while its bad runs are deleted and the good ones are not.
    """
    line, metric, rules = judged.line, change.series.metric, night.rules
    points = _since(change, line)
    is_withdrawn = line.points and not (points or was_told or change.first_bad.id in night.histories.by_id)
    if change.kind is Kind.OVERDUE or is_withdrawn:
        return False
    if change.kind is Kind.WORSE:
        about = line.history.metrics.get(metric or "")
        is_too_young = 0 < len(points) < rules.last and not judged.has_ended
        size = max(change.verdict.severity, math.log1p(change.min_change))
        if (is_too_young and not change.paired) or size < math.log1p((about and about.min_change) or rules.min_change):
            return False
    if not change.paired:
        change.newest = points[-1].run if points else change.newest
        why = "no later run shows that it is mended" if line.points else "its series has ended, and its runs are gone"
        why = change.verdict.reason if change.kind is Kind.CHANGED else why  # it has no figures beside that
        change.verdict = dataclasses.replace(change.verdict, reason=why)
    change.verdict = night.described(change.verdict, judged)
    if not (checked := next((checked for checked in judged.checks if checked.own.metric == metric), None)):
        judged.checks.append(checked := Checked(line, change.verdict))
    if change.paired:
        change.verdict = dataclasses.replace(change.verdict, visible=checked.own.visible, blind=checked.own.blind)
    checked.changes.insert(0, change)
    return True


def _identifier(change: Change, incidents: Iterable[Incident]) -> str:
    """A branch is judged anew at each of its runs, so there the branch stands for the first run."""
    first, setting = change.first_bad, change.series.setting
    for incident in incidents if change.gradual and first.started else ():
        for other in incident.open:
            is_near = abs(other.first_bad.time - first.time) <= ONE_DRIFT
            if other.gradual and is_near and (other.series.setting, other.branch) == (setting, change.branch):
                return incident.id
    on_branch = [change.branch, setting.env, setting.variant, first.hardware, change.apart]
    return files.short_digest([on_branch if change.branch else first.group or first.id, change.kind is Kind.OVERDUE])[
        :12
    ]


def _drop_outdated_findings(incident: Incident, excluded: Collection[str]) -> None:
    """Where the traced series is mended and others are not, they have another cause."""
    findings, starts = incident.findings, {change.series: change.first_bad.time for change in incident.open}
    paired = {change.series for change in incident.open if change.paired}
    valid = (retest for retest in findings.retests if retest.bad.id not in excluded or retest.series in paired)
    retests = [retest for retest in valid if retest.bad.time >= starts.get(retest.series, math.inf)]
    is_traced = any(retest.series == findings.traced for retest in retests)
    incident.findings = dataclasses.replace(findings, retests=retests) if is_traced else Findings(retests)


def _blame_machines(night: Night) -> None:
    """The machine is the likely cause where nearly all that is timed on it became slower, on the same build."""
    if not (slower := [change for incident in night.incidents for change in incident.open if change.word == "slower"]):
        return
    timed = (j for j in night.judged.values() if any(c.own.ratio and worsening_of(c.own) == "slower" for c in j.checks))
    cases = Counter(history.where for history in {judged.line.history for judged in timed})
    for incident in (incident for incident in night.shown if not incident.shown[0].paired):
        worst, good = incident.shown[0], incident.earliest.last_good
        bad = worst.newest if worst.gradual else incident.earliest.first_bad
        if worst in slower and good and good.build and good.build == bad.build:
            moved = _moved_between(good.time, bad.time, worst, slower)
            where = night.judged_for(worst).line.history.where
            incident.likely_machine = moved >= max(_FEWEST_CASES, _NEARLY_ALL * cases[where])


def _moved_between(start: float, end: float, worst: Change, slower: Sequence[Change]) -> int:
    """How many cases. A night may be several runs, each with an incident of its own."""
    own = (c for c in slower if (str(c.series.setting), c.apart) == (str(worst.series.setting), worst.apart))
    return len(
        {c.series.for_metric(None) for c in own if c.last_good and c.last_good.time < end and c.first_bad.time > start}
    )
