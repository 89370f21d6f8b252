"""The `dynamo` workload: eager against torch.compile on one of transformers' architectures."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from nightbench.workloads.base import Case, CaseContext, CompileMode, Dtype, Measurement, TimedParameters, Workload


class Parameters(TimedParameters):
    model: Literal["bert", "distilbert", "gpt2", "distilgpt2", "resnet18", "resnet50", "vit"] = "distilbert"
    mode: Literal["inference", "training"] = "inference"
    dtype: Dtype = "float32"
    compile_mode: CompileMode = "default"
    batch_size: PositiveInt = 4
    sequence_length: Annotated[int, Field(gt=0, le=512)] = 128
    layers: PositiveInt | None = None


class DynamoWorkload(Workload):
    version_on_gpu = 2  # the peak memory leaves out cuBLAS's workspaces
    parameters = Parameters

    def packages(self, case: Case) -> list[str]:
        return ["transformers"]

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        measurement = context.run_worker("dynamo", params=case.params, device=context.device)
        # Only a warning: the timings are sound, and a flag would keep them out of every baseline.
        if reason := measurement.details.get("unchecked"):
            context.runtime.console.warn(f"{case.title}: {reason}")
        return measurement
