"""Turns the cases' statuses, and verdicts, into the task's exit code."""

from collections.abc import Sequence

from nightbench.base.errors import Regression, RunFailure
from nightbench.base.words import listed
from nightbench.model.run import Run, RunStatus
from nightbench.model.verdict import Verdict

_MOST_NAMED = 5


def raise_for_failed_cases(runs: list[Run]) -> None:
    cases = [case for run in runs for case in run.cases]
    if failed := [case for case in cases if case.status.has_failed]:
        names = listed((f"{case.title} ({case.status})" for case in failed), _MOST_NAMED, "; ")
        raise RunFailure(f"{len(failed)} of {len(cases)} cases failed: {names}")
    for run in runs:
        if run.status is not RunStatus.OK:
            raise RunFailure(f"no case ran: all were skipped, the first because {run.cases[0].error}")


def raise_for_verdicts(verdicts: list[Verdict], fail_on: Sequence[str]) -> None:
    if bad := [verdict for verdict in verdicts if verdict.verdict in fail_on and not verdict.muted]:
        names = (f"{v.case} ({v.metric}): {v.verdict}" if v.metric else f"{v.case}: {v.verdict}" for v in bad)
        raise Regression(listed(names, _MOST_NAMED, "; "))
