"""Job: the `dynamo` workload. The architectures are transformers' own, with random weights and no download."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from . import checking, compiling, evidence, sampling, timing
from .timing import metric

_RESNET18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
# The class, and what differs from its default config.
_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert": ("BertForMaskedLM", {}),
    "distilbert": ("DistilBertForMaskedLM", {}),
    "gpt2": ("GPT2LMHeadModel", {"use_cache": False}),
    "distilgpt2": ("GPT2LMHeadModel", {"use_cache": False, "n_layer": 6}),
    "resnet18": ("ResNetForImageClassification", {"num_labels": 1000, **_RESNET18}),
    "resnet50": ("ResNetForImageClassification", {"num_labels": 1000}),
    "vit": ("ViTForImageClassification", {"num_labels": 1000}),
}
_LEAST_FLOAT32_AGREEMENT_DB = 30.0


def _build(params: dict[str, Any], device: str) -> tuple[nn.Module, Tensor]:
    name, settings = _MODELS[params["model"]]
    architecture = getattr(transformers, name)
    config = architecture.config_class(**settings)
    # Compiled dropout draws other random numbers, which would hide a wrong result.
    config.update({key: 0.0 for key, value in config.to_dict().items() if "drop" in key and isinstance(value, float)})
    if params["layers"] and hasattr(config, "depths"):
        config.depths = [min(depth, params["layers"]) for depth in config.depths]
    elif params["layers"]:
        config.num_hidden_layers = params["layers"]
    dtype = timing.dtype_for(params["dtype"], device)
    model = architecture(config).to(device, dtype).train(params["mode"] == "training")
    if "Image" in name:
        return model, torch.randn(params["batch_size"], 3, 224, 224, device=device, dtype=dtype)
    return model, torch.randint(config.vocab_size, (params["batch_size"], params["sequence_length"]), device=device)


class Step:
    """One forward pass; in training also the loss and the backward pass."""

    def __init__(self, model: nn.Module, forward: Any, x: Tensor) -> None:
        self.model, self.forward, self.x = model, forward, x

    def __call__(self) -> Tensor:
        with torch.set_grad_enabled(self.model.training):
            self.model.zero_grad()
            logits: Tensor = self.forward(self.x).logits
            if self.model.training:
                rows = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
                labels = torch.arange(len(rows), device=rows.device) % rows.shape[1]
                nn.functional.cross_entropy(rows, labels).backward()
            return logits

    def outputs(self) -> checking.Outputs:
        logits = self().detach().cpu().clone()
        gradients = [p.grad.flatten().cpu() for p in self.model.parameters() if p.grad is not None]
        return {"logits": logits, "gradients": torch.cat(gradients)} if gradients else {"logits": logits}

    def in_float64(self) -> Step:
        model = copy.deepcopy(self.model).double()
        return Step(model, model, self.x.double() if self.x.is_floating_point() else self.x)


def _check(eager: Step, compiled: Step, params: dict[str, Any], device: str) -> tuple[float, dict[str, Any]]:
    # A CUDA graph or a Triton convolution keeps the TF32 that it was made with, so there eager must keep it too.
    keeps_tf32 = device == "cuda" and eager.x.is_floating_point() and params["compile_mode"] != "default"
    is_exact = params["dtype"] == "float32" and not keeps_tf32
    least = _LEAST_FLOAT32_AGREEMENT_DB if is_exact else checking.LEAST_AGREEMENT_DB
    with checking.convolutions_in_tf32(keeps_tf32):
        return checking.judge(eager.outputs(), compiled.outputs(), lambda: eager.in_float64().outputs(), least)


def run(params: dict[str, Any], device: str) -> dict[str, Any]:
    compiling.require_compiler(device)
    timing.seed_everything(params["seed"])
    model, x = _build(params, device)
    eager = Step(model, model, x)
    compiled = Step(model, torch.compile(model, mode=params["compile_mode"], dynamic=False), x)
    eager()  # so that starting the device's libraries is no part of the compile time
    compile_seconds = timing.timed(compiled, device)[1]
    peak = timing.peak_memory_of(compiled, device)  # of the second call: a CUDA graph's replay allocates nothing
    agreement, details = _check(eager, compiled, params, device)
    with compiling.no_recompiles():
        samples = sampling.sample([eager, compiled], sampling.wall_timer(device), params["max_seconds"])
    metrics = {
        "speedup": metric("x", "higher", (before / after for before, after in zip(*samples.seconds))),
        "compiled time": timing.milliseconds(samples.seconds[1]),
        "eager time": timing.milliseconds(samples.seconds[0]),
        **compiling.compile_time_metric(compile_seconds),
        "graph breaks": metric("", "lower", [compiling.graph_breaks()]),
        "accuracy": metric("dB", None, [agreement]),
        "peak memory": metric("GB", "lower", [peak / 1e9]),
    }
    details.update(graphs=compiling.graphs_compiled(), **compiling.cuda_graph_details(), **samples.details)
    flags = compiling.cuda_graph_flags(device == "cuda" and params["compile_mode"] in compiling.MODES)
    evidence.record(compiled, device)
    if params["profile"]:
        timing.save_trace(compiled, device)
    return {"metrics": metrics, "details": details, "flags": flags}
