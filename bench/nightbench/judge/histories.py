"""Digests of runs, rearranged into the history of each case."""

import gc
import json
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nightbench.judge.baseline import move_strays
from nightbench.model import units
from nightbench.model.dates import moment
from nightbench.model.digest import LARGEST_VALUE, Digest, Row
from nightbench.model.run import Metric
from nightbench.model.series import CaseHistory, Point, RunInfo, Setting


class Facts(NamedTuple):
    """Each of them sets a series apart. None where no run recorded it."""

    place: str | None
    python: str | None
    accelerator: str | None
    threads: int | None

    def label(self, first: "Facts") -> str:
        """What differs from the first series of the same name."""
        texts = (
            self.place,
            f"Python {self.python}",
            self.accelerator,
            f"{self.threads} thread{'s' * (self.threads != 1)}",
        )
        differing = [
            text if own else "unknown" for text, own, old in zip(texts, self, first, strict=True) if own != old
        ]
        return ", ".join(map(str, differing))


class Identity(NamedTuple):
    repo: str
    like: Digest  # the run itself; if its environment did not build, the one whose series it continues
    facts: Facts


class _Groups:
    """Things that are named together belong together. The first to be named stands for its group."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, list[Hashable]] = {}

    def join(self, things: Iterable[Hashable]) -> None:
        first, *others = (self._groups.setdefault(thing, [thing]) for thing in things)
        for other in others:
            if (group := self._groups[other[0]]) is not first:
                first += group
                self._groups.update(dict.fromkeys(group, first))

    def __getitem__(self, thing: Hashable) -> Any:
        return self._groups[thing][0]


def identify(runs: Sequence[Digest], one_project: bool) -> list[Identity]:
    """`runs` are oldest first. `one_project` says that their store lies inside the project."""
    repos = _repositories(runs, one_project)
    likes = [run if run["built"] else _continued(index, runs, repos) for index, run in enumerate(runs)]
    places = _Groups()
    for repo, run in zip(repos, runs, strict=True):
        if run["places"]:
            places.join((repo, place) for place in run["places"])
    recorded = [
        Facts(
            places[repo, run["places"][0]][1] if run["places"] else None,
            run["python"],
            run["accelerator"],
            run["threads"],
        )
        for repo, run in zip(repos, likes, strict=True)
    ]
    settings = [(repo, run["env"], run["variant"], run["hardware"]) for repo, run in zip(repos, likes, strict=True)]
    facts = _filled(recorded, [(*setting, run["asked"]) for setting, run in zip(settings, likes, strict=True)])
    # Runs of other suites can tell the thread count, but not which interpreter was meant.
    facts = [wider._replace(place=own.place) for own, wider in zip(facts, _filled(facts, settings), strict=True)]
    return list(map(Identity, repos, likes, facts))


def _filled(facts: list[Facts], groups: Sequence[Hashable]) -> list[Facts]:
    """What a run did not record is as in the run of its group before it, or else the one after."""
    facts = list(facts)
    for order in (range(len(facts)), reversed(range(len(facts)))):
        latest: dict[Hashable, Facts] = {}
        for index in order:
            own, near = facts[index], latest.get(groups[index], facts[index])
            facts[index] = latest[groups[index]] = Facts._make(a or b for a, b in zip(own, near, strict=True))
    return facts


def _continued(index: int, runs: Sequence[Digest], repos: list[str]) -> Digest:
    """A run with no environment knows neither its clocks nor whether torch would have used the GPU."""
    own = runs[index]
    fitting = [
        ((run["asked"] == own["asked"], run["gpus"] == own["gpus"], number < index, -abs(number - index)), run)
        for number, run in enumerate(runs)
        if run["built"]
        and (repos[number], run["env"], run["variant"]) == (repos[index], own["env"], own["variant"])
        and (run["gpus"] == own["gpus"] if run["gpus"] else run["cpu"] == own["cpu"])
    ]
    return max(fitting, key=lambda pair: pair[0])[1] if fitting else own


def _repositories(runs: Sequence[Digest], one_project: bool) -> list[str]:
    """For each run, its repository's newest name. A first commit, or any commit, shows that two names are one."""
    names, groups = [run["source"].get("repo") or "" for run in runs], _Groups()
    for name, run in zip(names, runs, strict=True):
        commits = [("commit", sha) for key in ("repo_id", "sha") if (sha := run["source"].get(key))]
        groups.join([name, *commits])
    firsts, lasts = (
        {name: index for index, name in order} for order in (reversed([*enumerate(names)]), enumerate(names))
    )
    for name, last in lasts.items():
        heirs = (runs[first] for first in sorted(firsts.values()) if first > last)
        if "/" not in name and (heir := next((h for h in heirs if _succeeds(runs[last], h, one_project)), None)):
            groups.join([name, heir["source"].get("repo") or ""])
    newest = {groups[name]: name for name in names}
    return [newest[groups[name]] for name in names]


def _succeeds(last: Digest, first: Digest, one_project: bool) -> bool:
    """With no remote, a project is named after its folder. Was that renamed, or given a remote, between these runs?"""
    ids = {run["source"].get("repo_id") for run in (last, first)} - {None}
    in_one_folder = bool(last["cwd"]) and (last["cwd"], last["host"]) == (first["cwd"], first["host"])
    keeps_its_name = (first["source"].get("repo") or "").rpartition("/")[2] == last["source"].get("repo")
    return len(ids) < 2 and (one_project or in_one_folder or keeps_its_name)


_INGESTED = "ingest"  # the environment of another tool's output
_PLAINLY_OK: tuple[str, None, dict[str, str]] = ("ok", None, {})  # one dict of flags for millions of points
_SAME_SCALE = 30  # a value with no unit that differs by more from the next one, which has a unit, was in another


class _Slot(NamedTuple):
    """Where a row's values lie in a digest, and where they go."""

    history: CaseHistory
    names: list[str]
    place: slice
    factors: dict[str, float | None]  # for the metrics that were in another unit; none where it does not convert


def histories_from(
    digests: Iterable[tuple[Path, Digest]], one_project: bool = False, whole_since: Mapping[str, float] | None = None
) -> list[CaseHistory]:
    """`whole_since` gives, by lane, the time from which no run is absent. A history begins where it has no gap."""
    gc.disable()  # millions of small objects, and no cycles
    try:
        builder = _Builder(
            sorted(map(_Shared().shrink, digests), key=lambda p: (moment(p[1]["started"]), p[1]["id"])), one_project
        )
        histories = builder.build()
    finally:
        gc.freeze()
        gc.enable()
    for history in histories if whole_since else ():
        history.points = _without_gaps(history.points, whole_since or {})
    return sorted((history for history in histories if history.points), key=lambda history: history.points[0].run.time)


def _without_gaps(points: list[Point], whole_since: Mapping[str, float]) -> list[Point]:
    lanes = {point.run.lane for point in points if point.run.time >= whole_since.get(point.run.lane, 0.0)}
    since = max((whole_since.get(lane, 0.0) for lane in lanes), default=math.inf)
    return [point for point in points if point.run.time >= since]


class _Shared:
    """Most nights repeat the rows of the night before, which need to be in memory only once."""

    def __init__(self) -> None:
        self._rows: dict[str, str] = {}

    def shrink(self, run: tuple[Path, Digest]) -> tuple[Path, Digest]:
        run[1]["rows"] = self._rows.setdefault(run[1]["rows"], run[1]["rows"])
        return run


class _Builder:
    def __init__(self, runs: list[tuple[Path, Digest]], one_project: bool) -> None:
        self._runs = list(zip(runs, identify([run for _, run in runs], one_project), strict=True))
        self._rows = {text: [Row(*row) for row in json.loads(text)] for text in {run["rows"] for _, run in runs}}
        self._cases = {text: frozenset((r.suite, r.name) for r in rows) for text, rows in self._rows.items()}
        self._histories: dict[tuple[Setting, str, int], CaseHistory] = {}
        self._first_facts: dict[Setting, Facts] = {}
        self._last_rows: dict[tuple[object, str], Row] = {}
        self._slots: dict[object, list[_Slot]] = {}
        self._wholes: dict[CaseHistory, CaseHistory] = {}

    def build(self) -> list[CaseHistory]:
        """The oldest run decides which series goes without a label, and the newest decides the units."""
        placed = []
        settings: dict[object, list[Setting]] = {}
        for (folder, run), identity in self._runs:
            info = self._info(folder, run, identity)
            layout = (info.track, run["source"].get("repo"), identity.like["cpu"], run["rows"])
            if layout not in settings:
                settings[layout] = [self._setting(row, info, identity) for row in self._rows[run["rows"]]]
            placed.append((info, run, layout))
        suspects: set[CaseHistory] = set()
        for info, run, layout in reversed(placed):
            if layout not in self._slots:
                self._slots[layout] = self._make_slots(run, settings[layout])
            self._add_points(info, run, self._slots[layout])
            if run["values"] and not 0 < min(run["values"]) <= max(run["values"]) < LARGEST_VALUE:
                odd = (s for s in self._slots[layout] if not all(0 < v < LARGEST_VALUE for v in run["values"][s.place]))
                suspects.update(slot.history for slot in odd)
        for history in self._histories.values():
            history.points.reverse()
        for history in suspects:
            move_strays(history)
        for part, whole in self._wholes.items():
            _share_fate(part, whole)
        return list(self._histories.values())

    def _info(self, folder: Path, run: Digest, identity: Identity) -> RunInfo:
        source, like = run["source"], identity.like
        setting = self._labelled(identity, like["hardware"], on_cpu=like["hardware"] == like["cpu"])
        return RunInfo(
            id=run["id"],
            started=run["started"],
            folder=folder,
            branch=source.get("branch"),
            sha=source.get("sha"),
            dirty=bool(source.get("dirty")),
            packages=run["packages"],
            lane=run["lane"],
            track=(setting, like["asked"]),
            setting=setting,
            group=run["group"],
            status=run["status"],
            error=run["error"],
            built=run["built"],
            ingested=run["cwd"] is None and run["env"] == _INGESTED,
            host=run["host"],
            driver=run["driver"],
            source=source,
            cases=self._cases[run["rows"]],
        )

    def _setting(self, row: Row, info: RunInfo, identity: Identity) -> Setting:
        if row.device:
            self._last_rows[info.track, row.key] = row
        ran = self._last_rows.get((info.track, row.key), row)  # a case that did not start goes where it last ran
        hardware = identity.like["cpu" if ran.device == "cpu" else "hardware"]
        return self._labelled(identity, hardware, hardware == identity.like["cpu"], ran.threads)

    def _labelled(self, identity: Identity, hardware: str, on_cpu: bool, threads: int | None = None) -> Setting:
        setting, facts = (
            Setting(identity.repo, identity.like["env"], identity.like["variant"], hardware),
            identity.facts,
        )
        facts = (
            facts._replace(accelerator=None, threads=threads or facts.threads)
            if on_cpu
            else facts._replace(threads=None)
        )
        return setting._replace(apart=facts.label(self._first_facts.setdefault(setting, facts)))

    def _make_slots(self, run: Digest, settings: list[Setting]) -> list[_Slot]:
        slots: list[_Slot] = []
        rows, start = self._rows[run["rows"]], 0
        for row, setting in zip(rows, settings, strict=True):
            if (history := self._histories.get(key := (setting, row.key, row.version))) is None:
                history = self._histories[key] = CaseHistory(setting, row.suite, row.name, row.params, *key[1:])
            history.former.add(setting._replace(repo=run["source"].get("repo") or ""))
            if run["accelerator"] and not run["gpus"]:
                history.former.add(setting._replace(repo=run["source"].get("repo") or "", hardware=run["cpu"]))
            place = slice(start, start := start + len(row.metrics))
            factors = _note_metrics(history, row, run["values"][place])
            slots.append(_Slot(history, [name for name, *_ in row.metrics], place, factors))
        for row, slot in zip(rows, slots, strict=True):
            if row.whole is not None:
                self._wholes.setdefault(slot.history, slots[row.whole].history)
        return slots

    def _add_points(self, info: RunInfo, run: Digest, slots: list[_Slot]) -> None:
        notes = {number: (status, error, flags) for number, status, error, flags in run["notes"]}
        numbers, clocks = run["values"], run["clocks"] or [None] * len(slots)
        for number, (history, names, place, factors) in enumerate(slots):
            values = dict(zip(names, numbers[place], strict=False))
            for name, factor in factors.items():
                value = values.pop(name)
                if factor:
                    values[name] = value * factor if value < LARGEST_VALUE else value
            status, error, flags = notes.get(number, _PLAINLY_OK)
            history.points.append(Point(info, status, values, flags, error, clocks[number]))


def _note_metrics(history: CaseHistory, row: Row, values: list[float]) -> dict[str, float | None]:
    """Returns the factors into the newest units. The history's points so far are the later ones, newest first."""
    factors: dict[str, float | None] = {}
    for (name, unit, better, min_change), value in zip(row.metrics, values, strict=True):
        own = Metric(unit=unit, better=better, samples=[])
        if min_change is not None:
            own.min_change = min_change
        if unit == (newest := history.metrics.setdefault(name, own).unit):
            continue
        factors[name] = units.factor(unit, newest)
        later = next((point.values[name] for point in reversed(history.points) if name in point.values), 0)
        if not (unit and newest) and abs(later) / _SAME_SCALE <= abs(value) <= abs(later) * _SAME_SCALE:
            factors[name] = 1.0
        if factors[name] is None:
            history.restarts.setdefault(name, f"its unit changed from {unit or 'none'} to {newest or 'none'}")
    return factors


def _share_fate(part: CaseHistory, whole: CaseHistory) -> None:
    """A process that failed, or did not run, reported none of the cases that it reported before."""
    if all(point.status == "ok" for point in whole.points):
        return
    runs, was_there = {point.run for point in part.points}, False
    for point in whole.points:
        if point.run in runs or point.status == "ok":
            was_there = point.run in runs
        elif was_there:
            part.points.append(point)
    part.points.sort(key=lambda point: (point.run.time, point.run.id))
