"""A case's memory: a call's peak, what is held between calls, and by how much that grows from call to call."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import mmap
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from . import evidence, timing
from .allocations import LEAST_BYTES, all_objects, trace_allocations
from .timing import Work, metric

_UNITS = {"MB": 1e6, "GB": 1e9}
_LEAST_PER_CALL, _LEAST_IN_ALL = 1000, 16_000  # bytes. The allocator's own lists move by less
_SMALL_OBJECT = 32  # bytes at the least. Python keeps those out of malloc
_BATCHES, _FIRST_BATCH_SECONDS, _LARGEST_FIRST_BATCH = 3, 0.03, 200
_MOST_BATCHES, _STEADY = 5, 0.9
_MOST_SECONDS, _MOST_BYTES = 1.0, 200e6  # that following a leak may cost
_CHANGE_OF_A_LEAK = 0.25  # its size is known less exactly than a peak
_CONTAINERS = (list, dict, set, deque)


class Memory:
    """Make it after the first call, whose output must be gone. On a GPU it makes a call at once."""

    def __init__(self, work: Work, device: str, reset: Work | None = None, look: Callable[[Any], object] = id) -> None:
        self._work, self._device, self._reset = work, device, reset or (lambda: None)
        self._at_start = self._growth = self._held = 0.0
        self._peak: float | None = None
        self._workspaces: int | None = None  # what those of single products add to the peak, once that is known
        self._growing: list[Any] | None = None
        self.lines: dict[str, Any] = {}  # for the evidence
        if device == "cpu":
            self._held = _bytes_of_tensors()
        else:  # before the timer's buffer is there
            self._reset()
            timing.reset_gpu_peak(device)
            output = timing.timed(work, device)[0]
            self._peak = getattr(torch, device).max_memory_allocated()
            look(output)

    def begin(self) -> None:
        """After the warm-up."""
        self._at_start = _bytes_in_use()

    def end(self, call: Callable[[int], object], seconds: list[float], sampled: dict[str, Any]) -> None:
        """After the samples. Growth counts only if it goes on in further calls, so a cache that fills is no leak."""
        calls, seconds_per_call = len(seconds) * sampled.get("calls_per_sample", [1])[-1], min(seconds)
        before, deadline = _bytes_in_use(), time.perf_counter() + _MOST_SECONDS
        if (grown := before - self._at_start) < max(_LEAST_IN_ALL, _LEAST_PER_CALL * calls):
            return
        count = int(min(_FIRST_BATCH_SECONDS / max(seconds_per_call, 1e-9), _LARGEST_FIRST_BATCH)) or 1
        count, start = min(count, int(_MOST_BYTES / 4 * calls / grown) or 1), before
        per_call = 0.0
        for batch in range(1, _MOST_BATCHES + 1):
            call(count)
            if (grown := (now := _bytes_in_use()) - before) < max(_LEAST_IN_ALL, _LEAST_PER_CALL * count):
                return
            is_slowing = grown / count < _STEADY * per_call  # a cache may have filled during this batch
            per_call, before, count = grown / count, now, 2 * count
            is_spent = batch > 1 and (time.perf_counter() > deadline or now - start > _MOST_BYTES)
            if (batch >= _BATCHES or is_spent) and not is_slowing:
                break
        self._growth, self._growing = per_call, []
        if evidence.is_wanted():  # only now, as the list keeps containers alive that the next call would free
            sizes = [(each, len(each)) for each in all_objects() if issubclass(type(each), _CONTAINERS)]
            call(1)
            self._growing = [container for container, size in sizes if len(container) > size]

    def trace(self) -> None:
        """Makes one call, after all timing."""
        with evidence.under_the_profiler("the call's allocations") as may_run:
            if may_run:
                self._reset()
                peak, self._workspaces, self.lines = trace_allocations(
                    self._work, self._device, evidence.is_wanted(), self._growing
                )
                self._peak = peak if self._device == "cpu" else self._peak

    def metrics(self, unit: str, gpu_peak: int | None = None) -> dict[str, Any]:
        """Ask last: it frees cuBLAS's workspaces, into which a CUDA graph that the user captured may point.

        `gpu_peak` is for a workload that has its own rule, as its dashboard does.
        """

        def size(amount: float) -> dict[str, Any]:
            return metric(unit, "lower", [amount / _UNITS[unit]])

        if gpu_peak is not None:
            found = {"peak memory": size(gpu_peak)}
        elif self._device != "cpu":
            peak = max(0, (self._peak or 0) - (self._workspaces or 0) - timing.free_workspaces(self._device))
            found = {"peak memory": size(peak) | ({"basis": "with workspaces"} if self._workspaces is None else {})}
        else:
            found = {"held memory": size(max(self._held, LEAST_BYTES))}
            if self._peak is not None:
                peak_memory = {**size(max(self._peak, LEAST_BYTES)), "basis": "what a call allocates"}
                found = {"peak memory": peak_memory, **found}
        growth = {**metric("MB/call", "lower", [self._growth / 1e6]), "min_change": _CHANGE_OF_A_LEAK}
        return {**found, "memory growth": growth}


def _bytes_of_tensors() -> int:
    """Of those that Python can reach, with their gradients."""
    gc.collect()
    objects, kinds = gc.get_objects(), {torch.Tensor, getattr(getattr(torch, "nn", None), "Parameter", None)}
    sizes = {}
    for tensor in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        for each in (tensor, tensor.grad if tensor.is_leaf else None):
            with suppress(RuntimeError, NotImplementedError):  # it is sparse, or fake
                if each is not None and each.device.type == "cpu" and not timing.is_ours(each):
                    sizes[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
    return sum(sizes.values())


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j")]


def _bytes_of_malloc() -> int:
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo
    return int((found := read()).mapped + found.used)


@functools.cache
def _malloc_has_the_tensors() -> bool:
    """It has not under jemalloc or mimalloc, and other C libraries than glibc do not say."""
    try:
        before, tensor = _bytes_of_malloc(), torch.empty(1 << 16, dtype=torch.int8, device="cpu")
        return _bytes_of_malloc() - before >= len(tensor)
    except AttributeError:
        return False


def _bytes_in_use() -> int:
    """On the host and on the GPU. Where the allocator does not say, the process's size stands in."""
    gc.collect()
    on_gpu = sum(int(getattr(torch, device).memory_allocated()) for device in timing.accelerators())
    if _malloc_has_the_tensors():
        return on_gpu + _bytes_of_malloc() + _SMALL_OBJECT * sys.getallocatedblocks()
    with suppress(OSError), open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
        return on_gpu + (resident - shared) * mmap.PAGESIZE
    return on_gpu
