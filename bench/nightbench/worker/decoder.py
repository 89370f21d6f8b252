"""A Llama-family decoder with a static KV cache, in plain PyTorch. It keeps model.pth's names, except `w13`."""

# mypy: disable-error-code="no-any-return"
from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .protocol import Problem


@dataclass(frozen=True)
class Dimensions:
    vocab: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    windows: list[int | None]
    rope: dict[str, Any]
    qk_norm: bool = False


def stored(x: Tensor) -> Tensor:
    """The same values in float32. Inductor must write a strided view to memory, and so computes it only once."""
    wide = x.float().contiguous()
    return wide.as_strided(wide.shape, wide.stride())


class Linear(nn.Linear):
    # For one token, a sum of products is the same work, and torch.compile fuses it with its neighbours.
    as_reduction = False

    def forward(self, x: Tensor) -> Tensor:
        if not (self.as_reduction and torch.compiler.is_compiling() and x.numel() == self.in_features):
            return F.linear(x, self.weight, self.bias)
        # A core reads two distant rows side by side faster than one, as its prefetcher then follows two streams.
        wide, parts = stored(x).unsqueeze(-2), self.weight.chunk(2 if x.device.type == "cpu" else 1)
        out = torch.cat([(wide * part.float()).sum(-1) for part in parts], dim=-1)
        return (out if self.bias is None else out + self.bias).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, dims: Dimensions, width: int | None = None) -> None:
        super().__init__()
        self.eps = dims.norm_eps
        self.weight = nn.Parameter(torch.empty(width or dims.width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)).to(x.dtype) * self.weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), dim=-1).flatten(-2).to(x.dtype)


class Attention(nn.Module):
    keys: Tensor
    values: Tensor
    as_reduction = False

    def __init__(self, dims: Dimensions) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = dims.heads, dims.kv_heads, dims.head_dim
        self.wqkv = Linear(dims.width, (dims.heads + 2 * dims.kv_heads) * dims.head_dim, bias=dims.qkv_bias)
        self.wo = Linear(dims.heads * dims.head_dim, dims.width, bias=dims.out_bias)
        self.qk_norm = dims.qk_norm
        if dims.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(dims, dims.head_dim), RMSNorm(dims, dims.head_dim)

    def forward(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, visible: Tensor) -> Tensor:
        batch, length, _ = x.shape
        qkv = self.wqkv(x).view(batch, length, -1, self.head_dim).transpose(1, 2)
        qk, v = qkv.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self.qk_norm:
            qk = torch.cat([self.q_norm(qk[:, : self.heads]), self.k_norm(qk[:, self.heads :])], dim=1)
        q, k = rotate(qk, cos, sin).split([self.heads, self.kv_heads], dim=1)
        self.keys[:, :, positions] = k
        self.values[:, :, positions] = v
        # The heads that share a key head become further queries of it, so K and V are never repeated.
        grouped = q.reshape(batch, self.kv_heads, -1, self.head_dim)
        if self.as_reduction and torch.compiler.is_compiling() and length == 1:
            scores = (stored(grouped).unsqueeze(-2) * self.keys.float().unsqueeze(2)).sum(-1) * self.head_dim**-0.5
            weights = scores.masked_fill(~visible, float("-inf")).softmax(-1)
            mixed = (stored(weights).unsqueeze(-1) * self.values.float().unsqueeze(2)).sum(-2).to(x.dtype)
        else:
            mixed = F.scaled_dot_product_attention(grouped, self.keys, self.values, attn_mask=visible)
        return self.wo(mixed.reshape(batch, self.heads, length, self.head_dim).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, dims: Dimensions) -> None:
        super().__init__()
        self.w13 = Linear(dims.width, 2 * dims.mlp_width, bias=dims.mlp_bias)  # gate and up, in one product
        self.w2 = Linear(dims.mlp_width, dims.width, bias=dims.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.w13(x).chunk(2, dim=-1)
        return self.w2(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, dims: Dimensions) -> None:
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(dims), Attention(dims)
        self.ffn_norm, self.feed_forward = RMSNorm(dims), FeedForward(dims)

    def forward(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, visible: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), positions, cos, sin, visible)
        return x + self.feed_forward(self.ffn_norm(x))


class Decoder(nn.Module):
    cos: Tensor
    sin: Tensor
    slots: Tensor

    def __init__(self, dims: Dimensions) -> None:
        super().__init__()
        self.dims = dims
        self.tok_embeddings = nn.Embedding.from_pretrained(torch.empty(dims.vocab, dims.width))
        self.layers = nn.ModuleList(Block(dims) for _ in dims.windows)
        self.norm = RMSNorm(dims)
        self.output = Linear(dims.width, dims.vocab, bias=False)
        self.distinct_windows = list(dict.fromkeys(dims.windows))
        self.mask_of_layer = [self.distinct_windows.index(window) for window in dims.windows]

    def allocate_cache(self, batch: int, length: int) -> None:
        dims, like = self.dims, self.norm.weight
        rope = dims.rope
        is_long = rope.get("short_context") and length > rope["short_context"]
        frequencies = torch.tensor(rope["long_frequencies" if is_long else "frequencies"], device=like.device)
        length += -length % 16  # CUDA's attention kernels pad any other length on every call
        slots = torch.arange(length, device=like.device)
        angles = torch.outer(slots.float(), frequencies)
        unturned = (0, dims.head_dim // 2 - len(frequencies))
        self.register_buffer("slots", slots, persistent=False)
        self.register_buffer("cos", F.pad(angles.cos() * rope["amplitude"], unturned, value=1.0), persistent=False)
        self.register_buffer("sin", F.pad(angles.sin() * rope["amplitude"], unturned), persistent=False)
        for attention in (module for module in self.modules() if isinstance(module, Attention)):
            for name in ("keys", "values"):
                cache = like.new_zeros(batch, dims.kv_heads, length, dims.head_dim)
                attention.register_buffer(name, cache, persistent=False)

    def use_reductions(self, in_linear_layers: bool) -> None:
        """In compiled code only, and not in quantized layers, whose kernels are torchao's."""
        for module in self.modules():
            if isinstance(module, Attention):
                module.as_reduction = True
            elif isinstance(module, Linear) and type(module.weight) is nn.Parameter:
                module.as_reduction = in_linear_layers

    def visible(self, positions: Tensor, window: int | None) -> Tensor:
        age = positions[:, None] - self.slots
        mask = age >= 0 if window is None else (age >= 0) & (age < window)
        return mask.repeat(self.dims.heads // self.dims.kv_heads, 1)[None, None]

    def embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, list[Tensor]]:
        masks = [self.visible(positions, window) for window in self.distinct_windows]
        return self.tok_embeddings(tokens), self.cos[positions], self.sin[positions], masks

    def logits(self, x: Tensor) -> Tensor:
        return self.output(self.norm(x[:, -1]))

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Stores `tokens` in the cache at `positions`, and returns the logits that follow the last."""
        x, cos, sin, masks = self.embed(tokens, positions)
        for block, mask in zip(self.layers, self.mask_of_layer):
            x = block(x, positions, cos, sin, masks[mask])
        return self.logits(x)


def load_decoder(path: str, dims: Dimensions, device: str, dtype: torch.dtype) -> Decoder:
    with torch.device("meta"):
        decoder = Decoder(dims)
    try:
        saved = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        if dims.tied:
            saved.setdefault("output.weight", saved["tok_embeddings.weight"])
        decoder.load_state_dict(_on_device(saved, device, dtype), assign=True)
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        if isinstance(error, torch.cuda.OutOfMemoryError) or "allocate memory" in reason:
            raise
        raise Problem(f"{path} is damaged, or not gpt-fast's layout of the config.json beside it: {reason}") from error
    return decoder.requires_grad_(False).eval()


def _on_device(saved: dict[str, Tensor], device: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """Copied even on a CPU: weights left in the file's pages would be as fast as the page cache happens to be."""
    copies: dict[int, Tensor] = {}
    state = {}
    for name, tensor in saved.items():
        if ".w1." in name:
            gate_and_up = torch.cat([tensor, saved[name.replace(".w1.", ".w3.")]])
            state[name.replace(".w1.", ".w13.")] = gate_and_up.to(device, dtype)
        elif ".w3." not in name:
            if tensor.data_ptr() not in copies:  # tied weights stay one
                copies[tensor.data_ptr()] = tensor.to(device, dtype, copy=True)
            state[name] = copies[tensor.data_ptr()]
    return state
