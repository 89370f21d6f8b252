"""Profiles a case's call after all its timing: the evidence for `explain`, and the trace for `profile = true`."""

from __future__ import annotations

import ctypes
import functools
import gc
import json
import operator
import os
import platform
import re
import resource
import sys
import sysconfig
import tempfile
import time
import timeit
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from . import compiling, environment, kernel_code, timing, traces
from .calls import Calls, Tracer
from .places import PACKAGE
from .symbols import Perf, Sample
from .timing import Work

FORMAT = 1
_FILE_VARIABLE = "NIGHTBENCH_EVIDENCE_FILE"
_UNFINISHED = {"the profile": "the process ended under the profiler"}
_FEWEST_CALLS, _SECONDS, _SHORT_SECONDS = 3, 0.15, 0.015  # of profiled calls
_EVENTS, _EVENTS_OF_ONE_CALL, _MOST_EVENTS = 2500, 8000, 200_000  # reading a trace takes far longer than making it
_VARIABLE = re.compile(
    r"(G?OMP|KMP|MKL|OPENBLAS|ONEDNN|DNNL|MALLOC|ATEN|CUBLAS|CUDNN|NCCL)_\w+|PYTORCH_\w*ALLOC_CONF"
    r"|LD_PRELOAD|CUDA_LAUNCH_BLOCKING|NVIDIA_TF32_OVERRIDE|THP_MEM_ALLOC_ENABLE|TORCH(DYNAMO|_COMPILE)_DISABLE"
)
_FOLDER = re.compile(r"[^:\s]*/")  # each build of an environment lies in another
_SYMBOLS = "native symbols"
# Attributes of torch.backends.
_CPU_FLAGS = ["mkldnn.enabled", "mkldnn.matmul.fp32_precision"]
_GPU_FLAGS = ["cuda.matmul.allow_tf32", "cuda.matmul.fp32_precision"]
_GPU_FLAGS += ["cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32"]
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of mallopt
_LARGEST_BLOCK = 32 << 20  # glibc maps a larger one anew each time, whatever it is told
_FEW_FAULTS, _TIMES_AS_MANY, _MOST_BYTES_TOUCHED = 16, 4, 64 << 20
_LIBRARY = re.compile(r"(Math Kernel Library|MKL-DNN|CuDNN|CUDA Runtime|OpenMP) (?:Version )?v?([\d.]+)")
_PYTHONS_SPEED_FLAGS = re.compile(
    r"--(?:enable|with|disable)-(?:optimizations|lto|shared|pydebug|gil|bolt|\S*jit|tail-call-interp)"
)


def save_trace(work: Work, device: str, folder: str = ".") -> None:
    with _profiler(device) as profiler:
        timing.timed(work, device)
    profiler.export_chrome_trace(os.path.join(folder, "trace.json"))


def is_wanted() -> bool:
    return bool(os.environ.get(_FILE_VARIABLE))


def record(work: Work, device: str, reset: Work | None = None, memory: dict[str, Any] | None = None) -> None:
    """Writes the evidence, if the host asked for it. A part that cannot be had is noted under `lacks`."""
    if not is_wanted():
        return
    start, lacks = time.perf_counter(), dict(_UNFINISHED)
    evidence: dict[str, Any] = {"format": FORMAT, "device": device, "lacks": lacks, "memory": memory or {}}
    with _optional("the settings", lacks):
        evidence.update(_settings(device))
    with _optional("the compiler's facts", lacks):
        evidence.update(compiling.describe())
    with _optional("the build", lacks):
        evidence.update(libraries={"torch": str(torch.__version__), **dict(_LIBRARY.findall(torch.__config__.show()))})
        evidence.update(build=_build(device))
    write(evidence)  # this one stays if the profiler crashes
    del lacks["the profile"]
    with _optional("the profile", lacks):
        graphs, yardstick = compiling.graphs(), _yardstick()
        evidence.update(_profile(work, device, reset, lacks), yardstick=min(yardstick, _yardstick()))
        evidence["compiles_in_calls"] = compiling.graphs() > graphs
    with _optional("the kernels' code", lacks):
        evidence.update(kernel_code.with_compiled(evidence.get("kernels", [])))
    write(evidence | {"seconds": time.perf_counter() - start})


def write(evidence: dict[str, Any]) -> None:
    """If the host asked for it. Without a `format`, it only tells the host how the profile went."""
    if path := os.environ.get(_FILE_VARIABLE):
        with _optional("the file", {}):
            Path(path).write_text(json.dumps(evidence))


@contextmanager
def under_the_profiler(what: str) -> Iterator[bool]:
    """For a use of the profiler before `record`. Says whether to go ahead: not in the attempt that follows a crash."""
    write({"lacks": _UNFINISHED})
    with _optional(what, {}):
        yield os.environ.get(_FILE_VARIABLE) != ""


@contextmanager
def _optional(what: str, lacks: dict[str, str]) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # reading every setting reads the deprecated ones too
            yield
    except (Exception, SystemExit) as error:
        lacks[what] = (str(error) if type(error) is RuntimeError else f"{type(error).__name__}: {error}")[:300]
        print(f"nightbench: the evidence lacks {what}: {lacks[what]}", file=sys.stderr)


def _settings(device: str) -> dict[str, Any]:
    """The settings, variables and libraries of this process that bear on speed."""
    readers: dict[str, Work] = {
        "threads": torch.get_num_threads,
        "float32_matmul_precision": torch.get_float32_matmul_precision,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
        "anomaly_detection": torch.is_anomaly_enabled,
    }
    if device == "cuda":
        readers["cuda.preferred_blas_library"] = lambda: str(torch.backends.cuda.preferred_blas_library())
    elif device == "cpu":
        readers["usable_cores"] = lambda: len(os.sched_getaffinity(0))
        readers["cpu_capability"] = torch.backends.cpu.get_cpu_capability
        readers["flush_denormal"] = lambda: float("1e-320") * 1.0 == 0
    for name in _GPU_FLAGS if device == "cuda" else _CPU_FLAGS:
        readers[name] = functools.partial(operator.attrgetter(name), torch.backends)
    settings = {}
    for name, reader in readers.items():
        with suppress(AttributeError, RuntimeError):  # this version of torch lacks it
            settings[name] = reader()
    attention = ("flash", "mem_efficient", "math", "cudnn")
    return {
        "settings": settings,
        "variables": {key: _FOLDER.sub("", text)[:200] for key, text in os.environ.items() if _VARIABLE.fullmatch(key)},
        "attention": [name for name in attention if getattr(torch.backends.cuda, f"{name}_sdp_enabled", bool)()],
        "config": environment.compiler_config(),
    }


def _profile(work: Work, device: str, reset: Work | None, lacks: dict[str, str]) -> dict[str, Any]:
    if torch._C._autograd._profiler_enabled():
        raise RuntimeError("the case runs a profiler of its own")
    heap = _Heap()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        perf, native = None, list[Sample]()
        if device == "cpu":
            with _optional(_SYMBOLS, lacks):
                perf = Perf(folder, stack)
        traced, found = _count_calls(work, device, reset, lacks)  # it also shows how many calls are affordable
        if traced.operators > _MOST_EVENTS:
            raise RuntimeError(f"a call has {traced.operators} operators, and the limit is {_MOST_EVENTS}")
        calls = 1 if traced.operators >= _EVENTS_OF_ONE_CALL else max(_EVENTS // (traced.operators + 1), _FEWEST_CALLS)
        if perf:
            with _optional(_SYMBOLS, lacks):
                perf.begin()
        profiler, sampler = _trace(work, device, reset, calls, heap if device == "cpu" and traced.operators else None)
        if perf and _SYMBOLS not in lacks:
            with _optional(_SYMBOLS, lacks):
                native = perf.end()
        profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
        text = Path(path).read_text("utf-8", "replace")
    with _without_collections():
        found.update(traces.summarise(json.loads(text, strict=False)["traceEvents"], sampler, traced, native))
    return found


@contextmanager
def _without_collections() -> Iterator[None]:
    """A trace is a million small objects, and searching them for cycles would double the time to read it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _count_calls(work: Work, device: str, reset: Work | None, lacks: dict[str, str]) -> tuple[Calls, dict[str, Any]]:
    if reset:
        reset()
    tracer = Tracer()
    with torch.autograd.profiler.profile(use_kineto=True) as profiler, _unnoticed(), tracer:
        work()
    timing.now(device)
    traced, found = Calls(), {}
    with _without_collections(), _optional("Python calls", lacks):
        roots = profiler.kineto_results.experimental_event_tree()
        traced = Calls(roots, tracer.log)
        if tracer.problem:
            traced.sites_of.clear()
            raise RuntimeError(tracer.problem)
        found = traced.as_json()
        found["packages"] = _packages_of(found["call_graph"]["functions"])
    return traced, found


@contextmanager
def _unnoticed() -> Iterator[None]:
    """torch's Python does more where it sees a profiler, which the timed calls did not do."""
    before, torch.autograd.profiler._is_profiler_enabled = torch.autograd.profiler._is_profiler_enabled, False
    try:
        yield
    finally:
        torch.autograd.profiler._is_profiler_enabled = before


def _profiler(device: str) -> Any:
    if device != "cpu":
        kinds = torch.profiler.ProfilerActivity
        return torch.profiler.profile(activities=[kinds.CPU, getattr(kinds, device.upper())], record_shapes=True)
    # The class above wraps this one, and first imports inductor, which takes over a second.
    return torch.autograd.profiler.profile(use_kineto=True, record_shapes=True)


def _trace(work: Work, device: str, reset: Work | None, calls: int, heap: _Heap | None) -> tuple[Any, traces.Sampler]:
    """Makes up to so many calls. Returns the profiler and the samples of the stack."""
    with _profiler(device) as profiler, _unnoticed(), traces.Sampler() as sampler:
        deadline = time.perf_counter() + _SECONDS
        for done in range(calls):
            if (done == 1 or done >= _FEWEST_CALLS) and time.perf_counter() > deadline:
                break
            if heap and done:
                if sampler.calls[-1][1] - sampler.calls[-1][0] < _SHORT_SECONDS:
                    _settle(work, reset)
                heap.stay_ahead()
            if reset:
                reset()
            timing.now(device)
            with torch.profiler.record_function(traces.CALL):
                start = time.perf_counter()
                work()
                sampler.calls.append((start, timing.now(device)))
    return profiler, sampler


def _settle(work: Work, reset: Work | None) -> None:
    """Two calls that are not recorded, after which the heap and the caches are as they were in the timing."""
    torch._C._autograd._enable_record_function(False)
    try:
        for step in filter(None, (reset, work) * 2):
            step()
    finally:
        torch._C._autograd._enable_record_function(True)


def _yardstick() -> float:
    """The seconds of a fixed piece of work, which tell a slow machine from slow code."""
    return traces.lower_quartile(timeit.repeat(lambda: sum(n * n for n in range(10_000)), number=1, repeat=9))


class _Heap:
    """Keeps page faults out of a profile.

    Whether glibc reuses a freed tensor's pages depends on how its heap happens to lie, and the profiler's own data
    moves the heap. A short kernel would take fifteen times as long in one profile as in another.
    """

    def __init__(self) -> None:
        self._is_glibc = hasattr(libc := ctypes.CDLL(None), "mallopt")
        if self._is_glibc:
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK)
            libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        self._faults, self._budget = _faults(), 4 * _MOST_BYTES_TOUCHED

    def stay_ahead(self) -> None:
        """If it has grown since the last time, the pages that it will grow into are touched now."""
        grown = _faults() - self._faults
        if self._is_glibc and grown > _FEW_FAULTS:
            wanted = min(_TIMES_AS_MANY * grown * resource.getpagesize(), _MOST_BYTES_TOUCHED, self._budget)
            block, self._budget = min(wanted, _LARGEST_BLOCK // 2), self._budget - wanted
            blocks = [b"x" * block for _ in range(wanted // block)] if block else []
            del blocks
        self._faults = _faults()


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _build(device: str) -> dict[str, str]:
    """How the interpreter, torch and inductor's code were built."""
    flags = sorted(set(_PYTHONS_SPEED_FLAGS.findall(sysconfig.get_config_var("CONFIG_ARGS") or "")))
    python = f"{platform.python_version()} from {platform.python_compiler().strip()}"
    facts = {"interpreter": f"{python} with {' '.join(flags) or 'no optimizations'}"}
    if compiler := re.search(r"- (GCC|clang|MSVC) ([\d.]+)", torch.__config__.show()):
        facts["torch's compiler"] = " ".join(compiler.groups())
    chooser = sys.modules.get("torch._inductor.cpu_vec_isa") or sys.modules.get("torch._inductor.codecache")
    # Unless inductor has chosen already, asking would run the compiler.
    if device == "cpu" and chooser and chooser.valid_vec_isa_list.cache_info().currsize:
        facts["inductor's vector instructions"] = str(chooser.pick_vec_isa()).lower().replace("invalid_vec_isa", "none")
        if builder := sys.modules.get("torch._inductor.cpp_builder"):
            said = builder.get_compiler_version_info(builder.get_cpp_compiler())
            facts["inductor's compiler"] = " ".join(re.findall(r"(?:gcc|clang) version [\d.]+", said)[:1])
    return facts


def _packages_of(functions: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The distributions that have these functions, by the keys of a call's functions."""
    modules = {re.split(r"[/.]", key)[0] for key, function in functions.items() if function["origin"] == PACKAGE}
    modules -= {"torchgen", "functorch"}
    plain = {module for module in modules if any(metadata.distributions(name=module))}
    # Few modules have another name than their distribution, and finding those takes long.
    owners: dict[str, list[str]] = getattr(metadata, "packages_distributions", dict)() if modules - plain else {}
    names = {*plain, *(name for module in modules - plain for name in owners.get(module, [module]))}
    if compiling.graphs():  # what was compiled no longer runs as Python
        names |= {name for name in list(sys.modules) if re.fullmatch(r"[A-Za-z]\w*", name)}
        names -= set(getattr(sys, "stdlib_module_names", ()))
    return sorted(map(environment.canonical_name, names))
