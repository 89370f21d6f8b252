"""The history of each case: its points, the runs that they come from, and the names of its series."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nightbench.base import files
from nightbench.model.dates import moment
from nightbench.model.run import CaseRecord, Metric, Run


class Setting(NamedTuple):
    """What the series of one run have in common."""

    repo: str
    env: str
    variant: str
    hardware: str
    apart: str = ""  # the interpreter, accelerator or thread count, where that differs from the first series' here

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


@dataclass(eq=False, slots=True)
class RunInfo:
    id: str
    started: str  # empty in a CSV without dates
    folder: Path | None = None
    branch: str | None = None
    sha: str | None = None
    dirty: bool = False
    packages: dict[str, str] = field(default_factory=dict)
    lane: str = ""  # as in its digest
    track: object = None  # equal for runs that were asked for the same cases in the same setting; none in a CSV
    setting: Setting = Setting("", "", "", "")  # noqa: RUF009
    group: str = ""  # the two runs of a swap share it
    status: str = "ok"
    error: str | None = None
    built: bool = True  # whether its environment was
    ingested: bool = True
    host: str | None = None
    driver: str | None = None
    source: dict[str, Any] = field(default_factory=dict)
    cases: frozenset[tuple[str, str]] = frozenset()  # suites and names
    line: str | None = None  # what keeps it out of the baselines, such as its branch; set by `verdicts.lines`
    time: float = field(init=False)

    def __post_init__(self) -> None:
        self.time = moment(self.started).timestamp() if self.started else 0.0


class Point(NamedTuple):
    run: RunInfo
    status: str
    values: dict[str, float]
    flags: dict[str, str]
    error: str | None = None
    clock: float | None = None  # of the GPU, in MHz


@dataclass(eq=False)
class CaseHistory:
    setting: Setting
    suite: str
    name: str
    params: dict[str, Any]
    key: str
    version: int = 0
    points: list[Point] = field(default_factory=list)  # oldest first
    metrics: dict[str, Metric] = field(default_factory=dict)  # as last seen; all values are in that unit
    former: set[Setting] = field(default_factory=set)  # under which its acceptances may have been stored
    restarts: dict[str, str] = field(default_factory=dict)  # by metric, why its earlier values are left out
    strays: dict[tuple[RunInfo, str], float] = field(default_factory=dict)  # values that are no measurements

    @property
    def title(self) -> str:
        return self.name if self.suite in ("", self.name) else f"{self.suite}/{self.name}"

    def series(self, metric: str | None, setting: Setting | None = None) -> str:
        if not self.suite:
            return self.name  # from a CSV
        return series_name(setting or self.setting, self.title, self.key, self.version, metric)


@functools.lru_cache(maxsize=64)
def _fingerprint(key: str, version: int) -> str:
    return files.short_digest([key, version])[:8]


def series_name(setting: Setting, title: str, key: str, version: int, metric: str | None) -> str:
    return " | ".join(filter(None, (str(setting), title, metric, _fingerprint(key, version))))


def setting_of(run: Run, case: CaseRecord | None = None) -> Setting:
    return Setting(run.source.repo or "", run.environment.name, run.variant or "", run.hardware(case))


def all_runs(histories: Iterable[CaseHistory]) -> list[RunInfo]:
    runs = {point.run for history in histories for point in history.points}
    return sorted(runs, key=lambda run: (run.time, run.id))
