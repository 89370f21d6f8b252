"""Incidents: what began on one run, in one environment on one kind of machine."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nightbench.base import files
from nightbench.judge.checked import Checked
from nightbench.model.series import RunInfo, Setting
from nightbench.model.verdict import Outcome, Verdict, differing_packages, worsening_of

KINDS = ("not built", "failed", "slower", "more memory", "worse", "missing", "overdue")
_NEARLY_ALL, _FEWEST_CASES = 0.8, 3
_ONE_DRIFT = 10 * 86400  # noise blurs where each series of a drift began, by up to so many seconds


@dataclass(frozen=True)
class Incident:
    id: str
    kind: str  # of the worst of its changes; one of KINDS
    changes: Sequence[Checked]  # one for each series, the worst first
    first_bad: RunInfo  # of an overdue series: its newest run
    last_good: RunInfo | None
    likely_machine: bool = False

    @property
    def worst(self) -> Verdict:
        return self.changes[0].verdict

    @property
    def series(self) -> list[str]:
        return [checked.verdict.series for checked in self.changes]

    @property
    def environment(self) -> str:
        settings = [checked.history.setting for checked in self.changes]
        variants = sorted({setting.variant for setting in settings} - {""})
        return " ".join(
            filter(None, (settings[0].env, " and ".join(variants), settings[0].apart and f"({settings[0].apart})"))
        )

    @property
    def machine(self) -> str:
        return self.changes[0].history.setting.hardware

    @property
    def branch(self) -> str | None:
        """None for the default branch."""
        return self.first_bad.line

    @property
    def packages(self) -> Mapping[str, list[str | None]]:
        known = self.last_good and self.first_bad.built
        return differing_packages(self.last_good.packages, self.first_bad.packages) if known and self.last_good else {}

    @property
    def commits(self) -> list[str | None] | None:
        """The last good run's and the first bad run's, if they differ."""
        differs = self.last_good and self.last_good.sha != self.first_bad.sha
        return [self.last_good.sha, self.first_bad.sha] if differs and self.last_good else None

    def as_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "since": self.first_bad.id,
            "series": self.series,
            "started": self.first_bad.started or None,
            "last_good": self.last_good and self.last_good.id,
            **{
                key: getattr(self, key)
                for key in ("kind", "environment", "machine", "branch", "commits", "likely_machine")
            },
            "packages": dict(self.packages),
            "worst": {key: getattr(self.worst, key) for key in ("series", "ratio", "base", "head", "unit", "reason")},
        }


def kind_of(checked: Checked) -> str:
    verdict = checked.verdict
    if verdict.verdict is Outcome.FAILED:
        return "failed" if checked.newest.built else "not built"
    if verdict.verdict is Outcome.MISSING:
        return "overdue" if checked.first is checked.before else "missing"
    return worsening_of(verdict)


def _rank(checked: Checked) -> tuple[int, float]:
    kind = kind_of(checked)
    return KINDS.index("slower" if checked.verdict.verdict is Outcome.REGRESSED else kind), -checked.verdict.severity


def find_incidents(checks: Sequence[Checked], judged: Sequence[Checked]) -> list[Incident]:
    """The worst first. `judged` are all verdicts, also those that `checks` leaves out. Muted series open none."""
    alerts = [alert for checked in checks if not checked.verdict.muted for alert in checked.alerts()]
    groups: dict[str, list[Checked]] = {}
    drifts: dict[object, Checked] = {}
    for alert in sorted(alerts, key=lambda alert: (_first(alert).time, _first(alert).id)):
        leader = drifts.get(_first(alert).setting) if alert.gradual else None
        if not leader or _first(alert).time - _first(leader).time > _ONE_DRIFT or not _first(alert).started:
            leader = alert
        if alert.gradual:
            drifts[_first(alert).setting] = leader
        groups.setdefault(_identifier(leader), []).append(alert)
    timed = {c.history for c in judged if c.verdict.ratio and worsening_of(c.verdict) == "slower"}
    cases = Counter(history.setting for history in timed)
    slower: dict[Setting, list[Checked]] = {}
    for alert in (alert for alert in alerts if kind_of(alert) == "slower"):
        slower.setdefault(alert.history.setting, []).append(alert)
    incidents = []
    for name, group in groups.items():
        changes = sorted(group, key=_rank)
        incident = Incident(name, kind_of(changes[0]), changes, _first(group[0]), _last_good(group))
        setting = changes[0].history.setting
        is_machine = _is_machine(incident, slower.get(setting, []), cases[setting])
        incidents.append(dataclasses.replace(incident, likely_machine=is_machine))
    return sorted(incidents, key=lambda incident: _rank(incident.changes[0]))


def _first(alert: Checked) -> RunInfo:
    assert alert.first
    return alert.first


def _identifier(alert: Checked) -> str:
    """A branch is judged anew at each of its runs, so there the branch stands for the first run."""
    first = _first(alert)
    began = [first.line, *first.setting[1:]] if first.line else first.group or first.id
    return files.short_digest([began, kind_of(alert) == "overdue"])[:12]


def _last_good(group: list[Checked]) -> RunInfo | None:
    befores = [alert.before for alert in group if alert.before and alert.first is group[0].first]
    return max(befores, key=lambda run: run.time, default=None)


def _is_machine(incident: Incident, slower: Sequence[Checked], cases: int) -> bool:
    """Nearly all that is timed there became slower, with the packages and the commit that it had before."""
    good, worst = incident.last_good, incident.changes[0]
    bad = worst.newest if worst.gradual else incident.first_bad
    moved = {checked.history for checked in incident.changes if kind_of(checked) == "slower"}
    if not moved or not good or not (good.sha or good.packages) or bad.dirty:
        return False
    # A night may be several runs, each with an incident of its own.
    moved |= {c.history for c in slower if c.before and c.before.time < bad.time and _first(c).time > good.time}
    if len(moved) < max(_FEWEST_CASES, _NEARLY_ALL * cases):
        return False
    code = [(run.packages, run.sha, run.source.get("untracked")) for run in (good, bad)]
    return code[0] == code[1]
