"""Job: the `function` workload."""

from __future__ import annotations

import importlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from . import checking, compiling, evidence, sampling, timing
from .protocol import Problem, Skip
from .ranks import Ranks
from .timing import metric

_KEYS = ("run", "reference", "rtol", "reset", "flops", "bytes", "skip", "metrics", "teardown")


class Benchmark:
    """What the user's function has returned for one set of parameters."""

    def __init__(self, returned: Any, name: str, stack: ExitStack) -> None:
        given = returned if isinstance(returned, dict) else {"run": returned}
        self.given = {key: value for key, value in given.items() if value is not None}
        if callable(self.given.get("teardown")):
            stack.callback(self.given["teardown"])
        _check_keys(self.given, name)
        self.work: sampling.Work = self.given["run"]
        self.reset: sampling.Work | None = self.given.get("reset")

    def once(self) -> Any:
        if self.reset:
            self.reset()
        return self.work()

    def expected(self) -> list[Any]:
        reference = self.given.get("reference")
        if callable(reference):
            if self.reset:
                self.reset()
            reference = reference()
        return checking.copied_leaves(reference)

    def own_metrics(self) -> dict[str, float]:
        found = self.given["metrics"]() if "metrics" in self.given else {}
        try:
            numbers = {str(name): float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise Problem(f"'metrics' must return a dict of names and numbers; it gave {found!r:.200}") from None
        for name in (name for name, value in numbers.items() if not math.isfinite(value)):
            raise Problem(f"'metrics' gave {numbers[name]} for '{name}'")
        return numbers


def run(
    entry: dict[str, str],
    params: dict[str, Any],
    options: dict[str, Any],
    device: str,
    baseline: dict[str, Any] | None = None,
    processes: int | None = None,
) -> dict[str, Any]:
    """`baseline` holds the parameters of the case that this one takes turns with."""
    out = os.getcwd()
    arguments = {"entry": entry, "params": params, "options": options, "device": device, "processes": processes}
    with ExitStack() as stack:
        ranks = stack.enter_context(Ranks(processes, device, arguments)) if processes else None
        function = _load(**entry)

        def set_up(params: dict[str, Any]) -> Benchmark:
            timing.seed_everything(options["seed"])  # so that every implementation gets the same inputs
            return Benchmark(function(params, device), entry["name"], stack)

        own = set_up(params)
        expected = own.expected()
        output, first_seconds = timing.timed(own.once, device)
        output = checking.copied_leaves(output) if baseline or "reference" in own.given else []
        if "reference" in own.given:
            checking.check_leaves(output, expected, own.given.get("rtol"), "the reference")
        details: dict[str, Any] = {"checked": "reference" in own.given, "first_call_seconds": first_seconds}
        # Taken before the baseline is set up, as its memory and its graphs are not this case's.
        peak = timing.peak_memory_of(own.once, device, keep_workspaces=True)  # a CUDA graph may point into them
        compiled = compiling.compile_time_metric(first_seconds) if compiling.graphs_compiled() else {}
        other = baseline and _checked_baseline(lambda: set_up(baseline), output, own.given.get("rtol"), details)
        del output, expected

        if ranks:
            samples = ranks.sample(own.work, own.reset, options["max_seconds"])
        else:
            samples = _take_turns([other, own] if other else [own], device, options["max_seconds"])
        if options["profile"]:
            timing.save_trace(own.once, device, out)
        details.update(samples.details, own_metrics=own.own_metrics())
        if ranks:
            ranks.lead(lambda together: evidence.record(lambda: together(1), device), own.work, own.reset)
        else:
            evidence.record(own.work, device, own.reset)
    memory = metric("GB", "lower", [max(0, peak - timing.free_workspaces(device)) / 1e9])
    return {"metrics": {**_speed(own, samples.seconds), "peak memory": memory, **compiled}, "details": details}


def _checked_baseline(
    set_up: Callable[[], Benchmark], output: list[Any], rtol: float | None, details: dict[str, Any]
) -> Benchmark | None:
    """A baseline that cannot run, as at a size where it is out of memory, fails its own case and not this one."""
    try:
        baseline = set_up()
        expected = checking.copied_leaves(baseline.once())
    except Exception as error:
        details["no_speedup"] = f"the baseline does not run: {error}"[:300]
        return None
    if any(leaf is not None for leaf in (*output, *expected)):
        checking.check_leaves(output, expected, rtol, "the baseline")
        details["checked"] = True
    return baseline


def _take_turns(benchmarks: list[Benchmark], device: str, max_seconds: float) -> sampling.Samples:
    if len({benchmark.reset for benchmark in benchmarks}) == 1:
        timer = sampling.kernel_timer(device, benchmarks[0].reset)
    else:
        timers = {benchmark.work: sampling.kernel_timer(device, benchmark.reset) for benchmark in benchmarks}

        def timer(work: sampling.Work, calls: int) -> float:
            return timers[work](work, calls)

    return sampling.sample([benchmark.work for benchmark in benchmarks], timer, max_seconds)


def _speed(own: Benchmark, seconds: list[list[float]]) -> dict[str, Any]:
    """The case's own samples come last."""
    metrics = {"time": timing.milliseconds(seconds[-1])}
    if len(seconds) == 2:
        metrics["speedup"] = metric("x", "higher", (theirs / ours for theirs, ours in zip(*seconds)))
        # The baseline's own case answers for changes in it, so here it has no direction.
        metrics["baseline time"] = {**timing.milliseconds(seconds[0]), "better": None}
    for key, unit, scale in (("flops", "FLOP/s", 1), ("bytes", "GB/s", 1e9)):
        if key in own.given:
            metrics[unit] = metric(unit, "higher", (own.given[key] / scale / value for value in seconds[-1]))
    return metrics


def _load(source: str, name: str, folder: str, project: str) -> Any:
    os.chdir(folder)
    sys.path.insert(0, os.path.dirname(source) if source.endswith(".py") else folder)
    sys.path.append(project)  # last, so that the project's installed build wins over its sources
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


def _check_keys(given: dict[str, Any], name: str) -> None:
    if unknown := [key for key in given if key not in _KEYS]:
        raise Problem(f"{name}() returned the unknown key {unknown[0]!r}. Choose from: {', '.join(_KEYS)}")
    if given.get("skip"):
        raise Skip(str(given["skip"]))
    if not callable(given.get("run")):
        found = type(given.get("run")).__name__
        raise Problem(f"{name}() must return the callable to time, or a dict with it under 'run'; it gave {found}")
    for key in ("reset", "metrics", "teardown"):
        if key in given and not callable(given[key]):
            raise Problem(f"{name}() gave {given[key]!r:.80} for '{key}', which must be a function")
    for key in ("flops", "bytes", "rtol"):
        if key in given and not (isinstance(given[key], (int, float)) and 0 <= given[key] < float("inf")):
            raise Problem(f"{name}() gave {given[key]!r} for '{key}', which must be a number")
