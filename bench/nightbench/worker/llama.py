"""Job: the `llama` workload. Raise the workload's version on the host when a change here moves its numbers."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checking, compiling, evidence, outputs, quantization, sampling, timing
from .decoder import Block, Decoder, Dimensions, load_decoder
from .environment import release_of
from .memory import Memory
from .protocol import Skip
from .timing import metric

Step = Callable[[Tensor, Tensor], Any]  # from tokens and their positions, to the next token and its logits
_INDUCTOR = {"cpp_wrapper": ["cpp_wrapper"], "autotune": ["max_autotune", "coordinate_descent_tuning"]}
_WARM_UP_STEPS = 4  # CUDA graphs warm up on the first call, record on the second, and replay from the third
_FEWEST_SAMPLES, _FEWEST_FOR_TIGHT, _MOST_SAMPLES = 2, 3, 5


class CompileOptions(NamedTuple):
    """How the decoder is compiled: the `llama` workload's parameters, with `auto` decided."""

    device: str
    scope: str
    reductions: bool
    freezing: bool
    inductor: dict[str, bool]
    attention_as_reduction: bool  # true wherever `reductions` is

    @classmethod
    def of(cls, params: dict[str, Any], device: str) -> CompileOptions:
        # Before torch 2.5, a graph belonged to one module, and could not serve another layer.
        is_recent = release_of(torch.__version__) >= (2, 5)
        # A CPU's decoding waits for memory: larger graphs, the C++ wrapper and huge pages gain nothing there, and
        # freezing and autotuning are slower than the fused sum on large products.
        tuned = device == "cpu" and is_recent and not params["freezing"]
        if (scope := params["compile_scope"]) == "auto":
            scope = "block" if tuned else "model"
        matvec = params["matvec"] == "reduction" or (params["matvec"] == "auto" and tuned and params["batch_size"] == 1)
        if not is_recent and (scope == "block" or matvec):
            raise Skip("compile_scope=block and matvec=reduction need torch 2.5 or later")
        inductor = {option: True for name, options in _INDUCTOR.items() if params[name] for option in options}
        if params["matvec"] != "linear":
            inductor.update(compiling.usual_options(device))
        # CUDA's attention kernels give one token as few blocks as there are key heads, and leave most SMs idle.
        attention = matvec or (params["matvec"] == "auto" and device != "cpu" and is_recent)
        return cls(device, scope, matvec, params["freezing"], inductor, attention)


def sample(logits: Tensor, temperature: float, top_k: int) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    best, tokens = logits.float().topk(min(top_k, logits.shape[-1]))
    # Gumbel noise makes argmax a draw from the softmax, without multinomial's synchronisation.
    noise = torch.empty_like(best).exponential_().log()
    return tokens.gather(-1, (best / temperature - noise).argmax(-1, keepdim=True))


class Generator:
    """One prefill, then one step per token, with no host synchronisation between."""

    def __init__(self, decoder: Decoder, temperature: float, top_k: int) -> None:
        self.decoder, self.temperature, self.top_k = decoder, temperature, top_k
        self.prefill_step: Step = self.eager_step
        self.decode_step: Step = self.eager_step
        self.wants_cuda_graphs = False

    def eager_step(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.decoder(tokens, positions)
        return sample(logits, self.temperature, self.top_k), logits

    def compile(self, options: CompileOptions, decode: bool, prefill: bool) -> None:
        if options.attention_as_reduction:
            self.decoder.use_reductions(in_linear_layers=options.reductions)
        if options.freezing:
            from torch._inductor import config

            config.freezing = True  # dynamo reads it too, before the options below apply
        if prefill:
            self.prefill_step = self._compiled_step(options.scope, options.inductor)
        if decode:
            # One block's CUDA graph could not keep every layer's weights at one address.
            self.wants_cuda_graphs = options.device == "cuda" and options.scope == "model"
            graphs = {"triton.cudagraphs": True} if self.wants_cuda_graphs else {}
            self.decode_step = self._compiled_step(options.scope, options.inductor | graphs)

    def _compiled_step(self, scope: str, inductor: Any) -> Step:
        compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False, options=inductor or None)
        if scope == "model":
            return compiled(self.eager_step)

        def choose(x: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.decoder.logits(x)
            return sample(logits, self.temperature, self.top_k), logits

        # The weights are inputs of the block's graph, so one compilation serves every layer.
        embed, run_block, finish = map(compiled, (self.decoder.embed, Block.forward, choose))
        layers = list(zip(self.decoder.layers, self.decoder.mask_of_layer))

        def step(tokens: Tensor, positions: Tensor) -> Any:
            x, cos, sin, masks = embed(tokens, positions)
            for block, mask in layers:
                x = run_block(block, x, positions, cos, sin, masks[mask])
            return finish(x)

        return step

    def prefill(self, prompt: Tensor) -> Any:
        return self.prefill_step(prompt, torch.arange(prompt.shape[1], device=prompt.device))[0]

    def logits(self, prompt: Tensor) -> dict[str, Tensor]:
        """Of the prefill, and of a step on a token that is given: a chosen one may differ by rounding alone."""
        positions = torch.arange(prompt.shape[1] + 1, device=prompt.device)
        prefill = self.prefill_step(prompt, positions[:-1].clone())[1].clone()
        token = torch.full((len(prompt), 1), int(prompt[0, 0]), device=prompt.device)
        return {"prefill logits": prefill, "decode logits": self.decode_step(token, positions[-1:].clone())[1].clone()}

    def decode(self, token: Tensor, start: int, count: int) -> Tensor:
        """Returns `token`, which stands at position `start`, and the `count` that follow it."""
        tokens = [token]
        position = torch.tensor([start], device=token.device)
        for _ in range(count):
            # A CUDA graph's next replay overwrites its outputs.
            tokens.append(self.decode_step(tokens[-1], position)[0].clone())
            position += 1
        return torch.cat(tokens, dim=1)


@torch.no_grad()
def run(params: dict[str, Any], device: str, pth: str, architecture: dict[str, Any], prompt: list[int]) -> Any:
    is_probed = outputs.is_probed()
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
    generator = Generator(decoder, params["temperature"], params["top_k"])
    if is_compiled:
        generator.compile(options := CompileOptions.of(params, device), params["compile"], params["compile_prefill"])

    if is_probed:
        return outputs.probe(lambda: generator.logits(tokens))

    def a_few_tokens() -> None:
        generator.decode(generator.prefill(tokens), len(prompt), _WARM_UP_STEPS)

    details.update(prompt_tokens=len(prompt), warm_up_seconds=timing.timed(a_few_tokens, device)[1])
    details["agreement_with_eager_db"] = _check_against_eager(generator, tokens)
    seen, memory = outputs.Outputs(), Memory(a_few_tokens, device)
    with compiling.no_recompiles():
        seen.add(generator.logits(tokens))
        metrics, sampled = _measure(generator, tokens, params, device, model_bytes, memory)
        seen.add(generator.logits(tokens))
    reserved = None if device == "cpu" else getattr(torch, device).max_memory_reserved()
    memory.trace()
    if is_compiled:
        metrics.update(compiling.metrics(details["warm_up_seconds"], details))
        details.update(compile_options=options._asdict())
        compiling.note_cuda_graphs(details, generator.wants_cuda_graphs)
    evidence.record(a_few_tokens, device, memory=memory.lines)
    if params["profile"]:
        evidence.save_trace(a_few_tokens, device)
        if generator.wants_cuda_graphs:
            names = [event.get("name", "") for event in json.loads(Path("trace.json").read_bytes())["traceEvents"]]
            launches = sum(name.startswith(("cudaGraphLaunch", "hipGraphLaunch")) for name in names)
            details["graph_launches_per_token"] = launches / _WARM_UP_STEPS
    metrics |= memory.metrics("GB", reserved)
    return {"metrics": metrics, "details": details | sampled, "output": seen.as_json()}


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
    generator: Generator, prompt: Tensor, params: dict[str, Any], device: str, model_bytes: int, memory: Memory
) -> Any:
    """Returns the case's metrics and details."""
    count, prefills, decodes, texts = params["max_new_tokens"], [], [], []
    timing.seed_everything(params["seed"])
    memory.begin()

    def generate() -> float:
        first, prefill = timing.timed(lambda: generator.prefill(prompt), device)
        tokens, decode = timing.timed(lambda: generator.decode(first, prompt.shape[1], count - 1), device)
        prefills.append(prefill)
        decodes.append(decode)
        texts.append(tokens[0, :32].tolist())
        return prefill + decode

    details = sampling.repeat(generate, lambda _: _reason_to_stop(list(map(sum, zip(prefills, decodes))), params))
    memory.end(
        lambda calls: [generator.decode(generator.prefill(prompt), prompt.shape[1], count - 1) for _ in range(calls)],
        decodes,
        details,
    )
    # As torchao has it: the prefill counts, and the batch size does not.
    rates = [count / (prefill + decode) for prefill, decode in zip(prefills, decodes)]
    metrics = {
        "tok/s": metric("tok/s", "higher", rates),
        "mem/s": metric("GB/s", "higher", (rate * model_bytes / 1e9 for rate in rates)),
        "decode tok/s": metric("tok/s", "higher", ((count - 1) / seconds for seconds in decodes)),
        "time to first token": timing.milliseconds(prefills),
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
