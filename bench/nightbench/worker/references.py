"""Checks what the user's function returns against its reference, or against its baseline's output."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from .protocol import Problem

_RTOL = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def copied(output: Any) -> list[Any]:
    """Its leaves. Copied, since a later call may write into the same tensors."""
    leaves = tree_flatten(output)[0]
    return [leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def check(leaves: list[Any], expected: list[Any], rtol: float | None, other: str) -> None:
    if len(leaves) != len(expected):
        raise Problem(f"`run` returned {len(leaves)} values, and {other} {len(expected)}")
    for actual, wanted in zip(leaves, expected):
        if any(leaf is None or isinstance(leaf, (str, bytes)) for leaf in (actual, wanted)):
            if actual is None or wanted is None or actual != wanted:
                raise Problem(f"`run` returned {actual!r:.80}, and {other} {wanted!r:.80}")
            continue
        actual, wanted = torch.as_tensor(actual).detach().cpu(), torch.as_tensor(wanted).cpu()
        tolerance = max(_RTOL.get(t.dtype, 1e-3 * t.is_complex()) for t in (actual, wanted)) if rtol is None else rtol
        # Sums that cancel to nearly zero are judged on the scale of the whole output.
        scale = float(wanted.abs().double().nan_to_num(0, 0, 0).mean()) if tolerance and wanted.numel() else 0.0
        try:
            torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance * scale, check_dtype=False)
        except AssertionError as error:
            raise Problem(f"the output differs from {other}: {' '.join(str(error).split())}") from None
