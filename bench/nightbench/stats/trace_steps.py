"""Whether one figure differs between the steps of two traces."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from nightbench.model.verdict import Finding
from nightbench.stats.comparison import ERROR_RATE, EXACTLY_EQUAL, from_interval, spread_of, t_quantile

_ERRORS = 2.5
_FEWEST_STEPS, _FEWEST_ALIKE = 3, 4
_NOISE_OF_FEW_STEPS = 0.05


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
    agree = len(changes) >= _FEWEST_ALIKE and (min(changes) > 0 or max(changes) < 0)
    return agree or abs(fmean(changes)) > _ERRORS * _error(base, head, spread_of(changes))


def judge_steps(base: Sequence[float], head: Sequence[float], least_noise: float, min_change: float) -> Finding:
    if list(base) == list(head):
        return EXACTLY_EQUAL
    old, new, steps = max(fmean(base), 1e-12), max(fmean(head), 1e-12), min(len(base), len(head))
    noise = least_noise if steps >= _FEWEST_STEPS else max(least_noise, _NOISE_OF_FEW_STEPS)
    reach, evidence = _ERRORS * noise, f"assuming {noise:.1%} of noise between two runs"
    if steps >= _FEWEST_STEPS:
        error = _error(base, head, stdev(changes := differences(base, head))) / math.sqrt(old * new)
        if (of_steps := t_quantile(ERROR_RATE, len(changes) - 1) * error) > reach:
            reach, evidence = of_steps, "given the scatter of the steps"
    change = math.log(new / old)
    return from_interval(change, change - reach, change + reach, min_change, evidence)
