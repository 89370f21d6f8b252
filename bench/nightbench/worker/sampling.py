"""Times callables until the median is known well enough, or the time is spent."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import protocol, timers, timing
from .timers import Timer, Work, kernel_timer, wall_timer

__all__ = ["Samples", "Timer", "Work", "kernel_timer", "relative_interval", "repeat", "sample", "wall_timer"]

# Given the seconds spent on samples so far, says in a word why they are enough.
ReasonToStop = Callable[[float], "str | None"]

PRECISION = 0.01
_FEWEST_SAMPLES, _FEWEST_FOR_TIGHT = 3, 10
_SHORTEST_SECONDS, _BLOCK_SECONDS, _TURN_SECONDS = 1.0, 0.005, 0.02  # shorter turns would be mostly cold samples
_WARM_UP_SECONDS, _WARM_UP_SECONDS_FOR_TURNS = 0.25, 0.1  # each turn warms up again
_WARM_UP_CALLS = 3  # CUDA graphs replay from the third call
_MOST_SAMPLES = 2000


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


def _warm_up(work: Work, timer: Timer, max_seconds: float) -> int:
    """Returns how many calls make a sample long enough for the clock."""
    least = _WARM_UP_SECONDS_FOR_TURNS if protocol.takes_turns() else _WARM_UP_SECONDS
    start, calls, done = time.perf_counter(), 1, 0
    while True:
        before = time.perf_counter()
        timer(work, calls)
        after, done = time.perf_counter(), done + calls
        if after - before < _BLOCK_SECONDS:
            calls *= 2
        elif after - start >= (least if done >= _WARM_UP_CALLS else max_seconds / 5):
            return calls


def sample(
    works: Sequence[Work], timer: Timer, max_seconds: float, after_warm_up: Callable[[], None] = lambda: None
) -> Samples:
    """Several callables alternate, so that a drift of the machine meets them alike."""
    start = time.perf_counter()
    blocks = [_warm_up(work, timer, max_seconds) for work in works]
    warm_up_seconds = time.perf_counter() - start
    gc.collect()
    gc.freeze()  # torch's own objects would make each later collection a pause of tens of milliseconds
    after_warm_up()
    seconds: list[list[float]] = [[] for _ in works]
    is_watched = (
        protocol.takes_turns() and len(works) == 1 and not timing.accelerators_in_use() and timers.can_be_known()
    )
    watched = timers.RunningShares(timer) if is_watched else None

    def once() -> float:
        for work, calls, values in zip(works, blocks, seconds):
            values.append((watched or timer)(work, calls))
        return seconds[-1][-1] * (watched.shares[-1] if watched else 1.0)

    def warm_up_again() -> None:
        """The other side has filled the processor's caches. A long call notices too little to be repeated."""
        for work, calls in zip(works, blocks):
            if calls > 1:
                timer(work, 1)

    details = _measure(once, lambda elapsed: _reason_to_stop(seconds, elapsed, max_seconds), warm_up_again)
    details.update(watched.details() if watched and "turns" in details else {})
    interval = max(map(relative_interval, seconds))
    return Samples(
        seconds, {**details, "interval": interval, "calls_per_sample": blocks, "warm_up_seconds": warm_up_seconds}
    )


def repeat(once: Callable[[], float], reason_to_stop: ReasonToStop) -> dict[str, Any]:
    """For a workload that warms up and keeps its samples itself. `once` takes one, and returns its seconds.

    Returns the case's details. In a comparison the two sides decide together when to stop.
    """
    return _measure(once, reason_to_stop, lambda: None)


def _measure(once: Callable[[], float], reason_to_stop: ReasonToStop, warm_up: Work) -> dict[str, Any]:
    timing.finish_queued_work()
    in_turns = protocol.takes_turns() and protocol.wait_for_turn(has_room=timing.has_room_for_another())
    timing.queueing.clear()
    began, start = time.time(), time.perf_counter()
    if in_turns:
        details: dict[str, Any] = {"stopped": "turns", "turns": _take_turns(once, reason_to_stop, warm_up)}
    else:
        once()
        while not (stopped := reason_to_stop(time.perf_counter() - start)):
            once()
        details = {"stopped": stopped}
    return {**details, "timed": [[began, time.time()]], **timing.queueing.details()}


def _take_turns(once: Callable[[], float], reason_to_stop: ReasonToStop, warm_up: Work) -> list[int]:
    """Returns how many samples each turn gave."""
    counts, elapsed = [], 0.0
    while True:
        start = time.perf_counter()
        warm_up()
        costs = [once()]
        while time.perf_counter() - start < _TURN_SECONDS:
            costs.append(once())
        timing.finish_queued_work()
        counts.append(len(costs))
        elapsed += time.perf_counter() - start
        if not protocol.wait_for_turn(seconds=statistics.median(costs), has_enough=bool(reason_to_stop(elapsed))):
            return counts


def _reason_to_stop(seconds: list[list[float]], elapsed: float, max_seconds: float) -> str | None:
    count = len(seconds[0])
    long_enough = count >= _FEWEST_FOR_TIGHT and elapsed >= min(_SHORTEST_SECONDS, max_seconds)
    if long_enough and all(relative_interval(values) <= PRECISION for values in seconds):
        return "tight"
    return "time" if count >= _MOST_SAMPLES or (count >= _FEWEST_SAMPLES and elapsed >= max_seconds) else None
