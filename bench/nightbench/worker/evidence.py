"""Records what a call runs, for `explain`. A workload calls `record` once, after all its timing."""

from __future__ import annotations

import ctypes
import gc
import json
import os
import re
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from . import compiler_facts, environment, timing, traces
from .traces import Sampler

FORMAT = 1
_SECONDS = 0.15  # of profiled calls
_EVENTS = 8000  # reading a trace takes far longer than making it
_MOST_EVENTS = 200_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FEWEST_CALLS, _LONG_CALL_SECONDS = 3, 0.15

Work = Callable[[], Any]


def record(work: Work, device: str, reset: Work | None = None) -> None:
    """Does nothing unless the host asked for evidence."""
    if not (path := os.environ.get("NIGHTBENCH_EVIDENCE_FILE")):
        return
    start = time.perf_counter()
    evidence: dict[str, Any] = {"format": FORMAT, "device": device, "lacks": {}}
    with _optional("the settings", evidence):
        evidence.update(_settings(device))
    with _optional("the compiler's facts", evidence):
        evidence.update(compiler_facts.describe())
    _write(evidence | {"lacks": {**evidence["lacks"], "the profile": "the process ended under the profiler"}}, path)
    with _optional("the profile", evidence):
        graphs, yardstick = compiler_facts.graphs(), _yardstick()
        evidence.update(_profile(work, device, reset), yardstick=min(yardstick, _yardstick()))
        evidence["compiles_in_calls"] = compiler_facts.graphs() > graphs
    evidence["seconds"] = time.perf_counter() - start
    _write(evidence, path)


def _write(evidence: dict[str, Any], path: str) -> None:
    with _optional("the file", evidence), open(path, "w", encoding="utf-8") as file:
        file.write(json.dumps(evidence))


@contextmanager
def _optional(what: str, evidence: dict[str, Any]) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # reading every setting reads the deprecated ones too
            yield
    except (Exception, SystemExit) as error:
        evidence["lacks"][what] = f"{type(error).__name__}: {error}"[:300]
        print(f"nightbench: the evidence lacks {what}: {evidence['lacks'][what]}", file=sys.stderr)


def _profile(work: Work, device: str, reset: Work | None) -> dict[str, Any]:
    """One call shows how many more are affordable."""
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("the case runs a profiler of its own")
    _keep_freed_memory()
    events, sampler = _trace(work, device, reset, 1, 0)
    calls = max(_EVENTS // len(events), _FEWEST_CALLS)
    if len(events) < _EVENTS and sampler.calls[0][1] - sampler.calls[0][0] < _LONG_CALL_SECONDS:
        events, sampler = _trace(work, device, reset, calls, _SECONDS)
    with _without_collections():
        return traces.summarise(events, sampler)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A trace is a million small objects, and searching them for cycles would double the time to read it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _keep_freed_memory() -> None:
    """By the luck of its heap, glibc may give a tensor's pages back after every call, and the profiler moves the heap.

    A short kernel then takes ten times as long in one profile as in another.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc would raise it to by itself
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def _profiler(device: str) -> Any:
    if device == "cuda":
        kinds = torch.profiler.ProfilerActivity
        return torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA], record_shapes=True)
    # The class above wraps this one, and first imports inductor, which takes over a second.
    return torch.autograd.profiler.profile(use_kineto=True, record_shapes=True)


def _trace(work: Work, device: str, reset: Work | None, calls: int, seconds: float) -> tuple[list[Any], Sampler]:
    with _profiler(device) as profiler, Sampler() as sampler:
        deadline = time.perf_counter() + seconds
        for done in range(calls):
            if done >= _FEWEST_CALLS and time.perf_counter() > deadline:
                break
            if reset:
                reset()
            timing.now(device)
            with torch.profiler.record_function(traces.CALL):
                start = time.perf_counter()
                work()
                sampler.calls.append((start, timing.now(device)))
    if (count := len(getattr(profiler, "profiler", profiler).kineto_results.events())) > _MOST_EVENTS:
        raise RuntimeError(f"a call has {count} events, and the limit is {_MOST_EVENTS}")
    with tempfile.TemporaryDirectory() as folder, _without_collections():
        profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
        with open(path, encoding="utf-8", errors="replace") as file:
            return traces.spans(json.load(file, strict=False)["traceEvents"]), sampler


def _yardstick() -> float:
    """The seconds of a fixed piece of work, which tell a slow machine from slow code."""
    laps = []
    for _ in range(9):
        start = time.perf_counter()
        sum(number * number for number in range(10_000))
        laps.append(time.perf_counter() - start)
    return traces.typical(laps)


_VARIABLE = re.compile(
    r"(G?OMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|MALLOC|ATEN|CUBLAS|CUDNN|NCCL)_\w+|PYTORCH_\w*ALLOC_CONF"
    r"|LD_PRELOAD|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_OVERRIDE|THP_MEM_ALLOC_ENABLE|TORCH(DYNAMO|_COMPILE)_DISABLE"
)
_FOLDER = re.compile(r"[^:\s]*/")  # each build of an environment lies in another
_LIBRARY = re.compile(r"(Math Kernel Library|MKL-DNN|CuDNN|CUDA Runtime|OpenMP) (?:Version )?v?([\d.]+)")

Readers = dict[str, Callable[[], Any]]


def _settings(device: str) -> dict[str, Any]:
    variables = {name: _FOLDER.sub("", value)[:200] for name, value in os.environ.items() if _VARIABLE.fullmatch(name)}
    attention = ("flash", "mem_efficient", "math", "cudnn")
    return {
        "settings": _read(_everywhere() | (_on_gpu() if device == "cuda" else _on_cpu())),
        "variables": variables,
        "attention": [name for name in attention if getattr(torch.backends.cuda, f"{name}_sdp_enabled", bool)()],
        "libraries": {"torch": str(torch.__version__), **dict(_LIBRARY.findall(torch.__config__.show()))},
        "config": environment.compiler_config(),
    }


def _read(readers: Readers) -> dict[str, Any]:
    found = {}
    for name, reader in readers.items():
        with suppress(AttributeError, RuntimeError):  # this version of torch lacks it
            found[name] = reader()
    return found


def _everywhere() -> Readers:
    return {
        "threads": torch.get_num_threads,
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
        "anomaly_detection": torch.is_anomaly_enabled,
    }


def _on_cpu() -> Readers:
    backends: Any = torch.backends
    return {
        "usable_cores": lambda: len(os.sched_getaffinity(0)),
        "cpu_capability": lambda: backends.cpu.get_cpu_capability(),
        "mkldnn.enabled": lambda: backends.mkldnn.enabled,
        "mkldnn.matmul.fp32_precision": lambda: backends.mkldnn.matmul.fp32_precision,
        "flush_denormal": lambda: float("1e-320") * 1.0 == 0,
    }


def _on_gpu() -> Readers:
    cuda: Any = torch.backends.cuda
    cudnn: Any = torch.backends.cudnn
    return {
        "cuda.matmul.allow_tf32": lambda: cuda.matmul.allow_tf32,
        "cuda.matmul.fp32_precision": lambda: cuda.matmul.fp32_precision,
        "cuda.preferred_blas_library": lambda: str(cuda.preferred_blas_library()),
        "cudnn.enabled": lambda: cudnn.enabled,
        "cudnn.benchmark": lambda: cudnn.benchmark,
        "cudnn.deterministic": lambda: cudnn.deterministic,
        "cudnn.allow_tf32": lambda: cudnn.allow_tf32,
    }
