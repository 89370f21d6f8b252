"""Job: the `llama` workload. Raise the workload's version on the host when a change here moves its numbers."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from . import checking, compiler_facts, compiling, evidence, quantization, sampling, timing
from .decoder import Dimensions, load_decoder
from .generation import CompileOptions, Generator
from .timing import metric

_WARM_UP_STEPS = 4  # CUDA graphs warm up on the first call, record on the second, and replay from the third
_FEWEST_SAMPLES, _FEWEST_FOR_TIGHT, _MOST_SAMPLES = 2, 3, 5


@torch.no_grad()
def run(params: dict[str, Any], device: str, pth: str, architecture: dict[str, Any], prompt: list[int]) -> Any:
    if is_compiled := params["compile"] or params["compile_prefill"]:
        compiling.require_compiler(device)
    dtype, recipe = timing.dtype_for(params["dtype"], device), params["quantization"]
    config = None if recipe == "none" else quantization.recipe_config(recipe, device, dtype)
    decoder = load_decoder(pth, Dimensions(**architecture), device, dtype)
    # Even in the prefill, the output layer gets one row for each sequence.
    is_autotuned = params["autotune"] and params["compile"] and params["compile_prefill"]
    quantization.require_kernel(recipe, decoder, params["batch_size"], device, is_autotuned)
    details = {} if config is None else quantization.quantize(decoder, config)
    model_bytes = quantization.size_without_embeddings(decoder)
    tokens = torch.tensor([prompt] * params["batch_size"], device=device)
    decoder.allocate_cache(params["batch_size"], len(prompt) + max(params["max_new_tokens"], _WARM_UP_STEPS))
    generator, flags = Generator(decoder, params["temperature"], params["top_k"]), {}
    if is_compiled:
        generator.compile(options := CompileOptions.of(params, device), params["compile"], params["compile_prefill"])

    def a_few_tokens() -> None:
        generator.decode(generator.prefill(tokens), len(prompt), _WARM_UP_STEPS)

    details.update(prompt_tokens=len(prompt), warm_up_seconds=timing.timed(a_few_tokens, device)[1])
    details["agreement_with_eager_db"] = _check_against_eager(generator, tokens)
    with compiling.no_recompiles():
        metrics, sampled = _measure(generator, tokens, params, device, model_bytes)
    if is_compiled:
        metrics.update(compiling.compile_time_metric(details["warm_up_seconds"]))
        details.update(compile_options=options._asdict(), graphs=compiler_facts.graphs())
        flags = compiling.cuda_graph_flags(details, generator.wants_cuda_graphs)
    evidence.record(a_few_tokens, device)
    if params["profile"]:
        evidence.save_trace(a_few_tokens, device)
        if generator.wants_cuda_graphs:
            names = [event.get("name", "") for event in json.loads(Path("trace.json").read_bytes())["traceEvents"]]
            launches = sum(name.startswith(("cudaGraphLaunch", "hipGraphLaunch")) for name in names)
            details["graph_launches_per_token"] = launches / _WARM_UP_STEPS
    return {"metrics": metrics, "details": details | sampled, "flags": flags}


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


def _measure(generator: Generator, prompt: Tensor, params: dict[str, Any], device: str, model_bytes: int) -> Any:
    """Returns the case's metrics and details."""
    count, prefills, decodes, texts = params["max_new_tokens"], [], [], []
    timing.seed_everything(params["seed"])
    timing.reset_peak_memory(device)

    def generate() -> float:
        first, prefill = timing.timed(lambda: generator.prefill(prompt), device)
        tokens, decode = timing.timed(lambda: generator.decode(first, prompt.shape[1], count - 1), device)
        prefills.append(prefill)
        decodes.append(decode)
        texts.append(tokens[0, :32].tolist())
        return prefill + decode

    details = sampling.repeat(generate, lambda _: _reason_to_stop(list(map(sum, zip(prefills, decodes))), params))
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
    return metrics, {**details, "first_tokens": texts[0]}


def _reason_to_stop(seconds: list[float], params: dict[str, Any]) -> str | None:
    """A generation is already the sum of many steps, so a few are enough."""
    if params["num_samples"]:
        return "count" if len(seconds) >= params["num_samples"] else None
    if len(seconds) >= _FEWEST_FOR_TIGHT and sampling.relative_interval(seconds) <= sampling.PRECISION:
        return "tight"
    if len(seconds) >= _FEWEST_SAMPLES and sum(seconds) >= params["max_seconds"]:
        return "time"
    return "count" if len(seconds) >= _MOST_SAMPLES else None
