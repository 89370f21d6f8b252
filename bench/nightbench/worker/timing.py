"""The timing core that every workload shares: a synchronised clock, peak memory, and metrics."""

from __future__ import annotations

import random
import resource
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


def now(device: str) -> float:
    """The time at which the device has finished all that it was given."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], T], device: str) -> tuple[T, float]:
    start = now(device)
    value = work()
    return value, now(device) - start


def reset_peak_memory(device: str) -> None:
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return
    with suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")


def peak_memory_bytes(device: str) -> int:
    """Reserved memory on a GPU, resident memory on a CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_reserved()
    with suppress(OSError), open("/proc/self/status") as status:
        for line in status:
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def metric(unit: str, better: str | None, samples: Iterable[float]) -> dict[str, Any]:
    return {"unit": unit, "better": better, "samples": list(samples)}


def signal_to_noise_db(reference: torch.Tensor, actual: torch.Tensor) -> float:
    """200 stands for identical. NaN in either gives NaN, which passes no threshold."""
    reference, actual = reference.detach().cpu().double(), actual.detach().cpu().double()
    noise = (reference - actual).norm()
    return 200.0 if noise == 0 else float(20 * torch.log10(reference.norm() / noise))
