"""What stays out of a series' baseline: runs that were disturbed, and values that are no measurements."""

from collections import Counter
from statistics import median

from nightbench.model import units
from nightbench.model.digest import LARGEST_VALUE
from nightbench.model.series import CaseHistory, Point
from nightbench.stats.history import FEWEST_RUNS

_RECENT, _LASTING = 20, 7  # runs
_SLOW_CLOCK = 0.95  # of the usual one
OF_THE_BUILD = {"no-cuda-graphs"}  # these say why the build is slow, not that the measurement was disturbed
_NEVER_USUAL = {"incomplete"}  # the numbers of a process that failed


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


_LARGEST_COUNT = 1000  # of the things that can truly fall to none, such as graph breaks
_FIRST_RUNS = 5


def move_strays(history: CaseHistory) -> None:
    """Moves them from the points to `history.strays`."""
    for metric, about in history.metrics.items():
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
