"""The PyTorch benchmark database's schema v3, with the names that the HUD's pages filter on."""

import gzip
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

from nightbench.base import files
from nightbench.formats.writers.base import Job, device_of, flags_of, good_metrics
from nightbench.history.ci_job import identity
from nightbench.model.run import CaseRecord, Run
from nightbench.specs.documents import as_text
from nightbench.stores.base import Store
from nightbench.stores.items import Item, json_bytes, safe_key

_LARGEST_FLOAT32 = 3.4e38
_MICRO_METRICS = {
    "speedup": "Fwd Speedup (x)",
    "baseline time": "Bfloat16 Fwd Time (ms)",
    "time": "Quantized Fwd Time (ms)",
    "peak memory": "Allocated Memory (MB)",
}
_DEPENDENCIES = ("torch", "triton", "pytorch-triton", "torchao", "transformers")


def root(repo: str, store: Store) -> str:
    if not store.is_bucket:
        return ""
    return safe_key(repo) if store.prefix.rpartition("/")[2] == "v3" else safe_key("v3", repo)


def items(job: Job) -> list[Item]:
    run, header = job.run, _header(job)
    # The database ingests every write, so what `--resume` adds goes into a file of its own.
    sittings: dict[int, list[dict[str, Any]]] = {}
    for case in run.cases:
        sitting = sum(moment <= (case.started or "") for moment in run.resumed)
        sittings.setdefault(sitting, []).extend(header | record for record in _records(case, run, job.options.name))
    found = []
    for sitting, records in ((sitting, records) for sitting, records in sittings.items() if records):
        name = f"{run.id}{f'-{sitting + 1}' if sitting else ''}.json".replace("/", "_")
        if job.store.is_bucket:
            lines = "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)
            key = safe_key(root(header["repo"], job.store), header["workflow_id"], header["job_id"], name)
            found.append(Item(key, gzip.compress(lines.encode(), mtime=0), gzipped=True, keep=True))
        else:
            found.append(Item(name, json_bytes([_for_the_action(record, job) for record in records])))
    return found


def _header(job: Job) -> dict[str, Any]:
    run, ci = job.run, identity(job.run, job.options.model_dump())
    started = int(datetime.fromisoformat(run.started).timestamp())
    return {
        "timestamp": started,
        "schema_version": "v3",
        "name": ci.get("workflow", "nightbench"),
        "repo": ci.get("repo", "unknown"),
        "head_branch": ci.get("branch", ""),
        "head_sha": ci.get("sha", ""),
        "workflow_id": ci.get("workflow_id", started),
        "run_attempt": ci.get("run_attempt", 1),
        # Actions has no variable for it. 48 bits stay exact in the HUD's JavaScript.
        "job_id": ci.get("job_id", int(files.short_digest(run.group)[:12], 16) + 1),
    }


def _for_the_action(record: dict[str, Any], job: Job) -> dict[str, Any]:
    """The upload action knows the real job id, and a record's own would win over it."""
    return record if job.options.job_id else {key: value for key, value in record.items() if key != "job_id"}


def _records(case: CaseRecord, run: Run, benchmark_name: str | None) -> Iterator[dict[str, Any]]:
    device, runner = device_of(case, run), _runner(case, run)
    is_micro = case.workload == "micro"
    row = row_of(case)
    model = row.model | {"backend": backend_of(case, row, run, with_suite=benchmark_name is not None)}
    about = {key: value for key, value in case.params.items() if value is not None} | row.extra
    about |= {"device": device, "arch": runner["type"], "environment": run.environment.name, "run": run.id}
    about |= {"variant": run.variant or "", "clocks": run.machine.clock_policy, "case": case.name}
    about |= {"flags": flags_of(case), "workload_version": case.workload_version}
    benchmark = {"name": benchmark_name or f"nightbench {case.suite}", "mode": mode_of(case), "dtype": row.dtype}
    for name, metric in good_metrics(case):
        if values := [sample for sample in metric.samples if abs(sample) < _LARGEST_FLOAT32]:
            title = _MICRO_METRICS.get(name, name) if is_micro else name
            yield {
                "runners": [runner],
                "benchmark": benchmark | {"extra_info": {key: as_text(value) for key, value in about.items()}},
                "model": model,
                "dependencies": _dependencies(run),
                "metric": {
                    "name": _MICRO_METRICS["baseline time"]
                    if is_micro and (row.dtype, name) == ("baseline", "time")
                    else title,
                    "benchmark_values": values,
                    "target_value": 0.0 if is_micro else None,
                    "extra_info": {"unit": metric.unit, "better": metric.better or ""},
                },
            }


def _runner(case: CaseRecord, run: Run) -> dict[str, Any]:
    machine, device = run.machine, device_of(case, run)
    gpus = machine.gpus if device == "cuda" else []
    return {
        "name": device,
        "type": gpus[0].name if gpus else machine.cpu or "unknown",
        "cpu_info": machine.cpu or "",
        "cpu_count": machine.cpu_count,
        "avail_mem_in_gb": machine.memory_bytes >> 30,
        "gpu_info": gpus[0].name if gpus else "",
        "gpu_count": len(gpus),
        "avail_gpu_mem_in_gb": (gpus[0].memory_bytes or 0) >> 30 if gpus else 0,
        "extra_info": {"hostname": machine.host, "driver": machine.driver or ""},
    }


def _dependencies(run: Run) -> dict[str, dict[str, str]]:
    packages = run.environment.packages
    found = {name: {"version": packages[name]} for name in _DEPENDENCIES if name in packages}
    if "torch" in found and (commit := run.environment.torch_commit):
        found["torch"] |= {"repo": "pytorch/pytorch", "sha": commit}
    return found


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
