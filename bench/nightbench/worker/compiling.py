"""What torch.compile needs from the machine, and what a compiled case reports."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import compiler_facts
from .protocol import Problem, Skip
from .timing import metric

GRAPH_MODES = ("reduce-overhead", "max-autotune")  # those of torch.compile that ask for CUDA graphs


def require_compiler(device: str) -> None:
    if device == "cuda":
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
    return {"coordinate_descent_tuning": True} if device == "cuda" else {}


def has_triton_products(device: str) -> bool:
    """Whether max-autotune can choose Triton for a matrix product. Inductor leaves small cards to cuBLAS."""
    return device == "cuda" and bool(importlib.import_module("torch._inductor.utils").is_big_gpu(0))


@contextmanager
def no_recompiles() -> Iterator[None]:
    before = compiler_facts.graphs()
    yield
    if compiler_facts.graphs() != before:
        raise Problem("torch.compile compiled again after the warm-up, so the timings include compile time")


def compile_time_metric(seconds: float) -> dict[str, Any]:
    """A start from the cache is a metric of its own, so that it never reads as a faster compiler."""
    cached = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] > 0
    return {"compile time (cached)" if cached else "compile time": metric("s", "lower", [seconds])}


def cuda_graph_flags(details: dict[str, Any], were_asked_for: bool) -> dict[str, str]:
    """Flags a case that inductor ran without the CUDA graphs that it asked for. Adds the counts to `details`."""
    counted = torch._dynamo.utils.counters["inductor"]
    skips, partitions = counted["cudagraph_skips"], counted["cudagraph_partitions"]  # 0 for a graph that is whole
    details.update(cuda_graph_skips=skips, cuda_graph_partitions=partitions)
    if not (were_asked_for and (skips or partitions)):
        return {}
    loss = f"ran {skips} of its graphs without them" if skips else f"split its graphs into {partitions} parts"
    return {"no-cuda-graphs": f"the case asked for CUDA graphs, and inductor {loss}. The case's log says why"}
