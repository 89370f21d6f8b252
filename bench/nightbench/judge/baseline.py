"""What makes a series' baseline: the default branch's runs, less disturbed ones and values that are no measurements.

Every other run gets a line of its own.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from statistics import median

from nightbench.model import units
from nightbench.model.dates import CLOCK_ERROR, DAY
from nightbench.model.digest import LARGEST_VALUE
from nightbench.model.metrics import MEMORY_GROWTH
from nightbench.model.series import CaseHistory, Point, RunInfo
from nightbench.stats.history import FEWEST_RUNS

FUTURE = "a date in the future"
_USUAL = ("main", "master")
_FEWEST_AHEAD = 3

# Says whether a commit is on a branch, as the project's git knows it today.
OnBranch = Callable[[str, str], bool]
_RECENT, _LASTING = 20, 7  # runs
_SLOW_CLOCK = 0.95  # of the usual one
# These describe the code that ran, and do not say that the measurement was disturbed.
OF_THE_BUILD = {"no-cuda-graphs", "eager", "drifting", "first-call"}
_NEVER_USUAL = {"incomplete"}  # the numbers of a process that failed
_LARGEST_COUNT = 1000  # of the things that can truly fall to none, such as graph breaks
_FIRST_RUNS = 5


def order_by_date(runs: Sequence[RunInfo], measured: Collection[str], now: float) -> None:
    """Marks the runs whose date is in the future. Those that this chain has `measured` are the newest, whatever theirs.

    Where the runs go on day by day from the past into the future, it is this machine's clock that is behind.
    """
    earlier = sorted((run for run in runs if run.id not in measured), key=lambda run: run.time)
    future = [run for run in earlier if run.time > now + CLOCK_ERROR]
    steps = itertools.pairwise(earlier[max(0, len(earlier) - len(future) - 1) :])
    unbroken = len(list(itertools.takewhile(lambda pair: pair[1].time - pair[0].time < 1.5 * DAY, steps)))
    if len(future) < len(earlier):
        for run in future[unbroken:] if unbroken >= _FEWEST_AHEAD else future:
            run.line = FUTURE
    newest = max((run.time for run in earlier if run.line != FUTURE), default=0.0)
    for run in sorted((run for run in runs if run.id in measured), key=lambda run: run.time):
        run.time = newest = run.time if run.time > newest else newest + 1


def assign_lines(runs: Sequence[RunInfo], configured: str | None, on_branch: OnBranch) -> dict[str, str | None]:
    """Sets each run's `line`, and returns each project's default branch. `runs` are oldest first."""
    defaults = {}
    for repo in dict.fromkeys(run.repo for run in runs):
        own = [run for run in runs if run.repo == repo and run.line != FUTURE]
        default = defaults[repo] = configured or _default_branch(own)
        mainline = _mainline(own, default, configured)
        mainline |= _unplaced(own, mainline, default, on_branch)
        for run in own:
            name = run.branch if run.branch and (run.branch != default or run in mainline) else "HEAD"
            if run.dirty:
                run.line = f"{name} (dirty)"
            elif run not in mainline:
                run.line = name
    return defaults


def _default_branch(runs: Sequence[RunInfo]) -> str | None:
    """As git last said; else main or master; else the commonest."""
    named = [run.branch for run in runs if run.branch]
    said = next((run.default_branch for run in reversed(runs) if run.default_branch), None)
    usual = [name for name in named if name in _USUAL]
    turns = [name for name, _ in itertools.groupby(usual)]
    if turns == ["master", "main"] and said in (None, *_USUAL):
        return "main"  # it was renamed, which a clone may not know yet
    return said or next((name for name, _ in Counter(usual[-_RECENT:] or named).most_common()), None)


def _mainline(runs: Sequence[RunInfo], default: str | None, configured: str | None) -> set[RunInfo]:
    """The runs that are known to be of the default branch, under its name of that day."""
    found = set()
    for run in runs:
        heeded = not configured or run.default_branch in (None, configured)
        said = run.on_default_branch if heeded else None
        has_no_branch = not run.branch and (not run.sha or run.ingested)
        if said or (said is None and (has_no_branch or (run.branch and run.branch == default))):
            found.add(run)
    first = next((index for index, run in enumerate(runs) if run.branch == default), len(runs))
    former = _default_branch(runs[:first]) if 0 < first < len(runs) else None
    has_ended = not any(run.branch == former for run in runs[first:])
    if former and (has_ended or {former, default} == set(_USUAL)):
        found.update(r for r in runs[:first] if r.branch == former and r.on_default_branch is not False)
    return found


def _unplaced(
    runs: Sequence[RunInfo], mainline: set[RunInfo], default: str | None, on_branch: OnBranch
) -> set[RunInfo]:
    """Of the detached commits on which git said nothing at the time, those that count as the default branch."""
    commits = {run.sha for run in mainline}
    named = {(run.env, run.hardware) for run in mainline if run.branch}
    return {
        run
        for run in runs
        if run not in mainline and not run.branch and run.sha and run.on_default_branch is None
        # A runner that only ever checks out commits has no other history.
        if (run.env, run.hardware) not in named or run.sha in commits or (default and on_branch(run.sha, default))
    }


def with_unusual_flags(points: list[Point]) -> list[Point]:
    """The points, less the flags that have become usual, as on a busy runner or a card at its power cap.

    A series that is nearly always flagged, or has been for a week, would otherwise never be judged.
    """
    points = _by_clock(points)
    if not any(point.flags for point in points):
        return points
    points = [_without(point, OF_THE_BUILD) for point in points]
    recent = points[-_RECENT:]
    flagged = [point for point in recent if point.flags]
    has_few_clean = len(flagged) >= FEWEST_RUNS > len(recent) - len(flagged)
    if not has_few_clean and sum(bool(point.flags) for point in points[-_LASTING:]) < _LASTING:
        return points
    counts = Counter(flag for point in flagged for flag in point.flags)
    usual = {flag for flag, count in counts.items() if 3 * count >= len(flagged)} - _NEVER_USUAL
    return [_without(point, usual) for point in points]


def _by_clock(points: list[Point]) -> list[Point]:
    """An unlocked card is throttled when it is well below its own usual clock, whatever reason its driver gives."""
    clocks = [point.clock for point in points[-_RECENT:] if point.clock]
    if len(clocks) < FEWEST_RUNS:
        return points
    usual, judged = median(clocks), []
    for point in points:
        flags = {name: text for name, text in point.flags.items() if name != "throttled" or not point.clock}
        if point.clock and point.clock < _SLOW_CLOCK * usual:
            flags["throttled"] = f"its clock was {point.clock:.0f} MHz, and is usually {usual:.0f}"
        judged.append(_with(point, flags))
    return judged


def _without(point: Point, names: set[str]) -> Point:
    return _with(point, {name: text for name, text in point.flags.items() if name not in names})


def _with(point: Point, flags: dict[str, str]) -> Point:
    return point if flags == point.flags else point._replace(flags=flags)


def move_strays(history: CaseHistory) -> None:
    """Moves them from the points to `history.strays`."""
    for metric, about in history.metrics.items():
        if metric == MEMORY_GROWTH or about.is_exact:  # zero is a usual value
            continue
        points = [point for point in history.points if metric in point.values]
        values = [point.values[metric] for point in points]
        is_time = about.better != "higher" and units.measures_time(
            metric if history.key.suite else history.key.case, about.unit
        )
        for index in _strays(values, is_time, about.better):
            history.strays[points[index].run, metric] = points[index].values.pop(metric)


def _strays(values: list[float], is_time: bool, better: str | None) -> set[int]:
    found = {index for index, value in enumerate(values) if not abs(value) < LARGEST_VALUE}
    positive = [value for value in values if 0 < value < LARGEST_VALUE]
    negative = {index for index, value in enumerate(values) if value < 0}
    zeros = {index for index, value in enumerate(values) if value == 0}
    is_signed = len({values[index] for index in negative}) > 2 and 4 * len(negative) > len(values)
    if is_time and positive and min(negative, default=0) >= _FIRST_RUNS:
        is_signed = False  # a time that may be negative, such as an overhead, shows that from its start
    if is_signed or not (positive or zeros):
        return found
    is_count = all(value == int(value) for value in positive) and median(positive or [0]) < _LARGEST_COUNT
    if positive and (is_time or (not is_count and len(zeros) < len(positive))):
        # A rate that fell to zero, and is still there, is a regression.
        last = max(index for index, value in enumerate(values) if value) if better == "higher" else len(values)
        found |= {index for index in zeros if index < last}
    return found | negative
