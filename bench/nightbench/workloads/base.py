"""What a workload is to the host, and the cases that it is given."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, field_validator

from nightbench.checkpoints.ref import ModelRef
from nightbench.model.run import Metric, Reading, Status
from nightbench.specs.checkout import Checkout
from nightbench.specs.documents import Model, Variables, as_text, validate
from nightbench.specs.requirements import parse_requirement

if TYPE_CHECKING:
    from nightbench.checkpoints.source import Source
    from nightbench.guard.runtime import Runtime
    from nightbench.specs.settings import Settings
    from nightbench.workloads.context import CaseContext

Text = Annotated[str, Field(min_length=1)]
Dtype = Literal["bfloat16", "float16", "float32"]


class SeededParameters(Model):
    seed: NonNegativeInt = 1234
    profile: bool = False


class TimedParameters(SeededParameters):
    max_seconds: PositiveFloat = 5.0


class MetricOptions(Model):
    unit: str | None = None
    better: Literal["higher", "lower", "none"] | None = None
    min_change: Annotated[float, Field(gt=0, lt=1)] | None = None


class SuiteFile(Model):
    workload: str
    timeout: PositiveFloat = 1800
    packages: list[str] = []
    params: dict[str, Any] = {}
    matrix: dict[str, list[Any]] = {}
    metrics: dict[str, MetricOptions] = {}  # by a glob of the metric's name
    checkout: Checkout | None = None
    env: Variables = {}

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


@dataclass(frozen=True)
class Suite:
    name: str
    path: Path
    workload: "Workload"
    file: SuiteFile
    # Sets of parameters that are no cross product. Each is crossed with the matrix.
    rows: list[dict[str, Any]] = field(default_factory=lambda: [{}])

    @property
    def folder(self) -> Path:
        return self.path.parent

    @property
    def checkout(self) -> Checkout | None:
        return self.file.checkout.relative_to(self.folder) if self.file.checkout else None


@dataclass(frozen=True)
class Case:
    suite: Suite
    name: str
    params: dict[str, Any]
    timeout: float
    overridden: frozenset[str]
    asked_in: Path = field(default_factory=Path.cwd)
    revisions: Mapping[str, str] = field(default_factory=dict)  # by model, of a run that is measured again
    own_version: int | None = None  # set by `Workload.fit`, where a change of ours moved only some cases' numbers

    @property
    def version(self) -> int:
        return self.own_version or self.workload.version

    @property
    def workload(self) -> "Workload":
        return self.suite.workload

    @property
    def title(self) -> str:
        return self.name if self.name == self.suite.name else f"{self.suite.name}/{self.name}"

    def folder_of(self, parameter: str) -> Path:
        """Where a relative path starts: at the suite's file, or for `--set` where the user stands."""
        return self.asked_in if parameter in self.overridden else self.suite.folder

    @property
    def model_ref(self) -> ModelRef:
        model = self.params["model"]
        return ModelRef.parse(model, self.revisions.get(model) or self.params.get("revision"), self.folder_of("model"))


@dataclass(frozen=True)
class Measurement:
    status: Status
    error: str | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    # Named results of the same process, such as each model of a userbenchmark. Each becomes a case entry.
    parts: list[Reading] = field(default_factory=list)
    flags: dict[str, str] = field(default_factory=dict)  # why its numbers are in doubt, by a short name


class Workload(ABC):
    # Raised whenever our code moves the numbers, so that this never reads as a change in torch.
    version: ClassVar[int]
    needs_torch: ClassVar[bool] = True
    suite_file: ClassVar[type[SuiteFile]] = SuiteFile
    parameters: ClassVar[type[Model] | None] = None  # None takes any
    reserved_parameters: ClassVar[tuple[str, ...]] = ()  # of one that takes any: those that nightbench reads too

    def parameter_names(self) -> list[str] | None:
        return list(self.parameters.model_fields) if self.parameters else None

    def assignments_from_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """These win over the suite's file. `given` are those of --set, which win over these."""
        return {}

    def split(self, params: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Turns one checked cell of the matrix into any number of cases, each with these further axes."""
        return [{}]

    def case_name(self, axes: Mapping[str, Any], params: Mapping[str, Any]) -> str:
        return ",".join(f"{key}={as_text(value)}" for key, value in axes.items())

    def fit(self, case: Case, device: str, torch: Mapping[str, Any]) -> Case:
        """Settles what depends on the device, such as a dtype of `auto`. `torch` is what the probe saw."""
        return case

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
        if self.parameters is None:
            return dict(params)
        return validate(self.parameters, params, where, "parameter").model_dump()

    def check_case(self, case: Case, has_checkout: bool) -> None:  # noqa: B027 (optional)
        """Refuse what is wrong only in the light of the env spec."""

    def packages(self, case: Case) -> list[str]:
        """What the case needs beside torch and its suite's `packages`."""
        return []

    def variables(self, case: Case) -> dict[str, str]:
        """For the case's process."""
        return case.suite.file.env

    def needs_gpu(self, case: Case) -> str | None:
        """What in this case needs a GPU. Without one it is skipped, and its packages are not installed."""
        return None

    def gpu_count(self, case: Case) -> int:
        """How many GPUs the case needs at once, where it runs on any."""
        return 1

    def stays_on_cpu(self, case: Case) -> bool:
        return False

    def folders(self, case: Case, settings: "Settings") -> list[Path]:
        """What the case reads beside its suite and its model.pth, for a container to mount."""
        return []

    def prepare(self, case: Case, runtime: "Runtime") -> None:  # noqa: B027 (optional)
        """Slow work, such as a download, that must not happen while the GPUs are held."""

    def revision(self, case: Case, runtime: "Runtime") -> str | None:
        """Of a model that `prepare` fetches for this case alone, as its details name it."""
        return None

    def model(self, case: Case) -> ModelRef | None:
        return None

    def check_model(self, case: Case, source: "Source") -> None:  # noqa: B027 (optional)
        """Refuse a case that cannot run on this model, before its weights are fetched."""

    @abstractmethod
    def measure(self, case: Case, context: "CaseContext") -> Measurement: ...


DtypeOrAuto = Literal["auto", "bfloat16", "float16", "float32"]
USUAL, ON_OLD_CARDS = "bfloat16", "float16"
_FIRST_WITH_BFLOAT16 = (8, 0)


def with_dtype_chosen(case: Case, device: str, torch: Mapping[str, Any]) -> Case:
    if case.params["dtype"] != "auto":
        return case
    is_old = device == "cuda" and tuple(torch["capability"]) < _FIRST_WITH_BFLOAT16
    return dataclasses.replace(case, params=case.params | {"dtype": ON_OLD_CARDS if is_old else USUAL})
