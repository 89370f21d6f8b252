"""Measures suspected changes again: history raises the suspicion, and pairs measured now decide.

Once a guilty build is known, the other cases that may have changed with it are measured on it too.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from nightbench.base.errors import CleanupIncomplete, Failure
from nightbench.base.words import amount
from nightbench.guard.runtime import Runtime
from nightbench.history.access import fetch_records
from nightbench.investigate.bisection.candidates import between_runs
from nightbench.investigate.comparing import Comparison, compare_cases
from nightbench.investigate.sides import OtherHardware, require_same_accelerator
from nightbench.judge.cases import Checked
from nightbench.judge.incidents import add_paired
from nightbench.judge.judging import Judge
from nightbench.judge.night import Judged, Night
from nightbench.judge.pools import is_other_machine
from nightbench.machine.host import cpu_model
from nightbench.measure.request import Request, stored_request
from nightbench.model import units
from nightbench.model.digest import describe
from nightbench.model.incident import Change, Incident, Kind, Retest, State
from nightbench.model.metrics import comes_and_goes
from nightbench.model.run import Run
from nightbench.model.series import RunInfo, RunRef
from nightbench.model.verdict import Doubt, Outcome, Verdict, percent, worsening_of

_WORSE, _MUCH_BETTER = math.log(1.1), math.log(2)  # pairs leave out noise that a night's value holds
_OTHER_CASES = 3
_AS_BEFORE = 1.5  # times the series' largest move, which a changing load explains


def confirm(night: Night, runtime: Runtime) -> None:
    """`check --confirm`. A regression that cannot be measured again stands."""
    groups: dict[tuple[RunRef, RunRef], list[Change]] = {}
    for change in (change for incident in night.standing for change in incident.standing):
        if change.kind.is_a_level and change.last_good and not change.paired:
            groups.setdefault((change.last_good, change.newest), []).append(change)
    for (good, bad), suspects in groups.items():
        try:
            require_own_pool(bad, night)
            verdicts = [retest.verdict for retest in measure_again(good, bad, suspects, runtime)]
        except CleanupIncomplete:
            raise
        except Failure as failure:
            verdicts = [_not_measured(change.verdict, str(failure).partition("\n")[0]) for change in suspects]
        for change, verdict in zip(suspects, verdicts, strict=True):
            change.verdict = verdict


def this_cpu(run: RunInfo) -> str:
    """The model that stands in for the run's. Empty if the run is of a GPU, which has no stand-in."""
    return cpu_model() if run.hardware == run.cpu else ""


def require_own_pool(run: RunRef, night: Night) -> None:
    known = night.histories.by_id.get(run.id)
    if known and not known.gpus and is_other_machine(known, cpu_model(), night.runs):
        raise OtherHardware(f"it ran on the machine {known.machine}, and this is another of the matrix")


def stored_sides(good: RunRef, bad: RunRef, runtime: Runtime) -> list[Request]:
    folders = [runtime.settings.results / run.folder for run in (good, bad)]
    fetch_records(folders, runtime)
    requests = list(map(stored_request, folders))
    require_same_accelerator(requests[1].stored_run, runtime)
    return requests


def measure_again(good: RunRef, bad: RunRef, suspects: Sequence[Change], runtime: Runtime) -> list[Retest]:
    """In pairs of the two runs' own builds."""
    requests = stored_sides(good, bad, runtime)
    cpu = this_cpu(describe(requests[1].stored_run))
    wanted = {(c.verdict.suite, c.verdict.case, c.verdict.metric): c.verdict for c in suspects}

    def is_clear(verdicts: list[Verdict]) -> bool:
        pairs = [(v, wanted[key]) for v in verdicts if (key := (v.suite, v.case, v.metric)) in wanted]
        return all(v.verdict is not Outcome.INCONCLUSIVE or _rules_out(v, suspect) for v, suspect in pairs)

    def measure(cases: Iterable[Verdict]) -> list[Verdict]:
        return compare_cases(requests, requests[1].stored_run, cases, runtime, is_clear).verdicts

    measured, retests = measure(wanted.values()), []
    others = functools.cache(lambda: _other_cases(requests, list(wanted.values()), measure))
    for change in suspects:
        state, verdict = _decide(change.verdict, measured)
        if state is State.DISMISSED and (gap := _unexplained(change, verdict, others, cpu not in ("", bad.hardware))):
            state, verdict = State.OPEN, change.verdict.noting(gap)
        retests.append(Retest(change.series, state, verdict, bad, cpu))
    return retests


def with_trails(stored: Comparison, verdicts: list[Verdict], runtime: Runtime) -> tuple[Comparison, list[Verdict]]:
    """Two nights do not show which operator has changed an output. So their builds run again, if they can."""
    computed = {case.title for case in stored.head.cases if case.output and not case.output.is_only_work}
    if not (changed := [v for v in verdicts if v.verdict is Outcome.CHANGED and v.title in computed]):
        return stored, verdicts
    try:
        if not all(map(_can_be_repeated, (stored.base, stored.head))):
            raise Failure("they are not of commits")
        require_same_accelerator(stored.head, runtime)
        again = compare_cases(list(map(stored_request, stored.folders)), stored.head, changed, runtime)
    except CleanupIncomplete:
        raise
    except Failure as failure:
        runtime.console.warn(f"the two runs cannot be repeated to find the operator: {str(failure).splitlines()[0]}")
        return stored, verdicts
    if any(verdict.verdict is Outcome.CHANGED for verdict in again.verdicts):
        return again, again.verdicts
    runtime.console.warn("measured again in pairs, the two builds show no changed output")
    return stored, verdicts


def _can_be_repeated(run: Run) -> bool:
    """Only a commit says what the user's own code was."""
    return bool(run.source.sha and not run.source.dirty) or not any(case.code for case in run.cases)


def _worsening(stored: Verdict, again: Verdict) -> float:
    """How much worse the good side is now than in its stored run, as a logarithm."""
    if not (stored.base and again.base and stored.base * again.base > 0):
        return 0.0
    ratio = again.base * (units.factor(again.unit, stored.unit) or 1.0) / stored.base
    return math.log(ratio if stored.better == "lower" else 1 / ratio)


def _unexplained(change: Change, again: Verdict, others: Callable[[], list[float]], is_other_cpu: bool) -> str | None:
    """Two equal sides clear a suspicion only if the good one is as it was, or the whole machine has moved with it."""
    suspect = change.verdict
    if is_other_cpu:
        is_cleared = suspect.blind or change.is_pooled
        return None if is_cleared else "the sides are alike on this machine, but it has another CPU model"
    moved, suspected, usual = _worsening(suspect, again), suspect.severity, _AS_BEFORE * change.largest_move
    if -max(_MUCH_BETTER, suspected, usual) < moved < max(_WORSE, suspected / 2, usual):
        return None
    alike = [other / moved >= 0.5 for other in others()]
    if 2 * sum(alike) > len(alike):
        return None
    now, then = amount(again.base, again.unit), amount(suspect.base, suspect.unit)
    machine = "other cases there have not moved so" if alike else "no other case shows that the machine has changed"
    return (
        f"measured again the sides are alike, but the good one gives {now} where it stored {then}, and {machine}. "
        "Both may run something that neither the commit nor the lock holds, such as a wheel that is installed anew"
    )


def _other_cases(
    requests: list[Request], suspects: list[Verdict], measure: Callable[[list[Verdict]], list[Verdict]]
) -> list[float]:
    """The `_worsening` of a few other timed cases. Those that changed least that night speak for the machine."""
    good, bad = (request.stored_run for request in requests)
    stored: dict[str, Verdict] = {}
    for verdict in Judge(good, bad, min_change=0.02).verdicts():
        if verdict.ratio and worsening_of(verdict) == "slower" and all(verdict.title != s.title for s in suspects):
            stored.setdefault(verdict.title, verdict)
    chosen = sorted(stored.values(), key=lambda verdict: verdict.severity)[:_OTHER_CASES]
    again = {(verdict.title, verdict.metric): verdict for verdict in (measure(chosen) if chosen else ())}
    return [_worsening(verdict, now) for verdict in chosen if (now := again.get((verdict.title, verdict.metric)))]


def _not_measured(suspect: Verdict, why: str) -> Verdict:
    return suspect.noting(f"it could not be measured again: {why}")


def _decide(suspect: Verdict, measured: list[Verdict]) -> tuple[State, Verdict]:
    of_case = [verdict for verdict in measured if (verdict.suite, verdict.case) == (suspect.suite, suspect.case)]
    own = next((verdict for verdict in of_case if verdict.metric == suspect.metric), None)
    if suspect.verdict is Outcome.FAILED and of_case and not own:
        return State.DISMISSED, suspect.held_back("not confirmed: the case works when it is run again", Doubt.CLEARED)
    if own and own.is_of_output and own.verdict is Outcome.INCONCLUSIVE and not own.doubt:  # it varies by itself
        return State.DISMISSED, suspect.held_back(f"not confirmed: {own.reason}", Doubt.CLEARED)
    if own is None or own.doubt in (Doubt.NOT_COMPARABLE, Doubt.NO_BASE, Doubt.NO_WORK):
        return State.OPEN, _not_measured(suspect, own.reason if own else "the case did not run on both sides")
    figures = replace(suspect, ratio=own.ratio, interval=own.interval, base=own.base, head=own.head)
    if own.verdict is suspect.verdict:
        return State.CONFIRMED, replace(figures, reason=f"confirmed: {own.reason}")
    if own.verdict in (Outcome.SAME, Outcome.IMPROVED):
        cleared = figures.held_back(f"not confirmed: {own.reason}", Doubt.CLEARED)
        return State.DISMISSED, replace(cleared, verdict=own.verdict)
    if _rules_out(own, suspect):
        reason = f"not confirmed: pairs rule out the suspected {percent(suspect.ratio)}"
        return State.DISMISSED, figures.held_back(reason, Doubt.CLEARED)
    return State.OPEN, suspect.noting("pairs neither confirmed nor cleared it")


def _rules_out(measured: Verdict, suspect: Verdict) -> bool:
    if not (measured.interval and suspect.ratio):
        return False
    return suspect.ratio > measured.interval[1] if suspect.better == "lower" else suspect.ratio < measured.interval[0]


def _traced(incident: Incident, night: Night) -> tuple[Change, RunInfo, RunInfo] | None:
    """The slowdown that has a culprit, and the runs between which that was found, while the history has them."""
    found = incident.findings.bisection
    change = next((change for change in incident.open if change.series == incident.findings.traced), None)
    if not (found and change and change.kind is Kind.WORSE and not found.is_spread):
        return None
    good, bad = (night.histories.by_id.get(run.id) for run in incident.ends_of(change))
    return (change, good, bad) if good and bad else None


def other_suspects(incident: Incident, night: Night) -> list[Checked]:
    """The incident's other cases, and those of its bad run that neither the history nor pairs have cleared."""
    if not ((ends := _traced(incident, night)) and (found := incident.findings.bisection)):
        return []
    traced, good, bad = ends

    def is_suspect(checked: Checked, judged: Judged) -> bool:
        own = checked.own
        if own.head is None or own.muted or own.title == traced.series.title or comes_and_goes(own.metric or ""):
            return False
        if member := _member(incident, checked):
            return not member.paired or len(found.steps) > 2  # else pairs have compared these very builds
        others = (c for _, c in night.changes_in_pool(judged, own.metric) if c.state is not State.MENDED)
        is_unclear = not traced.paired if own.blind else own.verdict is Outcome.INCONCLUSIVE
        return is_unclear and not any(change.bad_end.time > good.time for change in others)

    return [
        checked
        for judged in night.judged.values()
        if any(p.run is bad and p.values for p in judged.line.points)
        and any(p.run is good for p in judged.pooled_points)
        for checked in judged.checks
        if is_suspect(checked, judged) and night.chooses(judged.line.history, checked.own.metric)
    ]


def _member(incident: Incident, checked: Checked) -> Change | None:
    return next((change for change in incident.open if change in checked.changes and change.kind is Kind.WORSE), None)


def measure_on_culprit(incident: Incident, suspects: list[Checked], night: Night, runtime: Runtime) -> None:
    """What is slower there is confirmed, and joins the incident if it was not in it."""
    ends, found = _traced(incident, night), incident.findings.bisection
    assert ends and found
    (_, good, bad), margin = ends, math.log1p(night.rules.min_change)
    require_own_pool(bad, night)
    stored, results = stored_sides(good, bad, runtime), runtime.settings.results
    between = between_runs(results / good.folder, results / bad.folder, Request(), runtime)
    candidates = {each.label: each for each in between}
    sides = [candidates.get(found.last_good.side, stored[0]), candidates.get(found.first_bad.side, stored[1])]
    wanted = {(checked.own.title, checked.own.metric): checked for checked in suspects}

    def is_clear(verdicts: list[Verdict]) -> bool:
        own = (verdict for verdict in verdicts if (verdict.title, verdict.metric) in wanted)
        return all(verdict.verdict is not Outcome.INCONCLUSIVE or verdict.worst_case < margin for verdict in own)

    compared = compare_cases(sides, stored[1].stored_run, [checked.own for checked in suspects], runtime, is_clear)
    incident.findings.on_culprit = [v for v in compared.verdicts if (v.title, v.metric) in wanted]
    for measured in (verdict for verdict in incident.findings.on_culprit if verdict.verdict is Outcome.REGRESSED):
        checked = wanted[measured.title, measured.metric]
        verdict = replace(compared.with_cause(measured, runtime), series=checked.own.series, where=checked.own.where)
        if not (member := _member(incident, checked)):
            checked.changes.append(new := checked.line.change(Kind.WORSE, verdict, good, bad, bad))
            new.min_change = night.rules.min_change
            add_paired(night, night.judged[checked.line.history, checked.line.branch], new, this_cpu(bad), incident)
        elif incident.state_of(member) is not State.CONFIRMED:
            incident.findings.note(Retest(member.series, State.CONFIRMED, verdict, bad, this_cpu(bad)))
