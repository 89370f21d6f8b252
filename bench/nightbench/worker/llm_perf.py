"""Job: the `llm-perf` workload. One `generate` gives the prefill, the decode and each token's time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from . import evidence, llm_loading, protocol, sampling, timing
from .protocol import Problem
from .timing import metric

_TOKENS_FOR_EVIDENCE = 4
_ENERGY_SECONDS = 2.0  # the counter moves about ten times a second


class Generation:
    def __init__(self, model: Any, params: dict[str, Any], device: str) -> None:
        self.model, self.device, self.count = model, device, params["max_new_tokens"]
        vocab = model.get_input_embeddings().num_embeddings
        self.prompt = torch.randint(vocab, (params["batch_size"], params["prompt_length"]), device=device)
        self.laps: list[list[float]] = []  # for each call, the seconds that each token took
        self.logits = torch.empty(0)

    def generate(self, count: int) -> list[float]:
        watch = timing.Stopwatch(self.device)

        def mark(_: Tensor, logits: Tensor) -> Tensor:
            watch.mark()
            self.logits = logits
            return logits

        # With no end token, every call does the same work.
        self.model.generation_config = transformers.GenerationConfig(max_new_tokens=count, pad_token_id=0)
        watch.mark()
        processors = transformers.LogitsProcessorList([mark])
        self.model.generate(self.prompt, attention_mask=torch.ones_like(self.prompt), logits_processor=processors)
        laps = watch.laps()
        if len(laps) != count:
            raise Problem(f"generate() made {len(laps)} tokens instead of {count}")
        return laps

    def __call__(self) -> None:
        self.laps.append(self.generate(self.count))


@torch.no_grad()
def run(params: dict[str, Any], device: str, folder: str) -> dict[str, Any]:
    timing.seed_everything(params["seed"])
    (model, details), load_seconds = timing.timed(lambda: llm_loading.load_model(folder, params, device), device)
    generation = Generation(model, params, device)
    joules = timing.joules_counter() if device == "cuda" else None
    at_start, shares_the_counter = [], protocol.takes_turns()

    def begin() -> None:
        generation.laps.clear()
        timing.reset_peak_memory(device)
        at_start.append(joules() if joules else 0.0)

    samples = sampling.sample([generation], sampling.wall_timer(device), params["max_seconds"], begin)
    used = (joules() - at_start[0]) / len(generation.laps) if joules else None
    token_seconds, wall_seconds = statistics.fmean(map(sum, generation.laps)), statistics.fmean(samples.seconds[0])
    details["token_times_over_wall_time"] = token_seconds / wall_seconds
    # Packed GPTQ and AWQ weights that nobody computed mean nothing, and neither does their output.
    if not (params["random_weights"] and params["subset"] in ("gptq", "awq")) and generation.logits.isnan().any():
        raise Problem("the logits hold NaN")
    metrics = _latencies(generation.laps, params["batch_size"])
    metrics["peak memory"] = metric("MB", "lower", [timing.peak_memory_bytes(device, allocated=True) / 1e6])
    if device == "cuda":
        details["reserved_mb"] = timing.peak_memory_bytes(device) / 1e6
    if joules and used:
        if shares_the_counter:  # with the other side of a comparison
            used = _joules_per_call(lambda: generation.generate(generation.count), joules)
        prefill = _joules_per_call(lambda: generation.generate(1), joules)
        metrics["prefill energy"] = metric("J", "lower", [prefill])
        metrics["decode energy"] = metric("J", "lower", [max(used - prefill, 0.0)])
    evidence.record(lambda: generation.generate(min(generation.count, _TOKENS_FOR_EVIDENCE)), device)
    if params["profile"]:
        timing.save_trace(lambda: generation.generate(min(generation.count, timing.TRACED_TOKENS)), device)
    return {"metrics": metrics, "details": {**details, **samples.details, "load_seconds": load_seconds}}


def _latencies(calls: list[list[float]], batch: int) -> dict[str, Any]:
    decodes = [laps[1:] for laps in calls]
    return {
        "decode throughput": metric("tok/s", "higher", (batch * len(laps) / sum(laps) for laps in decodes)),
        "decode latency": timing.milliseconds(map(sum, decodes)),
        "per-token latency": timing.milliseconds(map(statistics.median, decodes)),
        "prefill latency": timing.milliseconds(laps[0] for laps in calls),
        "prefill throughput": metric("samples/s", "higher", (batch / laps[0] for laps in calls)),
    }


def _joules_per_call(work: Callable[[], Any], joules: Callable[[], float]) -> float:
    before, deadline, calls = joules(), time.monotonic() + _ENERGY_SECONDS, 0
    while time.monotonic() < deadline:
        work()
        calls += 1
    return (joules() - before) / calls
