"""Puts the page together."""

import base64
import dataclasses
import hashlib
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nightbench.guard.runtime import Runtime
from nightbench.history.store import timestamp
from nightbench.judge.baseline import FUTURE
from nightbench.judge.cases import Checked
from nightbench.judge.night import Night
from nightbench.model.dates import DAY
from nightbench.model.incident import Change, Incident
from nightbench.model.run import RunStatus
from nightbench.model.series import RunInfo
from nightbench.model.verdict import Verdict
from nightbench.report import incidents, triage, verdicts
from nightbench.report.page.cases import Cases, Place, lasting_id, place_names
from nightbench.report.page.comparisons import culprit_of
from nightbench.report.page.details import encoded, plain
from nightbench.report.page.verdicts import describe_verdict

_ONE_NIGHT = DAY / 4  # the runs of a night start within so long of each other
_EARLIER = DAY / 6  # than the day before, that a night may start
_RECENT_RUNS = 10
_ASSETS = Path(__file__).parents[1] / "assets"


def describe_environments(night: Night, cases: Cases) -> list[dict[str, Any]]:
    """An environment is judged by its runs on the default branch, if it has any."""
    places: dict[RunInfo, Place] = {}
    for history in cases.histories:
        place = Place.of(history)
        for point in history.points:
            if point.run not in places or places[point.run].hardware != point.run.hardware == place.hardware:
                places[point.run] = place
    by_place: dict[Place, list[RunInfo]] = {}
    of_track: dict[tuple[str, str], Place] = {}
    for run in (run for run in night.runs if run in places and run.line != FUTURE):
        if run.built or (run.repo, run.track) not in of_track:  # one that did not build cannot name its clocks
            of_track[run.repo, run.track] = places[run]
        by_place.setdefault(of_track[run.repo, run.track], []).append(run)
    counted = {place: [run for run in runs if run.line is None] or runs for place, runs in by_place.items()}
    latest = max((runs[-1].time for runs in counted.values() if runs[-1].line is None), default=0.0)
    overdue = {judged.newest for judged in night.judged.values() if judged.is_overdue}
    retired = {judged.newest for judged in night.judged.values() if judged.is_retired}
    relieved = {judged.newest for judged in night.judged.values() if judged.elsewhere}
    states = dict.fromkeys(relieved, "relieved") | dict.fromkeys(retired, "retired")
    names = place_names(list(counted))
    return [
        {
            "id": lasting_id(place),
            "name": names[place],
            "hardware": place.hardware,
            "run": cases.run_numbers[runs[-1].id],
            "state": states.get(runs[-1]) or _state(runs, latest, runs[-1] in overdue),
            "night": [cases.run_numbers[run.id] for run in runs if runs[-1].time - run.time < DAY - _EARLIER],
        }
        for place, runs in sorted(counted.items())
    ]


def _state(runs: Sequence[RunInfo], latest: float, is_overdue: bool) -> str:
    """One is missing once the others have run at a time when, by its own rhythm, it would have too."""
    gaps = [after.time - before.time for before, after in itertools.pairwise(runs[-_RECENT_RUNS:])]
    newest, rhythm = runs[-1], max(DAY, statistics.median(gaps or [DAY]))
    if newest.line is None and latest - newest.time > rhythm - _ONE_NIGHT:
        return "missing"
    if not newest.built:
        return "not built"
    if is_overdue:
        return "overdue"
    return "interrupted" if newest.status is RunStatus.INTERRUPTED else "ran"


def describe_incident(incident: Incident, night: Night, cases: Cases) -> dict[str, Any]:
    def describe_change(change: Change) -> dict[str, Any]:
        history = night.judged_for(change).line.history
        address = {"case": lasting_id(history.measures), "env": lasting_id(Place.of(history))} if history.points else {}
        as_found = incidents.best_verdict(incident, change)
        as_found = dataclasses.replace(as_found, verdict=change.kind.outcome, doubt=None)  # also if it is dismissed
        return describe_verdict(as_found) | {"title": verdicts.title(change.verdict), "word": change.word} | address

    bisection, first = incident.findings.bisection, incident.earliest.first_bad
    explained = bisection.explanation if bisection else None
    causes = [c for case in (explained.cases if explained else ()) for c in case.causes if c.kind != "package"]
    causes += [change.verdict.cause for change in incident.shown if change.verdict.cause]
    return {
        "id": incident.id,
        "title": incidents.what_happened(incident),
        "environment": incidents.environment_of(incident),
        "machine": incidents.machine_of(incident),
        "branch": incident.shown[0].branch,
        "first": {"id": first.id, "time": first.time if first.started else None},
        "gradual": incident.shown[0].gradual,
        "packages": verdicts.package_changes(incident.earliest.verdict.packages),
        "commits": incidents.commits_of(incident),
        "likelyMachine": incident.likely_machine,
        "details": list(incidents.details(incident, with_packages=False)),
        "changes": list(map(describe_change, incidents.worst_first(incident))),
        "status": triage.status_of(incident) if incident.findings.retests or incident.findings.dead_end else None,
        **(culprit_of(bisection) if bisection else {}),
        "cause": causes[0].text if causes else None,
        "findings": plain("\n".join(triage.findings(incident))),
        "comparison": explained and explained.head,
    }


def _blind(checked: Checked) -> dict[str, Any]:
    history, own = checked.line.history, checked.own
    address = {"case": lasting_id(history.measures), "env": lasting_id(Place.of(history)), "metric": own.metric}
    return {"address": address, "name": verdicts.name_of(own), "sight": verdicts.sight(own)}


def _why_unjudged(night: Night, own: Sequence[Verdict]) -> str | None:
    """Of the default branch. None where the page does not tell of that."""
    if own:
        return own[0].reason
    if any(run.line is None and night.chooses_run(run) for run in night.runs):
        return "no metric is known to be better higher or lower. Say which with `ingest --better`, or in [metrics]"
    return "the default branch has no run" if night.runs and "branch" not in night.rules.where.globs else None


def render_page(night: Night, comparisons: Sequence[object], runtime: Runtime) -> str:
    cases, own = Cases(night), [checked.verdict for checked in night.checks if not checked.line.branch]
    data = cases.as_json(runtime) | {
        "written": timestamp(),
        "answer": incidents.answer(night, own, [each for each in night.standing if not each.shown[0].branch]),
        "notices": incidents.notices(night),
        "hasUnreadable": bool(night.unreadable),
        "isJudged": incidents.is_any_judged(own),
        "whyUnjudged": _why_unjudged(night, own),
        "where": " ".join(f"--where {key}={glob}" for key, globs in night.rules.where.globs.items() for glob in globs),
        "tally": verdicts.tally(own),
        "blind": list(map(_blind, night.blind)),
        "environments": describe_environments(night, cases),
        "incidents": [describe_incident(incident, night, cases) for incident in night.shown],
        "comparisons": comparisons,
    }
    script = _script()
    style = "".join(path.read_text("utf-8") for path in sorted(_ASSETS.glob("*.css")))
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = (_ASSETS / "page.html").read_text("utf-8")
    return template.format(style=style, data=encoded(data), script=script, script_hash=allowed)


def _script() -> str:
    """The modules become one, so their top-level names must differ. Only main.js does anything as it loads."""
    paths = sorted(_ASSETS.glob("*.js"), key=lambda path: (path.name == "main.js", path.name))
    return "".join(re.sub(r"(?m)^import [^;]+;\n", "", path.read_text("utf-8")) for path in paths)
