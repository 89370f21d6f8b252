"""torchao's recipes, and the check that one really took effect."""

from __future__ import annotations

import importlib
import itertools
from typing import Any

import torch
from torch import nn

from .protocol import Problem, Skip

_CONFIGS = {
    "int8wo": "Int8WeightOnlyConfig",
    "int8dq": "Int8DynamicActivationInt8WeightConfig",
    "int4wo": "Int4WeightOnlyConfig",
    "float8wo": "Float8WeightOnlyConfig",
    "float8dq": "Float8DynamicActivationFloat8WeightConfig",
}


def recipe_config(recipe: str, device: str, dtype: torch.dtype) -> Any:
    """Raises Skip where the device or the installed torchao lacks the recipe."""
    name, _, group_size = recipe.partition("-")
    _require_device(name, device, dtype)
    try:
        api = importlib.import_module("torchao.quantization")
    except Exception as error:
        raise Problem(f"torchao does not import with torch {torch.__version__}: {error!r}") from error
    if not hasattr(api, _CONFIGS[name]):
        raise Skip(f"the installed torchao has no {_CONFIGS[name]}")
    config = getattr(api, _CONFIGS[name])
    if name != "int4wo":
        return config()
    # The default packing needs the mslk package. This one uses torch's own kernel.
    packing = {"int4_packing_format": "tile_packed_to_4d"} if hasattr(config, "int4_packing_format") else {}
    return config(group_size=int(group_size or 128), **packing)


def _require_device(name: str, device: str, dtype: torch.dtype) -> None:
    capability = torch.cuda.get_device_capability() if device == "cuda" else (0, 0)
    if name == "int4wo" and capability < (8, 0):
        raise Skip("int4wo needs a CUDA GPU of compute capability 8.0 or later")
    if name == "int4wo" and dtype != torch.bfloat16:
        raise Skip("int4wo needs bfloat16")
    if name == "float8dq" and capability < (8, 9):
        raise Skip("float8dq needs a CUDA GPU of compute capability 8.9 or later")


def quantize(model: nn.Module, config: Any) -> dict[str, int]:
    """torchao silently passes over layers whose width does not fit the recipe, so count them."""
    importlib.import_module("torchao.quantization").quantize_(model, config)
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    quantized = sum(hasattr(weight, "__tensor_flatten__") for weight in weights)
    if not quantized:
        raise Skip(f"torchao quantized none of the {len(weights)} linear layers: their widths do not fit the recipe")
    return {"quantized_layers": quantized, "linear_layers": len(weights)}


def size_without_embeddings(model: nn.Module) -> int:
    modules = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    tensors = (itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False)) for module in modules)
    return sum(map(_stored_bytes, itertools.chain.from_iterable(tensors)))


def _stored_bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.numel() * tensor.element_size())
