"""Lists the benchmarks of an asv suite, or runs one of them, with asv's own runner."""

from __future__ import annotations

import functools
import hashlib
import importlib
import inspect
import itertools
import math
import os
import pickle
import pkgutil
import sys
import time
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from asv_runner.benchmarks.mark import SkipNotImplemented  # type: ignore[import-untyped]
from asv_runner.discovery import disc_benchmarks, get_benchmark_from_name  # type: ignore[import-untyped]

from . import harness, protocol
from .harness import enter, mistake, never_ran
from .protocol import Problem, Skip

_CACHE = Path("cache.pickle")
_SECONDS = 1.0  # of samples, that are enough for one process


def run(
    places: dict[str, Any], paths: list[str], entry: Any = None, device: str = "cpu", only_cache: bool = False
) -> Any:
    if missing := enter(places, paths):
        return missing
    root = os.path.abspath(paths[0])
    os.environ["ASV"] = "true"
    if entry is None:
        return harness.listed(lambda: _list(root))
    harness.thaw()
    # asv starts a benchmark in an empty folder, or in the one that its `setup_cache` has filled.
    folder = os.path.join(places["scratch"], entry["cache"] or f"case-{os.getpid()}")
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    benchmark = get_benchmark_from_name(root, entry["id"])
    benchmark.rounds = 1  # so it takes all its samples here, which asv would spread over two processes
    try:
        return _fill_cache(benchmark) if only_cache else {"details": _measure(benchmark, device)}
    except SkipNotImplemented as reason:
        raise Skip(f"the benchmark skipped itself: {reason}") from None


def _list(root: str) -> list[dict[str, Any]]:
    if not os.path.isdir(root):
        return mistake(f"`benchmarks` must be a folder, the `benchmark_dir` of asv.conf.json, and {root} is a file")
    sys.path.insert(0, os.path.dirname(root))
    entries = {entry["name"]: entry for entry in _entries(os.path.basename(root))}
    return list(entries.values()) or mistake(f"{root} holds no asv benchmark, such as a function named time_...")


def _entries(name: str) -> Iterator[dict[str, Any]]:
    """The benchmarks in this module and below it. One module at a time, since asv gives up at its first error."""
    below: list[str] = []
    try:
        module = importlib.import_module(name)
        below = [found.name for found in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}.")]
        with mock.patch.object(module, "__path__", [], create=True):  # or asv would go on into a package's modules
            for benchmark in disc_benchmarks(name):
                yield from _combinations(benchmark)
    except (Exception, SystemExit) as error:
        reason = f"it cannot be loaded: {type(error).__name__}: {error}"[:2000]
        yield {"name": name.partition(".")[2], "error": reason, "output": traceback.format_exc()}
    for inner in below:
        yield from _entries(inner)


def _combinations(benchmark: Any) -> Iterator[dict[str, Any]]:
    key = benchmark.setup_cache_key
    shared = {"benchmark": benchmark.name, "cache": key and hashlib.sha256(key.encode()).hexdigest()[:16]}
    shared["is_timed_here"] = _is_timed_here(benchmark)
    for index, values in enumerate(itertools.product(*benchmark.params)):
        name = f"{benchmark.name}({', '.join(values)})" if values else benchmark.name
        yield {"name": name, "id": f"{benchmark.name}-{index}" if values else name, **shared}


def _is_timed_here(benchmark: Any) -> bool:
    """A `timeraw_` benchmark, of a subclass, is timed in processes of its own."""
    return type(benchmark).__name__ == "TimeBenchmark"


def _time(benchmark: Any, device: str, details: dict[str, Any], run: Any, *params: Any) -> Any:
    """Stands in for the benchmark's `run`, which comes after a `setup` that may have changed its attributes."""
    benchmark.timer = harness.waiting_for(device, benchmark.timer)
    if protocol.takes_turns():
        benchmark.benchmark_timing = functools.partial(_time_in_turns, benchmark, benchmark.benchmark_timing, details)
    result = run(*params)
    harness.record_evidence(functools.partial(benchmark.func, *params), benchmark.redo_setup)
    return result


def _time_in_turns(
    benchmark: Any, theirs: Any, details: dict[str, Any], timer: Any, *counts: int, **limits: Any
) -> Any:
    """Returns the samples, and the number of calls in each."""
    number, warm_up = limits["number"], limits["warmup_time"]
    if not number:
        return harness.sample_in_turns(lambda calls: timer.timeit(calls) / calls, _SECONDS, details), 1
    if warm_up and not benchmark.repeat:
        samples = harness.sample_in_turns(lambda n: sum(timer.timeit(number) for _ in range(n)) / n, _SECONDS, details)
        return samples, number
    # It says how often it may be called, so asv's own loop does that, and the turns come between its samples.
    deadline = time.perf_counter() + warm_up
    while time.perf_counter() < deadline:
        timer.timeit(number)

    def timeit(number: int) -> float:
        seconds: float = timer.timeit(number)
        after_sample(seconds)
        return seconds

    with harness.turns_for_fixed_calls(details) as after_sample:
        return theirs(types.SimpleNamespace(timeit=timeit), *counts, **limits | {"warmup_time": 0})


def _fill_cache(benchmark: Any) -> dict[str, Any]:
    try:
        _CACHE.write_bytes(pickle.dumps(benchmark.do_setup_cache()))
    except NotImplementedError as reason:
        raise Skip(f"its setup_cache skipped it: {reason}") from None
    return {}


def _measure(benchmark: Any, device: str) -> dict[str, Any]:
    if benchmark.setup_cache_key and (cache := pickle.loads(_CACHE.read_bytes())) is not None:
        getattr(benchmark, "set_cache", benchmark.insert_param)(cache)  # the first came with asv_runner 0.3
    function = inspect.unwrap(benchmark.func)
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise Problem(never_ran("coroutine", "asv"))
    if inspect.isgeneratorfunction(function):
        raise Problem(never_ran("generator", "asv"))
    sampled: dict[str, Any] = {}
    if _is_timed_here(benchmark):
        benchmark.run = functools.partial(_time, benchmark, device, sampled, benchmark.run)
    is_skipped = benchmark.do_setup()
    try:
        result = math.nan if is_skipped else benchmark.do_run()
    finally:
        benchmark.do_teardown()
    if result is None:
        raise Problem("the benchmark returned no number")
    samples = [float(sample) for sample in result["samples"]] if isinstance(result, dict) else [float(result)]
    unit = None if benchmark.unit == "unit" else benchmark.unit
    return {"result": samples[0], "samples": samples, "unit": unit, "sampled": sampled}
