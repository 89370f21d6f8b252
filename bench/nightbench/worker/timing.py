"""The meters that every workload shares: a clock that waits for the device, peak memory, and the GPU's energy."""

from __future__ import annotations

import ctypes
import os
import random
import resource
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeVar

from .protocol import Skip


class _Torch:
    """Imports it on first use: a pytest or asv benchmark may not need it, and its environment may lack it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules.get("torch") or import_module("torch"), name)


torch: Any = _Torch()
T = TypeVar("T")
Work = Callable[[], Any]
_HOST_BOUND_SHARE = 0.75
_ROOM_TO_SPARE, _CUDA_CONTEXT_BYTES = 1.25, 1 << 30


def dtype_for(name: str, device: str) -> Any:
    if device == "cuda" and name == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        raise Skip("bfloat16 needs a GPU of compute capability 8.0 or later: use `--set dtype=auto`")
    return getattr(torch, name)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        import_module("numpy.random").seed(seed % (1 << 32))


def as_ours(tensor: T) -> T:
    """Keeps a tensor of nightbench's own out of the case's memory."""
    vars(tensor)["of_nightbench"] = True
    return tensor


def is_ours(tensor: object) -> bool:
    return "of_nightbench" in vars(tensor)


def metric(unit: str, better: str | None, samples: Iterable[float]) -> dict[str, Any]:
    return {"unit": unit, "better": better, "samples": list(samples)}


def milliseconds(seconds: Iterable[float], better: str | None = "lower") -> dict[str, Any]:
    return metric("ms", better, (value * 1e3 for value in seconds))


def now(device: str) -> float:
    """Waits until the device has finished all that it was given, and returns the time."""
    if device != "cpu":
        getattr(torch, device).synchronize()
    return time.perf_counter()


def accelerators() -> list[str]:
    """Those that this process has begun to use."""
    loaded = sys.modules.get("torch")
    return [name for name in ("cuda", "xpu") if hasattr(loaded, name) and getattr(loaded, name).is_initialized()]


def finish_queued_work() -> None:
    for device in accelerators():
        now(device)


class Queueing:
    """Counts how much of the time that was measured on a GPU the host spent on queueing the work."""

    _host_seconds = _seconds = 0.0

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
        self._gpu = None if device == "cpu" else getattr(torch, device)
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._gpu:
            self._marks.append(self._gpu.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def laps(self) -> list[float]:
        pairs = zip(self._marks, self._marks[1:])
        if self._gpu:
            self._gpu.synchronize()
            return [start.elapsed_time(end) / 1e3 for start, end in pairs]
        return [end - start for start, end in pairs]


def reset_gpu_peak(device: str) -> None:
    getattr(torch, device).empty_cache()
    getattr(torch, device).reset_peak_memory_stats()


def resident_peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return _proc_bytes("/proc/self/status", "VmHWM:") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def free_workspaces(device: str) -> int:
    """Frees cuBLAS's workspaces and returns their size. It depends on the card, so peak memory leaves it out."""
    if device != "cuda":
        return 0
    before = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    return int(before - torch.cuda.memory_allocated())


def free_memory_bytes(device: str) -> float:
    return _free_host_bytes(own=0) if device == "cpu" else getattr(torch, device).mem_get_info()[0]


def _free_host_bytes(own: int) -> float:
    """Infinite where the system does not say. `own` is what this process takes of a container's limit."""
    free = _proc_bytes("/proc/meminfo", "MemAvailable:") or float("inf")
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as container_limit:
        return min(int(container_limit.read()) - own, free)
    return free


def usable_cores() -> set[int]:
    """Empty where the system does not say."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def has_room_for_another() -> bool:
    """Whether a second process like this one would fit, in the host's memory and in the GPU's."""
    for device in accelerators():
        needed = _ROOM_TO_SPARE * getattr(torch, device).max_memory_reserved() + _CUDA_CONTEXT_BYTES
        if free_memory_bytes(device) < needed:
            return False
    own = resident_peak_bytes()
    return _free_host_bytes(own) >= _ROOM_TO_SPARE * own


def _proc_bytes(path: str, label: str) -> int | None:
    with suppress(OSError), open(path) as lines:
        return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(label)), None)
    return None


def joules_counter() -> Callable[[], float] | None:
    """Returns a function that reads the GPU's energy counter, or None where the card or the driver has none."""
    uuid = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]  # the host names the card by its UUID
    handle, millijoules = ctypes.c_void_p(), ctypes.c_ulonglong()

    def read() -> float:
        if code := nvml.nvmlDeviceGetTotalEnergyConsumption(handle, ctypes.byref(millijoules)):
            raise OSError(f"NVML's energy counter gave the error {code}")
        return millijoules.value / 1e3

    with suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")  # the worker has no pynvml
        if not (nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle))):
            read()
            return read
    return None
