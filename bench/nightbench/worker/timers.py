"""Two ways to time calls: by the wall clock, or by the GPU's own clock."""

from __future__ import annotations

import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from . import timing

Work = Callable[[], Any]
# Seconds per call. A timer makes exactly as many calls as it is told to.
Timer = Callable[[Work, int], float]

_FLUSH_BYTES = 256 << 20  # above any card's L2 cache
# A call that takes the host longer than this is more than a launch, so the host's time is part of its cost.
LONGEST_LAUNCH_SECONDS = 0.002
_LEAD_FACTOR, _LEAD_SECONDS = 3, 1e-4
_TRIAL_CALLS, _TRIAL_CYCLES = 4, 2_000_000


def wall_timer(device: str, reset: Work | None = None) -> Timer:
    def back_to_back(work: Work, calls: int) -> float:
        def block() -> None:
            for _ in range(calls):
                work()

        return timing.timed(block, device)[1] / calls

    def reset_between(work: Work, calls: int) -> float:
        assert reset
        total = 0.0
        for _ in range(calls):
            reset()
            total += timing.timed(work, device)[1]
        return total / calls

    return reset_between if reset else back_to_back


def kernel_timer(device: str, reset: Work | None = None) -> Timer:
    """On a GPU a short kernel is over before the host notices, and would find its inputs in the L2 cache."""
    return _EventTimer(reset) if device == "cuda" else wall_timer(device, reset)


@dataclass
class _Launches:
    """What one callable has shown so far."""

    host_seconds: list[float] = field(default_factory=list)  # of its first calls
    late: int = 0  # calls that were not yet queued when the GPU reached them
    on_time: int = 0

    def lead(self) -> float:
        """For how long to keep the GPU busy ahead of a call. Zero where that cannot hide the host."""
        if len(self.host_seconds) < _TRIAL_CALLS or self.late > self.on_time + _TRIAL_CALLS:
            return 0.0
        usual = statistics.median_low(self.host_seconds)
        return _LEAD_FACTOR * usual + _LEAD_SECONDS if usual <= LONGEST_LAUNCH_SECONDS else 0.0


class _EventTimer:
    """Queues each call behind a sleeping kernel, so that the events around it enclose no wait for the host."""

    def __init__(self, reset: Work | None) -> None:
        self._reset = reset
        self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device="cuda")
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._launches: dict[int, _Launches] = {}
        slept = min(self._between_events(lambda: torch.cuda._sleep(_TRIAL_CYCLES))[0] for _ in range(_TRIAL_CALLS))
        self._cycles_per_second = _TRIAL_CYCLES / slept

    def __call__(self, work: Work, calls: int) -> float:
        launches = self._launches.setdefault(id(work), _Launches())
        timings = [self._once(work, launches) for _ in range(calls)]
        clean = [seconds for seconds, is_clean in timings if is_clean]
        return statistics.fmean(clean or [seconds for seconds, _ in timings])

    def _once(self, work: Work, launches: _Launches) -> tuple[float, bool]:
        """Also says whether the call was timed as planned, which a hiccup of the host can prevent."""
        if self._reset:
            self._reset()
        self._flush.zero_()
        if lead := launches.lead():
            torch.cuda._sleep(int(lead * self._cycles_per_second))
        else:
            torch.cuda.synchronize()
        seconds, host_seconds, is_late = self._between_events(work)
        timing.queueing.add(0.0 if lead else host_seconds, 0.0 if lead and is_late else seconds)
        if lead:
            launches.late += is_late
            launches.on_time += not is_late
        elif len(launches.host_seconds) < _TRIAL_CALLS:
            launches.host_seconds.append(host_seconds)
        return seconds, not (lead and is_late)

    def _between_events(self, work: Work) -> tuple[float, float, bool]:
        """The GPU's seconds, the host's seconds, and whether the GPU had to wait for the host."""
        self._start.record()
        before = time.perf_counter()
        work()
        host_seconds = time.perf_counter() - before
        self._end.record()
        is_late = self._start.query()
        torch.cuda.synchronize()
        return self._start.elapsed_time(self._end) / 1e3, host_seconds, is_late


_NEARLY_ALL = 0.9
_OTHER_THREADS = 0.02  # of this thread's CPU time


def _times_blocked() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def can_be_known() -> bool:
    """A sandbox may count CPU time in ticks of 10 ms."""
    return hasattr(resource, "RUSAGE_THREAD") and all(time.thread_time_ns() < time.thread_time_ns() for _ in range(3))


class RunningShares:
    """Wraps a timer. Its shares say something only of work that one thread does alone, without ever blocking."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self.shares: list[float] = []
        self._plain = 0

    def __call__(self, work: Work, calls: int) -> float:
        blocked, of_process, of_thread = _times_blocked(), time.process_time(), time.thread_time()
        start = time.perf_counter()
        seconds = self._timer(work, calls)
        elapsed = time.perf_counter() - start
        of_thread, of_process = time.thread_time() - of_thread, time.process_time() - of_process
        is_alone = of_process <= (1 + _OTHER_THREADS) * of_thread and _times_blocked() == blocked
        is_plain = is_alone and seconds * calls >= _NEARLY_ALL * elapsed  # else a reset took much of the time
        self._plain += is_plain
        self.shares.append(min(1.0, of_thread / (seconds * calls)) if is_plain else 1.0)
        return seconds

    def details(self) -> dict[str, Any]:
        is_telling = self._plain >= _NEARLY_ALL * len(self.shares)
        return {"running_share": [round(share, 4) for share in self.shares]} if is_telling else {}
