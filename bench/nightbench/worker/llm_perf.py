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
from .timers import wall_timer
from .timing import metric

_TOKENS_FOR_EVIDENCE, _TRACED_TOKENS = 4, 8  # a trace of a whole generation would take hundreds of megabytes
_ENERGY_SECONDS = 2.0  # the counter moves about ten times a second


class Generation:
    def __init__(self, model: Any, params: dict[str, Any], device: str) -> None:
        self.model, self.device, self.logits = model, device, torch.empty(0)
        vocab = model.get_input_embeddings().num_embeddings
        self.prompt = torch.randint(vocab, (params["batch_size"], params["prompt_length"]), device=device)

    def generate(self, count: int) -> list[float]:
        """Returns the seconds that each token took."""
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
        if len(laps := watch.laps()) != count:
            raise protocol.Problem(f"generate() made {len(laps)} tokens instead of {count}")
        return laps


@torch.no_grad()
def run(params: dict[str, Any], device: str, folder: str) -> dict[str, Any]:
    timing.seed_everything(params["seed"])
    (model, details), load_seconds = timing.timed(lambda: llm_loading.load_model(folder, params, device), device)
    generation, batch, count = Generation(model, params, device), params["batch_size"], params["max_new_tokens"]
    joules = timing.joules_counter() if device == "cuda" else None
    at_start, shares_the_counter = [], protocol.takes_turns()  # with the other side of a comparison
    calls: list[list[float]] = []

    def begin() -> None:
        calls.clear()
        timing.reset_peak_memory(device)
        at_start.append(joules() if joules else 0.0)

    timer = wall_timer(lambda: calls.append(generation.generate(count)), device)
    [seconds], sampled = sampling.sample([timer], params["max_seconds"], begin)
    used = (joules() - at_start[0]) / len(calls) if joules else None
    details["token_times_over_wall_time"] = statistics.fmean(map(sum, calls)) / statistics.fmean(seconds)
    # Packed GPTQ and AWQ weights that nobody computed mean nothing, and neither does their output.
    if not (params["random_weights"] and params["subset"] in ("gptq", "awq")) and generation.logits.isnan().any():
        raise protocol.Problem("the logits hold NaN")
    metrics = {
        "decode throughput": metric("tok/s", "higher", (batch * (count - 1) / sum(laps[1:]) for laps in calls)),
        "decode latency": timing.milliseconds(sum(laps[1:]) for laps in calls),
        "per-token latency": timing.milliseconds(statistics.median(laps[1:]) for laps in calls),
        "prefill latency": timing.milliseconds(laps[0] for laps in calls),
        "prefill throughput": metric("samples/s", "higher", (batch / laps[0] for laps in calls)),
        "peak memory": metric("MB", "lower", [timing.peak_memory_bytes(device, allocated=True) / 1e6]),
    }
    if device == "cuda":
        details["reserved_mb"] = timing.peak_memory_bytes(device) / 1e6
    if joules and used:
        if shares_the_counter:
            used = _joules_per_call(lambda: generation.generate(count), joules)
        prefill = _joules_per_call(lambda: generation.generate(1), joules)
        metrics["prefill energy"] = metric("J", "lower", [prefill])
        metrics["decode energy"] = metric("J", "lower", [max(used - prefill, 0.0)])
    evidence.record(lambda: generation.generate(min(count, _TOKENS_FOR_EVIDENCE)), device)
    if params["profile"]:
        evidence.save_trace(lambda: generation.generate(min(count, _TRACED_TOKENS)), device)
    return {"metrics": metrics, "details": {**details, **sampled, "load_seconds": load_seconds}}


def _joules_per_call(work: timing.Work, joules: Callable[[], float]) -> float:
    before, deadline, calls = joules(), time.monotonic() + _ENERGY_SECONDS, 0
    while time.monotonic() < deadline:
        work()
        calls += 1
    return (joules() - before) / calls
