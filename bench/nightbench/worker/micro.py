"""Job: one case of the `micro` workload. The host adds the speedup, from the baseline's case."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from . import checking, compiling, evidence, outputs, quantization, sampling, timing
from .memory import Memory
from .protocol import Skip
from .timers import kernel_timer
from .timing import metric

_KINDS = (nn.ReLU, nn.Sigmoid, nn.LeakyReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Hardswish)
_ACTIVATIONS = {kind.__name__.lower(): kind for kind in _KINDS}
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
    """One of the models that torchao's microbenchmark configs name, and its input."""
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


@torch.no_grad()
def run(params: dict[str, Any], device: str) -> dict[str, Any]:
    dtype, mode, is_probed = timing.dtype_for(params["dtype"], device), params["compile_mode"], outputs.is_probed()
    if mode != "eager":
        compiling.require_compiler(device)
    timing.seed_everything(params["seed"])
    model, x = build(params["model_type"], params["shape"], dtype, device)
    _require_kernels(model, x.numel() // x.shape[-1], params, device)
    baseline = model(x).cpu()
    details = _apply_recipe(model, params, device, dtype)
    if is_probed:
        return outputs.probe(lambda: model(x))
    eager = model(x).cpu()
    forward = model if mode == "eager" else _compiled(model, mode, device)

    def call() -> Any:
        return forward(x)

    seen, latest = outputs.Outputs(), list[Tensor]()
    output, first_seconds = timing.timed(call, device)
    details["agreement_with_eager_db"] = checking.agreement_db(eager, output)
    error = checking.relative_error(baseline, output)
    seen.add(output)
    del baseline, eager, output
    memory, timer = Memory(call, device), kernel_timer(call, device, latest=latest)

    def look() -> None:
        seen.add(latest[0])

    with compiling.no_recompiles():
        [seconds], sampled = sampling.sample(
            [timer], params["max_seconds"], memory.begin, lambda: seen.now_and_then(look)
        )
    look()
    memory.end(timer, seconds, sampled)
    memory.trace()
    metrics = {
        "time": timing.milliseconds(seconds),
        **sampling.launch_metrics(sampled),
        "model size": metric("MB", "lower", [quantization.size_without_embeddings(model) / 1e6]),
    }
    if "quantized_layers" in details:
        metrics["relative error"] = metric("", "lower", [error])
    if mode != "eager":
        metrics.update(compiling.metrics(first_seconds, details))
        details["compile_options"] = compiling.usual_options(device)
        compiling.note_cuda_graphs(details, device == "cuda" and mode in compiling.GRAPH_MODES)
    evidence.record(call, device, memory=memory.lines)
    if params["profile"]:
        evidence.save_trace(call, device)
    return {"metrics": metrics | memory.metrics("MB"), "details": details | sampled, "output": seen.as_json()}


def _require_kernels(model: torch.nn.Module, rows: int, params: dict[str, Any], device: str) -> None:
    is_autotuned = params["compile_mode"].startswith("max-autotune")
    quantization.require_kernel(params["quantization"], model, rows, device, is_autotuned)
    is_reduction = device != "cpu" and rows == 1  # with coordinate-descent tuning, which `_compiled` turns on
    only_triton = is_autotuned and import_module("torch._inductor.config").max_autotune_gemm_backends == "TRITON"
    if only_triton and not (is_reduction or compiling.has_triton_products(device)):
        raise Skip("the suite allows only Triton's matrix products, which inductor writes for GPUs of 68 SMs or more")


def _compiled(model: nn.Module, mode: str, device: str) -> Any:
    for name, value in compiling.usual_options(device).items():  # torch.compile takes a mode or options, not both
        setattr(import_module("torch._inductor.config"), name, value)
    return torch.compile(model, mode=mode, fullgraph=True, dynamic=False)


def _apply_recipe(model: torch.nn.Module, params: dict[str, Any], device: str, dtype: torch.dtype) -> dict[str, Any]:
    if params["sparsity"] != "none":
        return quantization.sparsify(model, params["sparsity"])
    if params["quantization"] != "baseline":
        return quantization.quantize(model, quantization.recipe_config(params["quantization"], device, dtype))
    return {}
