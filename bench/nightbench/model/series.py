"""What a series is, and the history of each case."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from nightbench.base import files
from nightbench.base.words import counted
from nightbench.model.run import CaseRecord, Metric, Run, RunStatus, Status


@dataclass(frozen=True)
class Setting:
    """Where a case was measured. None stands for what its run does not say, as when the case never started."""

    repo: str = ""
    env: str = ""
    variant: str = ""
    hardware: str | None = None
    interpreter: str | None = None  # the folder of `--python`
    python: str | None = None
    accelerator: str | None = None
    threads: int | None = None
    conditions: str = ""
    cpu_capability: str | None = None

    @classmethod
    def of(cls, run: Run, case: CaseRecord) -> Self:
        """Of the case, only its status, device, threads and pinning bear on it."""
        has_started = case.status is Status.OK or case.device is not None
        on_cpu = run.hardware(case) == (run.machine.cpu or "")
        return cls(
            repo=run.source.repo or "",
            env=run.environment.name,
            variant=run.variant or "",
            hardware=run.hardware(case) if has_started else None,
            interpreter=next(iter(run.interpreter_places()), None),
            python=run.environment.minor_python,
            accelerator=None if on_cpu or case.is_only_compiled else run.accelerator,
            # A process that died could not say whether it had the environment's usual threads.
            threads=(run.threads(case) if case.status is Status.OK else case.threads) if on_cpu else None,
            conditions=run.conditions_label(case),
            cpu_capability=run.cpu_capability if on_cpu else None,
        )

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.repo, self.env, self.variant, self.hardware)))

    @property
    def known(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def differs_in(self, other: Self) -> list[str]:
        """The fields that both know, and in which they disagree. A project may have several names."""
        theirs = other.known
        return [name for name, value in self.known.items() if name != "repo" and theirs.get(name, value) != value]

    def filled_from(self, other: Self) -> Self:
        return dataclasses.replace(other, **self.known)  # type: ignore[arg-type]

    def on_any_cpu(self) -> Self:
        """Without what differs between the machines of a pool."""
        return dataclasses.replace(self, hardware=None, threads=None, cpu_capability=None)

    def label(self, plain: Self) -> str:
        """What tells it apart from the setting that goes by the plain name, as in `Python 3.13, 1 thread`."""
        texts = vars(self) | {"python": f"Python {self.python}", "threads": counted(self.threads or 0, "thread")}
        return ", ".join(texts[name] or "default conditions" for name in self.differs_in(plain))


@dataclass(frozen=True)
class SeriesKey:
    """One metric of one case, measured in one way. It follows from one run alone, so it can be stored."""

    setting: Setting
    suite: str
    case: str
    fingerprint: str = ""  # of the case's parameters and its workload's version
    metric: str | None = None  # none for the case as a whole

    @classmethod
    def of(cls, setting: Setting, case: CaseRecord) -> Self:
        return cls(setting, case.suite, case.name, files.short_digest([case.key, case.workload_version])[:8])

    @property
    def title(self) -> str:
        return self.case if self.suite in ("", self.case) else f"{self.suite}/{self.case}"

    def for_metric(self, metric: str | None) -> Self:
        return dataclasses.replace(self, metric=metric)

    def name(self, where: str, metric: str | None) -> str:
        """For people. A table's series have only their own names."""
        return " | ".join(filter(None, (where, self.title, metric, self.fingerprint))) if self.suite else self.case


@dataclass(eq=False, kw_only=True)
class RunRef:
    """What an incident keeps of a run, so that it can be told when the run is gone."""

    id: str
    started: str = ""  # empty in a table without dates
    time: float = 0.0  # its place in the history, in seconds
    folder: str = ""  # its name in the results folder
    group: str = ""  # the two runs of a swap or a comparison share it
    branch: str | None = None
    sha: str | None = None
    build: str = ""  # equal for runs of the same code and packages. Empty where neither is known
    hardware: str = ""
    host: str | None = None
    driver: str | None = None


@dataclass(eq=False, kw_only=True)
class RunInfo(RunRef):
    """What the index knows of a run, apart from its cases."""

    status: RunStatus = RunStatus.OK
    error: str | None = None
    purpose: str | None = None
    repo: str = ""
    repo_id: str | None = None
    dirty: bool = False
    default_branch: str | None = None
    on_default_branch: bool | None = None
    env: str = ""
    variant: str = ""
    packages: dict[str, str] = field(default_factory=dict)
    built: bool = True  # whether its environment was
    ingested: bool = True
    file: str | None = None  # that was ingested
    cwd: str | None = None
    interpreter: list[str] = field(default_factory=list)  # the spellings of its folder
    gpus: str = ""
    cpu: str = ""
    machine: str = ""  # its name in a matrix
    track: str = ""  # equal for runs that were asked for the same cases, in one environment on one kind of machine
    lane: str = ""  # the track under one name of the project
    likeness: str = ""  # equal for runs with the same packages, models and hardware
    suites: list[str] = field(default_factory=list)
    cases: dict[str, int] = field(default_factory=dict)  # how many have each status
    has_verdicts: bool = False
    has_telemetry: bool = False

    # These depend on the other runs, and are set when they are judged together.
    line: str | None = None  # what keeps it out of the baselines, such as its branch
    titles: frozenset[str] = frozenset()  # of its cases
    is_all_new: bool = False  # no earlier run had any of them

    def shares_machine(self, other: Self) -> bool:
        """A run that did not build cannot say whether torch would have used its GPU."""
        return self.gpus == other.gpus if self.gpus and other.gpus else self.cpu == other.cpu


class Head(NamedTuple):
    """What every task reads of every run."""

    id: str
    time: float
    lane: str  # empty for a run that is no part of the history


class Point(NamedTuple):
    """One case in one run."""

    run: RunInfo
    status: Status | None  # none where the run lacks the case
    values: dict[str, float]
    flags: dict[str, str]
    error: str | None = None
    clock: float | None = None  # of the GPU, in MHz
    was_finished: bool = False  # so that --skip-finished skipped it
    output: str = ""  # its digest


@dataclass(eq=False)
class CaseHistory:
    key: SeriesKey  # as its newest run has it
    params: dict[str, object] = field(default_factory=dict)
    measures: str = ""  # as `CaseRecord.key`
    version: int = 0
    apart: str = ""  # what tells its setting from another of the same name
    points: list[Point] = field(default_factory=list)  # oldest first
    left_out: list[Point] = field(default_factory=list)  # of excluded runs, and of those too old to be judged
    metrics: dict[str, Metric] = field(default_factory=dict)  # as last seen; all values are in that unit
    restarts: dict[str, str] = field(default_factory=dict)  # by metric, why its earlier values are left out
    strays: dict[tuple[RunInfo, str], float] = field(default_factory=dict)  # values that are no measurements

    @property
    def where(self) -> str:
        return ", ".join(filter(None, (str(self.key.setting), self.apart)))

    @property
    def is_on_cpu(self) -> bool:
        """Of one that has points."""
        run, hardware = self.points[-1].run, self.key.setting.hardware
        return hardware == run.cpu if hardware else not run.gpus

    def series(self, metric: str | None) -> str:
        return self.key.name(self.where, metric)

    def has_run_at(self, time: float) -> bool:
        return any(point.run.time == time for point in (*self.points, *self.left_out))


@dataclass
class Histories:
    """The histories of all cases in a store, and the way to them from a stored key."""

    cases: list[CaseHistory]  # the oldest first
    runs: list[RunInfo]  # those that count, oldest first
    projects: dict[str, str] = field(default_factory=dict)  # by each name that a project had, its newest

    def __post_init__(self) -> None:
        self.by_id = {run.id: run for run in self.runs}
        self.by_fingerprint: dict[str, list[CaseHistory]] = {}
        for history in self.cases:
            self.by_fingerprint.setdefault(history.key.fingerprint, []).append(history)

    def find(self, key: SeriesKey, time: float) -> CaseHistory | None:
        """The history that continues this key, which a run at that time had. A run may have recorded less."""
        repo = self.projects.get(key.setting.repo, key.setting.repo)
        alike = [h for h in self.by_fingerprint.get(key.fingerprint, ()) if h.key.setting.repo == repo]
        fitting = [h for h in alike if h.key.title == key.title and not h.key.setting.differs_in(key.setting)]
        return max(fitting, key=lambda history: history.has_run_at(time), default=None)
