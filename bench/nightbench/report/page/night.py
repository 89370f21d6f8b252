"""The top of the page: how each environment fared, and the incidents."""

import itertools
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from nightbench.judge.branches import FUTURE
from nightbench.judge.incidents import Incident, kind_of
from nightbench.judge.night import Checker
from nightbench.judge.silence import DAY
from nightbench.model.series import Point, RunInfo, Setting
from nightbench.report import incidents, triage, verdicts
from nightbench.report.page.cases import Cases, describe_verdict, lasting_id, setting_names
from nightbench.report.page.details import plain

_ONE_NIGHT = DAY / 4  # the runs of a night start within so long of each other
_RECENT_RUNS = 10


def describe_environments(checker: Checker, cases: Cases) -> list[dict[str, Any]]:
    """An environment is judged by its runs on the default branch, if it has any."""
    shown = {point.run for history in cases.histories for point in history.points}
    by_setting: dict[Setting, list[RunInfo]] = {}
    for run in (run for run in checker.runs if run in shown and run.line != FUTURE):
        by_setting.setdefault(run.setting, []).append(run)
    counted = {setting: [run for run in runs if run.line is None] or runs for setting, runs in by_setting.items()}
    newest = [runs[-1] for runs in counted.values()]
    latest = max((run.time for run in newest if run.line is None), default=0.0)
    overdue = {environment.setting for environment in checker.environments() if environment.overdue}
    retired = {history.points[-1].run for history in checker.silence.retired}
    nights = {s: [run for run in runs if runs[-1].time - run.time < _ONE_NIGHT] for s, runs in counted.items()}
    names, points = setting_names(list(counted)), _newest_points(cases, nights)
    return [
        {
            "name": names[setting],
            "hardware": setting.hardware,
            "run": cases.run_numbers[runs[-1]],
            "state": "retired" if runs[-1] in retired else _state(runs, latest, setting in overdue),
            **_counts(points[setting]),
        }
        for setting, runs in sorted(counted.items())
    ]


def _state(runs: Sequence[RunInfo], latest: float, is_overdue: bool) -> str:
    """One is missing once the others have run at a time when, by its own rhythm, it would have too."""
    gaps = [after.time - before.time for before, after in itertools.pairwise(runs[-_RECENT_RUNS:])]
    newest, rhythm = runs[-1], max(DAY, statistics.median(gaps or [DAY]))
    if newest.line is None and latest - newest.time > rhythm - _ONE_NIGHT:
        return "missing"
    if not newest.built:
        return "not built"
    return "overdue" if is_overdue else "interrupted" if newest.status == "interrupted" else "ran"


def _newest_points(cases: Cases, nights: Mapping[Setting, list[RunInfo]]) -> dict[Setting, list[Point]]:
    """A night may be several runs, as one for each suite. Each case counts once."""
    runs = {run for night in nights.values() for run in night}
    found: dict[Setting, list[Point]] = {setting: [] for setting in nights}
    for history in cases.histories:
        if point := next((point for point in reversed(history.points) if point.run in runs), None):
            found[point.run.setting].append(point)
    return found


def _counts(points: list[Point]) -> dict[str, Any]:
    return {
        "ok": sum(point.status == "ok" for point in points),
        "failed": sum(point.status in ("failed", "oom", "timeout") for point in points),
        "flags": Counter(flag for point in points for flag in point.flags).most_common(),
    }


def describe_incident(incident: Incident, found: Mapping[str, Any], cases: Cases) -> dict[str, Any]:
    """`found` is the incident's entry in the document of `triage`."""
    bisection, packages = found["bisect"] or {}, verdicts.describe_packages(incident.packages)
    culprit = triage.culprit_of(bisection) if bisection else None
    explained = bisection.get("explanation") or {}
    causes = [cause for case in explained.get("cases", []) for cause in case["causes"] if cause["kind"] != "package"]
    causes += [vars(change.verdict.cause) for change in incident.changes if change.verdict.cause]
    return {
        "id": incident.id,
        "kinds": list(dict.fromkeys(map(kind_of, incident.changes))),
        "environment": incident.environment,
        "branch": incident.branch,
        "first": cases.run_numbers[incident.first_bad],
        "gradual": incident.changes[0].gradual,
        "packages": packages,
        "commits": incident.commits,
        "likelyMachine": incident.likely_machine,
        "details": list(incidents.details(incident)),
        "changes": [
            describe_verdict(change.verdict)
            | {"case": lasting_id(change.history.key), "env": lasting_id(change.history.setting)}
            for change in incident.changes
        ],
        "status": found["status"] if found["measured"] or found["not_done"] else None,
        "culprit": None if culprit == incident.first_bad.id else culprit,  # the run's own name says nothing new
        "subject": bisection.get("subject"),
        "cause": causes[0]["text"] if causes else None,
        "findings": plain("\n".join(triage.findings(found))),
        "comparison": explained.get("head"),
    }
