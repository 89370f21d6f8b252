"""Judges a compiled model's outputs where rounding alone can set them far from eager's, as in deep gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import checking
from .protocol import Problem

Outputs = dict[str, Tensor]
_MOST_TIMES_EAGERS_ERROR = 3
_NOISY_ERROR = 10 ** (-checking.LEAST_AGREEMENT_DB / 20)


@contextmanager
def convolutions_in_tf32(allowed: bool) -> Iterator[None]:
    """cuDNN rounds float32 to TF32 unless it is told not to."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = before and allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def judge(
    eager: Outputs, compiled: Outputs, in_float64: Callable[[], Outputs], least_db: float
) -> tuple[float, dict[str, Any]]:
    """Each output must agree with eager's to `least_db`, or be about as near to float64's as eager's is.

    Returns the lowest agreement with eager, and the case's details.
    """
    agreements = {name: checking.agreement_db(eager[name], compiled[name], -float("inf")) for name in eager}
    doubtful = [name for name, agreement in agreements.items() if agreement < least_db]
    if not doubtful and "gradients" not in eager:
        return min(agreements.values()), {}
    try:
        exact = in_float64()
    except torch.cuda.OutOfMemoryError:
        if doubtful:
            raise
        return min(agreements.values()), {}
    sides = {"eager": eager, "compiled": compiled}
    errors = {name: {side: checking.relative_error(exact[name], sides[side][name]) for side in sides} for name in eager}
    details: dict[str, Any] = {"errors_against_float64": errors}
    for name in doubtful:
        own, found = errors[name]["eager"], errors[name]["compiled"]
        if not found <= _MOST_TIMES_EAGERS_ERROR * own:
            raise Problem(
                f"the compiled output differs from eager's: the {name} agree to {agreements[name]:.1f} dB, and their "
                f"error against float64 is {found:.2g}, where eager's is {own:.2g}"
            )
        if own > _NOISY_ERROR:
            details["unchecked"] = f"the compiled {name} cannot be checked, as eager's own are {own:.0%} off float64's"
    return min(agreements.values()), details
