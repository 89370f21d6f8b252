"""Job: time work of known length with our timers, beside a reference that shares no code with them."""

from __future__ import annotations

import statistics
import time
from typing import Any

import torch

from . import sampling, timing
from .protocol import Skip

_KERNEL_SECONDS, _SPIN_SECONDS = (1e-5, 1e-4, 1e-3), (2e-4, 1e-3, 1e-2)
_HOST_SECONDS = 130e-6
_ROUGH_HERTZ = 1.5e9  # the profiler says how long a kernel really is
_SAMPLING_SECONDS, _REPEATS = 0.3, 21


def run(device: str) -> dict[str, Any]:
    return {"readings": _on_gpu() if device == "cuda" else _on_cpu()}


def _reading(what: str, read: float, reference: float) -> dict[str, Any]:
    return {"what": what, "read": read, "reference": reference}


def _laps(work: sampling.Work, device: str) -> list[float]:
    stopwatch = timing.Stopwatch(device)
    stopwatch.mark()
    for _ in range(_REPEATS):
        work()
        stopwatch.mark()
    return stopwatch.laps()


class _Spin:
    """Notes how long each call really took, so that a busy machine lengthens the reference too."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.took: list[float] = []

    def __call__(self) -> None:
        start = now = time.clock_gettime(time.CLOCK_MONOTONIC_RAW)
        while now - start < self._seconds:
            now = time.clock_gettime(time.CLOCK_MONOTONIC_RAW)
        self.took.append(now - start)


def _typical(what: str, read: list[float], references: list[float]) -> dict[str, Any]:
    pairs = sorted(zip(read, references), key=lambda pair: pair[0] / pair[1])
    return _reading(what, *pairs[len(pairs) // 2])


def _on_cpu() -> list[dict[str, Any]]:
    readings = []
    for seconds in _SPIN_SECONDS:
        spin = _Spin(seconds)
        samples = sampling.sample([spin], sampling.kernel_timer("cpu"), _SAMPLING_SECONDS, spin.took.clear)
        [calls] = samples.details["calls_per_sample"]
        blocks = [statistics.fmean(spin.took[start : start + calls]) for start in range(0, len(spin.took), calls)]
        readings.append(_typical("a loop", samples.seconds[0], blocks))
    spin = _Spin(_SPIN_SECONDS[1])
    return [*readings, _typical("a stopwatch's lap", _laps(spin, "cpu"), spin.took)]


def _kernel(seconds: float, host_seconds: float = 0.0) -> sampling.Work:
    def work() -> None:
        if host_seconds:
            time.sleep(host_seconds)
        torch.cuda._sleep(int(seconds * _ROUGH_HERTZ))

    return work


def _sampled(work: sampling.Work, timer: sampling.Timer) -> float:
    return statistics.median(sampling.sample([work], timer, _SAMPLING_SECONDS).seconds[0])


def _on_gpu() -> list[dict[str, Any]]:
    longest, read = _KERNEL_SECONDS[-1], []
    for seconds in _KERNEL_SECONDS:
        for what, host_seconds in (("a kernel", 0.0), ("a kernel with a slow launch", _HOST_SECONDS)):
            read.append((what, seconds, _sampled(_kernel(seconds, host_seconds), sampling.kernel_timer("cuda"))))
    read.append(("a kernel by the wall clock", longest, _sampled(_kernel(longest), sampling.wall_timer("cuda"))))
    read.append(("a stopwatch's lap", longest, statistics.median(_laps(_kernel(longest), "cuda"))))
    # Last, as the profiler slows every later launch.
    references = {seconds: _profiled(_kernel(seconds)) for seconds in _KERNEL_SECONDS}
    return [_reading(what, value, references[seconds]) for what, seconds, value in read]


def _profiled(work: sampling.Work) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(_REPEATS):
            work()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    if not kernels:
        raise Skip("torch's profiler sees no kernel here, so there is nothing to compare the timer with")
    return float(statistics.median(kernel.time_range.elapsed_us() for kernel in kernels)) / 1e6
