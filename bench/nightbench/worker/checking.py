"""A fast wrong kernel is no result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from .protocol import Problem

# Rounding in 16 bits leaves about 30 dB or more. A wrong kernel leaves about none.
LEAST_AGREEMENT_DB = 10.0
_IDENTICAL_DB = 200.0
_CHUNK = 1 << 24


def relative_error(reference: torch.Tensor, actual: torch.Tensor) -> float:
    """The norm of the difference over the norm of the reference. In chunks, as outputs can fill the device."""
    if reference.shape != actual.shape:
        raise Problem(f"the output has the shape {list(actual.shape)} instead of {list(reference.shape)}")
    noise = signal = 0.0
    for expected, found in zip(reference.detach().flatten().split(_CHUNK), actual.detach().flatten().split(_CHUNK)):
        expected = expected.to(found.device).double()
        noise += float((expected - found.double()).square().sum())
        signal += float(expected.square().sum())
    return 0.0 if noise == 0 else (noise / signal if signal else float("inf")) ** 0.5


def agreement_db(eager: torch.Tensor, compiled: torch.Tensor, least: float = LEAST_AGREEMENT_DB) -> float:
    """Signal to noise, which must reach `least`. For two eager outputs this still catches NaN."""
    if not compiled.isfinite().all():
        raise Problem("the output holds NaN or infinity")
    error = relative_error(eager, compiled)
    agreement = _IDENTICAL_DB if error == 0 else float(-20 * torch.tensor(error).log10())
    if not agreement >= least:
        raise Problem(f"the compiled output differs from eager's: {agreement:.1f} dB of signal to noise")
    return agreement


Outputs = dict[str, Tensor]
_MOST_TIMES_EAGERS_ERROR = 3
_NOISY_ERROR = 10 ** (-LEAST_AGREEMENT_DB / 20)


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
    agreements = {name: agreement_db(eager[name], compiled[name], -float("inf")) for name in eager}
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
    errors = {name: {side: relative_error(exact[name], sides[side][name]) for side in sides} for name in eager}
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


_RTOL = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def copied_leaves(output: Any) -> list[Any]:
    """Its leaves. Copied, since a later call may write into the same tensors."""
    leaves = tree_flatten(output)[0]
    return [leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def check_leaves(leaves: list[Any], expected: list[Any], rtol: float | None, other: str) -> None:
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
