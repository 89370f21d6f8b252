"""Job: the `function` workload."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_flatten

from . import compiling, sampling, timing
from .protocol import Problem, Skip
from .timing import metric

_KEYS = ("run", "reference", "rtol", "reset", "flops", "bytes", "skip")
_RTOL = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def run(
    source: str, name: str, params: dict[str, Any], options: dict[str, Any], device: str, folder: str, project: str
) -> dict[str, Any]:
    out = os.getcwd()
    os.chdir(folder)
    sys.path.insert(0, os.path.dirname(source) if source.endswith(".py") else folder)
    sys.path.append(project)  # last, so that the project's installed build wins over its sources
    timing.seed_everything(options["seed"])
    setup = _described(_load(source, name)(params, device), name)
    work, reset = setup["run"], setup.get("reset")

    def once() -> Any:
        if reset:
            reset()
        return work()

    expected = _expected(setup)
    output, first_seconds = timing.timed(once, device)
    details = {"checked": "reference" in setup, "first_call_seconds": first_seconds}
    if "reference" in setup:
        _check(output, expected, setup.get("rtol"))
    del output, expected
    peak = timing.peak_memory_of(once, device)
    samples = sampling.sample([work], sampling.kernel_timer(device, reset), options["max_seconds"])
    metrics = {"time": timing.milliseconds(samples.seconds[0])}
    for key, title, unit, scale in (("flops", "FLOP/s", "FLOP/s", 1), ("bytes", "GB/s", "GB/s", 1e9)):
        if key in setup:
            metrics[title] = metric(unit, "higher", (setup[key] / scale / seconds for seconds in samples.seconds[0]))
    metrics["peak memory"] = metric("GB", "lower", [peak / 1e9])
    if compiling.graphs_compiled():
        metrics.update(compiling.compile_time_metric(first_seconds))
    if options["profile"]:
        timing.save_trace(once, device, out)
    return {"metrics": metrics, "details": {**details, **samples.details}}


def _load(source: str, name: str) -> Any:
    if source.endswith(".py"):
        stem = os.path.splitext(os.path.basename(source))[0]
        spec = importlib.util.spec_from_file_location(f"{stem}_" if stem in sys.modules else stem, source)
        assert spec and spec.loader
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


def _described(returned: Any, name: str) -> dict[str, Any]:
    setup = {k: v for k, v in returned.items() if v is not None} if isinstance(returned, dict) else {"run": returned}
    if unknown := [key for key in setup if key not in _KEYS]:
        raise Problem(f"{name}() returned the unknown key {unknown[0]!r}. Choose from: {', '.join(_KEYS)}")
    if setup.get("skip"):
        raise Skip(str(setup["skip"]))
    if not callable(setup.get("run")):
        found = type(setup.get("run")).__name__
        raise Problem(f"{name}() must return the callable to time, or a dict with it under 'run'; it gave {found}")
    for key in ("flops", "bytes", "rtol"):
        if key in setup and not (isinstance(setup[key], (int, float)) and 0 <= setup[key] < float("inf")):
            raise Problem(f"{name}() gave {setup[key]!r} for '{key}', which must be a number")
    return setup


def _expected(setup: dict[str, Any]) -> list[Any]:
    """Copied, since `run` may write into the same tensors."""
    reference = setup.get("reference")
    if callable(reference):
        if "reset" in setup:
            setup["reset"]()
        reference = reference()
    return [leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in tree_flatten(reference)[0]]


def _check(output: Any, expected: list[Any], rtol: float | None) -> None:
    leaves = tree_flatten(output)[0]
    if len(leaves) != len(expected):
        raise Problem(f"`run` returned {len(leaves)} values, and the reference {len(expected)}")
    for actual, wanted in zip(leaves, expected):
        if any(leaf is None or isinstance(leaf, (str, bytes)) for leaf in (actual, wanted)):
            if actual is None or wanted is None or actual != wanted:
                raise Problem(f"`run` returned {actual!r:.80}, and the reference {wanted!r:.80}")
            continue
        actual, wanted = torch.as_tensor(actual).detach().cpu(), torch.as_tensor(wanted).cpu()
        tolerance = max(_RTOL.get(t.dtype, 1e-3 * t.is_complex()) for t in (actual, wanted)) if rtol is None else rtol
        # Sums that cancel to nearly zero are judged on the scale of the whole output.
        scale = float(wanted.abs().double().nan_to_num(0, 0, 0).mean()) if tolerance and wanted.numel() else 0.0
        try:
            torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance * scale, check_dtype=False)
        except AssertionError as error:
            raise Problem(f"the output differs from the reference: {' '.join(str(error).split())}") from None
