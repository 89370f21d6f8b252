"""The generation loop: one prefill, then one step per token, with no host synchronisation between."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .compiling import usual_options
from .decoder import Block, Decoder
from .protocol import Skip

Step = Callable[[Tensor, Tensor], Any]  # from tokens and their positions, to the next token and its logits
_INDUCTOR = {"cpp_wrapper": ["cpp_wrapper"], "autotune": ["max_autotune", "coordinate_descent_tuning"]}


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
        is_recent = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 5)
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
            inductor.update(usual_options(device))
        # CUDA's attention kernels give one token as few blocks as there are key heads, and leave most SMs idle.
        attention = matvec or (params["matvec"] == "auto" and device == "cuda" and is_recent)
        return cls(device, scope, matvec, params["freezing"], inductor, attention)


def sample(logits: Tensor, temperature: float, top_k: int) -> Tensor:
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    best, tokens = logits.float().topk(min(top_k, logits.shape[-1]))
    # Gumbel noise makes argmax a draw from the softmax, without multinomial's synchronisation.
    noise = torch.empty_like(best).exponential_().log()
    return tokens.gather(-1, (best / temperature - noise).argmax(-1, keepdim=True))


class Generator:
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

    def decode(self, token: Tensor, start: int, count: int) -> Tensor:
        """Returns `token`, which stands at position `start`, and the `count` that follow it."""
        tokens = [token]
        position = torch.tensor([start], device=token.device)
        for _ in range(count):
            # A CUDA graph's next replay overwrites its outputs.
            tokens.append(self.decode_step(tokens[-1], position)[0].clone())
            position += 1
        return torch.cat(tokens, dim=1)
