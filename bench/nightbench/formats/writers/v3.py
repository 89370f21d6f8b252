"""The PyTorch benchmark database's schema v3, with the names that the HUD's pages filter on."""

import gzip
import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from nightbench.base import files
from nightbench.formats.writers.base import Job, device_of, flags_of, good_metrics
from nightbench.formats.writers.hud_rows import backend_of, mode_of, row_of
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
