"""What a workload is to the host, and the cases that it is given."""

import json
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, field_validator

from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source
from nightbench.envs.environment import Interpreter
from nightbench.envs.jobs import Imports, Job
from nightbench.envs.trees import Tree
from nightbench.guard.command import Command, Finished, Pinning
from nightbench.guard.runtime import Runtime
from nightbench.machine.cores import parse_cpus, pinning_for, spell_cpus
from nightbench.machine.watch import MachineWatch
from nightbench.model.metrics import OUTPUT, is_chosen
from nightbench.model.run import CaseRecord, Metric, Output, Reading, Status, TorchRecord
from nightbench.model.verdict import any_matches
from nightbench.specs.documents import Model, VariableName, Variables, as_text, validate
from nightbench.specs.envspec import Checkout
from nightbench.specs.requirements import parse_requirement
from nightbench.specs.settings import Settings

if TYPE_CHECKING:
    from nightbench.workloads.load_generator import LoadGenerator
    from nightbench.workloads.server import Server

Text = Annotated[str, Field(min_length=1)]
Dtype = Literal["auto", "bfloat16", "float16", "float32"]
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
AUTO_DTYPES = ("bfloat16", "float16")  # what `auto` stands for: usually, and on a GPU that lacks the first
_TORCH = Imports()
FileT = TypeVar("FileT", bound="SuiteFile")
ModelT = TypeVar("ModelT", bound=Model)


class TimedParameters(Model):
    seed: NonNegativeInt = 1234
    profile: bool = False
    max_seconds: PositiveFloat = 5.0


def parameters_among(model: type[ModelT], params: Mapping[str, Any], where: str) -> ModelT:
    """Checks those of a case's free parameters that nightbench reads too."""
    return validate(model, {key: params[key] for key in params if key in model.model_fields}, where, "parameter")


class MetricOptions(Model):
    unit: str | None = None
    better: Literal["higher", "lower", "none"] | None = None
    min_change: Annotated[float, Field(gt=0, lt=1)] | None = None
    rtol: NonNegativeFloat | None = None  # of the output, as is the next
    finite: bool | None = None


class SuiteFile(Model):
    workload: str
    timeout: PositiveFloat = 1800
    packages: list[str] = []
    params: dict[str, Any] = {}  # as the user wrote them
    matrix: dict[str, list[Any]] = {}
    metrics: dict[str, MetricOptions] = {}  # by a glob of the metric's name
    checkout: Checkout | None = None
    env: Variables = {}
    secrets: list[VariableName] = []
    cpus: str | NonNegativeInt | list[NonNegativeInt] | None = None
    numa_node: NonNegativeInt | None = None

    @field_validator("cpus", mode="before")
    @classmethod
    def _are_cores(cls, cpus: object) -> str:
        return spell_cpus(parse_cpus(",".join(map(str, cpus)) if isinstance(cpus, list) else str(cpus)))

    @field_validator("metrics")
    @classmethod
    def _fit_their_metrics(cls, metrics: dict[str, MetricOptions]) -> dict[str, MetricOptions]:
        for glob, options in metrics.items():
            if (wrong := options.model_fields_set & {"rtol", "finite"}) and not any_matches([OUTPUT], [glob]):
                raise ValueError(f"'{min(wrong)}' belongs in [metrics.output], and not under '{glob}'")
        return metrics

    @field_validator("packages")
    @classmethod
    def _are_requirements(cls, packages: list[str]) -> list[str]:
        for line in packages:
            if " --" in line or not parse_requirement(line):
                raise ValueError(f"{line!r} is not a requirement such as 'name>=1.0'")
        return packages

    @field_validator("params", "matrix")
    @classmethod
    def _fits_a_record(cls, table: dict[str, Any]) -> dict[str, Any]:
        for key, value in table.items():
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError):
                raise ValueError(f"write the date, nan or inf in '{key}' as a string") from None
        return table

    def options_for(self, metric: str) -> dict[str, Any]:
        """A relative of a metric that is named keeps its own unit."""
        found: dict[str, Any] = {}
        for glob, options in self.metrics.items():
            if is_chosen(metric, [glob]):
                left_out = None if any_matches([metric], [glob]) else {"unit"}
                found |= options.model_dump(exclude_none=True, exclude=left_out)
        return found


@dataclass(frozen=True)
class Suite:
    name: str
    path: Path
    workload: "Workload"
    file: SuiteFile
    rows: tuple[Mapping[str, object], ...] = ({},)  # sets of parameters, each of which is crossed with the matrix

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def checkout(self) -> Checkout | None:
        return self.file.checkout.relative_to(self.folder) if self.file.checkout else None

    @cached_property
    def pinning(self) -> Pinning:
        """On this machine."""
        return pinning_for(None if self.file.cpus is None else str(self.file.cpus), self.file.numa_node, self.path)

    def file_as(self, kind: type[FileT]) -> FileT:
        assert isinstance(self.file, kind)
        return self.file

    def with_keys(self, **keys: object) -> "Suite":
        return replace(self, file=self.file.model_copy(update=keys))


@dataclass(frozen=True)
class Case:
    suite: Suite
    name: str
    params: dict[str, Any]
    timeout: float
    overridden: frozenset[str]  # the parameters that `--set` gave
    version: int
    asked_in: Path = field(default_factory=Path.cwd)
    revisions: Mapping[str, str] = field(default_factory=dict)  # by model, of a run that is measured again
    tree: Tree | None = None  # once it is planned

    def on_own_side(self, text: str | Path) -> str:
        """A suite may name the working tree's files by their full paths."""
        text = os.path.normpath(text) if isinstance(text, Path) else text
        return self.tree.moved(text) if self.tree else text

    def path_to(self, name: str) -> Path:
        """A path that starts at the suite's folder."""
        return Path(self.on_own_side(self.suite.folder / name))

    @property
    def workload(self) -> "Workload":
        return self.suite.workload

    @property
    def title(self) -> str:
        return self.name if self.name == self.suite.name else f"{self.suite.name}/{self.name}"

    @property
    def model_ref(self) -> ModelRef:
        """A relative path starts at the suite's file, or for `--set` where the user stands."""
        model = self.params["model"]
        folder = self.asked_in if "model" in self.overridden else self.suite.folder
        return ModelRef.parse(model, self.revisions.get(model) or self.params.get("revision"), folder)


@dataclass(frozen=True)
class Measurement:
    status: Status
    error: str | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # whatever the worker says of itself
    parts: list[Reading] = field(default_factory=list)  # named results of the same process. Each becomes a case entry
    flags: dict[str, str] = field(default_factory=dict)  # why its numbers are in doubt, by a short name
    output: Output | None = None


class Workload(ABC):
    version: ClassVar[int] = 1  # raise it whenever our code moves the numbers, so that torch is never blamed for that
    version_on_gpu: ClassVar[int | None] = None  # where only a GPU's numbers have moved
    needs_torch: ClassVar[bool] = True
    only_compiles: ClassVar[bool] = False  # for its case's `arch`. Then its numbers are exact, on any machine
    suite_file: ClassVar[type[SuiteFile]] = SuiteFile
    parameters: ClassVar[type[Model] | None] = None  # None takes any
    reserved_parameters: ClassVar[tuple[str, ...]] = ()  # of one that takes any: those that nightbench reads too

    def parameter_names(self) -> list[str] | None:
        return list(self.parameters.model_fields) if self.parameters else None

    def assignments_from_variables(self, given: Mapping[str, object]) -> Mapping[str, object]:
        """Parameters that environment variables set. They win over the suite's file, and `--set` (`given`) wins."""
        return {}

    def split(self, params: Mapping[str, Any]) -> list[dict[str, str]]:
        """Turns one checked cell of the matrix into any number of cases, each with these further axes."""
        return [{}]

    def case_name(self, axes: Mapping[str, object], params: Mapping[str, Any]) -> str:
        return ",".join(f"{key}={as_text(value)}" for key, value in axes.items())

    def fit(self, case: Case, device: str, torch: TorchRecord | None) -> Case:
        """Settles what depends on the device: the version, and a dtype of `auto`. `torch` is what the probe saw."""
        if self.parameters and case.params.get("dtype") == "auto":
            is_old = device == "cuda" and torch and tuple(torch.capability or ()) < (8, 0)
            case = replace(case, params=case.params | {"dtype": AUTO_DTYPES[1] if is_old else AUTO_DTYPES[0]})
        return replace(case, version=self.version_on_gpu) if device == "cuda" and self.version_on_gpu else case

    def other_names(self, case: Case) -> list[str]:
        """What `fit` may rename the case to. `--only` takes these too."""
        return []

    def baseline_of(self, case: Case) -> dict[str, Any] | None:
        """The parameters of a case that must run before this one."""
        return None

    def suite_for(self, cases: list[Case]) -> Suite:
        """The suite of these chosen cases, with a set-up that fits them."""
        return cases[0].suite

    def check_params(self, params: Mapping[str, Any], suite: Suite, where: str) -> dict[str, Any]:
        """Returns them with the defaults filled in."""
        assert self.parameters, "a workload that takes any parameter checks them itself"
        return validate(self.parameters, params, where, "parameter").model_dump()

    def check_case(self, case: Case, has_checkout: bool) -> None:  # noqa: B027 (optional)
        """Refuse a case that cannot run with this env spec, or on this machine's files."""

    def packages(self, case: Case) -> list[str]:
        """What the case needs beside torch and its suite's `packages`."""
        return []

    def variables(self, case: Case) -> dict[str, str]:
        """The environment variables of the case's process."""
        return {name: case.on_own_side(value) for name, value in case.suite.file.env.items()}

    def needs_gpu(self, case: Case) -> str | None:
        """What in this case needs a GPU. Without one it is skipped, and its packages are not installed."""
        return None

    def gpu_count(self, case: Case) -> int:
        """How many GPUs the case needs at once, where it runs on any."""
        return 1

    def stays_on_cpu(self, case: Case) -> bool:
        return False

    def folders(self, case: Case, settings: Settings) -> list[Path]:
        """What the case reads beside its suite and its model.pth, for a container to mount."""
        return []

    def prepare(self, case: Case, runtime: Runtime) -> None:  # noqa: B027 (optional)
        """Slow work, such as a download, that must not happen while the GPUs are held."""

    def revision(self, case: Case, runtime: Runtime) -> str | None:
        """The revision of a model that `prepare` fetches for this case alone."""
        return None

    def model(self, case: Case) -> ModelRef | None:
        return None

    def check_model(self, case: Case, source: Source) -> None:  # noqa: B027 (optional)
        """Refuse a case that cannot run on this model, before its weights are fetched."""

    @abstractmethod
    def measure(self, case: Case, context: "CaseContext") -> Measurement: ...


class Paused(Exception):
    """The case stood still for a while, so its times are not its own."""


RunJob = Callable[["CaseContext", Job], Measurement]


@dataclass(frozen=True)
class CaseContext:
    runtime: Runtime
    interpreter: Interpreter
    device: str
    sources: Mapping[ModelRef, Source]
    checkout: Path | None
    out: Path
    log: Path
    timeout: float
    entries: Sequence[CaseRecord]  # of the run so far
    watch: MachineWatch
    minds_stops: bool = True  # not where the case's processes stop each other
    is_repeat: bool = False  # a comparison has measured this case before
    run_in_turns: RunJob | None = None  # with the other side of a comparison
    server: "Server | None" = None
    load_generator: "LoadGenerator | None" = None

    @property
    def python(self) -> str:
        return self.interpreter.python

    def tick(self) -> None:
        """For whoever waits for the case's process."""
        self.watch.sample()
        if self.server:
            self.server.look()

    def with_variables(self, variables: Mapping[str, str]) -> "CaseContext":
        return self.with_interpreter(self.interpreter.with_variables(variables))

    def with_interpreter(self, interpreter: Interpreter) -> "CaseContext":
        return replace(self, interpreter=interpreter)

    def run(self, argv: Sequence[str], variables: Mapping[str, str], cwd: Path, keep_stdout: bool = False) -> Finished:
        return self._run(self.interpreter.command(argv, variables, cwd), keep_stdout)

    def _run(self, command: Command, keep_stdout: bool = False) -> Finished:
        finished = self.interpreter.run_command(
            self.runtime.guard,
            command,
            log=self.log,
            timeout=self.timeout,
            tick=self.tick,
            is_timed=self.minds_stops,
            capture_stdout=keep_stdout,
            log_captured=keep_stdout,
        )
        if finished.was_paused and not finished.timed_out:
            raise Paused
        return finished

    def run_worker(self, job_name: str, imports: Imports | None = _TORCH, /, **arguments: object) -> Measurement:
        job = Job.create(self.runtime.guard, job_name, arguments, imports if self.runtime.settings.fork else None)
        return self.run_in_turns(self, job) if self.run_in_turns else self.run_alone(job)

    def run_alone(self, job: Job) -> Measurement:
        return self.measurement_of(job, self._run(self.interpreter.command_for(job, self.out)))

    def measurement_of(self, job: Job, finished: Finished) -> Measurement:
        reply = job.take_reply()
        if reply is None or (reply["status"] == "ok" and not finished.ok):
            return self.failure(finished)
        result = reply.get("result", {})
        metrics = {name: Metric(**metric) for name, metric in result.pop("metrics", {}).items()}
        output = (found := result.pop("output", None)) and Output(**found)
        measurement = Measurement(Status(reply["status"]), reply["error"], metrics, output=output, **result)
        measurement.details.update(reply.get("as_started", {}))
        measurement.flags.update(reply["flags"])
        return measurement

    def failure(self, finished: Finished) -> Measurement:
        if finished.timed_out:
            error = f"still running after {self.timeout:g} s. Raise it with `--set timeout=`"
            return Measurement(Status.TIMEOUT, error)
        said = "perhaps for lack of memory" if finished.code == -signal.SIGKILL else finished.last_lines(1)
        error = f"the process {finished.ending}: {said}" if said else f"the process {finished.ending}"
        return Measurement(status_after(finished.last_lines(3)), error)


def status_after(last_words: str) -> Status:
    """Of a process that has failed."""
    return Status.OOM if any(sign in last_words for sign in ("MemoryError", "CUDA out of memory")) else Status.FAILED
