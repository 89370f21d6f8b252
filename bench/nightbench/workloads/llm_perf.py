"""The `llm-perf` workload: transformers' `generate`, over the leaderboard's matrix."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from nightbench.base.errors import BadInput, CheckpointFailure, suggest
from nightbench.checkpoints.ref import DEFAULT_MODEL
from nightbench.specs.settings import Settings
from nightbench.workloads.base import Case, Dtype, Measurement, Text, TimedParameters, Workload
from nightbench.workloads.torchao import TORCHAO_PACKAGES, recipe_needs_gpu

if TYPE_CHECKING:
    from nightbench.checkpoints.snapshot import Snapshot
    from nightbench.guard.runtime import Runtime
    from nightbench.workloads.context import CaseContext

# The leaderboard's names. torchao-int8wo is ours: it is the one that a CPU can run.
_WEIGHTS = {
    "unquantized": ("float32", "float16", "bfloat16"),
    "torchao": ("torchao-int4wo-128", "torchao-int8wo"),
    "bnb": ("4bit-bnb", "8bit-bnb"),
    "gptq": ("4bit-gptq-exllama-v1", "4bit-gptq-exllama-v2"),
    "awq": ("4bit-awq-gemm", "4bit-awq-gemv", "4bit-awq-exllama-v1", "4bit-awq-exllama-v2"),
}
_SUBSET_OF = {weights: subset for subset, names in _WEIGHTS.items() for weights in names}
# Only by name, for models whose widths are no multiples of 128.
_SUBSET_OF |= {"torchao-int4wo-64": "torchao", "torchao-int4wo-32": "torchao"}
_PACKAGES = {
    "unquantized": [],
    "torchao": TORCHAO_PACKAGES,
    "bnb": ["accelerate", "bitsandbytes"],
    "gptq": ["accelerate", "gptqmodel", "optimum"],
    "awq": ["accelerate", "gptqmodel"],
}
_IN_THE_NAME = ("model", "weights", "attention")


class Parameters(TimedParameters):
    model: Text = DEFAULT_MODEL
    revision: Text | None = None
    subset: Literal["unquantized", "torchao", "bnb", "gptq", "awq"] = "unquantized"
    weights: str | None = None
    dtype: Dtype | None = None
    attention: Literal["eager", "sdpa", "flash", "flash_attention_2"] = "sdpa"
    random_weights: bool = True
    trust_remote_code: bool = False
    batch_size: PositiveInt = 1
    prompt_length: PositiveInt = 256
    max_new_tokens: PositiveInt = 64
    max_seconds: PositiveFloat = 10.0
    machine: Text | None = None

    @model_validator(mode="after")
    def _known_weights(self) -> Self:
        if self.weights is not None and self.weights not in _SUBSET_OF:
            raise ValueError(f"unknown weights '{self.weights}'. {suggest(self.weights, _SUBSET_OF)}")
        if self.max_new_tokens < 2:
            raise ValueError("max_new_tokens must be at least 2, or there is no decoding to time")
        return self


class LlmPerfWorkload(Workload):
    version = 1
    parameters = Parameters

    def assignments_from_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {
            name.lower(): os.environ[name] for name in ("SUBSET", "MACHINE") if os.environ.get(name)
        }
        if found.get("subset", "unquantized") not in _WEIGHTS and "subset" not in given:
            raise BadInput(f"SUBSET cannot be '{found['subset']}'. {suggest(found['subset'], _WEIGHTS)}")
        if (count := os.environ.get("BENCHMARK_TOP_N", "").strip()) and "model" not in given:
            if not count.isdecimal() or not int(count):
                raise BadInput(f"BENCHMARK_TOP_N should be a number of models, not {count!r}")
            from nightbench.checkpoints.hub import most_downloaded

            found["model"] = most_downloaded(int(count))
        return found

    def split(self, params: Mapping[str, Any]) -> list[dict[str, Any]]:
        names = [params["weights"]] if params["weights"] else _WEIGHTS[params["subset"]]
        if params["subset"] == "unquantized" and params["dtype"] and not params["weights"]:
            names = [params["dtype"]]
        attention = "flash_attention_2" if params["attention"] == "flash" else params["attention"]
        cells = []
        for name in names:
            subset = _SUBSET_OF[name]
            usual = "bfloat16" if subset == "torchao" else "float16"
            dtype = name if subset == "unquantized" else params["dtype"] or usual
            if (dtype, attention) != ("float32", "flash_attention_2"):
                cells.append({"weights": name, "subset": subset, "dtype": dtype, "attention": attention})
        return cells

    def case_name(self, axes: Mapping[str, Any], params: Mapping[str, Any]) -> str:
        others = {key: value for key, value in axes.items() if key not in (*_IN_THE_NAME, "subset", "dtype")}
        if params["dtype"] not in (params["weights"], "bfloat16" if params["subset"] == "torchao" else "float16"):
            others["dtype"] = params["dtype"]
        return ",".join(
            filter(None, ("-".join(params[key] for key in _IN_THE_NAME), super().case_name(others, params)))
        )

    def packages(self, case: Case) -> list[str]:
        return ["transformers", *_PACKAGES[case.params["subset"]]]

    def needs_gpu(self, case: Case) -> str | None:
        if case.params["attention"] == "flash_attention_2":
            return "flash attention"
        if case.params["subset"] in ("gptq", "awq"):
            return str(case.params["weights"])
        return recipe_needs_gpu(case.params["weights"].removeprefix("torchao-"))

    def check_case(self, case: Case, has_checkout: bool) -> None:
        ref = case.model_ref
        if ref.is_local and not Path(ref.model, "config.json").is_file():
            raise CheckpointFailure(f"the model {ref.model} is not a folder with a config.json, nor a Hub id")

    def folders(self, case: Case, settings: Settings) -> list[Path]:
        from nightbench.checkpoints.snapshot import snapshot_folder

        return [snapshot_folder(case.model_ref, settings)]

    def prepare(self, case: Case, runtime: "Runtime") -> None:
        # One gated model among fifty costs its own cases, which report the failure.
        with suppress(CheckpointFailure):
            _snapshot(case, runtime)

    def revision(self, case: Case, runtime: "Runtime") -> str | None:
        try:
            return _snapshot(case, runtime).commit
        except CheckpointFailure:
            return "unknown"

    def measure(self, case: Case, context: "CaseContext") -> Measurement:
        snapshot = _snapshot(case, context.runtime)
        arguments = {"params": case.params, "device": context.device, "folder": str(snapshot.folder)}
        measurement = context.run_worker("llm_perf", **arguments)
        measurement.details["checkpoint"] = {"model": case.params["model"], "revision": snapshot.commit}
        return measurement


def _snapshot(case: Case, runtime: "Runtime") -> "Snapshot":
    from nightbench.checkpoints.snapshot import fetch_snapshot

    return fetch_snapshot(case.model_ref, not case.params["random_weights"], case.params["trust_remote_code"], runtime)
