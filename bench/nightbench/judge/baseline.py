"""Which of a series' runs were disturbed, judged by what is usual for that series."""

from collections import Counter
from statistics import median

from nightbench.model import units
from nightbench.model.digest import LARGEST_VALUE
from nightbench.model.series import CaseHistory, Point
from nightbench.stats.history import FEWEST_RUNS

_RECENT = 20
_SLOW_CLOCK = 0.95  # of the usual one
OF_THE_BUILD = {"no-cuda-graphs"}  # these say why the build is slow, not that the measurement was disturbed
_NEVER_USUAL = {"incomplete"}  # the numbers of a process that failed


def with_unusual_flags(points: list[Point]) -> list[Point]:
    """The points, less the flags that the series nearly always has: a busy runner's, or a card's at its cap."""
    points = _by_clock(points)
    if not any(point.flags for point in points):
        return points
    points = [_without(point, OF_THE_BUILD) for point in points]
    recent = points[-_RECENT:]
    flagged = [point for point in recent if point.flags]
    if len(recent) - len(flagged) >= FEWEST_RUNS or len(flagged) < FEWEST_RUNS:
        return points
    counts = Counter(flag for point in flagged for flag in point.flags)
    usual = {flag for flag, count in counts.items() if 2 * count >= len(recent)} - _NEVER_USUAL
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
            f"{history.name * (not history.suite)} {metric}", about.unit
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
