"""The page's cases, each with a line of values for every environment, and the runs that they come from."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nightbench.base import files
from nightbench.guard.runtime import Runtime
from nightbench.judge.baseline import with_unusual_flags
from nightbench.judge.cases import Checked
from nightbench.judge.night import Night
from nightbench.judge.shifts import LabelledShift, shifts_of
from nightbench.model.run import Status
from nightbench.model.series import CaseHistory, Point, RunInfo
from nightbench.model.verdict import Outcome, Verdict, worsening_of
from nightbench.report.page.details import Table, newest_details, packed, plain
from nightbench.report.verdicts import sight
from nightbench.specs.documents import as_text

_Note = tuple[str, str, tuple[tuple[str, str], ...]]  # a status, an error, and flags
_LOAD = re.compile(r"(?:^|[,/])(request_rate|max_concurrency|concurrency|step)=([^,/]+)")  # as the readers name it


def lasting_id(thing: object) -> str:
    """For addresses. It depends on nothing that changes from night to night."""
    return files.short_digest(thing)[:10]


def describe_verdict(verdict: Verdict) -> dict[str, Any]:
    keys = ("verdict", "metric", "ratio", "interval", "base", "head", "unit", "muted")
    word = worsening_of(verdict) if verdict.verdict is Outcome.REGRESSED else verdict.verdict
    return {key: getattr(verdict, key) for key in keys} | {"word": word, "reason": plain(verdict.reason)}


class Place(NamedTuple):
    """An environment on a machine, as the page names it."""

    repo: str
    env: str
    variant: str
    hardware: str
    apart: str

    @classmethod
    def of(cls, history: CaseHistory) -> "Place":
        own = history.key.setting
        return cls(own.repo, own.env, own.variant, own.hardware or history.points[-1].run.hardware, history.apart)


def place_names(places: Sequence[Place]) -> dict[Place, str]:
    """The environment's name, and whatever else tells these places apart."""
    same = {key for key in ("repo", "hardware") if len({getattr(place, key) for place in places}) == 1}
    texts = {place: [text for key, text in place._asdict().items() if text and key not in same] for place in places}
    return {place: ", ".join(own) or "history" for place, own in texts.items()}


class Cases:
    def __init__(self, night: Night) -> None:
        self._night = night
        self._checks: dict[CaseHistory, list[Checked]] = {}
        for checked in sorted(night.checks, key=lambda checked: checked.verdict.verdict.rank):
            self._checks.setdefault(checked.line.history, []).append(checked)
        self.histories = [h for h in night.histories.cases if h.points and (h in self._checks or self._metrics(h))]
        self.run_numbers = {run.id: number for number, run in enumerate(night.runs)}
        self._places = sorted(set(map(Place.of, self.histories)))
        self._axes, self._notes = Table[tuple[int, ...]](), Table[_Note]()

    def _metrics(self, history: CaseHistory) -> list[str]:
        return [metric for metric in history.metrics if self._night.chooses(history, metric)]

    def as_json(self, runtime: Runtime) -> dict[str, Any]:
        by_key: dict[str, list[CaseHistory]] = {}
        for history in sorted(self.histories, key=Place.of):
            by_key.setdefault(history.measures, []).append(history)
        namesakes: dict[str, list[CaseHistory]] = {}
        for first, *_ in by_key.values():
            namesakes.setdefault(first.key.title, []).append(first)
        details, packages = newest_details(self.histories, runtime), Table[tuple[str, str]]()
        cases = [
            _case(own[0], namesakes[own[0].key.title]) | {"lines": [self._line(h, details.get(h)) for h in own]}
            for own in by_key.values()
        ]
        names = place_names(self._places)
        return {
            "cases": cases,
            "settings": [
                {"id": lasting_id(s), "name": names[s], "full": ", ".join(filter(None, s))} for s in self._places
            ],
            "runs": [_run(run, packages) for run in self._night.runs],
            "packages": packages.items(),
            "axes": self._axes.items(),
            "notes": self._notes.items(),
        }

    def _line(self, history: CaseHistory, detail: dict[str, Any] | None) -> dict[str, Any]:
        points, checks = _with_all_flags(history.points), self._checks.get(history, [])
        return {
            "setting": self._places.index(Place.of(history)),
            "version": history.version,
            "axis": self._axes.number(tuple(self.run_numbers[point.run.id] for point in points)),
            "notes": {
                place: self._notes.number((str(point.status), plain(point.error or ""), tuple(point.flags.items())))
                for place, point in enumerate(points)
                if point.flags or point.status is not Status.OK
            },
            "series": [self._series(history, metric, checks) for metric in self._metrics(history)],
            "verdicts": [self._verdict(checked) for checked in checks],
            "detail": detail,
        }

    def _verdict(self, checked: Checked) -> dict[str, Any]:
        verdict = checked.verdict
        since = self.run_numbers.get(verdict.since or "")
        return describe_verdict(verdict) | {
            "branch": checked.line.branch,
            "since": since,
            "packages": [*verdict.packages],
            "sight": sight(checked.own) if checked.own.head is not None else None,
        }

    def _series(self, history: CaseHistory, metric: str, checks: list[Checked]) -> dict[str, Any]:
        about = history.metrics[metric]
        return {
            "metric": metric,
            "unit": about.unit,
            "better": about.better,
            "values": packed([point.values.get(metric) for point in history.points]),
            "shifts": [
                shift._asdict()
                | {"before": self.run_numbers[shift.before.id], "first": self.run_numbers[shift.first.id]}
                for shift in self._shifts(history, metric, checks)
            ],
        }

    def _shifts(self, history: CaseHistory, metric: str, checks: list[Checked]) -> list[LabelledShift]:
        """A verdict's own shift wins, so that chart and incident agree. It may be too young to be found as a step."""
        shifts = {shift.first.id: shift for shift in shifts_of(history, metric, self._night.rules.min_change)}
        runs = [point.run for point in history.points if point.run.line is None and metric in point.values]
        starts = {first.id: (before, first) for before, first in itertools.pairwise(runs)}
        for checked in (checked for checked in checks if checked.own.metric == metric and not checked.line.branch):
            for verdict, gradual in [(c.verdict, c.gradual) for c in checked.changes] or [(checked.own, False)]:
                if verdict.since not in starts or verdict.base is None or verdict.head is None or verdict.doubt:
                    continue
                before, first = starts[verdict.since]
                if gradual and (drifts := [shift.first for shift in shifts.values() if shift.gradual]):
                    del shifts[min(drifts, key=lambda run: abs(run.time - first.time)).id]  # two fits of one drift
                worse = verdict.verdict is Outcome.REGRESSED
                shifts[first.id] = LabelledShift(before, first, verdict.base, verdict.head, gradual, worse)
        return sorted(shifts.values(), key=lambda shift: shift.first.time)


def _with_all_flags(points: list[Point]) -> list[Point]:
    """A run's own flags, and those that only its history gives it, such as a clock below the usual one."""
    judged = with_unusual_flags(points)
    return [p._replace(flags=p.flags | j.flags) if j.flags else p for p, j in zip(points, judged, strict=True)]


def _case(history: CaseHistory, namesakes: list[CaseHistory]) -> dict[str, Any]:
    params = dict(_LOAD.findall(history.key.case)) | {key: as_text(value) for key, value in history.params.items()}
    own = [key for key, value in history.params.items() if any(other.params.get(key) != value for other in namesakes)]
    differences = ", ".join(f"{key}={params[key]}" for key in own)
    return {
        "id": lasting_id(history.measures),
        "title": f"{history.key.title} ({differences})" if own else history.key.title,
        "suite": history.key.suite,
        "name": history.key.case,
        "params": list(params.items()),
    }


def _run(run: RunInfo, packages: Table[tuple[str, str]]) -> dict[str, Any]:
    facts = {key: getattr(run, key) for key in ("id", "line", "branch", "sha", "dirty", "host", "driver")} | {
        "error": plain(run.error or "")
    }
    return facts | {
        "time": run.time if run.started else None,
        "packages": list(map(packages.number, run.packages.items())),
    }
