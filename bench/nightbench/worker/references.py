"""Holds a function's calls to its `reference` or its `baseline`: the first call, and those that are timed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from . import lazy
from .benchmark import Benchmark
from .checking import check_leaves, copied_leaves
from .protocol import Problem

_STILL = 0.01  # of the tolerance. What moves by more from call to call has a state, or draws random numbers
_SHARED = (
    "`run` returns a buffer that the reference shares, which proves nothing. So it was overwritten, and then {}. "
    "If `run` reads that buffer too, let the reference work on a clone"
)


class Standard:
    """What the calls must return. `again` asks for it anew, and is None where it is a fixed value."""

    def __init__(self, name: str, own: Benchmark, expected: list[Any], again: Callable[[], list[Any]] | None) -> None:
        self._expected, self._again = expected, again
        self._check = functools.partial(check_leaves, rtol=own.given.get("rtol"), other=name)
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
        raise Problem(_SHARED.format(problem)) from None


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
