"""What torch.compile needs from the machine, and what it did in this process, by its own counters and caches."""

from __future__ import annotations

import hashlib
import importlib.util
import linecache
import os
import re
import shutil
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from .protocol import Problem, Skip, flags
from .timing import metric

GRAPH_MODES = ("reduce-overhead", "max-autotune")  # those of torch.compile that ask for CUDA graphs
_MOST_LISTED = 30
_KERNEL = re.compile(r"(?m)^(\w+) = async_compile\.\w+\(")
_LOOP = re.compile(r"for\(\w+ x0=static_cast<\w+>\(0L*\)")  # on a CPU, one kernel holds all the loops between two calls
_KERNEL_TEXT = re.compile(r"(?s)'''(.*?)'''|((?:extern_kernels|torch\.ops)\.[\w.]+?)(?:\.default)?\(")
_HELPER = re.compile(r"([A-Za-z]\w{2,})(?:<[\w:, <>]*>)?\(")
_NO_HELPER = re.compile(r".*\d$|static_cast|decltype|for$|int64_t|float$|kernel$|[A-Z\d_]+$")
_BUFFER = re.compile(r"(?m)^\s+buf\d+ = empty")
_INPUT = re.compile(r"rand_strided\(\((.*?)\), \((.*?)\), device='.*?', dtype=torch\.(\w+)\)")
# Comments and the paths of headers name the cache's folder, and count what the process compiled before.
_UNSTABLE = re.compile(r'(?m)^\s*(#(?![a-z])|#include "/).*\n|\s+# .*$')
_LIMIT = re.compile(r"(recompile|cache.size).limit")  # reaching it is reported as recompiles, not as a break
_GRAPH_BREAK = re.compile("Unsupported|SkipFrame|RestartAnalysis|UserError")
_RESUMED = re.compile(r"<?(?:torch_dynamo_)?resume[_ ]in[_ ]<?(?:(?:torch_dynamo_)?resume_in_)*(\w+?)(?:_at_\d+)*>*$")


def require_compiler(device: str) -> None:
    if device != "cpu":
        language, variable, usual = "C", "CC", ["gcc", "clang"]
        if importlib.util.find_spec("triton") is None:
            raise Skip("torch.compile needs Triton on a GPU, and it is not installed")
    else:
        language, variable, usual = "C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    candidates = [os.environ[variable]] if os.environ.get(variable) else usual
    if not any(map(shutil.which, candidates)):
        raise Skip(f"torch.compile needs a {language} compiler: install {candidates[0]} or set {variable}")
    added = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"))
    folders = [sysconfig.get_path("include", "posix_prefix"), *filter(None, added.split(os.pathsep))]
    if not any(os.path.isfile(os.path.join(folder, "Python.h")) for folder in folders):
        raise Skip(f"torch.compile needs Python.h, which {sys.executable} lacks: install python3-dev or python3-devel")
    # torch 2.13 would serve AVX2 a graph that it cached for AVX-512, which computes nonsense.
    config: Any = getattr(torch.compiler, "config", None)
    if device == "cpu" and hasattr(config, "cache_key_tag"):
        capability = torch.backends.cpu.get_cpu_capability()
        config.cache_key_tag = config.cache_key_tag.removesuffix(capability) + capability


def usual_options(device: str) -> dict[str, bool]:
    """As gpt-fast and torchao compile for a GPU. Only with it does inductor fuse a product that has one row."""
    return {} if device == "cpu" else {"coordinate_descent_tuning": True}


def has_triton_products(device: str) -> bool:
    """Whether max-autotune can choose Triton for a matrix product. Inductor leaves small cards to cuBLAS."""
    return device != "cpu" and bool(importlib.import_module("torch._inductor.utils").is_big_gpu(0))


@contextmanager
def no_recompiles() -> Iterator[None]:
    before = graphs()
    yield
    if graphs() != before:
        raise Problem("torch.compile compiled again after the warm-up, so the timings include compile time")


def _timer(*endings: str) -> float:
    """The seconds on those of torch's own timers whose names end so. What stands before that changes with releases."""
    timers = getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", {})
    return sum(sum(seconds) for name, seconds in timers.items() if name.endswith(endings))


def seconds() -> float:
    """That this process has spent on compiling."""
    return _timer(".compile_inner", "bw_compiler")


def uncompiled(tracer: Any) -> Any:
    """Dynamo would compile a function that interrupts compiled code."""
    return torch.compiler.disable(tracer) if seconds() else tracer


def _phases() -> dict[str, float]:
    """Each phase's timer runs on during the next, and the native compiler's also in several threads at once."""
    backend, backward = _timer("call_user_compiler"), _timer("bw_compiler")
    inductor = _timer("compile_fx_inner", "_recursive_joint_graph_passes")
    loading = _timer("load_by_key_path")
    native = min(max(_timer("compile_file"), loading), loading + _timer("Scheduler.codegen"), inductor)
    autograd = max(0.0, _timer("create_aot_dispatcher_function") + backward - inductor)
    found = {"tracing": _timer(".compile_inner") - backend, "autograd": autograd, "inductor": inductor - native}
    found |= {"native": native, "backend": backend + backward - autograd - inductor}
    return {name: round(max(0.0, value), 4) for name, value in found.items()}


def metrics(first_seconds: float, details: dict[str, Any], in_first_call: float | None = None) -> dict[str, Any]:
    """A start from the cache is a metric of its own, so that it never reads as a faster compiler.

    No cache spares the tracing. `details` gets the phases. Given the compiling within the first call,
    the rest counts too: that of a set-up, and recompiles.
    """
    counted = torch._dynamo.utils.counters["inductor"]
    details.update(compile_phases=(phases := _phases()), graphs=graphs())
    whole = metric("s", "lower", [first_seconds])
    if in_first_call is not None:
        whole = {**metric("s", "lower", [first_seconds + seconds() - in_first_call]), "basis": "all compiling"}
    found = {"compile time (cached)" if counted["fxgraph_cache_hit"] else "compile time": whole}
    return {**found, "tracing time": metric("s", "lower", [phases["tracing"]])} if phases["tracing"] else found


def note_cuda_graphs(details: dict[str, Any], were_asked_for: bool) -> None:
    """Flags a case that inductor ran without the CUDA graphs that it asked for. Adds the counts to `details`."""
    counted = torch._dynamo.utils.counters["inductor"]
    skips, partitions = counted["cudagraph_skips"], counted["cudagraph_partitions"]  # 0 for a graph that is whole
    details.update(cuda_graph_skips=skips, cuda_graph_partitions=partitions)
    if were_asked_for and (skips or partitions):
        loss = f"ran {skips} of its graphs without them" if skips else f"split its graphs into {partitions} parts"
        flags["no-cuda-graphs"] = f"the case asked for CUDA graphs, and inductor {loss}. The case's log says why"


def eager_flags() -> dict[str, str]:
    """Flags a case of which dynamo has left a compiled function to eager mode. A graph break alone is not that."""
    dynamo = sys.modules["torch._dynamo.utils"]
    failures = [one for one in getattr(dynamo, "get_compilation_metrics", list)() if getattr(one, "fail_type", None)]
    errors = [failure for failure in failures if not _GRAPH_BREAK.search(str(failure.fail_type))]
    refusals = list(map(_first_line, dynamo.counters["unimplemented"]))
    if any(map(_LIMIT.search, refusals)):
        reason = "it reached dynamo's recompile limit"
    elif errors:
        reason = f"its compiler failed, and the error was suppressed: {' '.join(str(errors[0].fail_reason).split())}"
    elif dynamo.counters["frames"]["total"] and not graphs():
        reason = f"dynamo made no graph of it: {next(iter(refusals), 'it found no operation on a tensor')}"
    else:
        return {}
    return {"eager": f"compiled code ran eagerly, as {reason}"[:300]}


def name_of(code: CodeType) -> str:
    """The function's own name. After a graph break, it goes on under one that dynamo made up."""
    resumed = _RESUMED.fullmatch(code.co_name)
    return resumed[1] if resumed else code.co_name


def graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")  # importing it takes a second, which an eager case should not pay
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def generated_files() -> list[str]:
    if not (codecache := sys.modules.get("torch._inductor.codecache")):
        return []
    cache = codecache.PyCodeCache
    modules = cache.modules if hasattr(cache, "modules") else cache.cache.values()
    return list(dict.fromkeys(module.__file__ for module in modules if hasattr(module, "call")))


def describe() -> dict[str, Any]:
    """The compiler's part of the evidence."""
    if not (dynamo := sys.modules.get("torch._dynamo.utils")):
        return {}
    sources = sorted({_UNSTABLE.sub("", Path(path).read_text("utf-8")) for path in generated_files()})
    code = "\n".join(map(_stable, sources))
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    facts = {
        "graphs": graphs(),
        "graph_breaks": _graph_breaks(dynamo),
        "recompiles": _recompiles(dynamo),
        "kernels": len(_KERNEL.findall(code)),
        "loops": len(_LOOP.findall(code)),
        "buffers": len(_BUFFER.findall(code)),
        "helpers": _helpers(code),
        "inputs": _inputs("\n".join(sources)),
        "digest": hashlib.sha256(code.encode()).hexdigest()[:16] if code else None,
        "cuda_graphs": bool(trees and any(c.tree_manager for c in trees.local.tree_manager_containers.values())),
        "cuda_graph_skips": int(dynamo.counters["inductor"]["cudagraph_skips"]),
    }
    return {"compiler": facts, "code": code.splitlines()}


def _stable(source: str) -> str:
    """Without the imports before the kernels, and the benchmark after the call, which change with every release."""
    body = re.split(r"(?m)^def (?:get_args|benchmark_compiled_module)\(", source)[0]
    start = re.search(r"(?m)^(\w+ = async_compile\.|async_compile\.wait)", body)
    return "\n".join(line for line in body[start.start() if start else 0 :].splitlines() if line.strip())


def _helpers(code: str) -> list[str]:
    """The functions that the kernels call, and the kernels of libraries. The most frequent come first."""
    names = (name for text, outside in _KERNEL_TEXT.findall(code) for name in _HELPER.findall(text) or [outside])
    return [name for name, _ in Counter(names).most_common() if name and not _NO_HELPER.match(name)]


def _inputs(source: str) -> dict[str, str]:
    found = list(dict.fromkeys(_INPUT.findall(source)))[:_MOST_LISTED]
    sizes, strides = ([f"[{row[column].replace(' ', '').rstrip(',')}]" for row in found] for column in (0, 1))
    return {"dtypes": ", ".join(row[2] for row in found), "shapes": ", ".join(sizes), "strides": ", ".join(strides)}


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0][:200]


def _graph_break(reason: object, path: str = "", line: int = 0, function: str | None = None) -> dict[str, Any]:
    place = {"file": os.path.basename(path), "line": line, "source": _first_line(linecache.getline(path, line))}
    return {"reason": _first_line(reason), **place, "function": function and _RESUMED.sub(r"\1", function)}


def _graph_breaks(dynamo: Any) -> list[dict[str, Any]]:
    found = []
    for reason in dynamo.graph_break_reasons:
        frames = [frame for frame in reason.user_stack if "/torch/" not in frame.filename] or reason.user_stack
        found += [_graph_break(reason.reason, frame.filename, frame.lineno, frame.name) for frame in frames[-1:]]
    # At a break inside a loop, dynamo gives the whole function up, and notes that as a failed compilation.
    for attempt in getattr(dynamo, "get_compilation_metrics", list)():
        if line := getattr(attempt, "fail_user_frame_lineno", None):
            found.append(_graph_break(attempt.fail_reason, attempt.fail_user_frame_filename, line, attempt.co_name))
    placed = {(entry["file"], entry["line"]): entry for entry in found}
    reasons = dict.fromkeys(map(_first_line, [*dynamo.counters["graph_break"], *dynamo.counters["unimplemented"]]))
    known = {entry["reason"] for entry in found}
    unplaced = [_graph_break(reason) for reason in reasons if reason not in known and not _LIMIT.search(reason)]
    return [*placed.values(), *unplaced][:_MOST_LISTED]


def _recompiles(dynamo: Any) -> list[dict[str, Any]]:
    found = [
        {
            "name": name_of(code),
            "file": os.path.basename(code.co_filename),
            "line": code.co_firstlineno,
            "failed_guards": len(failures),
            "reason": re.sub(r"^[\d/]+: |\s+#.*", "", _first_line(failures[-1])),
        }
        for code, failures in dynamo.guard_failures.items()
        if failures
    ]
    return sorted(found, key=lambda entry: -entry["failed_guards"])[:_MOST_LISTED]
