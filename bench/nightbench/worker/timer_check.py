"""Job: time work of known length with our timers, beside a reference that shares no code with them."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from . import sampling, timing
from .protocol import Skip
from .timers import kernel_timer, wall_timer

_KERNEL_SECONDS, _SPIN_SECONDS = (1e-5, 1e-4, 1e-3), (2e-4, 1e-3, 1e-2)
_HOST_SECONDS = 130e-6
_ROUGH_HERTZ = 1.5e9  # the profiler says how long a kernel really is
_SAMPLING_SECONDS, _REPEATS = 0.3, 21


def run(device: str) -> dict[str, Any]:
    found = _on_gpu() if device == "cuda" else _on_cpu()
    return {"readings": [{"what": what, "read": read, "reference": reference} for what, read, reference in found]}


def _laps(work: timing.Work, device: str) -> list[float]:
    stopwatch = timing.Stopwatch(device)
    stopwatch.mark()
    for _ in range(_REPEATS):
        work()
        stopwatch.mark()
    return stopwatch.laps()


def _on_cpu() -> Iterator[tuple[str, float, float]]:
    took: list[float] = []  # what each call really took, so that a busy machine lengthens the reference too

    def spin(seconds: float) -> timing.Work:
        def work() -> None:
            start = now = time.clock_gettime(time.CLOCK_MONOTONIC_RAW)
            while now - start < seconds:
                now = time.clock_gettime(time.CLOCK_MONOTONIC_RAW)
            took.append(now - start)

        return work

    def typical(what: str, read: list[float], calls: int) -> tuple[str, float, float]:
        references = [statistics.fmean(took[start : start + calls]) for start in range(0, len(took), calls)]
        pairs = sorted(zip(read, references), key=lambda pair: pair[0] / pair[1])
        return (what, *pairs[len(pairs) // 2])

    for seconds in _SPIN_SECONDS:
        [read], details = sampling.sample([kernel_timer(spin(seconds), "cpu")], _SAMPLING_SECONDS, took.clear)
        yield typical("a loop", read, details["calls_per_sample"][0])
    took.clear()
    yield typical("a stopwatch's lap", _laps(spin(_SPIN_SECONDS[1]), "cpu"), 1)


def _kernel(seconds: float, host_seconds: float = 0.0) -> timing.Work:
    def work() -> None:
        if host_seconds:
            time.sleep(host_seconds)
        torch.cuda._sleep(int(seconds * _ROUGH_HERTZ))

    return work


def _on_gpu() -> list[tuple[str, float, float]]:
    longest, launches = _KERNEL_SECONDS[-1], {"a kernel": 0.0, "a kernel with a slow launch": _HOST_SECONDS}
    trials = [(what, s, kernel_timer(_kernel(s, launches[what]), "cuda")) for s in _KERNEL_SECONDS for what in launches]
    trials.append(("a kernel by the wall clock", longest, wall_timer(_kernel(longest), "cuda")))
    read = [(what, seconds, sampling.sample([timer], _SAMPLING_SECONDS)[0][0]) for what, seconds, timer in trials]
    read.append(("a stopwatch's lap", longest, _laps(_kernel(longest), "cuda")))
    # Last, as the profiler slows every later launch.
    references = {seconds: _profiled(_kernel(seconds)) for seconds in _KERNEL_SECONDS}
    return [(what, statistics.median(samples), references[seconds]) for what, seconds, samples in read]


def _profiled(work: timing.Work) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(_REPEATS):
            work()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() or () if event.device_type.name == "CUDA"]
    if not kernels:
        raise Skip("torch's profiler sees no kernel here, so there is nothing to compare the timer with")
    return float(statistics.median(kernel.time_range.elapsed_us() for kernel in kernels)) / 1e6
