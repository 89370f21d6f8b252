"""Takes samples until the median is known well enough, or the time is spent."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from . import protocol, timing
from .steadiness import Stalls, drift
from .timers import Reading, Timer, Watched, running_shares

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
    """Returns each timer's seconds per call, and the case's details, which are about the last timer.

    The timers alternate, so that the machine's drift hits all alike.
    """
    start = time.perf_counter()
    blocks, warm_up_calls = zip(*(_warm_up(timer, max_seconds) for timer in timers))
    details: dict[str, Any] = {"calls_per_sample": list(blocks), "warm_up_seconds": time.perf_counter() - start}
    calm_the_collector()
    after_warm_up()
    readings: list[list[Reading]] = [[] for _ in timers]
    is_corrected = protocol.takes_turns() and len(timers) == 1 and not _accelerators()  # for waits, by the host

    def once() -> float:
        for read, calls, own in zip(readers, blocks, readings):
            own.append(read(calls))
        last = readings[-1][-1]
        return last.seconds * ((is_corrected and last.running_share) or 1.0)

    def warm_up_again() -> None:
        """The other side has filled the processor's caches. A long call notices that too little to be repeated."""
        for timer, calls in zip(timers, blocks):
            if calls > 1:
                timer(1)

    def awaits_a_stall() -> bool:
        return any(Stalls(own).may_recur(done / calls) for own, done, calls in zip(readings, warm_up_calls, blocks))

    def reason_to_stop(elapsed: float) -> str | None:
        return _reason_to_stop([[reading.seconds for reading in own] for own in readings], elapsed, max_seconds)

    with ExitStack() as stack:
        readers = [stack.enter_context((one if isinstance(one, Watched) else Watched(one)).reader()) for one in timers]
        details |= repeat(once, reason_to_stop, warm_up_again, awaits_a_stall)
    if is_corrected and "turns" in details:
        details |= running_shares(readings[-1])
    if text := drift([reading.seconds for reading in readings[-1]]):
        protocol.flags["drifting"] = text
    stalls = list(map(Stalls, readings))
    seconds = [own.spread() for own in stalls]
    return seconds, details | stalls[-1].details() | {"interval": max(map(relative_interval, seconds))}


def calm_the_collector() -> None:
    gc.collect()
    gc.freeze()  # torch's own objects would make each later collection a pause of tens of milliseconds


def _warm_up(timer: Timer, max_seconds: float) -> tuple[int, int]:
    """Returns how many calls make a sample long enough for the clock, and how many were made."""
    least = _WARM_UP_SECONDS_FOR_TURNS if protocol.takes_turns() else _WARM_UP_SECONDS
    start, calls, done = time.perf_counter(), 1, 0
    while True:
        before = time.perf_counter()
        timer(calls)
        after, done = time.perf_counter(), done + calls
        if after - before < _BLOCK_SECONDS:
            calls *= 2
        elif after - start >= (least if done >= _WARM_UP_CALLS else max_seconds / 5):
            return calls, done


def _reason_to_stop(seconds: list[list[float]], elapsed: float, max_seconds: float) -> str | None:
    count = len(seconds[0])
    long_enough = count >= _FEWEST_FOR_TIGHT and elapsed >= min(_SHORTEST_SECONDS, max_seconds)
    if long_enough and all(relative_interval(values) <= PRECISION for values in seconds):
        return "tight"
    return "time" if count >= _MOST_SAMPLES or (count >= _FEWEST_SAMPLES and elapsed >= max_seconds) else None


def repeat(
    once: Callable[[], float],
    reason_to_stop: Callable[[float], str | None],
    begin_turn: timing.Work = lambda: None,
    must_go_on: Callable[[], bool] = lambda: False,
) -> dict[str, Any]:
    """Calls `once`, which takes a sample and returns its seconds, until the time spent gives a reason to stop.

    In a comparison the host decides for both sides when to stop. Returns the case's details.
    """
    _finish_queued_work()
    in_turns = protocol.takes_turns() and protocol.wait_for_turn(has_room=timing.has_room_for_another())
    timing.queueing.clear()
    began, start = time.time(), time.perf_counter()
    if in_turns:
        details = {"stopped": "turns", "turns": _take_turns(once, reason_to_stop, begin_turn, must_go_on)}
    else:
        once()
        while not (stopped := reason_to_stop(time.perf_counter() - start)) or must_go_on():
            once()
        details = {"stopped": stopped}
    return {**details, "timed": [[began, time.time()]], **timing.queueing.details()}


def _take_turns(
    once: Callable[[], float], reason_to_stop: Callable[[float], Any], begin: timing.Work, must_go_on: timing.Work
) -> list[int]:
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
        report = {"has_enough": bool(reason_to_stop(elapsed)), "must_go_on": must_go_on(), "elapsed": elapsed}
        if not protocol.wait_for_turn(seconds=statistics.median(costs), **report):
            return counts


def _accelerators() -> list[str]:
    return [name for name in ("cuda", "xpu") if hasattr(torch, name) and getattr(torch, name).is_initialized()]


def _finish_queued_work() -> None:
    for device in _accelerators():
        timing.now(device)
