"""torchao's recipes: where each can run, and the check that it really took effect."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from . import compiling
from .protocol import Problem, Skip

_INTX = "int8_dynamic_activation_intx_weight"
_BLOCK = 64
_LEAST_SHARE = 0.5  # of the weights. With less, the case would mostly measure the unquantized model
_CONFIGS = {
    _INTX: "Int8DynamicActivationIntxWeightConfig",
    "int8dq_prefill_wo_decode": "Int8DynamicActivationInt8WeightConfig",
    "int8wo": "Int8WeightOnlyConfig",
    "int8dq": "Int8DynamicActivationInt8WeightConfig",
    "int4wo": "Int4WeightOnlyConfig",
    "float8wo": "Float8WeightOnlyConfig",
    "float8dq": "Float8DynamicActivationFloat8WeightConfig",
}
_FIRST_CAPABILITY = {"int4wo": (8, 0), "float8dq": (8, 9), "2:4 sparsity": (8, 0), "block sparsity": (8, 0)}
_ONLY_DTYPE = {"int4wo": "bfloat16", "float8dq-row": "bfloat16", _INTX: "float32"}


def _torchao(module: str) -> Any:
    try:
        return importlib.import_module(f"torchao.{module}")
    except Exception as error:
        raise Problem(f"torchao does not import with torch {torch.__version__}: {error!r}") from error


def recipe_config(recipe: str, device: str, dtype: torch.dtype) -> Any:
    """Raises Skip where the device or the installed torchao lacks the recipe."""
    name, *words = recipe.split("-")
    if reason := _why_not_on(device, name):
        raise Skip(reason)
    if (needed := _ONLY_DTYPE.get(recipe) or _ONLY_DTYPE.get(name)) and dtype != getattr(torch, needed):
        raise Skip(f"{recipe} needs {needed}")
    api = _torchao("quantization")
    if not (kind := getattr(api, _CONFIGS[name], None)):
        raise Skip(f"the installed torchao has no {_CONFIGS[name]}")
    config = kind(**_options(api, name, words))
    if name == "int8dq_prefill_wo_decode" and getattr(config, "version", 1) >= 2:
        raise Skip("the installed torchao ignores weight_only_decode, so this would measure plain int8dq")
    # torchao would change inductor's settings for the whole process, and the baseline's process would lack them.
    config.set_inductor_config = False
    return config


def _options(api: Any, name: str, words: list[str]) -> dict[str, Any]:
    """The arguments of a recipe's config. `words` follow its name, as in int4wo-64-hqq."""
    if name == "int4wo":
        options: dict[str, Any] = {"group_size": int(words[0]) if words else 128}
        if not hasattr(api.Int4WeightOnlyConfig, "int4_packing_format"):
            return options | {"use_hqq": "hqq" in words}
        if "hqq" in words:
            options["int4_choose_qparams_algorithm"] = "hqq"
        return options | {"int4_packing_format": "tile_packed_to_4d"}  # the default packing needs the mslk package
    if name == "float8dq":
        return {"granularity": api.PerRow() if words == ["row"] else api.PerTensor()}
    if name == _INTX:
        bits, group, asymmetric = int(words[0]), int(words[1]), words[2].lower() in ("true", "1")
        return {
            "weight_dtype": getattr(torch, f"int{bits}"),
            "weight_granularity": api.PerGroup(group) if group else api.PerAxis(0),
            "weight_mapping_type": api.MappingType.ASYMMETRIC if asymmetric else api.MappingType.SYMMETRIC,
        }
    return {"weight_only_decode": True} if name == "int8dq_prefill_wo_decode" else {}


def _why_not_on(device: str, recipe: str) -> str | None:
    first = _FIRST_CAPABILITY.get(recipe)
    if first is None or (device == "cuda" and torch.cuda.get_device_capability() >= first):
        return None
    return f"{recipe} needs a CUDA GPU of compute capability {first[0]}.{first[1]} or later"


def _why_no_int8_product(rows: int, widths: Iterable[int]) -> str | None:
    """Outside these limits `_int_mm` raises in compiled code, and eager torchao quietly multiplies in another way."""
    if rows <= 16:
        return f"on a GPU, int8dq needs more than 16 rows in each matrix product, and this case has {rows}"
    if odd := [width for width in widths if width % 8]:
        return f"on a GPU, int8dq needs layers whose widths are multiples of 8, and one is {odd[0]}"
    return None


def require_kernel(recipe: str, model: nn.Module, rows: int, device: str, is_autotuned: bool) -> None:
    """`rows` are the fewest that a linear layer gets. Triton's products, which max-autotune adds, have no limits."""
    if device != "cuda" or recipe != "int8dq" or (is_autotuned and compiling.has_triton_products(device)):
        return
    if reason := _why_no_int8_product(rows, (width for layer in _linear_layers(model) for width in layer.weight.shape)):
        raise Skip(reason)


def quantize(model: nn.Module, config: Any, device: str | None = None, skip: nn.Module | None = None) -> dict[str, Any]:
    """With `device`, each layer moves there just before it is quantized."""
    api = _torchao("quantization")
    api.quantize_(model, config, lambda module, _: isinstance(module, nn.Linear) and module is not skip, device=device)
    return _count_changed(model, skip)


def sparsify(model: nn.Module, kind: str) -> dict[str, Any]:
    if reason := _why_not_on("cuda", f"{kind} sparsity"):
        raise Skip(reason)
    for layer in _linear_layers(model):
        layer.weight.copy_(pruned(layer.weight, kind))
    if kind == "2:4":  # torchao's SemiSparseWeightConfig did just this, until it was removed
        for layer in _linear_layers(model):
            layer.weight = nn.Parameter(torch.sparse.to_sparse_semi_structured(layer.weight), requires_grad=False)
    else:
        _torchao("quantization")  # one that does not import at all is a failure
        if not importlib.util.find_spec("torchao.sparsity"):
            raise Skip("block sparsity needs torchao 0.18 or earlier: later ones have removed torchao.sparsity")
        api = _torchao("sparsity.sparse_api")
        api.sparsify_(model, api.BlockSparseWeightConfig(_BLOCK))
    return _count_changed(model)


def pruned(weight: torch.Tensor, kind: str) -> torch.Tensor:
    """Half the weights as zeros, the smallest: two in each four, or whole blocks."""
    rows, columns = weight.shape
    if rows % _BLOCK or columns % _BLOCK:
        raise Skip(f"{kind} sparsity needs K and N to be multiples of {_BLOCK}")
    if kind == "2:4":
        fours = weight.reshape(-1, 4)
        return fours.scatter(1, fours.abs().argsort(1)[:, :2], 0).view_as(weight)
    blocks = weight.reshape(rows // _BLOCK, _BLOCK, columns // _BLOCK, _BLOCK)
    norms = blocks.float().square().sum((1, 3), keepdim=True)
    ranks = norms.flatten().argsort().argsort().view_as(norms)
    return (blocks * (ranks >= norms.numel() // 2)).view_as(weight)


def _linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if isinstance(module, nn.Linear)]


def _count_changed(model: nn.Module, skip: nn.Module | None = None) -> dict[str, Any]:
    """torchao silently passes over layers whose width does not fit the recipe."""
    layers = _linear_layers(model)
    weights = [layer.weight for layer in layers if layer is not skip]
    changed = [weight for weight in weights if hasattr(weight, "__tensor_flatten__")]
    share = sum(weight.numel() for weight in changed) / max(1, sum(weight.numel() for weight in weights))
    if share < _LEAST_SHARE:
        widths = sorted({weight.shape[1] for weight in weights if not hasattr(weight, "__tensor_flatten__")})
        raise Skip(
            f"torchao changed {len(changed) or 'none'} of the {len(weights)} linear layers ({share:.0%} of their "
            f"weights): a width of {' or '.join(map(str, widths)) or 0} does not fit the recipe. "
            "A recipe's group must divide the width, as that of int4wo-64 divides 576"
        )
    return {"quantized_layers": len(changed), "linear_layers": len(layers), "quantized_share": share}


def size_without_embeddings(model: nn.Module) -> int:
    modules = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    return sum(_stored_bytes(t) for m in modules for t in (*m.parameters(recurse=False), *m.buffers(recurse=False)))


def _stored_bytes(tensor: Any) -> int:
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.numel() * tensor.element_size())


def quantized_kernels(device: str) -> dict[str, Any]:
    """Job: calls torch's quantized kernels, and sets each one's error beside our reason for skipping it."""
    trials = [
        ("_int_mm with 16 rows", _why_no_int8_product(16, [256]), lambda: _int8(16, device)),
        ("_int_mm with 17 rows", _why_no_int8_product(17, [256]), lambda: _int8(17, device)),
        ("_weight_int4pack_mm", _why_not_on(device, "int4wo"), lambda: _int4(device)),
        ("_scaled_mm", _why_not_on(device, "float8dq"), lambda: _float8(device)),
    ]
    return {"kernels": [{"name": name, "skipped": skipped, "error": _error(call)} for name, skipped, call in trials]}


def _error(call: Callable[[], Any]) -> str | None:
    try:
        call()[0].cpu()  # a row; or before torch 2.5, the first of `_scaled_mm`'s two results
    except RuntimeError as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def _int8(rows: int, device: str) -> Any:
    x, weight = (torch.ones(count, 256, dtype=torch.int8, device=device) for count in (rows, 256))
    return torch._int_mm(x, weight.t())


def _int4(device: str) -> Any:
    width, group, inner_tiles = 256, 128, 8
    # The layout that `_convert_weight_to_int4pack` gives. What that takes has changed between versions.
    packed = torch.zeros(width // 8, width // (inner_tiles * 16), 32, inner_tiles // 2, dtype=torch.int32)
    x, scales = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((1, width), (width // group, width, 2)))
    return torch._weight_int4pack_mm(x.to(device), packed.to(device), group, scales.to(device))


def _float8(device: str) -> Any:
    kind = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    x, scale = torch.ones(256, 256).to(kind).to(device), torch.ones((), device=device)
    return torch._scaled_mm(x, x.t(), scale_a=scale, scale_b=scale, out_dtype=torch.float16)
