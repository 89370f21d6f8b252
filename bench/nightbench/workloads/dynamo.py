"""The `dynamo` workload: eager against torch.compile on one of transformers' architectures."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveInt

from nightbench.workloads.base import Case, Dtype, Measurement, TimedParameters, Workload

if TYPE_CHECKING:
    from nightbench.runner.context import CaseContext


class Parameters(TimedParameters):
    model: Literal["bert", "distilbert", "gpt2", "distilgpt2", "resnet18", "resnet50", "vit"] = "distilbert"
    mode: Literal["inference", "training"] = "inference"
    dtype: Dtype = "float32"
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    batch_size: PositiveInt = 4
    sequence_length: Annotated[int, Field(gt=0, le=512)] = 128
    layers: PositiveInt | None = None


class DynamoWorkload(Workload):
    version = 1
    parameters = Parameters

    def packages(self, case: Case) -> list[str]:
        return ["transformers"]

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        return context.run_worker("dynamo", params=case.params, device=context.device)
