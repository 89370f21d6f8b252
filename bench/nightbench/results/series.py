"""A store's runs, rearranged into the history of each case. Only what the analysis needs is kept in memory."""

import gc
import json
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import pydantic_core

from nightbench import files
from nightbench.errors import BadInput
from nightbench.results import store
from nightbench.results.record import FAILED_STATUSES, CaseRecord, Metric, RunRecord, case_key

_USUAL_DEFAULT_BRANCHES = ("main", "master")
_NO_FLAGS: dict[str, str] = {}  # one for millions of points
_SELECTION = ("suites", "assignments", "only", "shard")


class Setting(NamedTuple):
    """What the series of one run have in common."""

    repo: str
    env: str
    variant: str
    hardware: str

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


@dataclass(eq=False, slots=True)
class RunInfo:
    id: str
    started: str
    folder: Path | None = None
    branch: str | None = None
    sha: str | None = None
    dirty: bool = False
    packages: dict[str, str] = field(default_factory=dict)
    lane: str = ""  # equal for runs that were asked for the same cases on the same hardware


class Point(NamedTuple):
    run: RunInfo
    status: str
    values: dict[str, float]
    flags: dict[str, str]
    error: str | None = None


@dataclass(eq=False)
class CaseHistory:
    setting: Setting
    suite: str
    name: str
    params: dict[str, Any]
    key: str
    version: int = 0
    points: list[Point] = field(default_factory=list)  # oldest first
    metrics: dict[str, Metric] = field(default_factory=dict)  # as last seen

    @property
    def title(self) -> str:
        return self.name if self.suite in ("", self.name) else f"{self.suite}/{self.name}"

    def series(self, metric: str | None) -> str:
        if not self.suite:
            return self.name  # from a CSV
        return series_name(self.setting, self.title, self.key, self.version, metric)


def series_name(setting: Setting, title: str, key: str, version: int, metric: str | None) -> str:
    return " | ".join(filter(None, (str(setting), title, metric, files.short_digest([key, version])[:8])))


def hardware_of(run: RunRecord, case: CaseRecord | None = None) -> str:
    machine = run["machine"]
    if not machine.get("gpus") or (case and case.get("device") == "cpu"):
        return str(machine.get("cpu") or "")
    models = Counter(gpu["name"] for gpu in machine["gpus"])
    names = " + ".join(f"{count}x {name}" if count > 1 else name for name, count in sorted(models.items()))
    return f"{names} ({machine.get('clock_policy')})"


def setting_of(run: RunRecord, case: CaseRecord | None = None) -> Setting:
    return Setting(
        run["source"].get("repo") or "", run["environment"]["name"], run.get("variant") or "", hardware_of(run, case)
    )


def _point(info: RunInfo, entries: list[CaseRecord]) -> Point:
    """A case that ran several times counts once, by the median of its processes."""
    good = [entry for entry in entries if entry["status"] == "ok"]
    if not good:
        entry = next((entry for entry in entries if entry["status"] in FAILED_STATUSES), entries[0])
        return Point(info, "pending" if "finished_in" in entry else entry["status"], {}, {}, entry.get("error"))
    if len(good) == 1:
        values = {
            sys.intern(name): statistics.median(m["samples"]) for name, m in good[0]["metrics"].items() if m["samples"]
        }
        return Point(info, "ok", values, good[0].get("flags") or _NO_FLAGS)
    points = [_point(info, [entry]) for entry in good]
    points = [point for point in points if not point.flags] or points
    names = dict.fromkeys(name for point in points for name in point.values)
    values = {name: statistics.median(p.values[name] for p in points if name in p.values) for name in names}
    return Point(info, "ok", values, points[0].flags)


class _Collector:
    def __init__(self) -> None:
        self.histories: dict[tuple[Setting, str, int], CaseHistory] = {}
        self._keys: dict[tuple[str, str], tuple[dict[str, Any], str]] = {}
        self._packages: dict[str, str] = {}

    def _key(self, case: CaseRecord) -> str:
        known = self._keys.get(name := (case["suite"], case["name"]))
        if known is None or known[0] != case["params"]:
            known = self._keys[name] = case["params"], case_key(case)
        return known[1]

    def add(self, folder: Path, run: RunRecord) -> None:
        source, request = run["source"], run.get("request") or {}
        if run["environment"]["packages"] != self._packages:
            self._packages = run["environment"]["packages"]
        asked = (
            [request.get(key) for key in _SELECTION] if request else sorted({case["suite"] for case in run["cases"]})
        )
        lane = json.dumps([setting := setting_of(run), asked])
        info = RunInfo(
            run["id"],
            run["started"],
            folder,
            source.get("branch"),
            source.get("sha"),
            bool(source.get("dirty")),
            self._packages,
            lane,
        )
        on_cpu = setting._replace(hardware=run["machine"].get("cpu") or "")
        entries: dict[tuple[Setting, str, int], list[CaseRecord]] = {}
        for case in run["cases"]:
            key = (on_cpu if case.get("device") == "cpu" else setting, self._key(case), case.get("workload_version", 0))
            entries.setdefault(key, []).append(case)
        # Made before any is kept, so that a damaged run leaves nothing behind.
        points = [_point(info, cases) for cases in entries.values()]
        for (key, cases), point in zip(entries.items(), points, strict=True):
            if (history := self.histories.get(key)) is None:
                case = cases[0]
                history = self.histories[key] = CaseHistory(
                    key[0], case["suite"], case["name"], case["params"], *key[1:]
                )
            history.points.append(point)
            for case in cases:
                history.metrics.update(case["metrics"])


def _parse_quickly(text: bytes) -> Any:
    try:
        return pydantic_core.from_json(text, cache_strings="keys")  # twice as fast as json
    except ValueError:
        return json.loads(text)  # takes a BOM too, and the lone surrogates of a file name that is not UTF-8


def load_histories(results: Path, warn: Callable[[str], None]) -> list[CaseHistory]:
    collector = _Collector()
    gc.disable()  # millions of small objects, and no cycles
    try:
        for folder in store.run_folders(results):
            try:
                run = store.read_run(folder, _parse_quickly)
                if run["status"] != "running" and "purpose" not in run:
                    collector.add(folder, run)
            except BadInput as error:
                warn(str(error))
            except (LookupError, TypeError, AttributeError) as error:
                warn(f"{folder / store.RECORD} is damaged: {error!r}")
    finally:
        gc.freeze()
        gc.enable()
    for history in collector.histories.values():
        history.points.sort(key=lambda point: (point.run.started, point.run.id))
    return list(collector.histories.values())


def all_runs(histories: Iterable[CaseHistory]) -> list[RunInfo]:
    runs = {point.run for history in histories for point in history.points}
    return sorted(runs, key=lambda run: (run.started, run.id))


def default_branch(runs: list[RunInfo], configured: str | None) -> str | None:
    counts = Counter(run.branch for run in runs if run.branch)
    usual = [name for name in _USUAL_DEFAULT_BRANCHES if name in counts]
    return configured or max(usual or counts, key=lambda name: counts[name], default=None)


def is_mainline(run: RunInfo, branch: str | None) -> bool:
    return not run.dirty and run.branch in (None, branch)
