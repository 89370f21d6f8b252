"""What torch's quantized CUDA kernels cannot do. As a job: calls each, to compare these rules with the card."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

_FEWEST_INT8_ROWS, _INT8_WIDTH_STEP = 17, 8
_FIRST_CAPABILITY = {"int4wo": (8, 0), "float8dq": (8, 9)}
_WIDTH = 256


def why_not_on(device: str, recipe: str) -> str | None:
    first = _FIRST_CAPABILITY.get(recipe)
    if first is None or (device == "cuda" and torch.cuda.get_device_capability() >= first):
        return None
    return f"{recipe} needs a CUDA GPU of compute capability {first[0]}.{first[1]} or later"


def why_no_int8_product(rows: int, widths: Iterable[int]) -> str | None:
    """Outside these limits `_int_mm` raises in compiled code, and eager torchao quietly multiplies in another way."""
    if rows < _FEWEST_INT8_ROWS:
        return f"on a GPU, int8dq needs more than 16 rows in each matrix product, and this case has {rows}"
    if odd := [width for width in widths if width % _INT8_WIDTH_STEP]:
        return f"on a GPU, int8dq needs layers whose widths are multiples of 8, and one is {odd[0]}"
    return None


def run(device: str) -> dict[str, Any]:
    trials: list[tuple[str, str | None, Callable[[], Any]]] = [
        ("_int_mm with 16 rows", why_no_int8_product(16, [_WIDTH]), lambda: _int8(16, device)),
        ("_int_mm with 17 rows", why_no_int8_product(17, [_WIDTH]), lambda: _int8(17, device)),
        ("_weight_int4pack_mm", why_not_on(device, "int4wo"), lambda: _int4(device)),
        ("_scaled_mm", why_not_on(device, "float8dq"), lambda: _float8(device)),
    ]
    return {"kernels": [{"name": name, "skipped": skipped, "error": _error(call)} for name, skipped, call in trials]}


def _error(call: Callable[[], Any]) -> str | None:
    try:
        output = call()
        (output[0] if isinstance(output, tuple) else output).cpu()  # `_scaled_mm` gave a pair before torch 2.5
    except RuntimeError as error:
        return str(error).partition("\n")[0] or type(error).__name__
    return None


def _int8(rows: int, device: str) -> Any:
    x, weight = (torch.ones(count, _WIDTH, dtype=torch.int8, device=device) for count in (rows, _WIDTH))
    return torch._int_mm(x, weight.t())


def _int4(device: str) -> Any:
    group, inner_tiles = 128, 8
    # The layout that `_convert_weight_to_int4pack` gives. What that takes has changed between versions.
    packed = torch.zeros(_WIDTH // 8, _WIDTH // (inner_tiles * 16), 32, inner_tiles // 2, dtype=torch.int32)
    x, scales = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((1, _WIDTH), (_WIDTH // group, _WIDTH, 2)))
    return torch._weight_int4pack_mm(x.to(device), packed.to(device), group, scales.to(device))


def _float8(device: str) -> Any:
    kind = torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn
    x, scale = torch.ones(_WIDTH, _WIDTH).to(kind).to(device), torch.ones((), device=device)
    return torch._scaled_mm(x, x.t(), scale_a=scale, scale_b=scale, out_dtype=torch.float16)
