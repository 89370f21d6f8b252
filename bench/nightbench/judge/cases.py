"""The verdicts on one case. A failure, a skip or a lost metric stays news until it is mended or accepted."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from nightbench.judge.checked import Checked
from nightbench.judge.shifts import Line, MetricJudge
from nightbench.model.digest import LARGEST_VALUE
from nightbench.model.run import comes_and_goes
from nightbench.model.series import Point, RunInfo
from nightbench.model.verdict import Outcome, differing_packages

UNBUILT = "not built"


def check_case(line: Line, last: int, min_change: float) -> list[Checked]:
    if not line.points:
        return []
    newest = line.points[-1]
    if line.baseline:
        line = dataclasses.replace(
            line, baseline=[point for point in line.baseline if point.run.time < newest.run.time]
        )
    if not newest.run.built:
        what, streak = UNBUILT, _streak(line.points, lambda point: not point.run.built)
    else:
        line = dataclasses.replace(line, points=[point for point in line.points if point.run.built])
        if newest.status == "ok":
            return list(_check_metrics(line, last, min_change))
        what = "failed" if newest.status in ("failed", "oom", "timeout") else "skipped"
        streak = _streak(
            line.points, lambda point: point.status != "ok" and (point.status == "skipped") == (what == "skipped")
        )
    earlier = dataclasses.replace(line, points=line.points[: -len(streak)])
    good = next((point.run for point in reversed([*line.baseline, *earlier.points]) if point.status == "ok"), None)
    error = (newest.error or newest.run.error or "no reason was stored").partition("\n")[0][:200]
    if what == "skipped" and not good:
        return []
    reason = (
        f"it is now skipped: {error}"
        if what == "skipped"
        else error
        if what == UNBUILT
        else f"{newest.status}: {error}"
    )
    checked = news(line, None, what, reason, good, streak[0].run, newest.run)
    if what != UNBUILT:  # of what came before, only its regressions are still unknown
        last_good = len(earlier.points) - len(_streak(earlier.points, lambda point: point.status != "ok"))
        earlier = dataclasses.replace(earlier, points=earlier.points[:last_good])
    return [on_top_of(checked, check_case(earlier, last, min_change))]


def on_top_of(checked: Checked, hidden: Sequence[Checked]) -> Checked:
    """What was wrong before a case stopped giving numbers is not mended by that."""
    return dataclasses.replace(checked, older=tuple(alert for found in hidden for alert in found.alerts()))


def news(
    line: Line, metric: str | None, what: str, reason: str, good: RunInfo | None, first: RunInfo, newest: RunInfo
) -> Checked:
    """An acceptance holds until the series is good again."""
    if line.accepted_at(metric, ("news",), line.suffix, what) > (good.time if good else -math.inf):
        return Checked(line.verdict(metric, Outcome.INCONCLUSIVE, f"accepted: {reason}"), line.history, newest, good)
    verdict = line.verdict(metric, Outcome.FAILED if what in ("failed", UNBUILT) else Outcome.MISSING, reason)
    packages = differing_packages(good.packages, first.packages) if good and first.built else {}
    acceptance = {"kind": "news", "run": newest.started, "what": what}
    return Checked(
        dataclasses.replace(verdict, since=first.id, packages=packages), line.history, newest, good, acceptance, first
    )


def _streak(points: list[Point], belongs: Callable[[Point], bool]) -> list[Point]:
    return list(itertools.takewhile(belongs, reversed(points)))[::-1]


def _check_metrics(line: Line, last: int, min_change: float) -> Iterator[Checked]:
    judge, newest = MetricJudge(line, last, min_change), line.points[-1]
    for metric in (name for name, about in line.history.metrics.items() if about.better):
        if metric in newest.values:
            yield judge.check(metric)
        elif not comes_and_goes(metric):
            yield from _lost(line, metric, judge)


def _lost(line: Line, metric: str, judge: MetricJudge) -> Iterator[Checked]:
    newest = line.points[-1].run
    had = [point.run for point in (*line.baseline, *line.points) if metric in point.values]
    stray = line.history.strays.get((newest, metric))
    if not had and stray is None:
        return
    first = _streak([point for point in line.points if point.status == "ok"], lambda p: metric not in p.values)[0].run
    value = "too large or not a number" if stray is None or not abs(stray) < LARGEST_VALUE else f"{stray:g}"
    reason = "the metric is gone" if stray is None else f"its value is {value}, which is no measurement"
    checked = news(line, metric, "gone", reason, had[-1] if had else None, first, newest)
    if any(metric in point.values for point in line.points):
        checked = on_top_of(checked, [judge.check(metric)])
    if checked.acceptance or first is newest:
        yield checked
