"""Measures suspected changes again: history raises the suspicion, and pairs measured now decide."""

import dataclasses
import glob
from collections.abc import Sequence

from nightbench.base.errors import BadInput, CleanupIncomplete, Failure
from nightbench.guard.runtime import Runtime
from nightbench.history.access import fetch_records
from nightbench.investigate.comparing import compare_requests
from nightbench.judge.night import Night
from nightbench.machine.host import cpu_model
from nightbench.measure.request import stored_request
from nightbench.model.incident import Change, Kind, Retest, State
from nightbench.model.run import Run
from nightbench.model.series import RunRef
from nightbench.model.verdict import Doubt, Outcome, Verdict


def confirm(night: Night, runtime: Runtime) -> None:
    """`check --confirm`. A regression that cannot be measured again stands."""
    groups: dict[tuple[RunRef, RunRef], list[Change]] = {}
    for change in (change for incident in night.standing for change in incident.standing):
        if change.kind is Kind.WORSE and change.last_good:
            groups.setdefault((change.last_good, change.newest), []).append(change)
    for (good, bad), suspects in groups.items():
        try:
            verdicts = [retest.verdict for retest in measure_again(good, bad, suspects, runtime)]
        except CleanupIncomplete:
            raise
        except Failure as failure:
            verdicts = [_not_measured(change.verdict, str(failure).partition("\n")[0]) for change in suspects]
        for change, verdict in zip(suspects, verdicts, strict=True):
            change.verdict = verdict


def measure_again(good: RunRef, bad: RunRef, suspects: Sequence[Change], runtime: Runtime) -> list[Retest]:
    """In pairs of the two runs' own builds."""
    folders = [runtime.settings.results / run.folder for run in (good, bad)]
    fetch_records(folders, runtime)
    requests = list(map(stored_request, folders))
    assert requests[1].repeats
    cases = requests[1].repeats.run.cases
    _require_same_hardware(requests[1].repeats.run, runtime)
    wanted = {(c.verdict.suite, c.verdict.case, c.verdict.metric): c.verdict for c in suspects}
    names = {(suite, case) for suite, case, _ in wanted}
    wholes = [cases[case.whole_index(i)] for i, case in enumerate(cases) if (case.suite, case.name) in names]
    only = sorted({glob.escape(whole.title) for whole in wholes})
    base, head = (dataclasses.replace(request, only=only, shard=None, skip_finished=False) for request in requests)

    def is_clear(verdicts: list[Verdict]) -> bool:
        pairs = [(v, wanted[key]) for v in verdicts if (key := (v.suite, v.case, v.metric)) in wanted]
        return all(v.verdict is not Outcome.INCONCLUSIVE or _rules_out(v, suspect) for v, suspect in pairs)

    measured = compare_requests(base, head, runtime, is_clear).verdicts
    return [Retest(change.series, *_decide(change.verdict, measured), bad) for change in suspects]


def _not_measured(suspect: Verdict, why: str) -> Verdict:
    return suspect.noting(f"it could not be measured again: {why}")


def _decide(suspect: Verdict, measured: list[Verdict]) -> tuple[State, Verdict]:
    of_case = [verdict for verdict in measured if (verdict.suite, verdict.case) == (suspect.suite, suspect.case)]
    own = next((verdict for verdict in of_case if verdict.metric == suspect.metric), None)
    if suspect.verdict is Outcome.FAILED and of_case and not own:
        return State.DISMISSED, suspect.held_back("not confirmed: the case works when it is run again", Doubt.CLEARED)
    if own is None or own.doubt in (Doubt.NOT_COMPARABLE, Doubt.NO_BASE):
        return State.OPEN, _not_measured(suspect, own.reason if own else "the case did not run on both sides")
    figures = dataclasses.replace(suspect, ratio=own.ratio, interval=own.interval, base=own.base, head=own.head)
    if own.verdict is suspect.verdict:
        return State.CONFIRMED, dataclasses.replace(figures, reason=f"confirmed: {own.reason}")
    if own.verdict in (Outcome.SAME, Outcome.IMPROVED):
        cleared = figures.held_back(f"not confirmed: {own.reason}", Doubt.CLEARED)
        return State.DISMISSED, dataclasses.replace(cleared, verdict=own.verdict)
    if _rules_out(own, suspect):
        reason = f"not confirmed: pairs rule out the suspected ratio of {suspect.ratio:.3f}"
        return State.DISMISSED, figures.held_back(reason, Doubt.CLEARED)
    return State.OPEN, suspect.noting("pairs neither confirmed nor cleared it")


def _rules_out(measured: Verdict, suspect: Verdict) -> bool:
    if not (measured.interval and suspect.ratio):
        return False
    return suspect.ratio > measured.interval[1] if suspect.better == "lower" else suspect.ratio < measured.interval[0]


def _require_same_hardware(run: Run, runtime: Runtime) -> None:
    wanted = run.machine.gpus[0].name if run.machine.gpus else run.machine.cpu
    if wanted not in (cpu_model(), *(gpu.name for gpu in runtime.driver.inventory().gpus)):
        raise BadInput(f"it ran on {wanted}, which this machine lacks")
