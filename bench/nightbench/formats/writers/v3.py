"""The PyTorch benchmark database's schema v3, with the names that the HUD's pages filter on."""

import gzip
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import PurePosixPath
from typing import NamedTuple

from nightbench.base import files
from nightbench.formats.writers.base import Job, good_samples
from nightbench.model.run import CaseRecord, Run
from nightbench.specs.documents import as_text
from nightbench.stores.base import Item, Store, json_bytes, safe_key

_LARGEST_FLOAT32 = 3.4e38
_MICRO_METRICS = {
    "speedup": "Fwd Speedup (x)",
    "baseline time": "Bfloat16 Fwd Time (ms)",
    "time": "Quantized Fwd Time (ms)",
    "peak memory": "Allocated Memory (MB)",
}
_DEPENDENCIES = ("torch", "triton", "pytorch-triton", "torchao", "transformers")
_OUR_WORKLOADS = ("llama", "micro", "dynamo", "llm-perf", "torchbench", "torchbench-dynamo")
# Our workloads have many parameters. Beside these, a backend names only those that a matrix or --set gave.
_ALWAYS_NAMED = ("batch_size", "dtype", "model_type", "compile_mode")


def root(repo: str, store: Store) -> str:
    if not store.is_bucket:
        return ""
    return safe_key(repo) if store.prefix.rpartition("/")[2] == "v3" else safe_key("v3", repo)


def items(job: Job) -> list[Item]:
    run, ci, started = job.run, job.ci, int(datetime.fromisoformat(job.run.started).timestamp())
    header = {
        "timestamp": started,
        "schema_version": "v3",
        "name": ci.workflow or "nightbench",
        "repo": ci.repo or "unknown",
        "head_branch": (ci.branch or "").removeprefix("refs/heads/"),
        "head_sha": ci.sha or "",
        "workflow_id": ci.workflow_id or started,
        "run_attempt": ci.run_attempt or 1,
    }
    # A file in a folder is for the upload action, which knows the real job id. A record's own would win over it.
    if job.options.job_id or job.store.is_bucket:
        # Actions has no variable for it. 48 bits stay exact in the HUD's JavaScript.
        header["job_id"] = job.options.job_id or int(files.short_digest(run.group)[:12], 16) + 1
    # The database ingests every write, so what `--resume` adds goes into a file of its own.
    by_file, stem = defaultdict(list), run.id.replace("/", "_")
    for case in run.cases:
        resumes = sum(moment <= (case.started or "") for moment in run.resumed)
        for record in _records(case, job):
            by_file[f"{stem}-{resumes + 1}.json" if resumes else f"{stem}.json"].append(header | record)
    if not job.store.is_bucket:
        return [Item(name, json_bytes(records)) for name, records in by_file.items()]
    found = []
    for name, records in by_file.items():
        lines = "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)
        folder = (root(str(header["repo"]), job.store), header["workflow_id"], header["job_id"])
        content = gzip.compress(lines.encode(), mtime=0)
        found.append(Item(safe_key(*folder, name), content, gzipped=True, keep=True))
    return found


def _records(case: CaseRecord, job: Job) -> Iterator[dict[str, object]]:
    run, row, runner, is_micro = job.run, _row(case), _runner(case, job), case.workload == "micro"
    about = {key: value for key, value in case.params.items() if value is not None} | row.extra
    about |= {"device": runner["name"], "arch": runner["type"], "environment": run.environment.name, "run": run.id}
    about |= {"variant": run.variant or "", "clocks": run.machine.clock_policy, "case": case.name}
    about |= {"flags": ",".join(case.flags), "workload_version": case.workload_version}
    benchmark = {"name": job.options.name or f"nightbench {case.suite}", "mode": _mode(case), "dtype": row.dtype}
    model = {"name": row.name, "type": row.type, "origins": [row.origin], "backend": row.backend(case, job)}
    titles = _MICRO_METRICS if is_micro else {}
    if is_micro and row.dtype == "baseline":
        titles = titles | {"time": titles["baseline time"]}
    for name, samples in good_samples(case).items():
        if values := [sample for sample in samples if abs(sample) < _LARGEST_FLOAT32]:
            yield {
                "runners": [runner],
                "benchmark": benchmark | {"extra_info": {key: as_text(value) for key, value in about.items()}},
                "model": model,
                "dependencies": _dependencies(run),
                "metric": {
                    "name": titles.get(name, name),
                    "benchmark_values": values,
                    "target_value": 0.0 if is_micro else None,
                    "extra_info": {"unit": case.metrics[name].unit, "better": case.metrics[name].better or ""},
                },
            }


def _runner(case: CaseRecord, job: Job) -> dict[str, object]:
    machine, device = job.run.machine, job.device_of(case)
    gpus = machine.gpus if device == "cuda" else []
    return {
        "name": device,
        "type": gpus[0].name if gpus else job.run.hardware(case) or "unknown",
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


def _mode(case: CaseRecord) -> str:
    return "training" if case.params.get("mode") == "training" else "inference"


class _Row(NamedTuple):
    """A case on the HUD, which keys a row by model, backend, mode, dtype, device, arch and `compile`."""

    name: str
    type: str
    origin: str
    dtype: str
    shown: dict[str, object]  # the parameters that these columns give away
    extra: dict[str, object]

    def backend(self, case: CaseRecord, job: Job) -> str:
        """All else that tells two cases apart, since a row shows only its last record.

        It depends on this case alone, so that every shard and every night gives the case the same row.
        """
        params = json.loads(case.key)[2]
        if case.workload in _OUR_WORKLOADS and case.part_of is None:
            given = [text.partition("=")[0].strip() for text in job.run.request.assignments]
            named = {*_ALWAYS_NAMED, *given, *re.findall(r"(\w+)=", case.name)}
            params = {key: value for key, value in params.items() if key in named}
        unseen = (f"{key}={as_text(held)}" for key, held in params.items() if held not in (None, self.shown.get(key)))
        settings = [text for text in unseen if f",{text}," not in f",{self.name},"]
        suite = case.suite if job.options.name and case.suite != case.workload else None
        return " ".join(filter(None, (job.run.environment.name, job.run.variant, suite, *settings)))


def _row(case: CaseRecord) -> _Row:
    params = case.params
    if case.workload == "llama":
        path = PurePosixPath(params["model"])
        name = (path.parent.name if path.suffix in (".pth", ".pt") else path.name) or path.stem
        recipe = "noquant" if params["quantization"] == "none" else params["quantization"]
        shown = {"model": name, "quantization": params["quantization"], "compile": params["compile"]}
        return _Row(name, "model", "nightbench", recipe, shown, {"use_compile": params["compile"]})
    if case.workload == "micro":
        key = "quantization" if params["sparsity"] == "none" else "sparsity"
        name = f"{params[key]}-{params['shape'].replace('x', '-')}"
        shown = {"sparsity": params["sparsity"], key: params[key], "shape": params["shape"], "compile_mode": "eager"}
        # One page reads `compile` and another `use_compile`.
        compiled = params["compile_mode"] != "eager"
        extra = {"compile": compiled, "use_compile": compiled, "torch_compile_mode": params["compile_mode"]}
        return _Row(name, "micro-benchmark custom layer", "torchao", params[key], shown, extra)
    key = next((key for key in ("weights", "dtype", "precision") if params.get(key)), "dtype")
    name, dtype, shown = case.name, as_text(params.get(key) or ""), {key: params.get(key), "mode": _mode(case)}
    if case.workload == "torchbench-dynamo":
        name = shown["model"] = params["model"]
    if "torchbench" in case.workload or (case.workload, case.suite) == ("ingest", "torchbench-dynamo"):
        found = re.search(r"--quantization[= ]+(\S+)", as_text(params.get("args", "")))
        return _Row(name, case.workload, "torchbench", dtype, shown, {"quantization": found[1] if found else "noquant"})
    return _Row(name, case.workload, "nightbench", dtype, shown, {})
