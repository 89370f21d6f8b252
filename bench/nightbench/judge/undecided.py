"""The warnings about cases that are undecided and look worse."""

from collections.abc import Sequence

from nightbench.model.verdict import Doubt, Verdict

_MOST_NAMED = 5


def warnings_for(verdicts: Sequence[Verdict]) -> list[str]:
    """One for each undecided case, on the first of its metrics that looks worse."""
    firsts = {verdict.title: verdict for verdict in reversed(verdicts) if verdict.doubt is Doubt.LOOKS_WORSE}
    worse = sorted(firsts.values(), key=lambda verdict: verdict.severity, reverse=True)
    lines = [f"undecided: {verdict.title} ({verdict.metric}) {verdict.advice}" for verdict in worse[:_MOST_NAMED]]
    if len(worse) > _MOST_NAMED:
        lines.append(f"undecided: {len(worse) - _MOST_NAMED} more cases look worse")
    return lines
