"""Digests of runs, rearranged into the history of each case.

A key follows from one run. A history continues the keys that do not contradict each other: those of a project that
was renamed, and those of runs that recorded less, as when a case never started.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from nightbench.judge.baseline import move_strays
from nightbench.model import units
from nightbench.model.digest import LARGEST_VALUE, Digest, Remark, Row, parse_rows
from nightbench.model.run import Metric, Status
from nightbench.model.series import CaseHistory, Histories, Point, RunInfo, Setting

_SAME_SCALE = 30  # a value with no unit that differs by more from the next one, which has a unit, was in another
_PLAIN = Remark()


class _Slot(NamedTuple):
    """Where a row's values lie in a digest, and where they go."""

    history: CaseHistory
    row: Row
    metrics: list[str]
    place: slice


def build_histories(digests: Iterable[Digest], left_out: Collection[str] = (), one_project: bool = False) -> Histories:
    """The runs that are `left_out` are not judged, but the series keep the names that they have with them.

    `one_project` says that the store lies inside the project.
    """
    ordered = sorted(digests, key=lambda digest: (digest.run.time, digest.run.id))
    projects = _newest_names([digest.run for digest in ordered], one_project)
    builder = _Builder()
    for digest in ordered:
        digest.run.repo = projects[digest.run.repo]
    placed = [(digest, builder.slots_for(digest)) for digest in ordered]
    builder.fill(placed, left_out)
    return Histories(builder.finish(), [digest.run for digest in ordered if digest.run.id not in left_out], projects)


class _Builder:
    def __init__(self) -> None:
        self._namesakes: dict[object, list[CaseHistory]] = {}
        self._last_runs: dict[CaseHistory, RunInfo] = {}
        self._layouts: dict[str, tuple[bytes, list[_Slot], frozenset[str]]] = {}  # by lane, of its last run
        self._seen: dict[str, set[str]] = {}  # by project, the titles of its cases
        self._interpreters: dict[tuple[str, str], str] = {}  # by project and any spelling, the first spelling
        self._wholes: dict[CaseHistory, CaseHistory] = {}
        self._with_strays: set[CaseHistory] = set()

    def slots_for(self, digest: Digest) -> list[_Slot]:
        """Runs come oldest first."""
        run, layout = digest.run, self._layouts.get(digest.run.lane)
        if not layout or layout[0] != digest.rows:
            rows = parse_rows(digest.rows)
            slots, start = [], 0
            for row in rows:
                place = slice(start, start := start + len(row.columns))
                slots.append(_Slot(self._history_for(row, run), row, [column.metric for column in row.columns], place))
            self._wholes |= {s.history: slots[s.row.whole].history for s in slots if s.row.whole is not None}
            layout = self._layouts[run.lane] = (digest.rows, slots, frozenset(row.key.title for row in rows))
            seen = self._seen.setdefault(run.repo, set())
            run.is_all_new = bool(rows) and seen.isdisjoint(layout[2])
            seen |= layout[2]
        run.titles = layout[2]
        return layout[1]

    def _history_for(self, row: Row, run: RunInfo) -> CaseHistory:
        setting = dataclasses.replace(row.key.setting, repo=run.repo, interpreter=self._interpreter_of(run))
        namesakes = self._namesakes.setdefault((run.repo, run.env, row.key.title, row.key.fingerprint), [])

        def continues(history: CaseHistory) -> bool:
            own = history.key.setting
            knows_hardware = None not in (setting.hardware, own.hardware)
            return not setting.differs_in(own) and (knows_hardware or run.shares_machine(self._last_runs[history]))

        def nearness(history: CaseHistory) -> tuple[bool, float]:
            return self._last_runs[history].track == run.track, self._last_runs[history].time

        if not (history := max(filter(continues, namesakes), key=nearness, default=None)):
            namesakes.append(history := CaseHistory(dataclasses.replace(row.key, setting=setting)))
        history.key = dataclasses.replace(row.key, setting=setting.filled_from(history.key.setting))
        history.params, history.measures, history.version = row.params, row.measures, row.version
        self._last_runs[history] = run
        return history

    def _interpreter_of(self, run: RunInfo) -> str | None:
        """A folder inside the project is the same when the project moves, and when a task is started elsewhere."""
        known = (self._interpreters.get((run.repo, spelling)) for spelling in run.interpreter)
        if name := next(filter(None, (*known, *run.interpreter)), None):
            self._interpreters |= {(run.repo, spelling): name for spelling in run.interpreter}
        return name

    def fill(self, placed: Sequence[tuple[Digest, list[_Slot]]], left_out: Collection[str]) -> None:
        """Goes from the newest run back, as that one decides the units."""
        factors: dict[int, list[dict[str, float | None]]] = {}  # by layout, for each slot
        for digest, slots in reversed(sorted(placed, key=lambda pair: pair[0].run.id not in left_out)):  # noqa: C413
            if id(slots) not in factors:
                factors[id(slots)] = [_note_metrics(slot, digest.values[slot.place]) for slot in slots]
            run, counts = digest.run, digest.run.id not in left_out
            for number, (slot, scales) in enumerate(zip(slots, factors[id(slots)], strict=True)):
                values = dict(zip(slot.metrics, digest.values[slot.place], strict=False))
                for metric, scale in scales.items():
                    value = values.pop(metric)
                    if scale:
                        values[metric] = value * scale if value < LARGEST_VALUE else value
                remark = digest.remarks.get(number, _PLAIN)
                points = slot.history.points if counts else slot.history.left_out
                points.append(Point(run, remark.status, values, *remark[1:]))
            if not _are_plain(digest.values):
                self._with_strays.update(slot.history for slot in slots if not _are_plain(digest.values[slot.place]))

    def finish(self) -> list[CaseHistory]:
        plain: dict[str, Setting] = {}  # by name, the first setting that had it
        for history in self._last_runs:
            history.points.reverse()
            setting = history.key.setting
            plain[str(setting)] = first = plain.get(str(setting), setting).filled_from(setting)
            history.apart = setting.label(first)
        for history in self._with_strays:
            move_strays(history)
        for part, whole in self._wholes.items():
            _share_fate(part, whole)
        return list(self._last_runs)


def _are_plain(values: list[float]) -> bool:
    return not values or 0 < min(values) <= max(values) < LARGEST_VALUE


def _note_metrics(slot: _Slot, values: list[float]) -> dict[str, float | None]:
    """Returns the factors for the metrics that were in another unit; none where it does not convert."""
    history, factors = slot.history, dict[str, float | None]()
    for (name, unit, better, min_change, basis), value in zip(slot.row.columns, values, strict=True):
        if name not in history.metrics:
            history.metrics[name] = Metric(unit=unit, better=better, samples=[], min_change=min_change, basis=basis)
        if basis != history.metrics[name].basis:
            factors[name], history.restarts[name] = None, "it is now measured in another way"
            continue
        if unit == (newest := history.metrics[name].unit):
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
    runs, was_there = {point.run for point in part.points}, False
    for point in whole.points:
        if point.run in runs or point.status is Status.OK:
            was_there = point.run in runs
        elif was_there:
            part.points.append(point)
    part.points.sort(key=lambda point: (point.run.time, point.run.id))


def _newest_names(runs: Sequence[RunInfo], one_project: bool) -> dict[str, str]:
    """For each name of a project, its newest. A first commit, or any commit, shows that two names are one project."""
    firsts, lasts = {run.repo: run for run in reversed(runs)}, {run.repo: run for run in runs}
    newest = {name: name for name in lasts}

    def join(*names: str) -> None:
        heads = {newest[name] for name in names}
        winner = max(heads, key=lambda name: lasts[name].time)
        newest.update({name: winner for name, head in newest.items() if head in heads})

    owners: dict[str, str] = {}
    for name, commit in dict.fromkeys((run.repo, sha) for run in runs for sha in (run.repo_id, run.sha) if sha):
        if owners.setdefault(commit, name) != name:
            join(name, owners[commit])
    for name, last in lasts.items():
        heirs = (run for run in firsts.values() if run.time > last.time and _succeeds(last, run, one_project))
        if "/" not in name and (heir := min(heirs, key=lambda run: run.time, default=None)):
            join(name, heir.repo)
    return newest


def _succeeds(last: RunInfo, first: RunInfo, one_project: bool) -> bool:
    """With no remote, a project is named after its folder. Was that renamed, or given a remote, between these runs?"""
    if last.repo_id and first.repo_id and last.repo_id != first.repo_id:
        return False
    in_one_folder = bool(last.cwd) and (last.cwd, last.host) == (first.cwd, first.host)
    return one_project or in_one_folder or first.repo.rpartition("/")[2] == last.repo
