"""The llm-perf leaderboard's layout: three of optimum-benchmark's files for each case."""

import statistics
from pathlib import PurePosixPath
from typing import Any

from nightbench.formats.writers.base import Job, good_samples
from nightbench.model.run import CaseRecord
from nightbench.stores.base import Item, json_bytes, safe_key

_JOULES_PER_KWH = 3.6e6
_VERSIONS = ("torch", "transformers", "accelerate", "torchao")


def items(job: Job) -> list[Item]:
    cases = [case for case in job.run.cases if case.workload == "llm-perf" and case.status.has_run]
    if all(case.status.has_failed for case in cases):
        return []
    found = []
    for case in cases:
        config = _config(case, job)
        report = {"traceback": case.error} if case.status.has_failed else _report(case, job)
        given = case.params["model"]
        model = PurePosixPath(given).name if given.startswith(("/", ".", "~")) else given
        title = "-".join(filter(None, (model + case.name.removeprefix(given), job.run.variant, "pytorch")))
        # Neither a failure nor a number in doubt may push an earlier result off the leaderboard.
        keep = case.status.has_failed or bool(case.flags)
        for suffix, document in (("_config", config), ("_report", report), ("", {"config": config, "report": report})):
            key = safe_key(title, model.replace("/", "--"), f"benchmark{suffix}.json")
            found.append(Item(key, json_bytes(document), keep=keep))
    return found


def _config(case: CaseRecord, job: Job) -> dict[str, object]:
    params, machine, packages = case.params, job.run.machine, job.run.environment.packages
    scheme = None if params["subset"] == "unquantized" else params["subset"]
    count = params["max_new_tokens"]
    return {
        "name": f"{params['weights']}-{params['attention']}",
        "backend": {
            "name": "pytorch",
            "version": packages.get("torch"),
            "task": "text-generation",
            "library": "transformers",
            "model": params["model"],
            "device": job.device_of(case),
            "no_weights": params["random_weights"],
            "torch_dtype": params["dtype"],
            "attn_implementation": params["attention"],
            "quantization_scheme": scheme,
            "quantization_config": _quantization(params["weights"]) if scheme else {},
        },
        "scenario": {
            "name": "inference",
            "input_shapes": {"batch_size": params["batch_size"], "sequence_length": params["prompt_length"]},
            "generate_kwargs": {"max_new_tokens": count, "min_new_tokens": count},
        },
        "launcher": {"name": "process"},
        "environment": {
            "cpu": machine.cpu,
            "cpu_count": machine.cpu_count,
            "cpu_ram_mb": machine.memory_bytes / 1e6,
            "platform": machine.platform,
            "python_version": job.run.environment.python,
            "gpu": [gpu.name for gpu in machine.gpus],
            "gpu_count": len(machine.gpus),
            "machine_name": params["machine"],
            "nightbench_run": job.run.id,
            "nightbench_flags": ",".join(case.flags),
            **{f"{name}_version": packages.get(name) for name in _VERSIONS},
        },
    }


def _quantization(weights: str) -> dict[str, object]:
    """The keys from which the leaderboard names the scheme and its kernel."""
    words = weights.split("-")
    if words[0] == "torchao" and "128" in words:
        return {"quant_type": "int4_weight_only", "group_size": 128}
    if words[0] == "torchao":
        return {"quant_type": "int8_weight_only"}
    if words[1] == "bnb":
        return {f"load_in_{words[0]}": True}
    if words[1] == "gptq":
        return {"bits": 4, "version": int(weights[-1])}
    if words[3:]:
        return {"bits": 4, "version": words[2], "exllama_config": {"version": int(weights[-1])}}
    return {"bits": 4, "version": words[2]}


def _report(case: CaseRecord, job: Job) -> dict[str, object]:
    samples = good_samples(case)
    params, peak = case.params, samples.get("peak memory", [None])[0]
    memory: dict[str, object] = {"unit": "MB", "max_ram": None, "max_reserved": None, "max_allocated": None}
    if job.device_of(case) == "cuda":
        memory |= {"max_reserved": case.details.get("reserved_mb"), "max_allocated": peak}
    else:
        memory["max_ram"] = case.details.get("resident_mb", peak)
    batch = params["batch_size"]
    volumes = {"prefill": (batch, "samples"), "decode": (batch * (params["max_new_tokens"] - 1), "tokens")}
    report: dict[str, object] = {"load_model": {"latency": _latency([case.details["load_seconds"] * 1e3])}}
    for target, (volume, noun) in volumes.items():
        latency, kwh = _latency(samples[f"{target} latency"]), samples.get(f"{target} energy", [0])[0] / _JOULES_PER_KWH
        report[target] = {
            "memory": memory,
            "latency": latency,
            "throughput": {"unit": f"{noun}/s", "value": volume / latency["mean"]},
            "energy": {"unit": "kWh", "cpu": None, "ram": None, "gpu": kwh, "total": kwh} if kwh else None,
            "efficiency": {"unit": f"{noun}/kWh", "value": volume / kwh} if kwh else None,
        }
    return report | {"per_token": {"latency": _latency(samples["per-token latency"])}}


def _latency(milliseconds: list[float]) -> dict[str, Any]:
    values = [value / 1e3 for value in milliseconds]
    mean, stdev = statistics.fmean(values), statistics.pstdev(values)
    cuts = statistics.quantiles(values, n=100, method="inclusive") if len(values) > 1 else values * 99
    return {
        "unit": "s",
        "values": values,
        "count": len(values),
        "total": sum(values),
        "mean": mean,
        **{f"p{percent}": cuts[percent - 1] for percent in (50, 90, 95, 99)},
        "stdev": stdev,
        "stdev_": 100 * stdev / mean,
    }
