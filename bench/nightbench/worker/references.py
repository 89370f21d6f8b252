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
    "If `run` reads that buffer too, give the reference a copy of its own"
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
    addresses = {_address(tensor) for tensor in _tensors(theirs)}
    shared = [tensor for tensor in _tensors(output) if _address(tensor) in addresses]
    owners = [weakref.ref(tensor if tensor._base is None else tensor._base) for tensor in _tensors(output)]
    del output, theirs
    if again and (lasting := [tensor for owner in owners if (tensor := owner()) is not None]):
        # The reference may have filled one of these, and returned a copy.
        versions = list(map(_version, lasting))
        if not shared:
            lazy.finished(own.given["reference"]())  # without `reset`, which may write to them too
        shared += [tensor for tensor, version in zip(lasting, versions) if _version(tensor) != version]
    if shared:
        _require_written_anew(own, shared, Standard("the reference", own, again() if again else expected, None))
    return standard, seconds


def _require_written_anew(own: Benchmark, shared: list[Tensor], standard: Standard) -> None:
    with torch.inference_mode():
        for tensor in shared:
            if tensor.is_floating_point() or tensor.is_complex():
                tensor.fill_(torch.nan)
            else:
                tensor.bitwise_not_()
    try:
        standard.require(own.call(keeps_all=True)[0])
    except Problem as problem:
        raise Problem(_SHARED.format(problem)) from None


def _tensors(output: object) -> list[Tensor]:
    found = (leaf for leaf in tree_flatten(output)[0] if type(leaf) is Tensor)
    return [tensor for tensor in found if tensor.layout == torch.strided and not tensor.is_nested and tensor.numel()]


def _address(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _version(tensor: Tensor) -> object:
    """Changes with each write."""
    return object() if tensor.is_inference() else tensor._version
