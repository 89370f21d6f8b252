"""A run as it is stored, in format 1. docs/results.md describes the main fields."""

import hashlib
import json
import os
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from nightbench.model.conditions import setting_apart
from nightbench.model.metrics import EXACT, comes_and_goes
from nightbench.model.units import Better
from nightbench.model.verdict import Verdict

FORMAT = 1
RECORD = "run.json"
INGESTED = "ingest"  # the environment and the workload of another tool's output
NO_OUTPUT = "nothing"  # the digest of calls that return no values
_LONG_FIRST_CALL, _LEAST_MILLISECONDS = 100, 10
# Parameters that leave the measured work as it is.
_NOT_MEASURED = ("profile", "max_seconds", "num_samples", "machine", "install")
_NOT_MEASURED_IN_USERS_CODE = {
    **dict.fromkeys(("command", INGESTED, "pytest-benchmark", "asv", "kernels", "serving"), ()),
    "function": ("profile", "max_seconds"),
}


class Status(StrEnum):
    """How a case ended."""

    OK = "ok"
    FAILED = "failed"
    OOM = "oom"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"
    PENDING = "pending"
    INTERRUPTED = "interrupted"

    @property
    def has_failed(self) -> bool:
        return self in (Status.FAILED, Status.OOM, Status.TIMEOUT)

    @property
    def has_run(self) -> bool:
        return self is Status.OK or self.has_failed

    @property
    def is_unfinished(self) -> bool:
        return self in (Status.PENDING, Status.INTERRUPTED)


class RunStatus(StrEnum):
    OK = "ok"
    FAILED = "failed"
    RUNNING = "running"
    INTERRUPTED = "interrupted"


class Record(BaseModel):
    """A part of a run. It is written back as it was read: unknown keys stay, and a key that was never set stays out.

    So assign to a field, rather than change its default in place.
    """

    model_config = ConfigDict(extra="allow", populate_by_name=True, coerce_numbers_to_str=True, defer_build=True)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, by_alias=True)

    def without(self, key: str) -> Self:
        return self.model_validate({name: value for name, value in self.as_json().items() if name != key})


class Metric(Record):
    unit: str
    better: Better | None
    samples: list[float]
    min_change: float | None = None
    basis: str = ""  # how it was measured, where there is more than one way. Values of two ways are never compared

    @property
    def is_exact(self) -> bool:
        return self.basis == EXACT

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float | None:
        """Half the interquartile range, as a share of the median. None where it would say nothing."""
        if len(self.samples) < 2 or self.median == 0:
            return None
        lower, _, upper = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (upper - lower) / 2 / abs(self.median)


@dataclass
class Reading:
    """One benchmark in another tool's output. With no name, it is the whole of that output."""

    name: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # by metric, what stood in the place of a number
    status: Status = Status.OK
    error: str | None = None
    work: dict[str, list[float]] = field(default_factory=dict)  # counts of what was served, one from each repeat


class OutputPart(Record):
    """One value of an output, or several of one dtype."""

    name: str  # its path in the output
    kind: str  # as in `float32[4, 16]`
    count: int
    rtol: float  # of its dtype. Zero for values that must be equal
    exact: str  # a checksum of those, or of the places of NaN and infinity
    scale: float  # of the sums
    sums: str  # `f` or `d` for their type, and then base64

    @property
    def shape(self) -> list[int]:
        """Empty unless it is one tensor."""
        return list(map(int, re.findall(r"\d+", self.kind.partition("[")[2])))


class Output(Record):
    """The fingerprint of what a process's calls returned. Of a load on a server, it is how much was served."""

    calls: dict[str, list[OutputPart]]  # the first; the second, the third and a timed one, where they differ from that
    draws: str = ""  # a checksum of the random generators after the first call, if that has used them
    unread: list[str] = []  # the values that cannot be compared
    rtol: float | None = None  # the user's
    variants: list["Output"] = []  # from probes: the same calls run eagerly, and then disturbed
    probe_error: str | None = None
    work: dict[str, float] = {}  # counts, such as `output tokens`

    @classmethod
    def of_work_in(cls, digest: str) -> Self | None:
        """Work alone is so short that its digest holds all of it."""
        return cls.model_validate_json(digest) if digest.startswith("{") else None

    @property
    def is_only_work(self) -> bool:
        return bool(self.work and not self.calls)

    def of(self, call: str) -> list[OutputPart]:
        return self.calls.get(call, self.calls.get("first", []))

    @property
    def digest(self) -> str:
        if self.is_only_work:
            return self.model_dump_json(include={"calls", "work", "rtol"})
        if not any(self.calls.values()):
            return NO_OUTPUT
        calls = [
            (call, [(p.name, p.kind, p.exact, p.scale, p.sums) for p in parts]) for call, parts in self.calls.items()
        ]
        return hashlib.blake2b(ascii([calls, self.rtol, *self.work.items()]).encode(), digest_size=8).hexdigest()


class CodeRecord(Record):
    """What a case of the user's own ran. A path that is not absolute starts at the side's own copy of the project."""

    benchmark: dict[str, str | None] = {}  # by path, a fingerprint of the benchmark's own files
    origins: dict[str, str] = {}  # by the project's modules and programs, the file that each came from


class CaseRecord(Record):
    """One process of a case."""

    suite: str
    name: str
    workload: str = ""
    workload_version: int = 0
    params: dict[str, Any] = {}  # the user's own
    status: Status
    error: str | None = None
    metrics: dict[str, Metric] = {}
    started: str | None = None
    seconds: float = 0.0
    device: str | None = None  # as in `cuda`, or in `sm_90` for a case that was only compiled
    threads: int | None = None  # torch's, as the case's process began
    pinning: str = ""  # as in `cpus=0-3 numa_node=0`
    clock_mhz: float | None = None  # the median SM clock while the case was timed
    log: str | None = None
    details: dict[str, Any] = {}  # whatever the worker says of itself
    flags: dict[str, str] = {}
    code: CodeRecord | None = None
    output: Output | None = None
    telemetry: dict[str, Any] = {}
    part_of: int | None = None  # the index of the entry whose process reported this one
    pair: int | None = None  # in a comparison, equal in the two entries that were measured side by side
    server_start: int | None = None  # in a comparison, equal in the pairs that met the same start of the servers
    finished_in: str | None = None  # the run that made --skip-finished skip it

    @property
    def title(self) -> str:
        return self.name if self.name == self.suite else f"{self.suite}/{self.name}"

    @property
    def long_first_call(self) -> float | None:
        """Its milliseconds, if it compiled nothing and is so long that later calls may have had nothing to do."""
        milliseconds, later = 1e3 * self.details.get("first_call_seconds", 0), self.metrics.get("time")
        is_long = later and milliseconds >= max(_LONG_FIRST_CALL * later.median, _LEAST_MILLISECONDS)
        return milliseconds if is_long and not any(map(comes_and_goes, self.metrics)) else None

    @property
    def is_only_compiled(self) -> bool:
        """Then the machine has no bearing on it."""
        return (self.device or "").startswith("sm_")

    @property
    def is_cold(self) -> bool:
        """Whether a comparison gave it empty compile caches."""
        return "cold" in self.details

    def whole_index(self, own_index: int) -> int:
        """Of the entry whose process measured this one."""
        return own_index if self.part_of is None else self.part_of

    @property
    def key(self) -> str:
        """Equal for entries that measure the same thing."""
        ignored = _NOT_MEASURED_IN_USERS_CODE.get(self.workload, _NOT_MEASURED)
        params = {key: value for key, value in self.params.items() if key not in ignored}
        return json.dumps([self.suite, self.name, params], sort_keys=True)


class JudgedBy(Record):
    min_change: float
    metrics: list[str]


class Way(StrEnum):
    """How a package gets to a commit."""

    AS_NEEDED = "as needed"
    PYTHON = "python"  # its Python files are laid over the installed build, whatever else the commit changes
    BUILD = "build"


class PackageAt(Record):
    """A package at a commit of its own repository."""

    name: str
    repo: str
    commit: str = ""
    build: list[list[str]] = []
    submodules: bool = False
    way: Way = Way.AS_NEEDED
    rival: str | None = None  # the commit that it is measured against, if not the installed build's
    files: list[str] = []  # only these are laid over, if any are named

    @property
    def label(self) -> str:
        return f"{self.name}:{self.commit}"


class RequestRecord(Record):
    """What the run was asked for. Another tool's output has none of it."""

    env: str | None = None
    python: str | None = None
    suites: Sequence[str] = ()
    assignments: Sequence[str] = ()
    only: Sequence[str] = ()
    date: str | None = None
    skip_finished: bool = False
    shard: str | None = None
    machine: str | None = None
    cwd: str | None = None
    flags: dict[str, object] = {}
    conditions: dict[str, object] = {}  # from flags, variables or pyproject.toml; see `Conditions.stored`
    definitions: dict[str, str] = {}  # by suite, a digest of how its cases run
    variables: str | None = None  # a digest of the shell's
    label: str = ""  # of a side of a comparison, as in `git:HEAD`
    commit: str | None = None
    package: PackageAt | None = None  # laid over the environment, whose `packages` has the installed version
    repeats: str | None = None  # the run that this side of a comparison measured again
    judged: JudgedBy | None = None


class TorchRecord(Record):
    version: str = ""
    git_version: str | None = None
    cuda: str | None = None
    device: str | None = None
    device_name: str | None = None  # it also tells a slice of a card from the whole
    device_id: str | None = None
    capability: list[int] | None = None
    threads: int | None = None
    cpu_capability: str | None = None  # as in `AVX512`


class CheckoutRecord(Record):
    repo: str
    ref: str | None
    commit: str


class EnvironmentRecord(Record):
    name: str
    python: str | None = None
    prefix: str | None = None
    packages: dict[str, str] = {}
    origins: dict[str, dict[str, object]] = {}  # each package's direct_url.json
    torch: TorchRecord | None = None
    base: str | None = Field(default=None, validation_alias="from", serialization_alias="from")
    image_id: str | None = None
    swapped: dict[str, str] = {}
    checkouts: list[CheckoutRecord] = []
    checkpoints: dict[str, str | None] = {}  # by model, its revision
    file: str | None = None  # of another tool's output

    @property
    def torch_commit(self) -> str | None:
        return self.torch.git_version if self.torch else None

    @property
    def minor_python(self) -> str | None:
        """As in `3.12`. A new patch release is the same interpreter."""
        found = re.match(r"\d+\.\d+", self.python or "")
        return found[0] if found else None


class GpuRecord(Record):
    name: str
    index: int | None = None
    uuid: str = ""
    memory_bytes: int | None = None
    capability: Sequence[int] | None = None
    tuning: dict[str, int | list[int]] | None = None
    was_any_free: bool = False
    clock_is_default: bool | None = None


class MachineRecord(Record):
    host: str | None = None
    platform: str | None = None
    cpu: str | None = None
    cpu_count: int | None = None
    memory_bytes: int = 0
    gpus: list[GpuRecord] = []
    driver: str | None = None
    clock_policy: str | None = None

    @property
    def gpu_models(self) -> str:
        models = Counter(gpu.name for gpu in self.gpus)
        return " + ".join(f"{count}x {name}" if count > 1 else name for name, count in sorted(models.items()))


class SourceRecord(Record):
    """The user's project."""

    repo: str | None = None
    branch: str | None = None
    sha: str | None = None
    dirty: bool = False
    repo_id: str | None = None  # its first commit
    default_branch: str | None = None
    on_default_branch: bool | None = None
    changes: str | None = None  # a digest of what is not committed
    untracked: dict[str, str | None] | None = None  # fingerprints of the code that git does not track


class CiRecord(Record):
    workflow: str | None = None
    repo: str | None = None
    sha: str | None = None
    branch: str | None = None
    workflow_id: int | None = None
    run_attempt: int | None = None


class Speedup(Record):
    geometric_mean: float
    cases: int  # a model that fails drops out of the mean


class Run(Record):
    format: int
    id: str
    group: str = ""  # links the two sides of a swap or a comparison
    variant: str | None = None
    status: RunStatus
    error: str | None = None
    started: str
    finished: str | None = None
    request: RequestRecord = Field(default_factory=RequestRecord)
    environment: EnvironmentRecord
    machine: MachineRecord = Field(default_factory=MachineRecord)
    source: SourceRecord = Field(default_factory=SourceRecord)
    ci: CiRecord = Field(default_factory=CiRecord)
    warnings: list[str] = []
    cases: list[CaseRecord]
    purpose: str | None = None  # `compare` or `bisect`, for runs that are no part of the history
    resumed: list[str] = []
    verdicts: list[Verdict] = []  # in the second run of a swap or a comparison
    speedups: dict[str, Speedup] = {}

    @property
    def is_ingested(self) -> bool:
        return not self.request.model_fields_set

    def conditions_label(self, case: CaseRecord) -> str:
        """As in `cpus=0-3`: the conditions that set the case apart, beyond its hardware and packages. Usually empty."""
        of_run = [f"{name}={value}" for name, value in setting_apart(self.request.conditions).items()]
        return " ".join(filter(None, [*of_run, case.pinning]))

    @property
    def accelerator(self) -> str | None:
        return self.environment.torch.device_name if self.environment.torch else None

    @property
    def cpu_capability(self) -> str | None:
        return self.environment.torch.cpu_capability if self.environment.torch else None

    def hardware(self, case: CaseRecord | None = None) -> str:
        """The GPUs with their clock policy, or else the CPU."""
        if case and case.device == "cpu":
            return self.machine.cpu or ""
        if case and case.is_only_compiled:
            return f"{case.device} (compiled only)"
        if not self.machine.gpus:
            return self.accelerator or self.machine.cpu or ""  # torch may use a card that no driver of ours sees
        return f"{self.machine.gpu_models} ({self.machine.clock_policy})"

    def threads(self, case: CaseRecord | None = None) -> int | None:
        if case and case.threads:
            return case.threads
        return self.environment.torch.threads if self.environment.torch else None

    def interpreter_places(self) -> list[str]:
        """The folder of a `--python` interpreter. Inside the project it is first given as a relative path."""
        given, cwd, environment = self.request.python, self.request.cwd or "", self.environment
        if given and re.fullmatch(r"(python|pypy)[\d.t]*", given):  # found on the PATH
            given = environment.prefix
        if not given:
            return []
        place = re.sub(r"/bin/[^/]+$", "", os.path.normpath(os.path.join(cwd, given)))
        if environment.python and environment.minor_python:  # tool caches have a folder for each patch release
            place = place.replace(environment.python, environment.minor_python)
        return [place.removeprefix(f"{cwd}/"), place] if cwd and place.startswith(f"{cwd}/") else [place]

    def conclude(self, finished: str) -> None:
        """Sets what follows from the cases."""
        statuses = {Status.OK if case.finished_in else case.status for case in self.cases}
        if any(status.is_unfinished for status in statuses):
            self.status = RunStatus.INTERRUPTED
        elif Status.OK in statuses and not any(status.has_failed for status in statuses):
            self.status = RunStatus.OK
        else:
            self.status = RunStatus.FAILED
        by_suite: dict[str, list[float]] = {}
        for case in without_repeats(self.cases):
            if case.status is Status.OK and (metric := case.metrics.get("speedup")) and min(metric.samples) > 0:
                by_suite.setdefault(case.suite, []).append(metric.median)
        self.finished = finished
        self.speedups = {
            suite: Speedup(geometric_mean=statistics.geometric_mean(values), cases=len(values))
            for suite, values in by_suite.items()
        }


def without_repeats(cases: list[CaseRecord]) -> list[CaseRecord]:
    """What a comparison measured again serves its verdicts, and is neither shown nor published."""
    return [case for case in cases if not case.pair]
