"""The outputs of one case from night to night: when they changed, and whether they are back.

A history holds only a digest of each output. Fingerprints are read from the runs, and only where the digests differ.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nightbench.base.words import counted
from nightbench.judge.outputs.gaps import MOST_SAMPLES, Fit, Weighed, draws_differ, weigh
from nightbench.judge.outputs.sides import OTHER_DRAWS, changed, concluded, suspected
from nightbench.judge.shifts import Line
from nightbench.model.incident import Change, Kind
from nightbench.model.metrics import OUTPUT
from nightbench.model.run import NO_OUTPUT, Output, Status
from nightbench.model.series import Point, RunInfo
from nightbench.model.verdict import Verdict

_MOST_READ = 12  # runs of one case. An older change stands as a stored incident

# Gives the fingerprint that has this digest, if the run can be read.
ReadOutput = Callable[[RunInfo, str], Output | None]


class Seen(NamedTuple):
    point: Point
    output: Output


@dataclass
class Level:
    """Runs whose outputs count as the same."""

    members: list[Seen]
    before: "Level | None" = None  # from which it has changed
    found: Weighed | None = None  # of its first member against that
    witnesses: list[Output] = field(default_factory=list)  # of the scatter, until it has two members

    @property
    def outputs(self) -> list[Output]:
        return [member.output for member in self.members]

    def weigh(self, output: Output) -> Weighed:
        """Where the last two agree, the earlier scatter was rather a change that nothing could prove then."""
        own = self.outputs
        if output.is_only_work:
            return weigh(own, output, [*self.witnesses, *own])
        samples = own[-MOST_SAMPLES:] if own[1:] else self.witnesses
        if (found := weigh(own, output, samples)).fit in (Fit.SAME, Fit.BEYOND):
            return found
        return max(found, weigh(own, output, samples[-2:]), key=_is_beyond)


def _is_beyond(found: Weighed) -> bool:
    return found.fit is Fit.BEYOND


def _recent(points: Sequence[Point], read: ReadOutput) -> list[Seen]:
    groups = [list(group) for _, group in itertools.groupby(points, lambda point: point.output)]
    newest = {group[0].output: group[-1].run for group in groups[-_MOST_READ:]}
    outputs = {digest: Output.of_work_in(digest) for digest in {point.output for point in points}}  # however old
    outputs |= {digest: outputs[digest] or read(run, digest) for digest, run in newest.items()}
    groups = groups if points and Output.of_work_in(points[-1].output) else groups[-_MOST_READ:]
    return [Seen(point, output) for group in groups for point in group if (output := outputs[point.output])]


def level_of(points: Sequence[Point], read: ReadOutput, accepted_until: float = 0) -> tuple[Level, Weighed] | None:
    """The level of the last point, which leads to those before it, and how that point fits."""
    if not (seen := _recent(points, read)):
        return None
    level, found = Level(seen[:1]), Weighed(Fit.SAME, error=0.0)
    for now, following in itertools.zip_longest(seen[1:], seen[2:]):
        found = level.weigh(now.output)
        if found.fit is not Fit.SAME and (back := _earlier_level(level, now.output)):
            level, found = back, back.weigh(now.output)
        elif following and found.fit is not Fit.SAME and not (now.output.is_only_work and level.members[1:]):
            # That it stays so shows that it does not vary by itself.
            found = max(found, weigh(level.outputs, now.output, [now.output, following.output]), key=_is_beyond)
        witnesses = level.outputs[-MOST_SAMPLES:] if level.members[1:] else []
        if found.fit is not Fit.BEYOND:
            level.members.append(now)
        elif found.error is not None and draws_differ(level.outputs[-1], now.output):
            level, found = replace(level, members=[now], witnesses=witnesses), found._replace(fit=Fit.UNSURE)
        else:
            level = Level([now], None if now.point.run.time <= accepted_until else level, found, witnesses)
    return level, found


def _earlier_level(level: Level, output: Output) -> Level | None:
    earlier = level.before
    while earlier and ((found := earlier.weigh(output)).fit > Fit.SCATTERED or found.is_blind):
        earlier = earlier.before
    return earlier


def _with_outputs(line: Line) -> list[Point]:
    return [point for point in (*line.baseline, *line.points) if point.output and point.status is Status.OK]


def judge_outputs(line: Line, read: ReadOutput, mended: float = 0) -> tuple[Verdict, list[Change]] | None:
    """The verdict, and every change that still lasts, oldest first. None where there is nothing to judge.

    `mended` is the time of a run whose output is known to be right again.
    """
    points, blank = _with_outputs(line), line.verdict(OUTPUT)
    if not points or points[-1].run is not line.measured[-1].run or points[-1].run.line != line.branch:
        return None
    # Until a case first returns something, there is nothing that could change.
    if not (points := list(itertools.dropwhile(lambda point: point.output == NO_OUTPUT, points))):
        return None
    if len(points) == 1:
        return replace(blank, reason="no earlier run has a fingerprint of it"), []
    if len({point.output for point in points}) == 1:
        return concluded(blank, Weighed(Fit.SAME), (), "", f"in {len(points)} runs"), []
    accepted = [each.until for branch in (None, line.branch) for each in line.accepted(Kind.CHANGED, OUTPUT, branch)]
    judged = level_of(points, read, max([mended, *accepted]))
    if not judged or judged[0].members[-1].point is not points[-1]:
        return replace(blank, reason="its fingerprint cannot be read"), []
    (level, found), changes = judged, list[Change]()
    newest = level
    while level.before and level.found and (first := level.members[0].point.run).line == line.branch:
        good, last = level.before.members[-1].point.run, level.members[-1].point.run
        changes.insert(0, line.change(Kind.CHANGED, changed(blank, level.found), good, first, last))
        level = level.before
    if changes:
        return changes[-1].verdict, changes
    if found.fit is Fit.BEYOND:
        return concluded(blank, Weighed(Fit.SAME), (), "", "to the output that now counts as right"), []
    if found.fit is Fit.UNSURE:
        why = "too few runs show whether it varies by itself" if newest.members[1:] else OTHER_DRAWS
        return suspected(blank, found, f"{why}. `compare` would settle it"), []
    evidence = f"in {counted(len(newest.members), 'run')}"
    return concluded(blank, found, newest.outputs[-1:], "it varies from run to run", evidence), []


def with_equal_work(line: Line) -> Line | None:
    """Without the runs whose work was other than the newest run's. None for a case that counts no work."""
    if not Output.of_work_in(next((point.output for point in reversed(line.points) if point.status is Status.OK), "")):
        return None
    points = [point for point in _with_outputs(line) if Output.of_work_in(point.output)]
    judged = level_of(points, lambda *_: None)
    other = {point.run for point in points}.difference(each.point.run for each in (judged[0].members if judged else ()))
    own, baseline = ([point for point in each if point.run not in other] for each in (line.points, line.baseline))
    return replace(line, points=own, baseline=baseline)


def first_back(change: Change, line: Line, read: ReadOutput) -> Point | None:
    """The run since which the output is again what it was before the change."""
    points, good = _with_outputs(line), change.last_good
    own = [point for point in points if point.run.line == line.branch and point.run.time >= change.first_bad.time]
    earlier = [point for point in points if good and point.run.time <= good.time]
    if not (own and (judged := level_of(earlier[-MOST_SAMPLES:], read))):
        return None
    first = None
    for seen in reversed(_recent(own, read)):
        if judged[0].weigh(seen.output).fit > Fit.SCATTERED:
            break
        first = seen.point
    return first
