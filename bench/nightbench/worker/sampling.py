"""Takes samples until the median is known well enough, or the time is spent."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import protocol, timing
from .timers import RunningShares, Timer, has_thread_clock

PRECISION = 0.01
_FEWEST_SAMPLES, _FEWEST_FOR_TIGHT, _MOST_SAMPLES = 3, 10, 2000
_SHORTEST_SECONDS, _BLOCK_SECONDS, _TURN_SECONDS = 1.0, 0.005, 0.02  # shorter turns would be mostly cold samples
_WARM_UP_SECONDS, _WARM_UP_SECONDS_FOR_TURNS = 0.25, 0.1  # each turn warms up again
_WARM_UP_CALLS = 3  # CUDA graphs replay from the third call


def relative_interval(values: Sequence[float]) -> float:
    """Half the width of the median's distribution-free 95% interval, as a share of the median."""
    ordered, count = sorted(values), len(values)
    outside = max(0, math.floor(count / 2 - 0.98 * math.sqrt(count)))
    median = statistics.median(ordered)
    return (ordered[count - 1 - outside] - ordered[outside]) / 2 / median if median else math.inf


def sample(
    timers: Sequence[Timer], max_seconds: float, after_warm_up: timing.Work = lambda: None
) -> tuple[list[list[float]], dict[str, Any]]:
    """Returns each timer's seconds per call, and the case's details. The timers alternate, so drift hits all alike."""
    start = time.perf_counter()
    blocks = [_warm_up(timer, max_seconds) for timer in timers]
    details: dict[str, Any] = {"calls_per_sample": blocks, "warm_up_seconds": time.perf_counter() - start}
    gc.collect()
    gc.freeze()  # torch's own objects would make each later collection a pause of tens of milliseconds
    after_warm_up()
    seconds: list[list[float]] = [[] for _ in timers]
    is_watched = protocol.takes_turns() and len(timers) == 1 and not _accelerators() and has_thread_clock()
    watched = RunningShares(timers[0]) if is_watched else None

    def once() -> float:
        for timer, calls, values in zip(timers, blocks, seconds):
            values.append((watched or timer)(calls))
        return seconds[-1][-1] * (watched.shares[-1] if watched else 1.0)

    def warm_up_again() -> None:
        """The other side has filled the processor's caches. A long call notices that too little to be repeated."""
        for timer, calls in zip(timers, blocks):
            if calls > 1:
                timer(1)

    details |= repeat(once, lambda elapsed: _reason_to_stop(seconds, elapsed, max_seconds), warm_up_again)
    if watched and "turns" in details:
        details |= watched.details()
    return seconds, details | {"interval": max(map(relative_interval, seconds))}


def _warm_up(timer: Timer, max_seconds: float) -> int:
    """Returns how many calls make a sample long enough for the clock."""
    least = _WARM_UP_SECONDS_FOR_TURNS if protocol.takes_turns() else _WARM_UP_SECONDS
    start, calls, done = time.perf_counter(), 1, 0
    while True:
        before = time.perf_counter()
        timer(calls)
        after, done = time.perf_counter(), done + calls
        if after - before < _BLOCK_SECONDS:
            calls *= 2
        elif after - start >= (least if done >= _WARM_UP_CALLS else max_seconds / 5):
            return calls


def _reason_to_stop(seconds: list[list[float]], elapsed: float, max_seconds: float) -> str | None:
    count = len(seconds[0])
    long_enough = count >= _FEWEST_FOR_TIGHT and elapsed >= min(_SHORTEST_SECONDS, max_seconds)
    if long_enough and all(relative_interval(values) <= PRECISION for values in seconds):
        return "tight"
    return "time" if count >= _MOST_SAMPLES or (count >= _FEWEST_SAMPLES and elapsed >= max_seconds) else None


def repeat(
    once: Callable[[], float], reason_to_stop: Callable[[float], str | None], begin_turn: timing.Work = lambda: None
) -> dict[str, Any]:
    """Calls `once`, which takes a sample and returns its seconds, until the time spent gives a reason to stop.

    In a comparison the host decides for both sides when to stop. Returns the case's details.
    """
    _finish_queued_work()
    in_turns = protocol.takes_turns() and protocol.wait_for_turn(has_room=timing.has_room_for_another())
    timing.queueing.clear()
    began, start = time.time(), time.perf_counter()
    if in_turns:
        details: dict[str, Any] = {"stopped": "turns", "turns": _take_turns(once, reason_to_stop, begin_turn)}
    else:
        once()
        while not (stopped := reason_to_stop(time.perf_counter() - start)):
            once()
        details = {"stopped": stopped}
    return {**details, "timed": [[began, time.time()]], **timing.queueing.details()}


def _take_turns(once: Callable[[], float], reason_to_stop: Callable[[float], Any], begin: timing.Work) -> list[int]:
    """Returns how many samples each turn gave."""
    counts, elapsed = [], 0.0
    while True:
        start = time.perf_counter()
        begin()
        costs = [once()]
        while time.perf_counter() - start < _TURN_SECONDS:
            costs.append(once())
        _finish_queued_work()
        counts.append(len(costs))
        elapsed += time.perf_counter() - start
        if not protocol.wait_for_turn(seconds=statistics.median(costs), has_enough=bool(reason_to_stop(elapsed))):
            return counts


def _accelerators() -> list[str]:
    return [name for name in ("cuda", "xpu") if hasattr(torch, name) and getattr(torch, name).is_initialized()]


def _finish_queued_work() -> None:
    for device in _accelerators():
        timing.now(device)
