"""Tells a first call that used its input up from one that only started a library or a compiler.

Both are far longer than the later calls. But only the former is long again when the case is set up afresh.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType

from .benchmark import Benchmark

_LONG, _LONG_ENOUGH_FOR_ANY_COST = 10, 100  # times a later call
_SHORTEST_SECONDS = 0.002
_CHEAP_SET_UP_SECONDS = 0.1
_TRIALS = 2  # a pause of the machine does not meet both
# These compile each new function at its first call, or make a new module's weights then.
_OF_TORCH = ("torch._dynamo", "torch.jit", "torch.fx", "torch.cuda.graphs", "torch.nn.modules.lazy")
_COMPILERS = (*_OF_TORCH, "triton", "numba", "jax", "cupy", "tilelang", "cutlass", "helion", "warp")


def is_suspect(first_seconds: float, later_seconds: float, set_up_seconds: float) -> bool:
    factor = _LONG if set_up_seconds < _CHEAP_SET_UP_SECONDS else _LONG_ENOUGH_FOR_ANY_COST
    return first_seconds >= max(factor * later_seconds, _SHORTEST_SECONDS)


def left_nothing_to_do(first_seconds: float, later_seconds: float) -> bool:
    """As after a cache of the project's, which outlasts a set-up. No operation on a tensor is so quick."""
    return first_seconds >= 0.01 and later_seconds < 1e-6


class Trial:
    """Watches which modules a call enters. That slows it, so it is compared with a later call under the same watch."""

    def __init__(self, used: Benchmark, first_seconds: float) -> None:
        self._compiles = False
        self._least = max(_LONG * self._seconds(used), _SHORTEST_SECONDS, first_seconds / _LONG)

    def is_long_again(self, set_up: Callable[[ExitStack], Benchmark]) -> bool:
        with suppress(Exception):  # a set-up that cannot be made twice shows nothing
            return all(self._is_long(set_up) for _ in range(_TRIALS))
        return False

    def _is_long(self, set_up: Callable[[ExitStack], Benchmark]) -> bool:
        with ExitStack() as stack:
            return not self._compiles and self._seconds(set_up(stack)) >= self._least and not self._compiles

    def _seconds(self, benchmark: Benchmark) -> float:
        modules = set()

        def note(frame: FrameType, event: str, argument: object) -> None:
            modules.add(frame.f_globals.get("__name__"))

        sys.setprofile(note)
        try:
            seconds = benchmark.call(keeps_all=False)[1]
        finally:
            sys.setprofile(None)
        self._compiles |= any(str(module).startswith(_COMPILERS) for module in modules)
        return seconds
