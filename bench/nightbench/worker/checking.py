"""Checks outputs, since a fast wrong kernel is no result: against eager's, float64's, or the user's reference."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from . import lazy
from .benchmark import Benchmark
from .leaves import dtype_of, flat_slice
from .outputs import RTOL, options
from .protocol import Problem
from .timing import as_ours

LEAST_AGREEMENT_DB = 10.0  # rounding in 16 bits leaves about 30 dB or more, and a wrong kernel about none
_IDENTICAL_DB = 200.0
_NOISY_ERROR = 10 ** (-LEAST_AGREEMENT_DB / 20)
_MOST_TIMES_EAGERS_ERROR = 3
_CHUNK = 1 << 22
_STILL = 0.01  # of the tolerance. What moves by more from call to call has a state, or draws random numbers
_SHARED_BUFFER = (
    "`run` returns a buffer that the reference shares, which proves nothing. So it was overwritten, and then {}. "
    "If `run` reads that buffer too, let the reference work on a clone"
)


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


def copied_leaves(output: Any) -> list[Any]:
    """The values in a nested output. They are copied, since a later call may write into the same tensors."""
    return [as_ours(x.detach().to("cpu", copy=True)) if isinstance(x, Tensor) else x for x in tree_flatten(output)[0]]


def _check_leaves(leaves: list[Any], expected: list[Any], rtol: float | None, other: str, share: float = 1) -> None:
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
        limits.update(check_dtype=False, equal_nan=may_hold_nan)
        both = zip(_pieces(actual), _pieces(wanted)) if actual.shape == wanted.shape else [(actual, wanted)]
        for number, (found, right) in enumerate(both):
            try:
                torch.testing.assert_close(found.cpu(), right.cpu(), **limits)
            except AssertionError as error:
                place = f", counting from its value {number * _CHUNK}" if found is not actual else ""
                raise Problem(f"the output differs from {other}{place}: {' '.join(str(error).split())}") from None


def _pieces(tensor: Tensor) -> Iterable[Tensor]:
    """So that a large output is never copied whole."""
    if tensor.numel() <= _CHUNK or tensor.layout != torch.strided:
        return [tensor]
    return (flat_slice(tensor, start, start + _CHUNK) for start in range(0, tensor.numel(), _CHUNK))


class Standard:
    """What a function's calls must return, by its `reference` or its `baseline`.

    `again` asks for it anew, and is None where it is a fixed value.
    """

    def __init__(self, name: str, own: Benchmark, expected: list[Any], again: Callable[[], list[Any]] | None) -> None:
        self._expected, self._again = expected, again
        self._check = functools.partial(_check_leaves, rtol=own.given.get("rtol"), other=name)
        self._own, self._mismatch = own, ""

    def require(self, output: object) -> None:
        self._check(tree_flatten(output)[0], self._expected)

    def note(self, output: object) -> None:
        """Of a timed call. Whether it is wrong shows only afterwards, as asking again would disturb the timing."""
        try:
            if not self._mismatch:
                self.require(output)
        except Problem as problem:
            self._mismatch = str(problem)

    def conclude(self, is_in_step: bool, on_all_ranks: bool) -> None:
        """A standard that moves itself says nothing of earlier calls. One that `is_in_step` does of the next."""
        if not (self._mismatch or on_all_ranks):
            return
        has_moved = False
        for _ in range(2 if self._again else 0):  # twice, as inputs may take turns
            assert self._again
            expected = self._again()
            if is_in_step:
                self._require_of_a_later_call(expected)
            try:
                self._check(expected, self._expected, share=_STILL)
            except Problem:
                has_moved = True
        if self._mismatch and not has_moved:
            raise Problem(f"the first call was right, but in a timed one {self._mismatch}")

    def _require_of_a_later_call(self, expected: list[Any]) -> None:
        try:
            self._check(tree_flatten(self._own.call(keeps_all=True)[0])[0], expected)
        except Problem as problem:
            raise Problem(f"the first call was right, but in a later one {problem}") from None


def first_call_against_reference(own: Benchmark, look: Callable[[object], None]) -> tuple[Standard, float]:
    """Also returns the call's seconds. `look` gets the output as soon as it is proven."""
    theirs = own.expected()  # alive during the call, or `torch.empty` might get its memory, with the right values in it
    again = (lambda: copied_leaves(own.expected())) if callable(own.reference) else None
    standard = Standard("the reference", own, expected := copied_leaves(theirs), again)
    output, seconds = own.call(keeps_all=True)
    standard.require(output)
    look(output)
    addresses = {_address(buffer) for buffer in _buffers(theirs)}
    aliased = [buffer for buffer in _buffers(output) if _address(buffer) in addresses]
    # Where writes are not counted, or the reference was computed earlier, being the same buffer must tell.
    shared = [buffer for buffer in aliased if _writes(buffer) is None or (not again and _writes(buffer))]
    counted = (buffer for buffer in _buffers(output) if _writes(buffer) is not None)
    owners = [weakref.ref(tensor if tensor._base is None else tensor._base) for tensor in counted]
    del output, theirs, aliased
    if again and (lasting := [tensor for owner in owners if (tensor := owner()) is not None]):
        before = list(map(_writes, lasting))
        lazy.finished(own.given["reference"]())  # without `reset`, which may write to them too
        shared += [tensor for tensor, count in zip(lasting, before) if _writes(tensor) != count]
    if shared:
        _require_written_anew(own, shared, Standard("the reference", own, again() if again else expected, None))
    return standard, seconds


def _require_written_anew(own: Benchmark, shared: list[Any], standard: Standard) -> None:
    with torch.inference_mode():
        for tensor in map(torch.as_tensor, shared):
            if tensor.is_floating_point() or tensor.is_complex():
                tensor.fill_(torch.nan)
            else:
                tensor.bitwise_not_()
    try:
        standard.require(own.call(keeps_all=True)[0])
    except Problem as problem:
        raise Problem(_SHARED_BUFFER.format(problem)) from None


def _buffers(output: object) -> list[Any]:
    """Its plain tensors, and the NumPy arrays that can be written."""

    def is_buffer(leaf: Any) -> bool:
        if type(leaf) is Tensor:
            return leaf.layout == torch.strided and not leaf.is_nested and leaf.numel() > 0
        return type(leaf).__name__ == "ndarray" and leaf.flags.writeable and leaf.size > 0

    return list(filter(is_buffer, tree_flatten(output)[0]))


def _address(buffer: Any) -> int:
    return int(torch.as_tensor(buffer).untyped_storage().data_ptr())


def _writes(buffer: Any) -> int | None:
    """How often torch has written to it in place, where that is counted."""
    return None if not isinstance(buffer, Tensor) or buffer.is_inference() else buffer._version
