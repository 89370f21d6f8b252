"""Times callables until the median is known well enough, or the time is spent."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import timing

Work = Callable[[], Any]
# Seconds per call, over so many calls.
Timer = Callable[[Work, int], float]

PRECISION = 0.01
_FEWEST_SAMPLES, _FEWEST_FOR_TIGHT = 3, 10
_SHORTEST_SECONDS, _WARM_UP_SECONDS, _BLOCK_SECONDS = 1.0, 0.25, 0.005
_WARM_UP_CALLS = 3  # CUDA graphs replay from the third call
_MOST_SAMPLES = 2000
_FLUSH_BYTES = 256 << 20  # above any card's L2 cache


@dataclass
class Samples:
    seconds: list[list[float]]  # per call, for each callable
    details: dict[str, Any]


def relative_interval(values: Sequence[float]) -> float:
    """Half the width of the median's distribution-free 95% interval, as a share of the median."""
    ordered, count = sorted(values), len(values)
    outside = max(0, math.floor(count / 2 - 0.98 * math.sqrt(count)))
    median = statistics.median(ordered)
    return (ordered[count - 1 - outside] - ordered[outside]) / 2 / median if median else math.inf


def wall_timer(device: str, reset: Work | None = None) -> Timer:
    def back_to_back(work: Work, calls: int) -> float:
        start = timing.now(device)
        for _ in range(calls):
            work()
        return (timing.now(device) - start) / calls

    def reset_between(work: Work, calls: int) -> float:
        assert reset
        total = 0.0
        for _ in range(calls):
            reset()
            total += back_to_back(work, 1)
        return total / calls

    return reset_between if reset else back_to_back


def kernel_timer(device: str, reset: Work | None = None) -> Timer:
    """On a GPU a short kernel is over before the host notices, and would find its inputs in the L2 cache."""
    if device != "cuda":
        return wall_timer(device, reset)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=device)

    def between_events(work: Work, calls: int) -> float:
        pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(calls)]
        for start, end in pairs:
            if reset:
                reset()
            flush.zero_()
            start.record()
            work()
            end.record()
        torch.cuda.synchronize()
        return float(sum(start.elapsed_time(end) for start, end in pairs) / 1e3 / calls)

    return between_events


def _warm_up(work: Work, timer: Timer, max_seconds: float) -> int:
    """Returns how many calls make a sample long enough for the clock."""
    start, calls, done = time.perf_counter(), 1, 0
    while True:
        before = time.perf_counter()
        timer(work, calls)
        after, done = time.perf_counter(), done + calls
        if after - before < _BLOCK_SECONDS:
            calls *= 2
        elif after - start >= (_WARM_UP_SECONDS if done >= _WARM_UP_CALLS else max_seconds / 5):
            return calls


def sample(
    works: Sequence[Work], timer: Timer, max_seconds: float, after_warm_up: Callable[[], None] = lambda: None
) -> Samples:
    """Several callables take turns, so that a drift of the machine meets them alike."""
    start = time.perf_counter()
    blocks = [_warm_up(work, timer, max_seconds) for work in works]
    warm_up_seconds = time.perf_counter() - start
    gc.collect()
    gc.freeze()  # torch's own objects would make each later collection a pause of tens of milliseconds
    after_warm_up()
    seconds: list[list[float]] = [[] for _ in works]
    start, stopped = time.perf_counter(), None
    while stopped is None:
        for work, calls, values in zip(works, blocks, seconds):
            values.append(timer(work, calls))
        stopped = _reason_to_stop(seconds, time.perf_counter() - start, max_seconds)
    details = {
        "stopped": stopped,
        "interval": max(map(relative_interval, seconds)),
        "calls_per_sample": blocks,
        "warm_up_seconds": warm_up_seconds,
    }
    return Samples(seconds, details)


def _reason_to_stop(seconds: list[list[float]], elapsed: float, max_seconds: float) -> str | None:
    count = len(seconds[0])
    long_enough = count >= _FEWEST_FOR_TIGHT and elapsed >= min(_SHORTEST_SECONDS, max_seconds)
    if long_enough and all(relative_interval(values) <= PRECISION for values in seconds):
        return "tight"
    return "time" if count >= _MOST_SAMPLES or (count >= _FEWEST_SAMPLES and elapsed >= max_seconds) else None
