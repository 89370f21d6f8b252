"""Which of a series' runs were disturbed, judged by what is usual for that series."""

from collections import Counter
from statistics import median

from nightbench.model.series import Point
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
