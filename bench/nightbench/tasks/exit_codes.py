"""Turns the cases' statuses, and verdicts, into the task's exit code."""

from collections.abc import Sequence

from nightbench.base.errors import Regression, RunFailure
from nightbench.base.words import listed
from nightbench.model.run import Run, RunStatus
from nightbench.model.verdict import Doubt, Outcome, Verdict, on_figures

_MOST_NAMED = 5


def raise_for_failed_cases(runs: list[Run]) -> None:
    cases = [case for run in runs for case in run.cases]
    if failed := [case for case in cases if case.status.has_failed]:
        names = listed((f"{case.title} ({case.status})" for case in failed), _MOST_NAMED, "; ")
        raise RunFailure(f"{len(failed)} of {len(cases)} cases failed: {names}")
    for run in runs:
        if run.status is not RunStatus.OK:
            raise RunFailure(f"no case ran: all were skipped, the first because {run.cases[0].error}")


def raise_if_nothing_compared(verdicts: list[Verdict]) -> None:
    """Equal outputs make up for no timing that was asked for."""
    asked = on_figures(verdicts)
    if not any(verdict.has_compared and verdict.verdict is not Outcome.MISSING for verdict in asked):
        reasons = listed({v.reason: f"{v.title}: {v.reason}" for v in asked}.values(), 3, "; ")
        hint = ""
        if any(verdict.error and verdict.verdict is Outcome.INCONCLUSIVE for verdict in verdicts):
            hint = "\nA commit's checkout lacks what git ignores. "
            hint += "Name data by its full path and Python as {python}, and give code a `build`"
        raise RunFailure(f"nothing was compared. {reasons}{hint}")


def raise_for_verdicts(verdicts: list[Verdict], fail_on: Sequence[str]) -> None:
    """A large slowdown never passes for lack of time."""

    def word_of(verdict: Verdict) -> str | None:
        if verdict.doubt is Doubt.LOOKS_MUCH_WORSE and Outcome.REGRESSED in fail_on:
            return "undecided, and looks much worse"
        return verdict.verdict if verdict.verdict in fail_on else None

    if bad := [(verdict, word) for verdict in verdicts if not verdict.muted and (word := word_of(verdict))]:
        names = (f"{v.case} ({v.metric}): {word}" if v.metric else f"{v.case}: {word}" for v, word in bad)
        raise Regression(listed(names, _MOST_NAMED, "; "))
