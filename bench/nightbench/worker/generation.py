"""The generation loop: one prefill, then one step per token, with no host synchronisation between."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .decoder import Decoder

Step = Callable[[Tensor, Tensor], "tuple[Tensor, Tensor]"]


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

    def eager_step(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.decoder(tokens, positions)
        return sample(logits, self.temperature, self.top_k), logits

    def compile(self, device: str, decode: bool, prefill: bool) -> None:
        if prefill:
            self.prefill_step = torch.compile(self.eager_step, fullgraph=True, dynamic=False)
        if decode:
            cuda_graphs = "reduce-overhead" if device == "cuda" else None
            self.decode_step = torch.compile(self.eager_step, mode=cuda_graphs, fullgraph=True, dynamic=False)

    def prefill(self, prompt: Tensor) -> Tensor:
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
