"""An undecided verdict that looks worse must not pass in silence."""

import dataclasses
import math
from collections.abc import Sequence

from nightbench.model.verdict import Doubt, Finding, Outcome, Verdict

_MOST_NAMED = 5


def looks_worse(finding: Finding, min_change: float) -> bool:
    return finding.verdict is Outcome.INCONCLUSIVE and (finding.change or 0.0) >= math.log1p(min_change)


def as_undecided(verdict: Verdict, remedy: str) -> Verdict:
    size = f"{_factor(verdict) - 1:.0%} " if verdict.ratio else ""
    advice = f"looks {size}worse, and {remedy} would settle it"
    return dataclasses.replace(verdict.held_back(f"{advice}: {verdict.reason}", Doubt.LOOKS_WORSE), advice=advice)


def warnings_for(verdicts: Sequence[Verdict]) -> list[str]:
    """One for each case, on the first of its metrics that looks worse."""
    firsts = {verdict.title: verdict for verdict in reversed(verdicts) if verdict.doubt is Doubt.LOOKS_WORSE}
    worse = sorted(firsts.values(), key=_factor, reverse=True)
    lines = [f"undecided: {verdict.title} ({verdict.metric}) {verdict.advice}" for verdict in worse[:_MOST_NAMED]]
    if len(worse) > _MOST_NAMED:
        lines.append(f"undecided: {len(worse) - _MOST_NAMED} more cases look worse")
    return lines


def _factor(verdict: Verdict) -> float:
    return max(verdict.ratio, 1 / verdict.ratio) if verdict.ratio else math.inf
