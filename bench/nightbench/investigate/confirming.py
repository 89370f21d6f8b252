"""`check --confirm`: history raises the suspicion, and pairs measured now decide."""

import dataclasses
import glob
from collections.abc import Sequence

from nightbench.base.errors import BadInput, CleanupIncomplete, Failure
from nightbench.guard.runtime import Runtime
from nightbench.history.access import fetch_records
from nightbench.investigate.comparing import compare_requests
from nightbench.judge.night import Checked
from nightbench.machine.drivers import driver
from nightbench.machine.host import cpu_model
from nightbench.measure.request import stored_request
from nightbench.model.run import Run
from nightbench.model.series import RunInfo
from nightbench.model.verdict import Doubt, Outcome, Verdict

CONFIRMED, CLEARED = "confirmed", "not confirmed"  # how the reason of a decided suspect begins


def confirm(checks: list[Checked], runtime: Runtime) -> list[Checked]:
    groups: dict[tuple[RunInfo, RunInfo], list[Checked]] = {}
    for checked in checks:
        if checked.verdict.verdict is Outcome.REGRESSED and checked.before:
            groups.setdefault((checked.before, checked.newest), []).append(checked)
    decided: dict[str, Verdict] = {}
    for (before, newest), suspects in groups.items():
        try:
            decided |= {verdict.series: verdict for verdict in measure_again(before, newest, suspects, runtime)}
        except CleanupIncomplete:
            raise
        except Failure as failure:
            why = str(failure).partition("\n")[0]
            decided |= {checked.verdict.series: _not_measured(checked.verdict, why) for checked in suspects}
    return [c.decided(decided[c.verdict.series]) if c.verdict.series in decided else c for c in checks]


def _not_measured(suspect: Verdict, why: str) -> Verdict:
    return dataclasses.replace(suspect, reason=f"{suspect.reason}; it could not be measured again: {why}")


def _decide(suspect: Verdict, measured: list[Verdict]) -> Verdict:
    """`measured` are the verdicts on the suspect's case."""
    own = next((verdict for verdict in measured if verdict.metric == suspect.metric), None)
    if suspect.verdict is Outcome.FAILED and measured and not own:
        return suspect.held_back(f"{CLEARED}: the case works when it is run again", Doubt.CLEARED)
    if own is None or own.doubt in (Doubt.NOT_COMPARABLE, Doubt.NO_BASE):
        return _not_measured(suspect, own.reason if own else "the case did not run on both sides")
    figures = dataclasses.replace(suspect, ratio=own.ratio, interval=own.interval, base=own.base, head=own.head)
    if own.verdict == suspect.verdict:
        return dataclasses.replace(figures, reason=f"{CONFIRMED}: {own.reason}")
    if own.verdict in (Outcome.SAME, Outcome.IMPROVED):
        return dataclasses.replace(figures, verdict=own.verdict, reason=f"{CLEARED}: {own.reason}", doubt=Doubt.CLEARED)
    if _rules_out(own, suspect):
        return figures.held_back(f"{CLEARED}: pairs rule out the suspected ratio of {suspect.ratio:.3f}", Doubt.CLEARED)
    return dataclasses.replace(suspect, reason=f"{suspect.reason}; pairs neither confirmed nor cleared it")


def _rules_out(measured: Verdict, suspect: Verdict) -> bool:
    if not (measured.interval and suspect.ratio):
        return False
    return suspect.ratio > measured.interval[1] if suspect.better == "lower" else suspect.ratio < measured.interval[0]


def measure_again(before: RunInfo, newest: RunInfo, suspects: Sequence[Checked], runtime: Runtime) -> list[Verdict]:
    """The suspects' verdicts, as pairs of the two runs' own builds decide them."""
    assert before.folder and newest.folder
    fetch_records([before.folder, newest.folder], runtime)
    requests = [stored_request(folder) for folder in (before.folder, newest.folder)]
    assert requests[1].repeats
    cases = requests[1].repeats.run.cases
    _require_same_hardware(requests[1].repeats.run)
    names = {(checked.history.suite, checked.history.name) for checked in suspects}
    entries = [cases[case.whole_index(i)] for i, case in enumerate(cases) if (case.suite, case.name) in names]
    only = sorted({glob.escape(entry.title) for entry in entries})
    base, head = (dataclasses.replace(request, only=only, shard=None, skip_finished=False) for request in requests)
    wanted = {(c.verdict.suite, c.verdict.case, c.verdict.metric): c.verdict for c in suspects}

    def is_clear(verdicts: list[Verdict]) -> bool:
        pairs = [(v, wanted[key]) for v in verdicts if (key := (v.suite, v.case, v.metric)) in wanted]
        return all(v.verdict is not Outcome.INCONCLUSIVE or _rules_out(v, suspect) for v, suspect in pairs)

    measured = compare_requests(base, head, runtime, is_clear).verdicts
    return [
        _decide(s, [v for v in measured if (v.suite, v.case) == (s.suite, s.case)])
        for s in (c.verdict for c in suspects)
    ]


def _require_same_hardware(run: Run) -> None:
    wanted = [gpu.name for gpu in run.machine.gpus] or [run.machine.cpu or ""]
    if wanted[0] not in (cpu_model(), *(gpu.name for gpu in driver.inventory().gpus)):
        raise BadInput(f"it ran on {wanted[0]}, which this machine lacks")
