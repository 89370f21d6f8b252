"""Takes whatever a call returned apart into its leaves: tensors, numbers, and other plain values."""

from __future__ import annotations

import dataclasses
import enum
import numbers
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DEEPEST, _MOST_LEAVES = 24, 200_000
_LONG_LIST = 8  # of numbers, which then counts as one tensor
_PLAIN = (str, bytes, bytearray, enum.Enum, range)
_NO_RESULTS = (type, types.ModuleType, types.FunctionType, types.MethodType)


class Leaf(NamedTuple):
    path: str  # as in `.logits` or `[0][2]`; empty for the whole
    value: Any  # a dense tensor, a number, a text, or `Unread`
    dtype: str = ""  # of a number: what it was computed in


class Unread(str):
    """What stands in the place of a value that cannot be compared."""


def leaves_of(output: object) -> Iterator[Leaf]:
    """The entries of a dict come in the order of their keys. `None` is no leaf."""
    for count, leaf in enumerate(_leaves(output, "", (), set())):
        if count == _MOST_LEAVES:
            yield Leaf(leaf.path, Unread(f"all after {_MOST_LEAVES} values"))
            return
        yield leaf


def _leaves(value: Any, path: str, parents: tuple[int, ...], objects: set[int]) -> Iterator[Leaf]:
    if value is None or id(value) in parents or id(value) in objects:
        return
    if len(parents) > _DEEPEST:
        yield Leaf(path, Unread(f"nested over {_DEEPEST} deep"))
    elif isinstance(value, Tensor) or _is_of_numpy(value):
        try:
            yield from _of_array(value, path)
        except (RuntimeError, TypeError, ValueError, NotImplementedError):
            yield Leaf(path, Unread(type(value).__name__))
    elif isinstance(value, _PLAIN):
        yield Leaf(path, repr(value))
    elif isinstance(value, numbers.Integral):
        yield Leaf(path, int(value), "int64")
    elif isinstance(value, numbers.Real):  # most often from `.item()`, and so no more exact than that tensor
        yield Leaf(path, float(value), "float32")
    elif isinstance(value, (list, tuple, deque)) and (whole := _as_a_whole(value, path)):
        yield from whole
    elif (inner := _children(value)) is None:
        is_default = " at 0x" in repr(value)
        yield Leaf(path, Unread(type(value).__name__) if is_default else repr(value))
    else:
        if not isinstance(value, (Mapping, list, tuple)) and hasattr(value, "__dict__"):
            objects.add(id(value))  # objects may point at each other in every direction
        for name, child in inner:
            yield from _leaves(child, path + name, (*parents, id(value)), objects)


def _children(value: Any) -> list[tuple[str, object]] | None:
    if isinstance(value, (list, tuple, deque)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, (set, frozenset)):
        return _children(sorted(value, key=repr))
    if isinstance(value, complex):
        return [(".real", value.real), (".imag", value.imag)]
    if isinstance(value, _NO_RESULTS):
        return None
    if isinstance(value, Mapping):
        named = dict(value)
    elif callable(getattr(type(value), "state_dict", None)):
        named = dict(value.state_dict())
    elif dataclasses.is_dataclass(value):
        named = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
        every = {name: getattr(value, name, None) for name in names}
        named = {name: item for name, item in every.items() if not name.startswith("_") or isinstance(item, Tensor)}
        if not named:
            return None
    return sorted(((f".{key}", item) for key, item in named.items()), key=lambda pair: pair[0])


def _as_a_whole(values: Any, path: str) -> list[Leaf]:
    """A long list of numbers or of texts. Its integers stay apart from its floats, as they must be equal."""
    kinds, found = set(map(type, values)) if len(values) > _LONG_LIST else set(), []
    if kinds == {str} or not kinds <= {int, bool, float}:
        return [Leaf(path, repr(list(values)))] if kinds == {str} else []
    if float in kinds:
        floats = [value if type(value) is float else 0 for value in values] if len(kinds) > 1 else list(values)
        found.append(Leaf(path, torch.tensor(floats, dtype=torch.float64, device="cpu"), "float32"))
    if kinds - {float}:
        integers = [0 if type(value) is float else value for value in values]
        if max(map(abs, integers)) >= 1 << 63:
            return []
        name = f"{path}'s integers" if found else path
        found.append(Leaf(name, torch.tensor(integers, dtype=torch.int64, device="cpu")))
    return found


def _is_of_numpy(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy) and isinstance(value, (numpy.ndarray, numpy.number, numpy.bool_))  # type: ignore[union-attr]


def _of_array(value: Any, path: str) -> Iterator[Leaf]:
    if not isinstance(value, Tensor):
        if value.dtype.kind in "SU":
            yield Leaf(path, repr(value.tolist()))
            return
        value = value.filled(0) if hasattr(value, "filled") else value
        is_reversed = not value.ndim or min(value.strides) < 0  # torch has no negative strides
        value = torch.from_numpy(sys.modules["numpy"].array(value) if is_reversed else value)
    tensor = (value.to_local() if hasattr(value, "to_local") else value).detach()
    if tensor.is_nested:
        for index, row in enumerate(tensor.unbind()):
            yield from _of_array(row, f"{path}[{index}]")
    elif tensor.is_mkldnn:
        yield from _of_array(tensor.to_dense(), path)
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce()
        yield from (*_of_array(tensor.indices(), f"{path}.indices"), *_of_array(tensor.values(), f"{path}.values"))
    elif tensor.is_quantized or (hasattr(tensor, "__tensor_flatten__") and "dequantize" in vars(type(tensor))):
        yield Leaf(path, tensor.dequantize())
    elif tensor.is_meta:
        yield Leaf(path, Unread("a tensor without data"))
    elif tensor.is_complex():
        yield Leaf(path, torch.view_as_real(tensor.resolve_conj()))
    elif tensor.numel() == 1:
        yield Leaf(path, tensor.item(), dtype_of(tensor))
    else:
        yield Leaf(path, tensor)


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def flat_slice(tensor: Tensor, start: int, stop: int) -> Tensor:
    """As `tensor.flatten()[start:stop]`, which would copy all of a tensor that is not contiguous."""
    if tensor.is_contiguous() or tensor.dim() < 2:
        return tensor.reshape(-1)[start:stop]
    row, stop = tensor[0].numel(), min(stop, tensor.numel())
    first, end = start // row, -(-stop // row)
    if row <= stop - start:
        return tensor[first:end].reshape(-1)[start - first * row : stop - first * row]
    return torch.cat([flat_slice(tensor[i], max(0, start - i * row), stop - i * row) for i in range(first, end)])
