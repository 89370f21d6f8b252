"""What torch.compile needs from the machine, and what it reports about itself."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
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


def usual_options(device: str) -> dict[str, bool]:
    """As gpt-fast and torchao compile for a GPU. Only with it does inductor fuse a product that has one row."""
    return {"coordinate_descent_tuning": True} if device == "cuda" else {}


def cuda_graph_skips() -> int:
    """Inductor goes on without CUDA graphs where it cannot use them, at a fraction of the speed."""
    return int(torch._dynamo.utils.counters["inductor"]["cudagraph_skips"])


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
