"""For how much of each sample the thread really ran, and did not stand in line for a core behind other programs."""

from __future__ import annotations

import resource
import time
from typing import Any

from .timers import Timer, Work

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
