"""The `micro` workload: one small model and shape under a torchao recipe, against that shape's baseline."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from nightbench.model.run import Metric, Status, TorchRecord
from nightbench.workloads.base import (
    AUTO_DTYPES,
    Case,
    CaseContext,
    CompileMode,
    Dtype,
    Measurement,
    TimedParameters,
    Workload,
)
from nightbench.workloads.torchao import TORCHAO_PACKAGES, check_recipe, recipe_needs_gpu

_BASELINE = {"quantization": "baseline", "sparsity": "none"}
_ACTIVATIONS = ("relu", "sigmoid", "leakyrelu", "relu6", "gelu", "silu", "hardswish")
_MODEL_TYPES = ("linear", "ln_linear", *(f"ln_linear_{name}" for name in _ACTIVATIONS), "transformer_block")
_IN_THE_NAME = ("model_type", "shape", "dtype", "compile_mode", "device", "quantization", "sparsity")


class Parameters(TimedParameters):
    model_type: Literal[*_MODEL_TYPES] = "linear"  # type: ignore[valid-type]
    shape: str = "16x1024x1024"
    dtype: Dtype = "auto"
    compile_mode: Literal["eager", CompileMode] = "default"
    quantization: Annotated[str, AfterValidator(lambda name: check_recipe(name, "baseline"))] = "baseline"
    sparsity: Literal["none", "block", "2:4"] = "none"
    device: Literal["cpu", "cuda"] | None = None

    @model_validator(mode="after")
    def _is_a_model(self) -> Self:
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", self.shape):
            raise ValueError(f"'shape' should be MxKxN, such as 16x1024x1024, not {self.shape!r}")
        if self.model_type == "transformer_block" and int(self.shape.split("x")[1]) % 8:
            raise ValueError(f"a transformer_block has 8 heads, so the K of {self.shape} must be a multiple of 8")
        if self.sparsity != "none" and self.quantization != "baseline":
            raise ValueError("a case takes a quantization or a sparsity, not both")
        return self


class MicroWorkload(Workload):
    version_on_gpu = 2  # the time leaves out the host's launch, and the peak memory cuBLAS's workspaces
    parameters = Parameters

    def split(self, params: Mapping[str, Any]) -> list[dict[str, str]]:
        return [_BASELINE, {}]  # cases of equal name are one case, so each baseline is measured once

    def case_name(self, axes: Mapping[str, object], params: Mapping[str, Any]) -> str:
        named = {**params, "dtype": AUTO_DTYPES[0]} if params["dtype"] == "auto" else params
        words = [named[key] for key in _IN_THE_NAME if named[key] not in (None, "none", "baseline")]
        name = "-".join([*words, "baseline"] if _BASELINE.items() <= params.items() else words)
        others = super().case_name({key: value for key, value in axes.items() if key not in _IN_THE_NAME}, params)
        return f"{name},{others}" if others else name

    def other_names(self, case: Case) -> list[str]:
        return [case.name.replace(*AUTO_DTYPES, 1)] if case.params["dtype"] == "auto" else []

    def fit(self, case: Case, device: str, torch: TorchRecord | None) -> Case:
        fitted = super().fit(case, device, torch)
        is_renamed = (case.params["dtype"], fitted.params["dtype"]) == ("auto", AUTO_DTYPES[1])
        return replace(fitted, name=self.other_names(case)[0]) if is_renamed else fitted

    def baseline_of(self, case: Case) -> dict[str, Any] | None:
        return None if case.params | _BASELINE == case.params else case.params | _BASELINE

    def packages(self, case: Case) -> list[str]:
        return TORCHAO_PACKAGES if self.baseline_of(case) else []

    def needs_gpu(self, case: Case) -> str | None:
        if case.params["device"] == "cuda":
            return "`device: cuda` (`--set device=cpu` replaces it)"
        if case.params["sparsity"] != "none":
            return f"{case.params['sparsity']} sparsity"
        return recipe_needs_gpu(case.params["quantization"])

    def stays_on_cpu(self, case: Case) -> bool:
        return bool(case.params["device"] == "cpu")

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        measurement = context.run_worker("micro", params=case.params, device=context.device)
        if "time" not in measurement.metrics or not (wanted := self.baseline_of(case)):
            return measurement
        earlier = (entry for entry in reversed(context.entries) if entry.suite == case.suite.name)
        same = (entry for entry in earlier if entry.params | {"profile": wanted["profile"]} == wanted)
        if not (baseline := next(same, None)) or baseline.status is not Status.OK:
            context.runtime.console.warn(f"{case.title} has no speedup: this run did not measure its baseline")
            return measurement
        before, times = baseline.metrics["time"], measurement.metrics["time"].samples
        speedup = Metric(unit="x", better="higher", samples=[before.median / time for time in times])
        before = before.model_copy(update={"better": None})  # it is judged in its own case
        return replace(measurement, metrics={"speedup": speedup, **measurement.metrics, "baseline time": before})
