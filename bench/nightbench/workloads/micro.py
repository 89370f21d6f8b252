"""The `micro` workload: one small model and shape under a torchao recipe, against that shape's baseline."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, model_validator

from nightbench.base.errors import suggest
from nightbench.model.run import Metric, Status
from nightbench.workloads.base import (
    ON_OLD_CARDS,
    USUAL,
    Case,
    DtypeOrAuto,
    Measurement,
    TimedParameters,
    Workload,
    with_dtype_chosen,
)
from nightbench.workloads.torchao import TORCHAO_PACKAGES, check_recipe, recipe_needs_gpu

if TYPE_CHECKING:
    from nightbench.workloads.context import CaseContext

_BASELINE = {"quantization": "baseline", "sparsity": "none"}
_ACTIVATIONS = ("relu", "sigmoid", "leakyrelu", "relu6", "gelu", "silu", "hardswish")
_MODEL_TYPES = ("linear", "ln_linear", *(f"ln_linear_{name}" for name in _ACTIVATIONS), "transformer_block")
_IN_THE_NAME = ("model_type", "shape", "dtype", "compile_mode", "device", "quantization", "sparsity")


class Parameters(TimedParameters):
    model_type: str = "linear"
    shape: str = "16x1024x1024"
    dtype: DtypeOrAuto = "auto"
    compile_mode: Literal["eager", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "default"
    )
    quantization: Annotated[str, AfterValidator(lambda name: check_recipe(name, "baseline"))] = "baseline"
    sparsity: Literal["none", "block", "2:4"] = "none"
    device: Literal["cpu", "cuda"] | None = None

    @model_validator(mode="after")
    def _is_a_model(self) -> Self:
        if self.model_type not in _MODEL_TYPES:
            raise ValueError(f"unknown model_type '{self.model_type}'. {suggest(self.model_type, _MODEL_TYPES)}")
        if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", self.shape):
            raise ValueError(f"'shape' should be MxKxN, such as 16x1024x1024, not {self.shape!r}")
        if self.model_type == "transformer_block" and int(self.shape.split("x")[1]) % 8:
            raise ValueError(f"a transformer_block has 8 heads, so the K of {self.shape} must be a multiple of 8")
        if self.sparsity != "none" and self.quantization != "baseline":
            raise ValueError("a case takes a quantization or a sparsity, not both")
        return self


class MicroWorkload(Workload):
    version = 1
    parameters = Parameters

    def split(self, params: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [_BASELINE, {}]  # cases of equal name are one case, so each baseline is measured once

    def case_name(self, axes: Mapping[str, Any], params: Mapping[str, Any]) -> str:
        named = {**params, "dtype": USUAL} if params["dtype"] == "auto" else params
        words = [named[key] for key in _IN_THE_NAME if named[key] not in (None, "none", "baseline")]
        name = "-".join([*words, "baseline"] if _BASELINE.items() <= params.items() else words)
        others = super().case_name({key: value for key, value in axes.items() if key not in _IN_THE_NAME}, params)
        return f"{name},{others}" if others else name

    def other_names(self, case: Case) -> list[str]:
        return [case.name.replace(USUAL, ON_OLD_CARDS, 1)] if case.params["dtype"] == "auto" else []

    def fit(self, case: Case, device: str, torch: Mapping[str, Any]) -> Case:
        chosen = with_dtype_chosen(case, device, torch)
        name = case.name.replace(USUAL, chosen.params["dtype"], 1) if case.params["dtype"] == "auto" else case.name
        # 2: on a GPU the time leaves out the host's launch, and the peak memory cuBLAS's workspaces.
        return dataclasses.replace(chosen, name=name, own_version=2 if device == "cuda" else None)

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

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        measurement = context.run_worker("micro", params=case.params, device=context.device)
        if measurement.status is not Status.OK or not (wanted := self.baseline_of(case)):
            return measurement
        earlier = (entry for entry in reversed(context.entries) if entry.suite == case.suite.name)
        same = (entry for entry in earlier if entry.params | {"profile": wanted["profile"]} == wanted)
        if not (baseline := next(same, None)) or baseline.status is not Status.OK:
            context.runtime.console.warn(f"{case.title} has no speedup: this run did not measure its baseline")
            return measurement
        before = baseline.metrics["time"]
        speedups = [before.median / time for time in measurement.metrics["time"].samples]
        speedup = Metric(unit="x", better="higher", samples=speedups)
        # The baseline's own case answers for changes in it, so here it has no direction.
        metrics = {
            "speedup": speedup,
            **measurement.metrics,
            "baseline time": before.model_copy(update={"better": None}),
        }
        return dataclasses.replace(measurement, metrics=metrics)
