"""A probe: a process that makes a case's first three calls eagerly, and times nothing. A changed output calls for it.

It either notes each operator's result, to find the first that differs between the sides. Or it disturbs the calls as
another kernel or another seed would, to show how far that alone moves the output.
It is a process of its own, as watching operators changes how torch dispatches and compiles.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from . import timing
from .leaves import Leaf, Unread, dtype_of, leaves_of
from .outputs import COMPARED_CALLS, Outputs, Part, options, rtol_of
from .places import is_of_the_work, place_of

_MOST_STEPS, _BLOCKS = 20_000, 2
_ULPS_OF_A_SUM = 8  # where it is added up in its own dtype, as float32 is and bfloat16 is not
_LARGEST_DISTURBED = 1 << 24  # values, as a disturbed input is a copy
# The operators that add many values up, in an order that is each kernel's own choice.
_ADDS_UP = re.compile(
    r"mm|matmul|linear|conv|dot|mv$|sum|mean|var|std|norm|softmax|attention|loss|pool|fft|transformer"
)


def run(call: timing.Work) -> dict[str, Any]:
    probe = options()["probe"]
    if probe.get("seed"):
        timing.seed_everything(probe["seed"])
    mode = _Trail() if probe.get("trail") else _Rounding(probe.get("rounding", 0))
    outputs = Outputs(may_hold_nan=True)
    for _ in range(COMPARED_CALLS):
        with mode:
            output = call()
        outputs.add(output)
        if isinstance(mode, _Trail):
            mode.note_output(output)
        del output
    details = {"steps": mode.steps, "results": mode.results} if isinstance(mode, _Trail) else {}
    return {"output": outputs.as_json(), "details": details}


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler


class _Rounding(_Mode):
    """A sound kernel gives the exact result for inputs that are off in their last bits. So this changes those."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._chance = torch.Generator().manual_seed(seed) if seed else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._chance and _ADDS_UP.search(func._schema.name) and not func._schema.is_mutable:
            args = tree_map(self._disturbed, args)
        return func(*args, **(kwargs or {}))

    def _disturbed(self, value: Any) -> Any:
        is_dense = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested
        if not (is_dense and value.is_floating_point() and value.element_size() > 1):
            return value
        if value.numel() > _LARGEST_DISTURBED:
            return value
        steps = torch.randint(-1, 2, value.shape, generator=self._chance, dtype=torch.int8, device="cpu")
        size = torch.finfo(value.dtype).eps * (_ULPS_OF_A_SUM if value.element_size() > 2 else 1)
        changed = value + value * (steps.to(value) * size)
        return torch.empty_like(value).copy_(changed.where(changed.isfinite(), value))


class _Trail(_Mode):
    """A step is one result of an operator, or a tensor of the set-up where it is first read."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[dict[str, Any]] = []
        self.results: list[int] = []  # the steps whose values leave the call
        self._writers: dict[int, int | None] = {}  # by the address of a storage, the step that last wrote to it
        self._modules: dict[int, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = func._schema, kwargs or {}
        if func.is_view or len(self.steps) >= _MOST_STEPS:
            return func(*args, **kwargs)
        given = {**dict(zip((argument.name for argument in schema.arguments), args)), **kwargs}
        where = {"operator": schema.name, **self._where()}
        read = list(_tensors({name: value for name, value in given.items() if name != "out"}))
        for tensor in read:
            if _address(tensor) not in self._writers:
                self._note(tensor, {**where, "is_input": True, "inputs": []})
        inputs = sorted({step for tensor in read if (step := self._writers[_address(tensor)]) is not None})
        result = func(*args, **kwargs)
        mutated = [given.get(one.name) for one in schema.arguments if one.alias_info and one.alias_info.is_write]
        plain = {one.name: given.get(one.name, one.default_value) for one in schema.arguments}
        settings = {name: repr(value) for name, value in plain.items() if isinstance(value, (bool, int, float, str))}
        for tensor in {id(tensor): tensor for tensor in _tensors([result, mutated])}.values():
            if "empty" in schema.name:
                self._writers[_address(tensor)] = None
            else:
                self._note(tensor, {**where, "inputs": inputs, "arguments": settings})
        if isinstance(result, (int, float)):
            self.results += inputs
        return result

    def _note(self, tensor: Tensor, step: dict[str, Any]) -> None:
        leaves = [leaf for leaf in leaves_of(tensor) if not isinstance(leaf.value, Unread)]
        self._writers[_address(tensor)] = len(self.steps) if leaves else None
        if leaves:
            part = Part([Leaf("", *leaves[-1][1:])], _BLOCKS)
            about = {"shape": list(tensor.shape), "rtol": rtol_of(dtype_of(tensor)), "odd": sum(part.odd.values())}
            self.steps.append({**step, **about, "numbers": part.numbers})

    def note_output(self, output: object) -> None:
        values = (leaf.value for leaf in leaves_of(output))
        found = (self._writers.get(_address(tensor)) for tensor in _tensors([output, *values]))
        self.results += [step for step in found if step is not None]

    def _where(self) -> dict[str, Any]:
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        own = next((frame for frame in frames if is_of_the_work(frame.f_code.co_filename)), None)
        callers = (_first_argument(frame) for frame in frames if frame.f_code.co_name == "forward")
        modules = [module for module in callers if isinstance(module, torch.nn.Module)]
        if modules and id(modules[0]) not in self._modules:
            for name, module in modules[-1].named_modules():
                whole = type(modules[-1]).__name__
                self._modules[id(module)] = f"{whole}.{name} ({type(module).__name__})" if name else whole
        place = place_of(own.f_code, own.f_lineno) if own else {}
        return {**place, "module": self._modules.get(id(modules[0]), "") if modules else ""}


def _first_argument(frame: FrameType) -> object:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _tensors(values: object) -> Iterator[Tensor]:
    return (value for value in tree_flatten(values)[0] if isinstance(value, Tensor) and not value.is_nested)


def _address(tensor: Tensor) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, NotImplementedError):  # it is sparse, or wraps other tensors
        return id(tensor)
