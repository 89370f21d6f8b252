"""What torch.compile did in this process, from its own counters and caches. It is not imported: that takes a second."""

from __future__ import annotations

import hashlib
import linecache
import os
import re
import sys
from pathlib import Path
from types import CodeType
from typing import Any

_MOST_LISTED = 30
_KERNEL = re.compile(r"(?m)^(\w+) = async_compile\.\w+\(")
_LOOP = re.compile(r"for\(\w+ x0=static_cast<\w+>\(0L*\)")  # on a CPU, one kernel holds all the loops between two calls
_BUFFER = re.compile(r"(?m)^\s+buf\d+ = empty")
_INPUT = re.compile(r"rand_strided\(\((.*?)\), \((.*?)\), device='.*?', dtype=torch\.(\w+)\)")
# Comments and the paths of headers name the cache's folder, and count what the process compiled before.
_UNSTABLE = re.compile(r'(?m)^\s*(#(?![a-z])|#include "/).*\n|\s+# .*$')
_LIMIT = re.compile(r"(recompile|cache.size).limit")  # reaching it is reported as recompiles, not as a break
_RESUMED = re.compile(r"<?(?:torch_dynamo_)?resume[_ ]in[_ ]<?(?:(?:torch_dynamo_)?resume_in_)*(\w+?)(?:_at_\d+)*>*$")


def name_of(code: CodeType) -> str:
    """The function's own name. After a graph break, it goes on under one that dynamo made up."""
    resumed = _RESUMED.fullmatch(code.co_name)
    return resumed[1] if resumed else code.co_name


def graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


def generated_files() -> list[str]:
    if not (codecache := sys.modules.get("torch._inductor.codecache")):
        return []
    cache = codecache.PyCodeCache
    modules = cache.modules if hasattr(cache, "modules") else cache.cache.values()
    return list(dict.fromkeys(module.__file__ for module in modules if hasattr(module, "call")))


def describe() -> dict[str, Any]:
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
