"""How a case appears on the HUD.

The HUD keys a row by model, backend, mode, dtype, device, arch and `compile`, and shows the last record of each key.
So whatever else tells two cases apart goes into the backend.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from nightbench.model.run import CaseRecord, Run
from nightbench.specs.documents import as_text

_OUR_WORKLOADS = ("llama", "micro", "dynamo", "llm-perf", "torchbench", "torchbench-dynamo")
# Our workloads have many parameters. Beside these, a backend names only those that a matrix or --set gave.
_ALWAYS_NAMED = ("batch_size", "dtype", "model_type", "compile_mode")


@dataclass(frozen=True)
class Row:
    model: dict[str, Any]
    dtype: str
    shown: dict[str, Any]  # the parameters that the row's other columns give away
    extra: dict[str, Any] = field(default_factory=dict)


def mode_of(case: CaseRecord) -> str:
    return "training" if case.params.get("mode") == "training" else "inference"


def row_of(case: CaseRecord) -> Row:
    params = case.params
    if case.workload == "llama":
        path = PurePosixPath(params["model"])
        name = (path.parent.name if path.suffix in (".pth", ".pt") else path.name) or path.stem
        recipe = "noquant" if params["quantization"] == "none" else params["quantization"]
        shown = {"model": name, "quantization": params["quantization"], "compile": params["compile"]}
        model = {"name": name, "type": "model", "origins": ["nightbench"]}
        return Row(model, recipe, shown, {"use_compile": params["compile"]})
    if case.workload == "micro":
        key = "quantization" if params["sparsity"] == "none" else "sparsity"
        model = {"name": f"{params[key]}-{params['shape'].replace('x', '-')}", "type": "micro-benchmark custom layer"}
        shown = {"sparsity": params["sparsity"], key: params[key], "shape": params["shape"], "compile_mode": "eager"}
        # One page reads `compile` and another `use_compile`.
        compiled = params["compile_mode"] != "eager"
        extra = {"compile": compiled, "use_compile": compiled, "torch_compile_mode": params["compile_mode"]}
        return Row(model | {"origins": ["torchao"]}, params[key], shown, extra)
    key = next((key for key in ("weights", "dtype", "precision") if params.get(key)), "dtype")
    shown = {key: params.get(key), "mode": mode_of(case)}
    model = {"name": case.name, "type": case.workload, "origins": ["nightbench"]}
    if "torchbench" in case.workload or (case.workload, case.suite) == ("ingest", "torchbench-dynamo"):
        recipe = re.search(r"--quantization[= ]+(\S+)", as_text(params.get("args", "")))
        model |= {"origins": ["torchbench"]}
        if case.workload == "torchbench-dynamo":
            model["name"] = shown["model"] = params["model"]
        return Row(model, as_text(params.get(key) or ""), shown, {"quantization": recipe[1] if recipe else "noquant"})
    return Row(model, as_text(params.get(key) or ""), shown)


def backend_of(case: CaseRecord, row: Row, run: Run, with_suite: bool) -> str:
    """It depends on this case alone, so that every shard and every night gives the case the same row."""
    params: dict[str, Any] = json.loads(case.key)[2]
    if case.workload in _OUR_WORKLOADS and case.part_of is None:
        given = [text.partition("=")[0].strip() for text in run.request.assignments]
        named = {*_ALWAYS_NAMED, *given, *re.findall(r"(\w+)=", case.name)}
        params = {key: value for key, value in params.items() if key in named}
    unseen = (f"{key}={as_text(value)}" for key, value in params.items() if value not in (None, row.shown.get(key)))
    settings = [text for text in unseen if f",{text}," not in f",{row.model['name']},"]
    suite = case.suite if with_suite and case.suite != case.workload else None
    return " ".join(filter(None, (run.environment.name, run.variant, suite, *settings)))
