"""Brings the stored incidents up to date with tonight's verdicts.

A stored change keeps its incident while the history shows it, even if its start is dated anew. That the history no
longer shows it proves nothing: a runner may lack its runs, or a flag may hide it. It ends only on evidence.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from nightbench.base import files
from nightbench.judge.cases import Checked, mends
from nightbench.judge.night import Judged, Night
from nightbench.judge.shifts import Line
from nightbench.model.dates import DAY
from nightbench.model.incident import Change, Findings, Incident, Kind, State
from nightbench.model.run import Status
from nightbench.model.series import Point
from nightbench.model.verdict import Doubt, worsening_of

_NEARLY_ALL, _FEWEST_CASES = 0.8, 3
_ONE_DRIFT = 10 * DAY  # noise blurs where each series of a drift began, by up to so long


def update_incidents(night: Night, stored: Iterable[Incident], excluded: Collection[str] = ()) -> None:
    incidents = {incident.id: incident for incident in stored}
    cases = {change: judged for judged in night.judged.values() for change in judged.changes}
    found = dict.fromkeys(change for change in cases if change.state is State.OPEN and not change.verdict.muted)
    owners = {c: incident for incident in incidents.values() for c in incident.changes if c.state is not State.MENDED}
    cases |= {old: night.judged_for(old) for old in owners}
    for old in owners:
        _conclude(old, cases[old], night, excluded)
    for is_same in (_has_same_start, _has_moved):
        for old, incident in list(owners.items()):
            alike = (c for c in cases[old].changes if (c.kind, c.series.metric) == (old.kind, old.series.metric))
            if new := next((c for c in alike if c in found and is_same(old, c, cases[old].line)), None):
                incident.changes[incident.changes.index(old)], new.series = new, old.series
                del found[new], owners[old]
    for new in sorted(found, key=lambda change: change.first_bad.time):
        name = _identifier(new, incidents.values())
        incident = incidents.setdefault(name, Incident(name))
        earlier = [c for c in incident.changes if (c.series, c.kind) == (new.series, new.kind)]
        incident.changes = [*(change for change in incident.changes if change not in earlier), new]
    for incident in incidents.values():
        for change in incident.open:
            judged = cases[change]
            if change not in owners or _stands(change, judged, night, bool(incident.deliveries)):
                change.is_shown = night.shows(judged) and night.chooses(judged.line.history, change.series.metric)
        _drop_outdated_findings(incident, excluded)
    night.incidents = list(incidents.values())
    _blame_machines(night)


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


def _conclude(change: Change, judged: Judged, night: Night, excluded: Collection[str]) -> None:
    """Sets the state that a stored change has unless the history shows it again. An acceptance can be undone."""
    line, kind, metric = judged.line, change.kind, change.series.metric
    later = _since(change, line)  # with the first bad run, which may have been resumed since
    if kind is Kind.WORSE:
        before_others = {other.last_good for other in judged.changes if other.series.metric == metric}
        telling = (point for point in later if point is later[-1] or point.run in before_others)
        is_mended = any(_is_back(change, point, line) for point in telling)
    elif kind is Kind.OVERDUE:
        is_mended = bool(line.points) and judged.newest.time > change.first_bad.time
    elif kind is Kind.MISSING and not change.last_good and not metric:
        is_mended = any(point.status is not Status.PENDING for point in later)  # it had only not been reached
    else:
        is_mended = any(mends(point, kind, metric) for point in later) or (
            kind is Kind.NOT_BUILT and bool(judged.later)
        )
    is_unjudged = metric in line.history.metrics and not line.history.metrics[metric].better
    is_accepted = any(found.until >= change.first_bad.time for found in line.accepted(kind, metric, change.branch))
    if is_accepted or is_unjudged or judged.is_retired or change.verdict.matches(night.rules.mute):
        change.state = State.ACCEPTED
    elif is_mended or change.first_bad.id in excluded:
        change.state, change.ended = State.MENDED, later[-1].run.time if later else change.first_bad.time
    else:
        change.state = State.OPEN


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
        if is_too_young or change.verdict.severity < math.log1p((about and about.min_change) or rules.min_change):
            return False
    change.newest = points[-1].run if points else change.newest
    reason = "no later run shows that it is mended" if line.points else "its series has ended, and its runs are gone"
    change.verdict = night.described(dataclasses.replace(change.verdict, reason=reason), judged)
    if not (checked := next((checked for checked in judged.checks if checked.own.metric == metric), None)):
        judged.checks.append(checked := Checked(line, change.verdict))
    checked.changes.insert(0, change)
    return True


def _identifier(change: Change, incidents: Iterable[Incident]) -> str:
    """A branch is judged anew at each of its runs, so there the branch stands for the first run."""
    first, setting = change.first_bad, change.series.setting
    for incident in incidents if change.gradual and first.started else ():
        for other in incident.open:
            is_near = abs(other.first_bad.time - first.time) <= _ONE_DRIFT
            if other.gradual and is_near and (other.series.setting, other.branch) == (setting, change.branch):
                return incident.id
    on_branch = [change.branch, setting.env, setting.variant, first.hardware, change.apart]
    return files.short_digest([on_branch if change.branch else first.group or first.id, change.kind is Kind.OVERDUE])[
        :12
    ]


def _drop_outdated_findings(incident: Incident, excluded: Collection[str]) -> None:
    """Where the traced series is mended and others are not, they have another cause."""
    findings, starts = incident.findings, {change.series: change.first_bad.time for change in incident.open}
    retests = [r for r in findings.retests if r.bad.id not in excluded and r.bad.time >= starts.get(r.series, math.inf)]
    is_traced = any(retest.series == findings.traced for retest in retests)
    incident.findings = dataclasses.replace(findings, retests=retests) if is_traced else Findings(retests)


def _blame_machines(night: Night) -> None:
    """The machine is the likely cause where nearly all that is timed on it became slower, on the same build."""
    if not (slower := [change for incident in night.incidents for change in incident.open if change.word == "slower"]):
        return
    timed = (j for j in night.judged.values() if any(c.own.ratio and worsening_of(c.own) == "slower" for c in j.checks))
    cases = Counter(history.where for history in {judged.line.history for judged in timed})
    for incident in night.shown:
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
