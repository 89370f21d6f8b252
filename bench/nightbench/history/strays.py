"""Values that are no measurements: a time of zero, a -1 that stands for a failure, a number too large to use."""

from statistics import median

from nightbench.history.digest import LARGEST_VALUE
from nightbench.model import units
from nightbench.model.series import CaseHistory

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
