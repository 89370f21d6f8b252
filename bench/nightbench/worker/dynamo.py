"""Job: the `dynamo` workload. The architectures are transformers' own, with random weights and no download."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from . import checking, compiling, evidence, outputs, sampling, timing
from .memory import Memory
from .timers import wall_timer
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

    def results(self, logits: Tensor) -> dict[str, Any]:
        """Of the call that has just ended.

        One ReLU that rounds the other way moves a gradient by a percent, so they count by their norms, to 16 bits.
        """
        norms = [p.grad.norm(dtype=torch.float32) for p in self.model.parameters() if p.grad is not None]
        return {"logits": logits, "gradient_norms": torch.stack(norms).bfloat16() if norms else None}

    def outputs(self) -> dict[str, Tensor]:
        logits = self().detach().cpu().clone()
        gradients = [p.grad.flatten().cpu() for p in self.model.parameters() if p.grad is not None]
        return {"logits": logits, "gradients": torch.cat(gradients)} if gradients else {"logits": logits}

    def outputs_in_float64(self) -> dict[str, Tensor]:
        model = copy.deepcopy(self.model).double()
        return Step(model, model, self.x.double() if self.x.is_floating_point() else self.x).outputs()


def _check(eager: Step, compiled: Step, params: dict[str, Any], device: str) -> tuple[float, dict[str, Any]]:
    # A CUDA graph or a Triton convolution keeps the TF32 that it was made with, so there eager must keep it too.
    keeps_tf32 = device == "cuda" and eager.x.is_floating_point() and params["compile_mode"] != "default"
    is_exact = params["dtype"] == "float32" and not keeps_tf32
    least = _LEAST_FLOAT32_AGREEMENT_DB if is_exact else checking.LEAST_AGREEMENT_DB
    usual = torch.backends.cudnn.allow_tf32  # cuDNN rounds float32 to TF32 unless it is told not to
    torch.backends.cudnn.allow_tf32 = usual and keeps_tf32
    checked = checking.check_outputs(eager.outputs(), compiled.outputs(), eager.outputs_in_float64, least)
    torch.backends.cudnn.allow_tf32 = usual
    return checked


def run(params: dict[str, Any], device: str) -> dict[str, Any]:
    compiling.require_compiler(device)
    is_probed = outputs.is_probed()
    timing.seed_everything(params["seed"])
    model, x = _build(params, device)
    eager = Step(model, model, x)
    if is_probed:
        return outputs.probe(lambda: eager.results(eager()))
    compiled = Step(model, torch.compile(model, mode=params["compile_mode"], dynamic=False), x)
    eager()  # so that starting the device's libraries is no part of the compile time
    seen, latest = outputs.Outputs(), list[Tensor]()
    logits, compile_seconds = timing.timed(compiled, device)
    seen.add(compiled.results(logits))
    del logits
    memory = Memory(compiled, device)
    agreement, details = _check(eager, compiled, params, device)
    timers = [wall_timer(eager, device), wall_timer(compiled, device, latest=latest)]
    with compiling.no_recompiles():
        seconds, sampled = sampling.sample(timers, params["max_seconds"], memory.begin)
    seen.add(compiled.results(latest[0]))
    memory.end(timers[1], seconds[1], sampled)
    latest.clear()
    memory.trace()
    metrics = {
        "speedup": metric("x", "higher", (before / after for before, after in zip(*seconds))),
        "compiled time": timing.milliseconds(seconds[1]),
        "eager time": timing.milliseconds(seconds[0]),
        **compiling.metrics(compile_seconds, details),
        "graph breaks": metric("", "lower", [sum(torch._dynamo.utils.counters["graph_break"].values())]),
        "accuracy": metric("dB", None, [agreement]),
    }
    details.update(sampled)
    compiling.note_cuda_graphs(details, device == "cuda" and params["compile_mode"] in compiling.GRAPH_MODES)
    evidence.record(compiled, device, memory=memory.lines)
    if params["profile"]:
        evidence.save_trace(compiled, device)
    return {"metrics": metrics | memory.metrics("GB"), "details": details, "output": seen.as_json()}
