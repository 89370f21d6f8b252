"""The user's function in a `function` suite: how it is loaded, and what it returns."""

from __future__ import annotations

import importlib.util
import itertools
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from . import compiling, lazy, timing
from .protocol import Problem, Skip
from .timers import Timer, kernel_timer
from .timing import Work

_MOST_VALUES = 200  # of an output, that are searched for work still to be done
_KEPT_BYTES = 64e6
_KEYS = ("run", "reference", "rtol", "reset", "flops", "bytes", "skip", "metrics", "teardown")


class Benchmark:
    """The function's answer for one set of parameters, checked. Closing `stack` tears it down."""

    def __init__(self, entry: dict[str, str], params: Any, seed: int, device: str, stack: ExitStack) -> None:
        timing.seed_everything(seed)  # its file may draw too
        function, name = _load(**entry), entry["name"]
        timing.seed_everything(seed)  # so that every implementation gets the same inputs
        start, returned = time.perf_counter(), function(params, device)
        if hasattr(returned, "__await__"):
            returned = lazy.finished(returned)
        self.set_up_seconds = time.perf_counter() - start
        returned = returned if isinstance(returned, dict) else {"run": returned}
        self.given = given = {key: value for key, value in returned.items() if value is not None}
        if callable(given.get("teardown")):
            stack.callback(self._call, "teardown")
        if unknown := [key for key in given if key not in _KEYS]:
            raise Problem(f"{name}() returned the unknown key {unknown[0]!r}. Choose from: {', '.join(_KEYS)}")
        if given.get("skip"):
            raise Skip(str(given["skip"]))
        if not callable(given.get("run")):
            found = type(given.get("run")).__name__
            raise Problem(f"{name}() must return the callable to time, or a dict with it under 'run'; it gave {found}")
        for key, value in given.items():
            if key in ("reset", "metrics", "teardown") and not callable(value):
                raise Problem(f"{name}() gave {value!r:.80} for '{key}', which must be a function")
            if key in ("flops", "bytes", "rtol") and not (isinstance(value, (int, float)) and 0 <= value < math.inf):
                raise Problem(f"{name}() gave {value!r} for '{key}', which must be a number")
        self._device, self._is_lazy, self.reference = device, False, given.get("reference")
        self.yields_items = False  # which the timers drop
        self.compiled_in_last_call = 0.0  # seconds
        self.latest: list[Any] = []  # the output of the last timed call

    def _call(self, key: str) -> Any:
        return lazy.finished(self.given[key]())

    def restore(self) -> None:
        """Calls the user's `reset`, if there is one."""
        result = self.given["reset"]() if "reset" in self.given else None
        if hasattr(result, "__await__") or lazy.has_not_run(result):
            lazy.finished(result)  # any other iterator may be the fresh input, which is not ours to use up

    @property
    def reset(self) -> Work | None:
        """For the timers, which make their calls back to back if there is none."""
        return self.restore if "reset" in self.given else None

    @property
    def work(self) -> Work:
        """For the timers, once `call` has shown whether it returns before its work is done."""
        run: Work = self.given["run"]
        return (lambda: lazy.finished(run(), None)) if self._is_lazy else run

    def timer(self) -> Timer:
        return kernel_timer(self.work, self._device, self.reset, self.latest)

    def call(self, keeps_all: bool) -> tuple[Any, float]:
        """The output and the seconds of one call. Of an iterator's items, only the first need be kept."""
        keep = _Copies(math.inf if keeps_all else _KEPT_BYTES)

        def run() -> Any:
            self._is_lazy = lazy.is_lazy(output := self.given["run"]())
            return lazy.finished(output, keep)

        self.restore()
        before = compiling.seconds()
        output, seconds = timing.timed(run, self._device)
        self.compiled_in_last_call = compiling.seconds() - before
        self.yields_items = keep.was_asked
        if pending := list(filter(lazy.is_unfinished, itertools.islice(_values(output), _MOST_VALUES))):
            kind = type(pending[0]).__name__
            raise Problem(f"`run` returned a {kind} among its values, whose work is not timed. Finish it in `run`")
        return output, seconds

    def once(self) -> None:
        self.restore()
        self.work()

    def expected(self) -> Any:
        if not callable(self.reference):
            return self.reference
        self.restore()
        return lazy.finished(self.reference(), _Copies(math.inf))

    def own_metrics(self) -> dict[str, float]:
        found = self._call("metrics") if "metrics" in self.given else {}
        try:
            numbers = {str(name): float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise Problem(f"'metrics' must return a dict of names and numbers; it gave {found!r:.200}") from None
        if bad := [name for name, value in numbers.items() if not math.isfinite(value)]:
            raise Problem(f"'metrics' gave {numbers[bad[0]]} for '{bad[0]}'")
        return numbers


class _Copies:
    """Keeps an iterator's items, up to a size. Tensors are copied, as it may yield one buffer again and again."""

    def __init__(self, most_bytes: float) -> None:
        self._room, self.was_asked = most_bytes, False

    def __call__(self, item: object) -> list[Any]:
        self.was_asked = True
        if self._room <= 0:
            return []
        self._room -= sum(max(getattr(value, "nbytes", 0), sys.getsizeof(value)) for value in _values(item))
        if any(isinstance(value, Tensor) for value in _values(item)):
            item = torch.utils._pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), item)
        return [item]


def _values(output: object, depth: int = 8) -> Iterator[object]:
    yield output
    if depth and isinstance(output, (dict, list, tuple)):
        for inner in output.values() if isinstance(output, dict) else output:
            yield from _values(inner, depth - 1)


def _load(source: str, name: str, folder: str, project: str) -> Any:
    """A file is run anew each time."""
    os.chdir(folder)
    sys.path.insert(0, os.path.dirname(source) if source.endswith(".py") else folder)
    sys.path += [project, os.path.join(project, "src")]  # last, so that an installed build wins over its sources
    if source.endswith(".py"):
        stem = os.path.basename(source).removesuffix(".py")
        spec: Any = importlib.util.spec_from_file_location(f"{stem}_" if stem in sys.modules else stem, source)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        # A cached .pyc is trusted by size and whole seconds, so it can hide a quick edit.
        usual, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        spec.loader.exec_module(module)
        sys.dont_write_bytecode = usual
    else:
        module = importlib.import_module(source)
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise Problem(f"{source} has no function '{name}', the suite's `entry`. It has: {', '.join(own) or 'none'}")
    return getattr(module, name)
