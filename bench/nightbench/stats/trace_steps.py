"""Whether one figure differs between the steps of two traces."""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev

from nightbench.model.verdict import Finding, Outcome
from nightbench.stats.comparison import MAD_TO_SD, from_interval

_ERRORS = 2.5
_FEWEST_STEPS, _FEWEST_ALIKE = 3, 4
# Between two processes: as is assumed of too few steps, and the least that more steps are trusted to show.
_ASSUMED_NOISE, _LEAST_NOISE = 0.05, 0.005


def differences(base: Sequence[float], head: Sequence[float]) -> list[float]:
    """Step by step. Where the traces have unequal numbers of steps, of each from the other trace's mean."""
    if len(base) == len(head):
        return [new - old for old, new in zip(base, head, strict=True)]
    old, new = fmean(base), fmean(head)
    return [*(value - old for value in head), *(new - value for value in base)]


def _error(base: Sequence[float], head: Sequence[float], scatter: float) -> float:
    return scatter * math.sqrt(1 / len(base) + (0 if len(base) == len(head) else 1 / len(head)))


def stands_out(base: Sequence[float], head: Sequence[float]) -> bool:
    """Whether the means differ by more than most steps scatter. A stall in one step of steady ones does."""
    changes = differences(base, head)
    middle = median(changes)
    scatter = MAD_TO_SD * median(abs(change - middle) for change in changes)
    agree = len(changes) >= _FEWEST_ALIKE and (min(changes) > 0 or max(changes) < 0)
    return agree or abs(fmean(changes)) > _ERRORS * _error(base, head, scatter)


def judge_steps(base: Sequence[float], head: Sequence[float], min_change: float) -> Finding:
    if list(base) == list(head):
        return Finding(Outcome.SAME, "exactly equal", 0.0, 0.0, 0.0)
    old, new = max(fmean(base), 1e-12), max(fmean(head), 1e-12)
    noise, evidence = _ASSUMED_NOISE, f"assuming {_ASSUMED_NOISE:.0%} of noise, as the steps are too few"
    if min(len(base), len(head)) >= _FEWEST_STEPS:
        noise = max(_LEAST_NOISE, _error(base, head, stdev(differences(base, head))) / math.sqrt(old * new))
        evidence = "given the scatter of the steps"
    change = math.log(new / old)
    return from_interval(change, change - _ERRORS * noise, change + _ERRORS * noise, min_change, evidence)
