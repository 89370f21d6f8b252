"""The timing core that every workload shares: a synchronised clock, peak memory, and metrics."""

from __future__ import annotations

import ctypes
import os
import random
import resource
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import torch

from .protocol import Skip

T = TypeVar("T")
TRACED_TOKENS = 8  # a trace of a whole generation would take hundreds of megabytes
_HOST_BOUND_SHARE = 0.75
_ROOM_TO_SPARE, _CUDA_CONTEXT_BYTES = 1.25, 1 << 30


def dtype_for(name: str, device: str) -> torch.dtype:
    if device == "cuda" and name == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        raise Skip("bfloat16 needs a GPU of compute capability 8.0 or later: use `--set dtype=auto`")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)


def now(device: str) -> float:
    """The time at which the device has finished all that it was given."""
    if device != "cpu":
        getattr(torch, device).synchronize()
    return time.perf_counter()


def accelerators_in_use() -> list[Any]:
    kinds = (getattr(torch, name, None) for name in ("cuda", "xpu"))
    return [kind for kind in kinds if kind and kind.is_initialized()]


def finish_queued_work() -> None:
    for accelerator in accelerators_in_use():
        accelerator.synchronize()


class Queueing:
    """How much of the time that was measured on a GPU the host spent on queueing the work."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._host_seconds = self._seconds = 0.0

    def add(self, host_seconds: float, seconds: float) -> None:
        self._host_seconds += min(host_seconds, seconds)
        self._seconds += seconds

    def details(self) -> dict[str, bool]:
        return {"host_bound": self._host_seconds >= _HOST_BOUND_SHARE * self._seconds} if self._seconds else {}


queueing = Queueing()  # a process measures one case


def timed(work: Callable[[], T], device: str) -> tuple[T, float]:
    start = now(device)
    value = work()
    if device == "cpu":
        return value, time.perf_counter() - start
    queued, finished = time.perf_counter(), now(device)
    queueing.add(queued - start, finished - start)
    return value, finished - start


class Stopwatch:
    """Marks moments without making the host wait for the device."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def laps(self) -> list[float]:
        pairs = zip(self._marks, self._marks[1:])
        if self._on_gpu:
            torch.cuda.synchronize()
            return [start.elapsed_time(end) / 1e3 for start, end in pairs]
        return [end - start for start, end in pairs]


def reset_peak_memory(device: str) -> None:
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return
    with suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write("5")


def peak_memory_bytes(device: str, allocated: bool = False) -> int:
    """Reserved or allocated memory on a GPU, resident memory on a CPU."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() if allocated else torch.cuda.max_memory_reserved()
    unit = 1 if sys.platform == "darwin" else 1024
    return _kernel_figure("/proc/self/status", "VmHWM:") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def peak_memory_of(work: Callable[[], Any], device: str, keep_workspaces: bool = False) -> int:
    """Of a call of its own, so that neither the compiler nor the timer's buffer counts, nor cuBLAS's workspaces.

    A CUDA graph that the user captured may point into those. Then keep them, and subtract `free_workspaces` at the end.
    """
    reset_peak_memory(device)
    timed(work, device)
    return peak_memory_bytes(device, allocated=True) - (0 if keep_workspaces else free_workspaces(device))


def free_workspaces(device: str) -> int:
    """Returns the bytes that cuBLAS held. They depend on the card, and not on the work."""
    if device != "cuda":
        return 0
    before = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    return before - torch.cuda.memory_allocated()


def free_memory_bytes(device: str) -> int | None:
    if device == "cuda":
        return int(torch.cuda.mem_get_info()[0])
    return _free_host_bytes(own=0)


def _free_host_bytes(own: int) -> int | None:
    free = _kernel_figure("/proc/meminfo", "MemAvailable:")
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as container_limit:
        return min(int(container_limit.read()) - own, free or sys.maxsize)
    return free


def has_room_for_another() -> bool:
    """Whether a second process like this one would fit, in the host's memory and in the GPU's."""
    own = peak_memory_bytes("cpu")
    if (free := _free_host_bytes(own)) is not None and free < _ROOM_TO_SPARE * own:
        return False
    if not torch.cuda.is_initialized():
        return True
    return torch.cuda.mem_get_info()[0] >= _ROOM_TO_SPARE * peak_memory_bytes("cuda") + _CUDA_CONTEXT_BYTES


def _kernel_figure(path: str, label: str) -> int | None:
    with suppress(OSError), open(path) as lines:
        return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(label)), None)
    return None


def metric(unit: str, better: str | None, samples: Iterable[float]) -> dict[str, Any]:
    return {"unit": unit, "better": better, "samples": list(samples)}


def milliseconds(seconds: Iterable[float]) -> dict[str, Any]:
    return metric("ms", "lower", (value * 1e3 for value in seconds))


def save_trace(work: Callable[[], Any], device: str, folder: str = ".") -> None:
    """One more call, under the profiler and after all timing."""
    kinds = torch.profiler.ProfilerActivity
    activities = [kinds.CPU, kinds.CUDA] if device == "cuda" else [kinds.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        timed(work, device)
    profiler.export_chrome_trace(os.path.join(folder, "trace.json"))


def joules_counter() -> Callable[[], float] | None:
    """None where the card or driver has no such counter. The host names the card by UUID."""
    uuid = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
    handle, millijoules = ctypes.c_void_p(), ctypes.c_ulonglong()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        query = nvml.nvmlDeviceGetTotalEnergyConsumption
        if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)):
            return None
    except (OSError, AttributeError):
        return None

    def read() -> float:
        if code := query(handle, ctypes.byref(millijoules)):
            raise OSError(f"NVML's energy counter gave the error {code}")
        return millijoules.value / 1e3

    try:
        read()
    except OSError:
        return None
    return read
