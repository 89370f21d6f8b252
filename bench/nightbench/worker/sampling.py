"""Takes samples until the median is known well enough, or the time is spent."""

from __future__ import annotations

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from . import protocol, timing
from .steadiness import Stalls, drift
from .timers import Reading, Timer, Watched, running_shares

PRECISION, _CHANGE_OF_A_LAUNCH = 0.01, 0.1
_FEWEST_SAMPLES, _FEWEST_FOR_TIGHT, _MOST_SAMPLES = 3, 10, 2000
_SHORTEST_SECONDS, _TURN_SECONDS = 1.0, {"go": 0.005, "long": 0.25}
_BLOCK_SECONDS, _BLOCK_SECONDS_FOR_TURNS = 0.005, 0.001
_WARM_UP_SECONDS, _WARM_UP_SECONDS_FOR_TURNS = 0.1, 0.01  # each turn warms up again
_SINGLE_CALLS = 2  # with which it begins
_WARM_UP_CALLS = 3  # CUDA graphs replay from the third call
State = Callable[[float], dict[str, bool]]  # after so many seconds of samples, what the host is told


def relative_interval(values: Sequence[float]) -> float:
    """Half the width of the median's distribution-free 95% interval, as a share of the median."""
    ordered, count = sorted(values), len(values)
    outside = max(0, math.floor(count / 2 - 0.98 * math.sqrt(count)))
    median = statistics.median(ordered)
    return (ordered[count - 1 - outside] - ordered[outside]) / 2 / median if median else math.inf


def sample(
    timers: Sequence[Timer],
    max_seconds: float,
    after_warm_up: timing.Work = lambda: None,
    between: timing.Work = lambda: None,
) -> tuple[list[list[float]], dict[str, Any]]:
    """Returns each timer's seconds per call, and the case's details, which are about the last timer.

    The timers alternate, so that the machine's drift hits all alike. `between` follows each sample, and each
    of a timer's first two calls.
    """
    start = time.perf_counter()
    blocks, warm_up_calls, call_seconds = zip(*(_warm_up(timer, max_seconds, between) for timer in timers))
    details: dict[str, Any] = {"calls_per_sample": list(blocks), "warm_up_seconds": time.perf_counter() - start}
    calm_the_collector()
    after_warm_up()
    readings: list[list[Reading]] = [[] for _ in timers]
    owed: dict[int, float] = {}  # by timer, seconds that its next sample takes over
    is_corrected = protocol.takes_turns() and len(timers) == 1 and not timing.accelerators()  # for waits, by the host
    has_a_spare_core = is_corrected and len(getattr(os, "sched_getaffinity", range)(0)) > 1

    def once() -> float:
        for place, (read, calls) in enumerate(zip(readers, blocks)):
            reading = read(calls)
            readings[place].append(reading._replace(seconds=reading.seconds + owed.pop(place, 0.0) / calls))
        between()
        last = readings[-1][-1]
        return last.seconds * ((is_corrected and last.running_share) or 1.0)

    def warm_up_again() -> None:
        """The other side has filled the processor's caches. A long call notices that too little to be repeated."""
        for place, (read, usual) in enumerate(zip(readers, call_seconds)):
            if usual < _BLOCK_SECONDS and (excess := (one := read(1)).seconds - one.waited - usual) > _BLOCK_SECONDS:
                owed[place] = excess  # no cold cache, but a stall

    def progress() -> dict[str, bool]:
        stalls = (Stalls(own).may_recur(done / calls) for own, done, calls in zip(readings, warm_up_calls, blocks))
        return {"must_go_on": any(stalls), "leaves_a_core": has_a_spare_core and bool(running_shares(readings[-1]))}

    def reason_to_stop(elapsed: float) -> str | None:
        return _reason_to_stop([[reading.seconds for reading in own] for own in readings], elapsed, max_seconds)

    with ExitStack() as stack:
        readers = [stack.enter_context((one if isinstance(one, Watched) else Watched(one)).reader()) for one in timers]
        details |= repeat(once, reason_to_stop, warm_up_again, progress)
    if is_corrected and "turns" in details:
        details |= running_shares(readings[-1])
    if text := drift([reading.seconds for reading in readings[-1]]):
        protocol.flags["drifting"] = text
    if launches := [reading.launch for reading in readings[-1] if reading.launch is not None]:
        details["launch_seconds"] = launches
    stalls = list(map(Stalls, readings))
    seconds = [own.spread() for own in stalls]
    return seconds, details | stalls[-1].details() | {"interval": max(map(relative_interval, seconds))}


def launch_metrics(details: dict[str, Any]) -> dict[str, Any]:
    """Takes the host's times out of what `sample` has returned. Python is noisier than a kernel."""
    seconds = details.pop("launch_seconds", None)
    return {"launch time": {**timing.milliseconds(seconds), "min_change": _CHANGE_OF_A_LAUNCH}} if seconds else {}


def calm_the_collector() -> None:
    gc.collect()
    protocol.note_open_files()
    gc.freeze()  # torch's own objects would make each later collection a pause of tens of milliseconds


def _warm_up(timer: Timer, max_seconds: float, after_a_call: timing.Work) -> tuple[int, int, float]:
    """Returns how many calls make a sample long enough for the clock, how many were made, and what one took."""
    least = _WARM_UP_SECONDS_FOR_TURNS if protocol.takes_turns() else _WARM_UP_SECONDS
    block = _BLOCK_SECONDS_FOR_TURNS if protocol.takes_turns() else _BLOCK_SECONDS
    start, calls, done, quickest, was_long = time.perf_counter(), 1, 0, math.inf, False
    while True:
        before = time.perf_counter()
        timer(calls)
        after, done = time.perf_counter(), done + calls
        if done <= _SINGLE_CALLS:
            after_a_call()
        quickest = min(quickest, (after - before) / calls)
        is_settled = was_long and done >= _WARM_UP_CALLS  # one pause must not decide the size of all samples
        if not (was_long := after - before >= block):
            calls *= 2 if done >= _SINGLE_CALLS else 1
        elif after - start >= (least if is_settled else max_seconds / 5):
            return calls, done, quickest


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
    progress: Callable[[], dict[str, bool]] = lambda: {"must_go_on": False},
) -> dict[str, Any]:
    """Calls `once`, which takes a sample and returns its seconds, until the time spent gives a reason to stop.

    In a comparison the host decides for both sides when to stop. Returns the case's details.
    """
    turns = Turns.begin(lambda elapsed: {"has_enough": bool(reason_to_stop(elapsed)), **progress()})
    timing.queueing.clear()
    began, start = time.time(), time.perf_counter()
    if turns:
        while not turns.are_over:
            if turns.is_new:
                begin_turn()
            turns.add(once())
        details = turns.details()
    else:
        once()
        while not (stopped := reason_to_stop(time.perf_counter() - start)) or progress()["must_go_on"]:
            once()
        details = {"stopped": stopped}
    return {**details, "timed": [[began, time.time()]], **timing.queueing.details()}


class Turns:
    """Lets the other side of a comparison run between the samples that it is told of."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._word: str | None = "go"
        self._counts: list[int] = []
        self._costs: list[float] = []
        self._start, self._elapsed = time.perf_counter(), 0.0

    @classmethod
    def begin(cls, state: State) -> Turns | None:
        """Waits until the other side is set up too. None if this one measures alone."""
        timing.finish_queued_work()
        has_partner = protocol.takes_turns() and protocol.wait_for_turn(has_room=timing.has_room_for_another())
        return cls(state) if has_partner else None

    @property
    def are_over(self) -> bool:
        return not self._word

    @property
    def is_new(self) -> bool:
        return not self._costs

    def add(self, seconds: float) -> None:
        self._costs.append(seconds)
        if self._word and time.perf_counter() - self._start >= _TURN_SECONDS[self._word]:
            timing.finish_queued_work()
            self._counts.append(len(self._costs))
            self._elapsed += time.perf_counter() - self._start
            report = {**self._state(self._elapsed), "elapsed": self._elapsed}
            self._word = protocol.wait_for_turn(seconds=statistics.median(self._costs), **report)
            self._costs, self._start = [], time.perf_counter()

    def details(self) -> dict[str, Any]:
        """With how many samples each turn gave."""
        return {"stopped": "turns", "turns": self._counts + ([len(self._costs)] if self._costs else [])}
