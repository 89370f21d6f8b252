"""The page's cases, each with a line of values for every environment, and the runs that they come from."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from nightbench.base import files
from nightbench.guard.runtime import Runtime
from nightbench.judge.baseline import FUTURE, with_unusual_flags
from nightbench.judge.cases import Checked
from nightbench.judge.night import Night
from nightbench.judge.outputs.nights import with_equal_work
from nightbench.judge.shifts import LabelledShift, Line, plain_ratio, shifts_of
from nightbench.model.run import Status
from nightbench.model.series import CaseHistory, Point, RunInfo
from nightbench.model.verdict import Outcome, Verdict, package_rank
from nightbench.report.page.details import Table, details_of, packed, plain
from nightbench.report.page.verdicts import describe_verdict, figures_of
from nightbench.report.verdicts import sight
from nightbench.specs.documents import as_text

_Note = tuple[str, str, tuple[tuple[str, str], ...]]  # a status, an error, and flags
_IN_A_NAME = re.compile(r"(?:^|[,/])([\w-]+)=([^,/]+)")  # the parameters of another tool's case


def lasting_id(thing: object) -> str:
    """For addresses. It depends on nothing that changes from night to night."""
    return files.short_digest(thing)[:10]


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
        self.histories = [h for h in night.histories.cases if h.points and self._is_shown(h)]
        self.run_numbers = {run.id: number for number, run in enumerate(night.runs)}
        self._places = sorted(set(map(Place.of, self.histories)))
        self._axes, self._notes = Table[tuple[int, ...]](), Table[_Note]()

    def _is_shown(self, history: CaseHistory) -> bool:
        is_skipped = history.points[-1].status is Status.SKIPPED and self._night.chooses(history, None)
        return is_skipped or history in self._checks or bool(self._metrics(history))

    def _metrics(self, history: CaseHistory) -> list[str]:
        return [metric for metric in history.metrics if self._night.chooses(history, metric)]

    def as_json(self, runtime: Runtime) -> dict[str, Any]:
        by_key: dict[str, list[CaseHistory]] = {}
        for history in sorted(self.histories, key=Place.of):
            by_key.setdefault(history.measures, []).append(history)
        namesakes: dict[str, list[CaseHistory]] = {}
        for first, *_ in by_key.values():
            namesakes.setdefault(first.key.title, []).append(first)
        points = {history: _with_all_flags(history.points) for history in self.histories}
        details, packages = details_of(points, runtime), Table[tuple[str, str]]()
        cases = [
            _case(own[0], namesakes[own[0].key.title]) | {"lines": [self._line(h, points[h], details[h]) for h in own]}
            for own in by_key.values()
        ]
        runs = [_run(run, packages) | {"chosen": self._night.chooses_run(run)} for run in self._night.runs]
        names, ranks = place_names(self._places), {name: package_rank(name) for name, _ in packages.items()}
        return {
            "cases": cases,
            "settings": [
                {"id": lasting_id(s), "name": names[s], "full": ", ".join(filter(None, s))} for s in self._places
            ],
            "runs": runs,
            "packages": packages.items(),
            "mainPackages": sorted((name for name in ranks if ranks[name] < math.inf), key=ranks.__getitem__),
            "axes": self._axes.items(),
            "notes": self._notes.items(),
        }

    def _line(self, history: CaseHistory, points: list[Point], details: object) -> dict[str, Any]:
        checks, judged = self._checks.get(history, []), self._night.judged.get((history, None))
        line = Line(history, None, [point for point in history.points if point.run.line is None])
        line = with_equal_work(line) or line
        return {
            "setting": self._places.index(Place.of(history)),
            "version": history.version,
            "axis": self._axes.number(tuple(self.run_numbers[point.run.id] for point in points)),
            "notes": {
                place: self._notes.number((str(point.status), plain(point.error or ""), tuple(point.flags.items())))
                for place, point in enumerate(points)
                if point.flags or point.status is not Status.OK
            },
            "series": [self._series(line, metric, checks) for metric in self._metrics(history)],
            "verdicts": [self._verdict(checked) for checked in checks],
            "details": details,
            "hasEnded": bool(judged and judged.has_ended),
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

    def _series(self, line: Line, metric: str, checks: list[Checked]) -> dict[str, Any]:
        about, told = line.history.metrics[metric], []
        for checked in (checked for checked in checks if checked.own.metric == metric and not checked.line.branch):
            told += [(c.verdict, c.gradual) for c in checked.changes if not c.paired] or [(checked.own, False)]
        shifts = shifts_of(line, metric, self._night.rules.min_change, told)
        accepted = max((each.until for each in self._night.levels_accepted(line.history, metric)), default=-math.inf)
        blank = dataclasses.replace(line.verdict(metric), unit=about.unit, better=about.better, exact=about.is_exact)
        return {
            "metric": metric,
            "unit": about.unit,
            "better": about.better,
            "values": packed([point.values.get(metric) for point in line.history.points]),
            "shifts": [self._shift(shift, blank, accepted) for shift in shifts],
        }

    def _shift(self, shift: LabelledShift, blank: Verdict, accepted: float) -> dict[str, Any]:
        """`accepted` is the time of the last run whose level was accepted."""
        is_worse = (shift.head > shift.base) == (blank.better == "lower")
        outcome = Outcome.REGRESSED if is_worse else Outcome.IMPROVED
        verdict = dataclasses.replace(blank, verdict=outcome, base=shift.base, head=shift.head)
        figures = figures_of(dataclasses.replace(verdict, ratio=plain_ratio(verdict)))
        if is_worse and shift.first.time <= accepted:
            figures["word"] = f"accepted as {figures['word']}"
        runs = {"before": self.run_numbers[shift.before.id], "first": self.run_numbers[shift.first.id]}
        return figures | runs | {"gradual": shift.gradual} | ({} if blank.better else {"word": "", "tone": "plain"})


def _with_all_flags(points: list[Point]) -> list[Point]:
    """A run's own flags, and those that only its history gives it, such as a clock below the usual one."""
    judged = with_unusual_flags(points)
    return [p._replace(flags=p.flags | j.flags) if j.flags else p for p, j in zip(points, judged, strict=True)]


def _case(history: CaseHistory, namesakes: list[CaseHistory]) -> dict[str, Any]:
    params = dict(_IN_A_NAME.findall(history.key.case)) | {key: as_text(value) for key, value in history.params.items()}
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
    facts = {key: getattr(run, key) for key in ("id", "line", "branch", "sha", "dirty", "build", "host", "driver")}
    return facts | {
        "error": plain(run.error or ""),
        "isMisdated": run.line == FUTURE,
        "time": run.time if run.started else None,
        "packages": list(map(packages.number, run.packages.items())),
    }
