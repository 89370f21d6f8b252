"""The `llm-perf` workload: transformers' `generate`, over the leaderboard's matrix."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from nightbench.base.errors import BadInput, CheckpointFailure, suggest
from nightbench.checkpoints.ref import DEFAULT_MODEL
from nightbench.checkpoints.source import Snapshot, fetch_snapshot, snapshot_folder
from nightbench.guard.runtime import Runtime
from nightbench.specs.settings import Settings
from nightbench.workloads.base import Case, CaseContext, Measurement, Text, TimedParameters, Workload
from nightbench.workloads.torchao import TORCHAO_PACKAGES, recipe_needs_gpu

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
    weights: Literal[*_SUBSET_OF] | None = None  # type: ignore[valid-type]
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    attention: Literal["eager", "sdpa", "flash", "flash_attention_2"] = "sdpa"
    random_weights: bool = True
    trust_remote_code: bool = False
    batch_size: PositiveInt = 1
    prompt_length: PositiveInt = 256
    max_new_tokens: Annotated[int, Field(ge=2)] = 64  # the first is the prefill's, and the rest are the decoding
    max_seconds: PositiveFloat = 10.0
    machine: Text | None = None


class LlmPerfWorkload(Workload):
    parameters = Parameters

    def assignments_from_variables(self, given: Mapping[str, object]) -> Mapping[str, object]:
        found: dict[str, Any] = {key: os.getenv(key.upper()) for key in ("subset", "machine") if os.getenv(key.upper())}
        if found.get("subset", "unquantized") not in _WEIGHTS and "subset" not in given:
            raise BadInput(f"SUBSET cannot be '{found['subset']}'. {suggest(found['subset'], _WEIGHTS)}")
        if (count := os.environ.get("BENCHMARK_TOP_N", "").strip()) and "model" not in given:
            if not count.isdecimal() or not int(count):
                raise BadInput(f"BENCHMARK_TOP_N should be a number of models, not {count!r}")
            from nightbench.checkpoints.hub import most_downloaded

            found["model"] = most_downloaded(int(count))
        return found

    def split(self, params: Mapping[str, Any]) -> list[dict[str, str]]:
        chosen = params["weights"] or (params["subset"] == "unquantized" and params["dtype"])
        attention = "flash_attention_2" if params["attention"] == "flash" else params["attention"]
        cells = []
        for weights in [chosen] if chosen else _WEIGHTS[params["subset"]]:
            subset = _SUBSET_OF[weights]
            dtype = weights if subset == "unquantized" else params["dtype"] or _usual_dtype(subset)
            if (dtype, attention) != ("float32", "flash_attention_2"):
                cells.append({"weights": weights, "subset": subset, "dtype": dtype, "attention": attention})
        return cells

    def case_name(self, axes: Mapping[str, object], params: Mapping[str, Any]) -> str:
        others = {key: value for key, value in axes.items() if key not in (*_IN_THE_NAME, "subset", "dtype")}
        if params["dtype"] not in (params["weights"], _usual_dtype(params["subset"])):
            others["dtype"] = params["dtype"]
        name = "-".join(params[key] for key in _IN_THE_NAME)
        return f"{name},{super().case_name(others, params)}" if others else name

    def packages(self, case: Case) -> list[str]:
        return ["transformers", *_PACKAGES[case.params["subset"]]]

    def needs_gpu(self, case: Case) -> str | None:
        if case.params["attention"] == "flash_attention_2":
            return "flash attention"
        if case.params["subset"] in ("gptq", "awq"):
            return str(case.params["weights"])
        return recipe_needs_gpu(case.params["weights"].removeprefix("torchao-"))

    def check_case(self, case: Case, has_checkout: bool) -> None:
        if (ref := case.model_ref).is_local and not Path(ref.model, "config.json").is_file():
            raise CheckpointFailure(f"the model {ref.model} is not a folder with a config.json, nor a Hub id")

    def folders(self, case: Case, settings: Settings) -> list[Path]:
        return [snapshot_folder(case.model_ref, settings)]

    def prepare(self, case: Case, runtime: Runtime) -> None:
        self.revision(case, runtime)  # which fetches the model

    def revision(self, case: Case, runtime: Runtime) -> str | None:
        try:
            return _snapshot(case, runtime).commit
        except CheckpointFailure:  # one gated model among fifty fails only its own cases, when they are measured
            return "unknown"

    def measure(self, case: Case, context: CaseContext) -> Measurement:
        snapshot = _snapshot(case, context.runtime)
        folder = str(snapshot.folder)
        measurement = context.run_worker("llm_perf", params=case.params, device=context.device, folder=folder)
        measurement.details["checkpoint"] = {"model": case.params["model"], "revision": snapshot.commit}
        return measurement


def _usual_dtype(subset: str) -> str:
    return "bfloat16" if subset == "torchao" else "float16"


def _snapshot(case: Case, runtime: Runtime) -> Snapshot:
    return fetch_snapshot(case.model_ref, not case.params["random_weights"], case.params["trust_remote_code"], runtime)
