"""Checks outputs, since a fast wrong kernel is no result: against eager's, float64's, or the user's reference."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from .fingerprints import RTOL
from .leaves import dtype_of, flat_slice
from .outputs import options
from .protocol import Problem
from .timing import as_ours

LEAST_AGREEMENT_DB = 10.0  # rounding in 16 bits leaves about 30 dB or more, and a wrong kernel about none
_IDENTICAL_DB = 200.0
_NOISY_ERROR = 10 ** (-LEAST_AGREEMENT_DB / 20)
_MOST_TIMES_EAGERS_ERROR = 3
_CHUNK = 1 << 22


def relative_error(reference: Tensor, actual: Tensor) -> float:
    """The norm of the difference over the norm of the reference. In chunks, as outputs can fill the device."""
    if reference.shape != actual.shape:
        raise Problem(f"the output has the shape {list(actual.shape)} instead of {list(reference.shape)}")
    noise = signal = 0.0
    for expected, found in zip(reference.detach().flatten().split(_CHUNK), actual.detach().flatten().split(_CHUNK)):
        expected = expected.to(found.device).double()
        noise += float((expected - found.double()).square().sum())
        signal += float(expected.square().sum())
    if noise == 0:
        return 0.0
    return (noise / signal) ** 0.5 if signal else math.inf


def agreement_db(eager: Tensor, compiled: Tensor, least: float = LEAST_AGREEMENT_DB) -> float:
    """Signal to noise, which must reach `least`. For two eager outputs this still catches NaN."""
    if not compiled.isfinite().all():
        raise Problem("the output holds NaN or infinity")
    error = relative_error(eager, compiled)
    agreement = _IDENTICAL_DB if error == 0 else float(-20 * torch.tensor(error).log10())
    if not agreement >= least:
        raise Problem(f"the compiled output differs from eager's: {agreement:.1f} dB of signal to noise")
    return agreement


def check_outputs(
    eager: dict[str, Tensor], compiled: dict[str, Tensor], in_float64: Callable[[], dict[str, Tensor]], least_db: float
) -> tuple[float, dict[str, Any]]:
    """Returns the lowest agreement of the compiled outputs with eager's, and the case's details.

    Rounding alone can keep deep gradients below `least_db`. They then pass if they are about as near to float64's.
    """
    agreements = {name: agreement_db(eager[name], compiled[name], -math.inf) for name in eager}
    lowest, doubtful = min(agreements.values()), [name for name in eager if agreements[name] < least_db]
    try:
        exact = in_float64() if doubtful or "gradients" in eager else {}
    except torch.cuda.OutOfMemoryError:
        if doubtful:
            raise
        exact = {}
    sides = {"eager": eager, "compiled": compiled}
    errors = {name: {side: relative_error(exact[name], sides[side][name]) for side in sides} for name in exact}
    details: dict[str, Any] = {"errors_against_float64": errors} if errors else {}
    for name in doubtful:
        own, found = errors[name]["eager"], errors[name]["compiled"]
        if not found <= _MOST_TIMES_EAGERS_ERROR * own:
            raise Problem(
                f"the compiled output differs from eager's: the {name} agree to {agreements[name]:.1f} dB, and their "
                f"error against float64 is {found:.2g}, where eager's is {own:.2g}"
            )
        if own > _NOISY_ERROR:
            details["unchecked"] = f"the compiled {name} cannot be checked, as eager's own are {own:.0%} off float64's"
    return lowest, details


def copied(output: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), output)


def copied_leaves(output: Any) -> list[Any]:
    """The values in a nested output. They are copied, since a later call may write into the same tensors."""
    return [as_ours(x.detach().to("cpu", copy=True)) if isinstance(x, Tensor) else x for x in tree_flatten(output)[0]]


def check_leaves(leaves: list[Any], expected: list[Any], rtol: float | None, other: str, share: float = 1) -> None:
    """Compares what the user's `run` returned with what `other`, its reference or its baseline, did.

    `share` narrows the tolerance.
    """
    if len(leaves) != len(expected):
        raise Problem(f"`run` returned {len(leaves)} values, and {other} {len(expected)}")
    may_hold_nan = options().get("finite") is False
    for actual, wanted in zip(leaves, expected):
        if any(leaf is None or isinstance(leaf, (str, bytes)) for leaf in (actual, wanted)):
            if actual is None or wanted is None or actual != wanted:
                raise Problem(f"`run` returned {actual!r:.80}, and {other} {wanted!r:.80}")
            continue
        actual, wanted = torch.as_tensor(actual).detach(), torch.as_tensor(wanted)
        usual = max(RTOL.get(dtype_of(tensor), 1e-3 if tensor.is_complex() else 0.0) for tensor in (actual, wanted))
        tolerance = share * (usual if rtol is None else rtol)
        # Sums that cancel to nearly zero are judged on the scale of the whole output.
        total = sum(float(piece.abs().double().nan_to_num(0, 0, 0).sum()) for piece in _pieces(wanted) if tolerance)
        limits: Any = {"rtol": tolerance, "atol": tolerance * total / (wanted.numel() or 1)}
        both = zip(_pieces(actual), _pieces(wanted)) if actual.shape == wanted.shape else [(actual, wanted)]
        for number, (found, right) in enumerate(both):
            try:
                torch.testing.assert_close(
                    found.cpu(), right.cpu(), check_dtype=False, equal_nan=may_hold_nan, **limits
                )
            except AssertionError as error:
                place = f", counting from its value {number * _CHUNK}" if found is not actual else ""
                raise Problem(f"the output differs from {other}{place}: {' '.join(str(error).split())}") from None


def _pieces(tensor: Tensor) -> Iterable[Tensor]:
    """So that a large output is never copied whole."""
    if tensor.numel() <= _CHUNK or tensor.layout != torch.strided:
        return [tensor]
    return (flat_slice(tensor, start, start + _CHUNK) for start in range(0, tensor.numel(), _CHUNK))
