"""Inductor goes on without CUDA graphs where it cannot use them, at a fraction of the speed."""

from __future__ import annotations

import json
from typing import Any

import torch

MODES = ("reduce-overhead", "max-autotune")  # those of torch.compile that ask for them


def details() -> dict[str, int]:
    """Inductor counts partitions only of a graph that it had to split."""
    counted = torch._dynamo.utils.counters["inductor"]
    return {"cuda_graph_skips": counted["cudagraph_skips"], "cuda_graph_partitions": counted["cudagraph_partitions"]}


def flags(were_asked_for: bool) -> dict[str, str]:
    skips, partitions = details().values() if were_asked_for else (0, 0)
    if not (skips or partitions):
        return {}
    loss = f"ran {skips} of its graphs without them" if skips else f"split its graphs into {partitions} parts"
    return {"no-cuda-graphs": f"the case asked for CUDA graphs, and inductor {loss}. The case's log says why"}


def launches_in(trace: str) -> int:
    with open(trace, encoding="utf-8") as file:
        events: list[dict[str, Any]] = json.load(file)["traceEvents"]
    return sum(event.get("name", "").startswith(("cudaGraphLaunch", "hipGraphLaunch")) for event in events)
