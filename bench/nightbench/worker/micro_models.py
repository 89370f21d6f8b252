"""The small models that torchao's microbenchmark configs name."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "leakyrelu": nn.LeakyReLU,
    "relu6": nn.ReLU6,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "hardswish": nn.Hardswish,
}
_HEADS, _SEQUENCE, _MLP_RATIO = 8, 16, 4


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gains = nn.Parameter(torch.ones(2, width))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        up, down = nn.Linear(width, _MLP_RATIO * width, bias=False), nn.Linear(_MLP_RATIO * width, width, bias=False)
        self.mlp = nn.Sequential(up, nn.GELU(), down)

    def norm(self, x: Tensor, which: int) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * self.gains[which]

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x, 0)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(self.norm(x, 1))
        return out


def build(model_type: str, shape: str, dtype: torch.dtype, device: str) -> tuple[nn.Module, Tensor]:
    """The model and its input."""
    m, k, n = map(int, shape.split("x"))
    model: nn.Module
    with torch.device(device):
        if model_type == "transformer_block":
            model = TransformerBlock(k)
        elif model_type == "linear":
            model = nn.Sequential(nn.Linear(k, n, bias=False))
        else:
            activation = _ACTIVATIONS[model_type.removeprefix("ln_linear").lstrip("_") or "relu"]
            model = nn.Sequential(nn.LayerNorm(k, elementwise_affine=False), nn.Linear(k, n, bias=False), activation())
        x = torch.randn((m, _SEQUENCE, k) if model_type == "transformer_block" else (m, k), dtype=dtype)
    return model.to(dtype).requires_grad_(False).eval(), x
