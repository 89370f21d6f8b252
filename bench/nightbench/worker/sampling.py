"""Takes samples until the median is known well enough, or the time is spent.

A median hides a stall on every eighth call, and a steady rise. So the samples are also searched for those.
"""

from __future__ import annotations

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from . import protocol, timing
from .timers import Reading, Timer, reader_of, running_shares

PRECISION, _CHANGE_OF_A_LAUNCH = 0.01, 0.1
_FEWEST_SAMPLES, _FEWEST_FOR_TIGHT, _MOST_SAMPLES = 3, 10, 2000
_SHORTEST_SECONDS, _TURN_SECONDS = 1.0, {"go": 0.005, "long": 0.25}
_BLOCK_SECONDS, _BLOCK_SECONDS_FOR_TURNS = 0.005, 0.001
_WARM_UP_SECONDS, _WARM_UP_SECONDS_FOR_TURNS = 0.1, 0.01  # each turn warms up again
_SINGLE_CALLS = 2  # with which it begins
_WARM_UP_CALLS = 3  # CUDA graphs replay from the third call
State = Callable[[float], dict[str, bool]]  # after so many seconds of samples, what the host is told
# A sample is a stall if it is so many times as long as its quickest neighbour, or as a quick sample of the whole case.
_LONG, _LONG_IN_A_RHYTHM, _LONG_IN_A_ROW = 2.0, 1.25, 3.0
_FEWEST_STALLS, _FEWEST_IN_A_RHYTHM = 3, 10  # fewer may be pauses of the machine
_LEAST_SHARE, _SHARE_TO_WAIT_FOR = 0.05, 0.2  # of the time of all other calls
_STRETCHES, _LEAST_STEP, _LEAST_DRIFT = 6, 1.02, 1.5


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
    has_a_spare_core = is_corrected and len(timing.usable_cores()) > 1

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
        # A baseline's timer runs in another process, and takes its readings there.
        readers = [getattr(timer, "read", None) or stack.enter_context(reader_of(timer)) for timer in timers]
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
        turns.take(once, begin_turn)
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

    def take(self, once: Callable[[], float], begin_turn: timing.Work) -> None:
        """Takes samples until the host says that it has enough."""
        while self._word:
            if not self._costs:
                begin_turn()
            self.add(once())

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


class Stalls:
    """The samples that took far longer than the others, even without their waits for a core."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._readings, self._seconds = readings, [reading.seconds for reading in readings]
        slight = self._longer(_LONG_IN_A_RHYTHM)
        self._places = set(slight if _has_rhythm(slight, len(readings)) else self._longer(_LONG))
        self._usual = statistics.median(value for place, value in enumerate(self._seconds) if place not in self._places)
        own = (readings[place].seconds - readings[place].waited for place in self._places)
        self._cost = sum(max(0.0, seconds - self._usual) for seconds in own) / len(readings)  # per call

    def _longer(self, factor: float) -> list[int]:
        quick = sorted(self._seconds)[len(self._seconds) // 4]
        near = (min(self._seconds[max(0, place - 2) : place + 3]) for place in range(len(self._seconds)))
        limits = [min(factor * seconds, _LONG_IN_A_ROW * quick) for seconds in near]
        return [place for place, one in enumerate(self._readings) if one.seconds - one.waited > limits[place]]

    @property
    def recur(self) -> bool:
        return len(self._places) >= _FEWEST_STALLS and self._cost >= _LEAST_SHARE * self._usual

    def may_recur(self, warm_up_samples: float) -> bool:
        """Whether a large stall, seen once or twice, could still come again after as many calls as before."""
        if not 0 < len(self._places) < _FEWEST_STALLS or self._cost < _SHARE_TO_WAIT_FOR * self._usual:
            return False
        places = [-warm_up_samples - 1, *sorted(self._places)]
        return len(self._seconds) - places[-1] <= 1.5 * (places[-1] - places[-2])

    def spread(self) -> list[float]:
        """The samples, with the cost of recurring stalls dealt out evenly over all of them."""
        if not self.recur:
            return self._seconds
        return [(self._usual if at in self._places else value) + self._cost for at, value in enumerate(self._seconds)]

    def details(self) -> dict[str, Any]:
        """With these, the samples as they were taken can be had back."""
        as_taken = {str(place): self._seconds[place] for place in sorted(self._places)}
        return {"stalls": {"seconds_per_call": self._cost, "samples": as_taken}} if self.recur else {}


def _has_rhythm(places: list[int], count: int) -> bool:
    """Whether they come at even gaps from the first sample to the last, as noise does not."""
    if len(places) < _FEWEST_IN_A_RHYTHM:
        return False
    gaps = [later - earlier for earlier, later in zip(places, places[1:])]
    usual = statistics.median_low(gaps)
    allowed = {usual} if usual < 3 else {usual - 1, usual, usual + 1}
    return usual > 1 and sum(gap for gap in gaps if gap in allowed) >= 0.85 * (count - 2 * usual)


def drift(seconds: Sequence[float]) -> str | None:
    """Says so if the calls got slower, or quicker, all the way through. A machine changes its pace in steps."""
    if len(seconds) < _STRETCHES:
        return None
    bounds = [len(seconds) * part // _STRETCHES for part in range(_STRETCHES + 1)]
    levels = [min(seconds[start:end]) for start, end in zip(bounds, bounds[1:])]  # noise only ever adds time
    for word, rising in (("slower", levels), ("quicker", levels[::-1])):
        exceptions = sum(later < _LEAST_STEP * earlier for earlier, later in itertools.combinations(rising, 2))
        if exceptions <= 1 and rising[-1] > _LEAST_DRIFT * rising[0]:
            span = f"from {levels[0] * 1e3:.3g} to {levels[-1] * 1e3:.3g} ms"
            return f"the calls got steadily {word}, {span}, so the time depends on how many are made"
    return None
