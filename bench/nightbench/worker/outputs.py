"""What a case's calls return: each that is looked at must be finite, and a few leave a fingerprint.

A fingerprint is a few hundred numbers from which the host can tell how far two outputs are apart. Each value is
multiplied by a fixed random weight, and added to one of four sums of its block. So the sums of two outputs differ by
about as much as their values do, wherever those stand. docs/results.md has the format.
"""

from __future__ import annotations

import array
import base64
import ctypes
import functools
import importlib
import json
import math
import os
import random
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from . import timing
from .leaves import Leaf, Unread, dtype_of, flat_slice, leaves_of
from .protocol import Problem

_IN_ORDER = ("first", "second", "third")  # the third is the first to show a gradient that was not cleared
COMPARED_CALLS = len(_IN_ORDER)
_MOVES = 0.05  # an output that moves so far from call to call has no use for a timed one
_LOOKING_SHARE, _LEAST_PAUSE_SECONDS = 0.02, 0.02
RTOL = {"float64": 1e-7, "float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
_RTOL_OF_FEWER_BITS = 0.15
_RTOL_OF_A_NUMBER = 2e-5  # in float32. A loss averages its rounding errors out, and with them most of a real error
BLOCKS, _SUMS = 64, 4
_MOST_PARTS, _KEPT_APART = 10, 4
_PIECE, _LANES, _OFFSETS = 1 << 18, 64, 4096  # a piece fits the processor's cache
_SMALLEST_NORM = 1e-15  # below it, squares vanish in float32
_LONGEST_NAME = 80


def options() -> dict[str, Any]:
    """The suite's `[metrics.output]`, and what a probe is to do."""
    return dict(json.loads(os.environ.get("NIGHTBENCH_OUTPUT") or "{}"))


def is_probed() -> bool:
    """Ask before the case is set up, as this keeps torch.compile out of a probe."""
    if found := "probe" in options():
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    return found


def probe(call: timing.Work) -> dict[str, Any]:
    return dict(importlib.import_module(".probing", __package__).run(call))


def _random_state() -> int:
    states: list[object] = [random.getstate()]
    with suppress(AttributeError):
        states.append(torch.get_rng_state().tolist())
    states += [getattr(torch, device).get_rng_state().tolist() for device in timing.accelerators()]
    if "numpy" in sys.modules:
        _, key, *rest = importlib.import_module("numpy.random").get_state()
        states.append([key.tolist(), *rest])
    return zlib.crc32(repr(states).encode())


class Outputs:
    """Make it just before the first call, and `add` the first three outputs. Any later ones may follow."""

    def __init__(self, may_hold_nan: bool = False) -> None:
        self.is_wanted = options().get("better") != "none"
        self.may_hold_nan = may_hold_nan or not (self.is_wanted and options().get("finite", True))
        self._calls: dict[str, list[Part]] = {}
        self._unread: list[str] = []
        self._state, self._draws = _random_state(), ""
        self._farthest = self._next_look = 0.0

    def add(self, output: object, is_proven: bool = False) -> None:
        """`is_proven` says that a reference has the same values, with any infinity among them."""
        if not self.is_wanted:
            return
        parts, unread = _fingerprint(output)
        if not (self.may_hold_nan or is_proven):
            self._require_finite(parts)
        if not self._calls:
            self._unread, self._draws = unread, "" if (state := _random_state()) == self._state else f"{state:08x}"
        if len(self._calls) < COMPARED_CALLS:
            self._calls[_IN_ORDER[len(self._calls)]] = parts
        elif (distance := _distance(self._calls["first"], parts)) >= self._farthest:
            self._calls["timed"], self._farthest = parts, distance

    def now_and_then(self, look: Callable[[], None]) -> None:
        """Between two samples. Looking takes a small share of the time, however large the output is."""
        if (start := time.perf_counter()) >= self._next_look or 0 < len(self._calls) < COMPARED_CALLS:
            look()
            self._next_look = start + max((time.perf_counter() - start) / _LOOKING_SHARE, _LEAST_PAUSE_SECONDS)

    def _require_finite(self, parts: list[Part]) -> None:
        """Some -infinity among the first call's values is a mask. A later call may hold what the first did."""
        first = {part.name: part for part in self._calls.get("first", ())}
        for part in parts:
            for name, count in part.odd.items():
                is_mask = not self._calls and name == "-infinity" and count < part.count
                before = first[part.name].odd[name] if part.name in first else 0
                if count and not is_mask and (not before or before < count == part.count):
                    call = "a later call" if self._calls else "the first call"
                    share = f"{count} of the {part.count} values of " if part.count > 1 else ""
                    raise Problem(
                        f"{name} in {share}the output{part.name} of {call}. "
                        "If that is meant, set `finite = false` in the suite's [metrics.output]"
                    )

    def as_json(self) -> dict[str, Any] | None:
        """A call that gave what the first did is left out."""
        if not self._calls:
            return None
        calls = {name: [part.as_json() for part in parts] for name, parts in self._calls.items()}
        calls = {name: parts for name, parts in calls.items() if name == "first" or parts != calls["first"]}
        if "timed" in calls and _distance(self._calls["first"], self._calls["second"]) > _MOVES:
            del calls["timed"]
        return {"calls": calls, "draws": self._draws, "unread": self._unread}


def _distance(first: list[Part], other: list[Part]) -> float:
    """Only to choose the timed call that strays most."""
    total = float(len(first) != len(other))
    for old, new in zip(first, other):
        size = sum(map(abs, old.numbers)) or 1.0
        total += sum(abs(a - b) for a, b in zip(old.numbers, new.numbers)) / size + 1e-9 * (old.crc != new.crc)
    return total


def rtol_of(dtype: str) -> float:
    return RTOL.get(dtype, _RTOL_OF_FEWER_BITS if "float" in dtype else 0.0)


class Part:
    """Of a fingerprint: one leaf, or all further leaves of one dtype."""

    def __init__(self, leaves: Sequence[Leaf], blocks: int) -> None:
        self._leaves, self._dtype, self.crc, self._chance = leaves, _dtype(leaves[0]), 0, random.Random(0)
        self.count = sum(leaf.value.numel() if isinstance(leaf.value, Tensor) else 1 for leaf in leaves)
        self.odd = {"NaN": 0, "infinity": 0, "-infinity": 0}  # how many of the values are that
        blocks = 0 if self._dtype == "text" else min(blocks, max(len(leaves), -(-self.count // _SUMS)))
        self._blocks = [[0.0] * (1 + _SUMS) for _ in range(blocks)]  # each has its norm, and then its sums
        for index, leaf in enumerate(leaves):
            first = index * blocks // len(leaves)
            own = self._blocks[first : max(first + 1, (index + 1) * blocks // len(leaves))]
            if isinstance(leaf.value, Tensor):
                self._add_tensor(leaf.value, own)
            else:
                self._add_value(leaf.value, own, index)

    @property
    def name(self) -> str:
        more = f" and {len(self._leaves) - 1} more" if self._leaves[1:] else ""
        return self._leaves[0].path[:_LONGEST_NAME] + more

    @property
    def numbers(self) -> list[float]:
        return [number for block in self._blocks for number in block]

    def _add_value(self, value: Any, blocks: list[list[float]], index: int) -> None:
        if isinstance(value, float) and not math.isfinite(value):
            self.odd["NaN" if math.isnan(value) else "infinity" if value > 0 else "-infinity"] += 1
        elif blocks and abs(value) < 1e300:
            blocks[0][0] = math.hypot(blocks[0][0], value)
            blocks[0][1 + index % _SUMS] += value * (self._chance.uniform(0.5, 1.5) if index else 1)
            if isinstance(value, float):
                return
        self.crc = zlib.crc32(ascii((index, int(value) if isinstance(value, bool) else value)).encode(), self.crc)

    def _add_tensor(self, tensor: Tensor, blocks: list[list[float]]) -> None:
        length = -(-tensor.numel() // (len(blocks) * _SUMS)) * _SUMS if blocks else 0
        for number, block in enumerate(blocks):
            end = min((number + 1) * length, tensor.numel())
            for start in range(number * length, end, _PIECE):
                norm, *sums = self._sums(flat_slice(tensor, start, min(start + _PIECE, end)).to("cpu"), start)
                block[:] = math.hypot(block[0], norm), *map(float.__add__, block[1:], sums)

    def _sums(self, piece: Tensor, start: int) -> list[float]:
        # Where each sum gets one value, it needs no weight, and the difference is then exact.
        is_small = len(self._leaves) == 1 and self.count <= _SUMS * len(self._blocks)
        offset = None if is_small else int(self._chance.random() * _OFFSETS)
        if not piece.is_floating_point():
            self._note_bytes(piece)
        found = _weighted(piece.to(torch.float64 if piece.dtype == torch.float64 else torch.float32), offset)
        if all(map(math.isfinite, found)) and found[0] > _SMALLEST_NORM:
            return found
        wide = piece.double()
        if not wide.isfinite().all():
            kinds = wide.isnan(), wide.isposinf(), wide.isneginf()
            for name, places in zip(self.odd, kinds):
                self.odd[name] += int(places.sum())
                self._note_bytes(places.nonzero() + start)
        # Masks are also written as the lowest number of a dtype. They would drown all other values.
        lowest = torch.finfo(piece.dtype).min if piece.is_floating_point() else 0
        wide = wide.nan_to_num(0, 0, 0).masked_fill(wide == lowest, 0)
        largest = float(wide.abs().max()) or 1.0
        return [min(max(number * largest, -1e300), 1e300) for number in _weighted(wide / largest, offset)]

    def _note_bytes(self, tensor: Tensor) -> None:
        dense = tensor.contiguous()
        self.crc = zlib.crc32(ctypes.string_at(dense.data_ptr(), dense.numel() * dense.element_size()), self.crc)

    def as_json(self) -> dict[str, Any]:
        kinds = [(leaf.path, _kind(leaf)) for leaf in self._leaves]
        kind = f"{self._dtype} values of layout {zlib.crc32(ascii(kinds).encode()):08x}" if kinds[1:] else kinds[0][1]
        rtol = _RTOL_OF_A_NUMBER if (self._dtype, self.count) == ("float32", 1) else rtol_of(self._dtype)
        scale = max((block[0] for block in self._blocks), default=0) or 1.0
        packed = array.array("d" if self._dtype == "float64" else "f", (number / scale for number in self.numbers))
        found = {"name": self.name, "kind": kind, "count": self.count, "rtol": rtol, "exact": f"{self.crc:08x}"}
        return found | {"scale": scale, "sums": packed.typecode + base64.b64encode(packed).decode()}


def _dtype(leaf: Leaf) -> str:
    return leaf.dtype or (dtype_of(leaf.value) if isinstance(leaf.value, Tensor) else "text")


def _kind(leaf: Leaf) -> str:
    if isinstance(leaf.value, Tensor):
        return f"{_dtype(leaf)}{list(leaf.value.shape)}"
    return "a text" if isinstance(leaf.value, str) else "a number"


@functools.cache
def _weights(count: int) -> Tensor:
    """The same in every process and with every torch. None is near zero, and their mean square is 1."""
    drawn = torch.frombuffer(bytearray(random.Random(1).randbytes(count)), dtype=torch.int8).float() + 0.5
    return timing.as_ours((drawn / 128 + drawn.sign() / 2) / math.sqrt(13 / 12))


def _weighted(values: Tensor, offset: int | None) -> list[float]:
    """The norm and the sums. A product of matrices would obey the precision that the user has set for those."""
    products = values
    if offset is not None:
        products = values * _weights(1 << (len(values) + _OFFSETS).bit_length())[offset : offset + len(values)]
    if rest := -len(values) % _LANES:
        products = torch.nn.functional.pad(products, (0, rest))
    lanes = products.view(-1, _LANES).sum(0).tolist()
    norm = math.sqrt(float(values.square().sum()))
    return [norm, *(sum(lanes[lane::_SUMS]) for lane in range(_SUMS))]


def _fingerprint(output: object) -> tuple[list[Part], list[str]]:
    """Also says which values could not be read."""
    leaves, unread = [], []
    for leaf in leaves_of(output):
        if isinstance(leaf.value, Unread):
            unread.append(f"output{leaf.path[:_LONGEST_NAME]} ({leaf.value})")
        else:
            leaves.append(leaf)
    apart = len(leaves) if len(leaves) <= _MOST_PARTS else _KEPT_APART
    by_dtype: dict[str, list[Leaf]] = {}
    for leaf in leaves[apart:]:
        by_dtype.setdefault(_dtype(leaf), []).append(leaf)
    groups = [*([leaf] for leaf in leaves[:apart]), *by_dtype.values()]
    large = sum(len(group) > 1 or isinstance(group[0].value, Tensor) for group in groups)
    return [Part(group, BLOCKS // (large or 1)) for group in groups], unread[:_KEPT_APART]
