"""The `dynamo` workload: eager against torch.compile on one of transformers' architectures."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt

from nightbench.workloads.base import Case, DtypeOrAuto, Measurement, TimedParameters, Workload, with_dtype_chosen

if TYPE_CHECKING:
    from nightbench.workloads.context import CaseContext


class Parameters(TimedParameters):
    model: Literal["bert", "distilbert", "gpt2", "distilgpt2", "resnet18", "resnet50", "vit"] = "distilbert"
    mode: Literal["inference", "training"] = "inference"
    dtype: DtypeOrAuto = "float32"
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    batch_size: PositiveInt = 4
    sequence_length: Annotated[int, Field(gt=0, le=512)] = 128
    layers: PositiveInt | None = None


class DynamoWorkload(Workload):
    version = 1
    parameters = Parameters

    def fit(self, case: Case, device: str, torch: Mapping[str, Any]) -> Case:
        # 2: on a GPU the peak memory leaves out cuBLAS's workspaces.
        return dataclasses.replace(with_dtype_chosen(case, device, torch), own_version=2 if device == "cuda" else None)

    def packages(self, case: Case) -> list[str]:
        return ["transformers"]

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        measurement = context.run_worker("dynamo", params=case.params, device=context.device)
        # No flag: the timings are sound, and a flag would keep them out of every baseline.
        if reason := measurement.details.get("unchecked"):
            context.runtime.console.warn(f"{case.title}: {reason}")
        return measurement
