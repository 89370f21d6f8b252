"""What a statistical method concludes about one series."""

import math

from nightbench.model.verdict import Finding, Outcome

ERROR_RATE = 0.02


def worsening(base: float, head: float, better: str) -> float:
    """The log of the ratio. Where there is none, as for a count that was zero, a bounded relative difference."""
    if base > 0 and head > 0:
        change = math.log(head) - math.log(base)
    else:
        change = 2 * (head - base) / (abs(head) + abs(base)) if head != base else 0.0
    return change if better == "lower" else -change


def from_interval(change: float, low: float, high: float, min_change: float, evidence: str) -> Finding:
    """A change is called when the interval shows that there is one, and the estimate says that it matters."""
    margin = math.log1p(min_change)
    if low > 0 and change >= margin:
        return Finding(Outcome.REGRESSED, f"worse {evidence}", change, low, high)
    if high < 0 and change <= -margin:
        return Finding(Outcome.IMPROVED, f"better {evidence}", change, low, high)
    if -margin <= low and high <= margin:
        return Finding(Outcome.SAME, f"within {100 * min_change:g}% {evidence}", change, low, high)
    reason = f"a change of {100 * min_change:g}% is neither shown nor ruled out {evidence}"
    return Finding(Outcome.INCONCLUSIVE, reason, change, low, high)


def error_shares(cases: int, metrics: int) -> list[float]:
    """Splits the error rate over all cases, then over one case's metrics. Its first metric gets half."""
    share = ERROR_RATE / cases
    return [share] if metrics == 1 else [share / 2, *[share / 2 / (metrics - 1)] * (metrics - 1)]
