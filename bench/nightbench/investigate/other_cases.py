"""Once a guilty build is known, the other cases that may have changed with it are measured on it."""

import dataclasses
import math

from nightbench.guard.runtime import Runtime
from nightbench.investigate.bisection.candidates import between_runs
from nightbench.investigate.comparing import compare_requests
from nightbench.investigate.confirming import narrowed, require_own_pool, stored_sides, this_cpu
from nightbench.investigate.explaining import with_cause
from nightbench.judge.cases import Checked
from nightbench.judge.incidents import add_paired
from nightbench.judge.night import Judged, Night
from nightbench.measure.request import Request
from nightbench.model.incident import Change, Incident, Kind, Retest, State
from nightbench.model.metrics import comes_and_goes
from nightbench.model.series import RunInfo
from nightbench.model.verdict import Outcome, Verdict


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
    candidates = {
        each.label: each for each in between_runs(results / good.folder, results / bad.folder, Request(), runtime)
    }
    base, head = (
        narrowed(candidates.get(step.side, end), stored[1], [checked.own for checked in suspects])
        for step, end in zip((found.last_good, found.first_bad), stored, strict=True)
    )
    wanted = {(checked.own.title, checked.own.metric): checked for checked in suspects}

    def is_clear(verdicts: list[Verdict]) -> bool:
        own = (verdict for verdict in verdicts if (verdict.title, verdict.metric) in wanted)
        return all(verdict.verdict is not Outcome.INCONCLUSIVE or verdict.worst_case < margin for verdict in own)

    compared = compare_requests(base, head, runtime, is_clear)
    incident.findings.on_culprit = [
        verdict for verdict in compared.verdicts if (verdict.title, verdict.metric) in wanted
    ]
    for measured in (verdict for verdict in incident.findings.on_culprit if verdict.verdict is Outcome.REGRESSED):
        checked, verdict = (
            wanted[measured.title, measured.metric],
            with_cause(measured, compared.folders[0], compared.folders[1], runtime),
        )
        verdict = dataclasses.replace(verdict, series=checked.own.series, where=checked.own.where)
        if not (member := _member(incident, checked)):
            checked.changes.append(new := checked.line.change(Kind.WORSE, verdict, good, bad, bad))
            new.min_change = night.rules.min_change
            add_paired(night, night.judged[checked.line.history, checked.line.branch], new, this_cpu(bad), incident)
        elif incident.state_of(member) is not State.CONFIRMED:
            incident.findings.note(Retest(member.series, State.CONFIRMED, verdict, bad, this_cpu(bad)))
