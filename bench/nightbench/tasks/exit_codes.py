"""Turns the cases' statuses, and verdicts, into the task's exit code."""

from collections.abc import Sequence

from nightbench.base.errors import Regression, RunFailure
from nightbench.model.run import Run
from nightbench.model.verdict import Verdict

_MOST_NAMED = 5


def raise_for_failed_cases(runs: list[Run]) -> None:
    cases = [case for run in runs for case in run.cases]
    if failed := [case for case in cases if case.status.has_failed]:
        names = "; ".join(f"{case.title} ({case.status})" for case in failed[:_MOST_NAMED])
        raise RunFailure(f"{len(failed)} of {len(cases)} cases failed: {names}{'; ...' * (len(failed) > _MOST_NAMED)}")
    for run in runs:
        if run.status != "ok":
            raise RunFailure(f"no case ran: all were skipped, the first because {run.cases[0].error}")


def raise_for_verdicts(verdicts: list[Verdict], fail_on: Sequence[str]) -> None:
    if bad := [verdict for verdict in verdicts if verdict.verdict in fail_on and not verdict.muted]:
        names = "; ".join(f"{v.case}{f' ({v.metric})' if v.metric else ''}: {v.verdict}" for v in bad[:_MOST_NAMED])
        raise Regression(names + (f"; and {len(bad) - _MOST_NAMED} more" if len(bad) > _MOST_NAMED else ""))
