"""The page's cases, each with a line of values for every environment, and the runs that they come from."""

from collections.abc import Sequence
from typing import Any

from nightbench.base import files
from nightbench.guard.runtime import Runtime
from nightbench.judge.baseline import with_unusual_flags
from nightbench.judge.night import Checked, Checker
from nightbench.judge.shifts import LabelledShift
from nightbench.model.series import CaseHistory, Point, RunInfo, Setting
from nightbench.model.verdict import Outcome, Verdict, worsening_of
from nightbench.report.page.details import newest_details, plain
from nightbench.report.page.packing import Table, packed
from nightbench.specs.documents import as_text

_Note = tuple[str, str, tuple[tuple[str, str], ...]]  # a status, an error, and flags


def lasting_id(thing: object) -> str:
    """For addresses. It depends on nothing that changes from night to night."""
    return files.short_digest(thing)[:10]


def describe_verdict(verdict: Verdict) -> dict[str, Any]:
    keys = ("verdict", "metric", "ratio", "interval", "base", "head", "unit", "muted")
    word = worsening_of(verdict) if verdict.verdict is Outcome.REGRESSED else verdict.verdict
    return {key: getattr(verdict, key) for key in keys} | {"word": word, "reason": plain(verdict.reason)}


def setting_names(settings: Sequence[Setting]) -> dict[Setting, str]:
    """The environment's name, and whatever else tells these settings apart."""
    repos, hardware = ({getattr(setting, key) for setting in settings} for key in ("repo", "hardware"))

    def name(s: Setting) -> str:
        parts = (s.repo * (len(repos) > 1), s.env, s.variant, s.hardware * (len(hardware) > 1), s.apart)
        return ", ".join(filter(None, parts)) or "history"

    return {setting: name(setting) for setting in settings}


class Cases:
    def __init__(self, checker: Checker, checks: Sequence[Checked]) -> None:
        self._checker = checker
        self._checks: dict[CaseHistory, list[Checked]] = {}
        for checked in sorted(checks, key=lambda checked: checked.verdict.verdict.rank):
            self._checks.setdefault(checked.history, []).append(checked)
        self.histories = [history for history in checker.histories if history in self._checks or self._metrics(history)]
        self.run_numbers = {run: number for number, run in enumerate(checker.runs)}
        self._settings = sorted({history.setting for history in self.histories})
        self._axes, self._notes = Table[tuple[int, ...]](), Table[_Note]()

    def _metrics(self, history: CaseHistory) -> list[str]:
        return [metric for metric in history.metrics if self._checker.chooses(history, metric)]

    def as_json(self, runtime: Runtime) -> dict[str, Any]:
        by_key: dict[str, list[CaseHistory]] = {}
        for history in sorted(self.histories, key=lambda history: history.setting):
            by_key.setdefault(history.key, []).append(history)
        namesakes: dict[str, list[CaseHistory]] = {}
        for first, *_ in by_key.values():
            namesakes.setdefault(first.title, []).append(first)
        details, packages = newest_details(self.histories, runtime), Table[tuple[str, str]]()
        cases = [
            _case(own[0], namesakes[own[0].title]) | {"lines": [self._line(h, details.get(h)) for h in own]}
            for own in by_key.values()
        ]
        names = setting_names(self._settings)
        return {
            "cases": cases,
            "settings": [{"id": lasting_id(s), "name": names[s], "full": str(s)} for s in self._settings],
            "runs": [_run(run, packages) for run in self._checker.runs],
            "packages": packages.items(),
            "axes": self._axes.items(),
            "notes": self._notes.items(),
        }

    def _line(self, history: CaseHistory, detail: dict[str, Any] | None) -> dict[str, Any]:
        points, checks = _with_all_flags(history.points), self._checks.get(history, [])
        return {
            "setting": self._settings.index(history.setting),
            "version": history.version,
            "axis": self._axes.number(tuple(self.run_numbers[point.run] for point in points)),
            "notes": {
                place: self._notes.number((point.status, plain(point.error or ""), tuple(point.flags.items())))
                for place, point in enumerate(points)
                if point.flags or point.status != "ok"
            },
            "series": [self._series(history, metric, checks) for metric in self._metrics(history)],
            "verdicts": [self._verdict(checked) for checked in checks],
            "detail": detail,
        }

    def _verdict(self, checked: Checked) -> dict[str, Any]:
        return describe_verdict(checked.verdict) | {
            "branch": checked.newest.line,
            "since": checked.first and self.run_numbers[checked.first],
            "packages": list(checked.verdict.packages),
        }

    def _series(self, history: CaseHistory, metric: str, checks: list[Checked]) -> dict[str, Any]:
        about = history.metrics[metric]
        return {
            "metric": metric,
            "unit": about.unit,
            "better": about.better,
            "values": packed([point.values.get(metric) for point in history.points]),
            "shifts": [
                shift._asdict() | {"before": self.run_numbers[shift.before], "first": self.run_numbers[shift.first]}
                for shift in self._shifts(history, metric, checks)
            ],
        }

    def _shifts(self, history: CaseHistory, metric: str, checks: list[Checked]) -> list[LabelledShift]:
        """A verdict's own shift wins, so that chart and incident agree. It may be too young to be found as a step."""
        shifts = {shift.first: shift for shift in self._checker.shifts(history, metric)}
        for checked in (own for newest in checks for own in (*newest.older, newest)):
            verdict, before, first = checked.verdict, checked.before, checked.first
            if verdict.metric != metric or verdict.base is None or verdict.head is None:
                continue
            if before and first and first.line is None and verdict.verdict in (Outcome.REGRESSED, Outcome.IMPROVED):
                if checked.gradual:
                    shifts = _without_nearest_drift(shifts, first)
                worse = verdict.verdict is Outcome.REGRESSED
                shifts[first] = LabelledShift(before, first, verdict.base, verdict.head, checked.gradual, worse)
        return sorted(shifts.values(), key=lambda shift: shift.first.time)


def _without_nearest_drift(shifts: dict[RunInfo, LabelledShift], start: RunInfo) -> dict[RunInfo, LabelledShift]:
    """Two fits of one drift may begin some runs apart."""
    drifts = (run for run, shift in shifts.items() if shift.gradual)
    nearest = min(drifts, key=lambda run: abs(run.time - start.time), default=None)
    return {run: shift for run, shift in shifts.items() if run is not nearest}


def _with_all_flags(points: list[Point]) -> list[Point]:
    """A run's own flags, and those that only its history gives it, such as a clock below the usual one."""
    judged = with_unusual_flags(points)
    return [p._replace(flags=p.flags | j.flags) if j.flags else p for p, j in zip(points, judged, strict=True)]


def _case(history: CaseHistory, namesakes: list[CaseHistory]) -> dict[str, Any]:
    params = {key: as_text(value) for key, value in history.params.items()}
    own = [key for key, value in history.params.items() if any(other.params.get(key) != value for other in namesakes)]
    differences = ", ".join(f"{key}={params[key]}" for key in own)
    return {
        "id": lasting_id(history.key),
        "title": f"{history.title} ({differences})" if own else history.title,
        "suite": history.suite,
        "name": history.name,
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
