"""Job: the `llama` workload. Raise the workload's version on the host when a change here moves its numbers."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from . import checking, compiling, quantization, timing
from .compile_options import CompileOptions
from .decoder import Dimensions, load_decoder
from .generation import Generator
from .timing import metric

# CUDA graphs warm up on the first call, record on the second, and replay from the third.
_WARM_UP_STEPS = 4


@torch.no_grad()
def run(params: dict[str, Any], device: str, pth: str, architecture: dict[str, Any], prompt: list[int]) -> Any:
    compiled = params["compile"] or params["compile_prefill"]
    if compiled:
        compiling.require_compiler(device)
    generator, model_bytes, details = _set_up(params, device, pth, Dimensions(**architecture))
    tokens = torch.tensor([prompt] * params["batch_size"], device=device)
    generator.decoder.allocate_cache(params["batch_size"], len(prompt) + max(params["max_new_tokens"], _WARM_UP_STEPS))
    extra_metrics = {}
    if compiled:
        options = CompileOptions.of(params, device)
        details["compile_options"] = dataclasses.asdict(options)
        generator.compile(options, params["compile"], params["compile_prefill"])
    _, warm_up_seconds = timing.timed(lambda: _warm_up(generator, tokens), device)
    details["agreement_with_eager_db"] = _check_against_eager(generator, tokens)
    if compiled:
        extra_metrics = compiling.compile_time_metric(warm_up_seconds)
        details.update(graphs=compiling.graphs_compiled(), cuda_graph_skips=compiling.cuda_graph_skips())
    with compiling.no_recompiles():
        metrics, details["first_tokens"] = _measure(generator, tokens, params, device, model_bytes)
    if params["profile"]:
        timing.save_trace(lambda: _warm_up(generator, tokens), device)
    details.update(prompt_tokens=len(prompt), warm_up_seconds=warm_up_seconds)
    return {"metrics": {**metrics, **extra_metrics}, "details": details}


def _set_up(params: dict[str, Any], device: str, pth: str, dims: Dimensions) -> tuple[Generator, int, dict[str, Any]]:
    dtype = timing.dtype_for(params["dtype"], device)
    recipe = params["quantization"]
    config = None if recipe == "none" else quantization.recipe_config(recipe, device, dtype)
    decoder = load_decoder(pth, dims, device, dtype)
    details = {} if config is None else quantization.quantize(decoder, config)
    generator = Generator(decoder, params["temperature"], params["top_k"])
    return generator, quantization.size_without_embeddings(decoder), details


def _warm_up(generator: Generator, prompt: Tensor) -> None:
    generator.decode(generator.prefill(prompt), prompt.shape[1], _WARM_UP_STEPS)


def _check_against_eager(generator: Generator, prompt: Tensor) -> float:
    length, device = prompt.shape[1], prompt.device
    calls = [
        (generator.prefill_step, prompt, torch.arange(length, device=device)),
        (generator.decode_step, generator.prefill(prompt), torch.tensor([length], device=device)),
    ]
    worst = float("inf")
    for step, tokens, positions in calls:
        actual = step(tokens, positions)[1].clone()
        worst = min(worst, checking.agreement_db(generator.eager_step(tokens, positions)[1], actual))
    return worst


def _measure(
    generator: Generator, prompt: Tensor, params: dict[str, Any], device: str, model_bytes: int
) -> tuple[dict[str, Any], list[int]]:
    count = params["max_new_tokens"]
    timing.seed_everything(params["seed"])
    timing.reset_peak_memory(device)
    prefills, decodes = [], []
    for _ in range(params["num_samples"]):
        start = timing.now(device)
        first = generator.prefill(prompt)
        prefilled = timing.now(device)
        generated = generator.decode(first, prompt.shape[1], count - 1)
        decodes.append(timing.now(device) - prefilled)
        prefills.append(prefilled - start)
    # As torchao has it: the prefill counts, and the batch size does not.
    rates = [count / (prefill + decode) for prefill, decode in zip(prefills, decodes)]
    metrics = {
        "tok/s": metric("tok/s", "higher", rates),
        "mem/s": metric("GB/s", "higher", (rate * model_bytes / 1e9 for rate in rates)),
        "decode tok/s": metric("tok/s", "higher", ((count - 1) / seconds for seconds in decodes)),
        "time to first token": timing.milliseconds(prefills),
        "peak memory": metric("GB", "lower", [timing.peak_memory_bytes(device) / 1e9]),
        "model size": metric("GB", "lower", [model_bytes / 1e9]),
    }
    if count == 1:
        del metrics["decode tok/s"]
    return metrics, generated[0, :32].tolist()
