"""What torch.compile needs from the machine, and what it reports about itself."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .protocol import Problem, Skip
from .timing import metric


def require_compiler(device: str) -> None:
    if device == "cuda":
        language, variable, usual = "C", "CC", ["gcc", "clang"]
        if importlib.util.find_spec("triton") is None:
            raise Skip("torch.compile needs Triton on a GPU, and it is not installed")
    else:
        language, variable, usual = "C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    candidates = [os.environ[variable]] if os.environ.get(variable) else usual
    if not any(shutil.which(candidate) for candidate in candidates):
        raise Skip(f"torch.compile needs a {language} compiler: install {candidates[0]} or set {variable}")
    if not _has_python_headers():
        raise Skip(f"torch.compile needs Python.h, which {sys.executable} lacks: install python3-dev or python3-devel")
    if device == "cpu":
        _key_caches_by_vector_width()


def _key_caches_by_vector_width() -> None:
    """torch 2.13 would serve AVX2 a graph that it cached for AVX-512, which computes nonsense."""
    config, capability = getattr(torch.compiler, "config", None), torch.backends.cpu.get_cpu_capability()
    if config and hasattr(config, "cache_key_tag"):
        config.cache_key_tag = config.cache_key_tag.removesuffix(capability) + capability


def _has_python_headers() -> bool:
    added = (os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"))
    folders = [sysconfig.get_path("include", "posix_prefix"), *os.pathsep.join(added).split(os.pathsep)]
    return any(os.path.isfile(os.path.join(folder, "Python.h")) for folder in folders if folder)


def usual_options(device: str) -> dict[str, bool]:
    """As gpt-fast and torchao compile for a GPU. Only with it does inductor fuse a product that has one row."""
    return {"coordinate_descent_tuning": True} if device == "cuda" else {}


def has_triton_products(device: str) -> bool:
    """Whether max-autotune can choose Triton for a matrix product. Inductor leaves small cards to cuBLAS."""
    from torch._inductor.utils import is_big_gpu

    return device == "cuda" and bool(is_big_gpu(0))


def graphs_compiled() -> int:
    """Importing dynamo takes a second, which a case that never compiles should not pay."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"]) if "torch._dynamo" in sys.modules else 0


def graph_breaks() -> int:
    return int(sum(torch._dynamo.utils.counters["graph_break"].values()))


@contextmanager
def no_recompiles() -> Iterator[None]:
    before = graphs_compiled()
    yield
    if graphs_compiled() != before:
        raise Problem("torch.compile compiled again after the warm-up, so the timings include compile time")


def compile_time_metric(seconds: float) -> dict[str, Any]:
    """A start from the cache is a metric of its own, so that it never reads as a faster compiler."""
    cached = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] > 0
    return {"compile time (cached)" if cached else "compile time": metric("s", "lower", [seconds])}


MODES = ("reduce-overhead", "max-autotune")  # those of torch.compile that ask for them


def cuda_graph_details() -> dict[str, int]:
    """Inductor counts partitions only of a graph that it had to split."""
    counted = torch._dynamo.utils.counters["inductor"]
    return {"cuda_graph_skips": counted["cudagraph_skips"], "cuda_graph_partitions": counted["cudagraph_partitions"]}


def cuda_graph_flags(were_asked_for: bool) -> dict[str, str]:
    skips, partitions = cuda_graph_details().values() if were_asked_for else (0, 0)
    if not (skips or partitions):
        return {}
    loss = f"ran {skips} of its graphs without them" if skips else f"split its graphs into {partitions} parts"
    return {"no-cuda-graphs": f"the case asked for CUDA graphs, and inductor {loss}. The case's log says why"}


def cuda_graph_launches(trace: str) -> int:
    with open(trace, encoding="utf-8") as file:
        events: list[dict[str, Any]] = json.load(file)["traceEvents"]
    return sum(event.get("name", "").startswith(("cudaGraphLaunch", "hipGraphLaunch")) for event in events)
