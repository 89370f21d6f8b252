"""What else the CPUs did while a case ran."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from nightbench.results.machine import usable_cpus

# The kernel counts in ticks of 10 ms, which say little about a shorter case.
_SHORTEST_JUDGED_SECONDS = 0.5
_BUSY_CORES, _BUSY_SHARE, _BUSY_STEAL_PERCENT = 0.5, 0.1, 5.0


def _busy_and_stolen_seconds(cpus: list[int]) -> tuple[float, float]:
    every = psutil.cpu_times(percpu=True)
    times = [every[cpu] for cpu in cpus] if max(cpus) < len(every) else every
    return sum(t.user + t.nice + t.system for t in times), sum(getattr(t, "steal", 0.0) for t in times)


def _governor(cpu: int) -> str | None:
    with suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor").read_text().strip()
    return None


class LoadWatch:
    def __init__(self) -> None:
        self._cpus = usable_cpus()
        self._load_before = os.getloadavg()[0]
        self._start, self._host_cpu = time.monotonic(), time.process_time()
        self._busy, self._stolen = _busy_and_stolen_seconds(self._cpus)

    def finish(self, case_cpu_seconds: float | None) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the telemetry and the flags. The case's own CPU time is unknown inside a container."""
        seconds = time.monotonic() - self._start
        busy, stolen = _busy_and_stolen_seconds(self._cpus)
        steal_percent = 100 * (stolen - self._stolen) / (seconds * len(self._cpus))
        others = None
        if case_cpu_seconds is not None and seconds >= _SHORTEST_JUDGED_SECONDS:
            ours = case_cpu_seconds + time.process_time() - self._host_cpu
            others = round(max(0.0, busy - self._busy - ours) / seconds, 2)
        flags = {}
        if others is not None and others >= max(_BUSY_CORES, _BUSY_SHARE * len(self._cpus)):
            flags["busy"] = f"other processes used {others:.1f} of {len(self._cpus)} cores"
        elif seconds >= _SHORTEST_JUDGED_SECONDS and steal_percent >= _BUSY_STEAL_PERCENT:
            flags["busy"] = f"the hypervisor took {steal_percent:.0f}% of the CPU time"
        telemetry = {
            "governor": _governor(self._cpus[0]),
            "load_before": self._load_before,
            "load_after": os.getloadavg()[0],
            "steal_percent": round(steal_percent, 2),
            "cores_used_by_others": others,
        }
        return telemetry, flags
