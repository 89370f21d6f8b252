"""An undecided verdict that looks worse must not pass in silence."""

import math
from collections.abc import Sequence

from nightbench.model.verdict import Verdict
from nightbench.stats.finding import Finding

_LOOKS = "looks "
_MOST_NAMED = 5


def looks_worse(finding: Finding, min_change: float) -> bool:
    return finding.verdict == "inconclusive" and (finding.change or 0.0) >= math.log1p(min_change)


def loud_reason(verdict: Verdict, remedy: str) -> str:
    size = f"{_factor(verdict) - 1:.0%} " if verdict.ratio else ""
    return f"{_LOOKS}{size}worse, and {remedy} would settle it: {verdict.reason}"


def warnings_for(verdicts: Sequence[Verdict]) -> list[str]:
    """One for each case, on the first of its metrics that looks worse."""
    firsts = {_title(v): v for v in reversed(verdicts) if v.reason.startswith(_LOOKS)}
    worse = sorted(firsts.values(), key=_factor, reverse=True)
    lines = [f"undecided: {_title(v)} ({v.metric}) {v.reason.partition(': ')[0]}" for v in worse[:_MOST_NAMED]]
    return lines + [f"undecided: {len(worse) - _MOST_NAMED} more cases look worse"] * (len(worse) > _MOST_NAMED)


def _title(verdict: Verdict) -> str:
    return verdict.case if verdict.suite in ("", verdict.case) else f"{verdict.suite}/{verdict.case}"


def _factor(verdict: Verdict) -> float:
    return max(verdict.ratio, 1 / verdict.ratio) if verdict.ratio else math.inf
