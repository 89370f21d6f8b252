"""The verdicts on one case. Whatever went wrong lasts until a later run mends it, or someone accepts it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from nightbench.judge.outputs.nights import ReadOutput, judge_outputs, with_equal_work
from nightbench.judge.outputs.sides import beside_work, without_gains
from nightbench.judge.shifts import Line, MetricJudge
from nightbench.model.digest import LARGEST_VALUE
from nightbench.model.incident import Change, Kind, State
from nightbench.model.metrics import comes_and_goes
from nightbench.model.run import Status
from nightbench.model.series import Point
from nightbench.model.verdict import Verdict


@dataclass(eq=False)
class Checked:
    """The verdict on a metric, or on a whole case that gave no numbers."""

    line: Line
    own: Verdict
    changes: list[Change] = field(default_factory=list)  # that it stands for, oldest first

    @property
    def verdict(self) -> Verdict:
        """That of its newest change which stands. A new measurement may have cleared some."""
        verdicts = [change.verdict for change in self.changes]
        return next((v for v in reversed(verdicts) if v.verdict.is_bad), verdicts[-1] if verdicts else self.own)


def judge_case(line: Line, last: int, min_change: float, read: ReadOutput) -> tuple[list[Checked], list[Change]]:
    """The verdicts, and all that is wrong. What was wrong before a case stopped giving numbers is still wrong."""
    checks, changes = [], list[Change]()
    measured, comparable = [point for point in line.points if point.status is Status.OK], with_equal_work(line)
    for metric in [name for name, about in line.history.metrics.items() if about.better and measured]:
        if any(metric in point.values for point in reversed(comparable.points if comparable else measured)):
            verdict, shifts = MetricJudge(comparable or line, metric, last, min_change).judge()
            changes += shifts
        if metric in measured[-1].values:
            checks.append(Checked(line, verdict, shifts))
        elif not comes_and_goes(metric) and (lost := _trouble(line, Kind.MISSING, metric, measured)):
            changes.append(lost)
            if lost.state is State.OPEN:
                checks.append(Checked(line, lost.verdict, [lost]))
    if measured and (of_output := judge_outputs(line, read)):
        for checked in checks if comparable else ():
            checked.own = beside_work(checked.own, of_output[0])
        checks.append(Checked(line, *of_output))
        changes += of_output[1]
        for checked, verdict in zip(checks, without_gains([checked.own for checked in checks]), strict=True):
            checked.own = verdict
    if not line.points or (newest := line.points[-1]).status is Status.OK:
        return checks, changes
    troubles = list(_troubles(line))
    current = [trouble for trouble in troubles if trouble.kind is _kind_of(newest)]
    if not current or (newest.status is None and current[0].state is State.ACCEPTED):
        return [], changes + troubles
    return [Checked(line, current[0].verdict, current)], changes + troubles


def mends(point: Point, kind: Kind, metric: str | None) -> bool:
    """Whether this run shows that such a trouble is over."""
    if kind is Kind.NOT_BUILT:
        return point.run.built
    if kind is Kind.FAILED:
        return point.status is Status.OK
    if metric:
        return metric in point.values
    return point.run.built and point.status is not None and point.status.has_run


def _kind_of(point: Point) -> Kind:
    """Of a point that is not ok, or that lacks a metric."""
    if not point.run.built:
        return Kind.NOT_BUILT
    if point.status and (point.status.has_failed or point.status is Status.INTERRUPTED):
        return Kind.FAILED
    return Kind.MISSING


def _troubles(line: Line) -> Iterator[Change]:
    return filter(
        None, (_trouble(line, kind, None, line.points) for kind in (Kind.NOT_BUILT, Kind.FAILED, Kind.MISSING))
    )


def _trouble(line: Line, kind: Kind, metric: str | None, points: list[Point]) -> Change | None:
    """It began with the first of the points that show it, after the last one that would mend it."""
    since = itertools.takewhile(lambda point: not mends(point, kind, metric), reversed(points))
    good = next((point.run for point in reversed([*line.baseline, *points]) if mends(point, kind, metric)), None)
    if not (bad := [point for point in since if _kind_of(point) is kind][::-1]):
        return None
    stray = line.history.strays.get((bad[-1].run, metric or ""))
    if kind is Kind.MISSING and not good and stray is None and points[-1].status is not Status.PENDING:
        return None  # it never ran here
    verdict = line.verdict(metric, kind.outcome, _lost_metric(stray) if metric else _reason(bad[-1]))
    change = line.change(kind, verdict, good, bad[0].run, bad[-1].run)
    if any(found.until > (good.time if good else -math.inf) for found in line.accepted(kind, metric, line.branch)):
        change.state = State.ACCEPTED
        change.verdict = verdict.held_back(f"accepted: {verdict.reason}")
    return change


def _lost_metric(stray: float | None) -> str:
    if stray is None:
        return "the metric is gone"
    value = f"{stray:g}" if abs(stray) < LARGEST_VALUE else "too large or not a number"
    return f"its value is {value}, which is no measurement"


def _reason(point: Point) -> str:
    error = (point.error or point.run.error or "no reason was stored").partition("\n")[0][:200]
    if not point.run.built:
        return error
    match point.status:
        case None:
            return "the case is gone"
        case Status.SKIPPED:
            return f"it is now skipped: {error}"
        case Status.PENDING:
            return f"the run was cut short before this case: {error}"
        case _:
            return f"{point.status}: {error}"
