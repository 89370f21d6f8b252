"""Ways to time a callable: by the wall clock, or by the GPU's own clock."""

from __future__ import annotations

import functools
import glob
import os
import resource
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from . import timing
from .timing import Work, torch

# Calls its work exactly so many times, and returns the seconds per call. A `reset` comes before each, and is not timed.
Timer = Callable[[int], float]

# A call that takes the host longer than this is more than a launch, so the host's time is part of its cost.
LONGEST_LAUNCH_SECONDS = 0.002
_LEAD_FACTOR, _LEAD_SECONDS = 3, 1e-4
_TRIAL_CALLS, _TRIAL_CYCLES = 4, 2_000_000
_NEARLY_ALL, _OTHER_THREADS = 0.9, 0.02  # shares
_MOST_THREADS = 64  # reading more would leave a gap between samples in which they fall asleep
_NOWHERE: MutableSequence[Any] = deque(maxlen=0)  # drops what it is given


def wall_timer(work: Work, device: str, reset: Work | None = None, latest: MutableSequence[Any] = _NOWHERE) -> Timer:
    """The last call's output stays in `latest` until the next call, which also pays for freeing it."""

    def back_to_back(calls: int) -> None:
        latest.clear()
        for _ in range(calls - 1):
            work()
        latest.append(work())

    def timer(calls: int) -> float:
        if not reset:
            return timing.timed(functools.partial(back_to_back, calls), device)[1] / calls
        total = 0.0
        for _ in range(calls):
            latest.clear()
            reset()
            output, seconds = timing.timed(work, device)
            latest.append(output)
            total += seconds
            del output
        return total / calls

    return timer


def kernel_timer(work: Work, device: str, reset: Work | None = None, latest: MutableSequence[Any] = _NOWHERE) -> Timer:
    """On a GPU a short kernel is over before the host notices, and would find its inputs in the L2 cache."""
    return _EventTimer(work, reset, latest) if device == "cuda" else wall_timer(work, device, reset, latest)


@functools.cache
def flush_buffer() -> Any:
    """Larger than any card's L2 cache, so that writing it empties the cache."""
    return torch.empty(256 << 20, dtype=torch.int8, device="cuda")


class _EventTimer:
    """Queues each call behind a sleeping kernel, so that the events around it enclose no wait for the host."""

    def __init__(self, work: Work, reset: Work | None, latest: MutableSequence[Any]) -> None:
        self._work, self._reset, self._flush = lambda: latest.append(work()), reset, flush_buffer()
        self._latest = latest
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._host_seconds: list[float] = []  # of the first calls
        self._launches: list[float] = []  # the host's seconds for each call of the newest sample
        self._lateness = 0  # the calls that were not yet queued when the GPU reached them, less those that were
        slept = min(self._between_events(lambda: torch.cuda._sleep(_TRIAL_CYCLES))[0] for _ in range(_TRIAL_CALLS))
        self._cycles_per_second = _TRIAL_CYCLES / slept

    def __call__(self, calls: int) -> float:
        self._launches.clear()
        timings = [self._once() for _ in range(calls)]
        clean = [seconds for seconds, is_clean in timings if is_clean]
        return statistics.fmean(clean or [seconds for seconds, _ in timings])

    @property
    def launch_seconds(self) -> float:
        return statistics.median(self._launches)

    def _lead(self) -> float:
        """For how long to keep the GPU busy ahead of a call. Zero where that cannot hide the host."""
        if len(self._host_seconds) < _TRIAL_CALLS or self._lateness > _TRIAL_CALLS:
            return 0.0
        usual = statistics.median_low(self._host_seconds)
        return _LEAD_FACTOR * usual + _LEAD_SECONDS if usual <= LONGEST_LAUNCH_SECONDS else 0.0

    def _once(self) -> tuple[float, bool]:
        """Also says whether the call was timed as planned, which a hiccup of the host can prevent."""
        self._latest.clear()
        if self._reset:
            self._reset()
        self._flush.zero_()
        if lead := self._lead():
            torch.cuda._sleep(int(lead * self._cycles_per_second))
            seconds, host_seconds, is_late = self._between_events(self._work)
            if is_late and host_seconds > LONGEST_LAUNCH_SECONDS:  # no slow launch, but a stall: it counts whole
                return max(seconds, host_seconds), True
            timing.queueing.add(0.0, 0.0 if is_late else seconds)
            self._lateness += 1 if is_late else -1
            return seconds, not is_late
        torch.cuda.synchronize()
        seconds, host_seconds, _ = self._between_events(self._work)
        timing.queueing.add(host_seconds, seconds)
        if len(self._host_seconds) < _TRIAL_CALLS:
            self._host_seconds.append(host_seconds)
        return seconds, True

    def _between_events(self, work: Work) -> tuple[float, float, bool]:
        """The GPU's seconds, the host's seconds, and whether the GPU had to wait for the host."""
        self._start.record()
        before = time.perf_counter()
        work()
        host_seconds = time.perf_counter() - before
        self._end.record()
        self._launches.append(host_seconds)
        is_late = self._start.query()
        torch.cuda.synchronize()
        return self._start.elapsed_time(self._end) / 1e3, host_seconds, is_late


def has_thread_clock() -> bool:
    """Whether a thread's CPU time is exact here. A sandbox may count it in ticks of 10 ms."""
    return hasattr(resource, "RUSAGE_THREAD") and all(time.thread_time_ns() < time.thread_time_ns() for _ in range(3))


class Reading(NamedTuple):
    """One sample, with the part that other programs had in it."""

    seconds: float  # per call
    waited: float = 0.0  # for a free core, per call. Where several threads waited at once, each counts
    running_share: float | None = None  # known only of work that one thread does alone, without ever blocking
    launch: float | None = None  # the host's seconds per call, where a GPU's clock has left them out


@contextmanager
def reader_of(timer: Timer) -> Iterator[Callable[[int], Reading]]:
    """The timer, made to tell also how long its work waited for a core. Ask once the work has started its threads."""
    with ExitStack() as stack:
        counters = []
        for path in glob.glob("/proc/self/task/*/schedstat")[:_MOST_THREADS]:
            with suppress(OSError):
                counters.append(stack.enter_context(open(path, "rb", buffering=0)).fileno())
        yield functools.partial(_read, timer, counters, has_thread_clock())


def _read(timer: Timer, counters: list[int], has_clock: bool, calls: int) -> Reading:
    queued, blocked = _seconds_queued(counters), _times_blocked() if has_clock else 0
    of_process, of_thread, start = time.process_time(), time.thread_time(), time.perf_counter()
    seconds = timer(calls)
    elapsed = time.perf_counter() - start
    of_thread, of_process = time.thread_time() - of_thread, time.process_time() - of_process
    never_blocked = has_clock and _times_blocked() == blocked
    # The second also covers the time that a hypervisor took.
    waited = max(_seconds_queued(counters) - queued, elapsed - of_thread if never_blocked else 0.0, 0.0)
    is_alone = never_blocked and of_process <= (1 + _OTHER_THREADS) * of_thread
    is_known = is_alone and seconds * calls >= _NEARLY_ALL * elapsed  # else a reset took much of the time
    share = min(1.0, of_thread / (seconds * calls)) if is_known else None
    return Reading(seconds, waited / calls, share, getattr(timer, "launch_seconds", None))


def _times_blocked() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _seconds_queued(counters: list[int]) -> float:
    nanoseconds = 0
    for counter in counters:
        with suppress(OSError):  # its thread has ended
            nanoseconds += int(os.pread(counter, 100, 0).split()[1])
    return nanoseconds / 1e9


def running_shares(readings: Sequence[Reading]) -> dict[str, list[float]]:
    """For the case's details, if they are known of nearly all samples."""
    if sum(reading.running_share is not None for reading in readings) < _NEARLY_ALL * len(readings):
        return {}
    return {"running_share": [round(reading.running_share or 1.0, 4) for reading in readings]}
