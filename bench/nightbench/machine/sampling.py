"""Samples a GPU while a case runs, and judges whether the case had the card to itself at full speed."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from nightbench.machine import throttling
from nightbench.machine.drivers import driver
from nightbench.machine.other_processes import Company, Sign
from nightbench.model.driver import APP_CLOCKS, LOCKED_CLOCK

_ABOVE_THE_LOCK = 1.02
_MOST_STORED = 512


class GpuSampler:
    def __init__(
        self, company: Company, before: Sign | None, tuning: Mapping[str, Any], usual_mhz: float | None = None
    ) -> None:
        self._company, self._gpu = company, company.gpu
        self._tuning, self._usual_mhz = tuning, usual_mhz
        self._shared = before and f"{before.text} before the case"
        self.moments: list[throttling.Moment] = []
        self._memory: list[int | None] = []
        self._start = time.time()

    def sample(self) -> None:
        usage = self._company.usage()
        self.moments.append(throttling.Moment(time.time(), driver.sensors(self._gpu.uuid), usage.percent))
        self._memory.append(usage.memory_bytes)
        self._shared = self._shared or self._company.during_a_case(usage)

    def finish(self, timed: Sequence[Sequence[float]] = ()) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the telemetry and the flags."""
        if not self.moments:
            self.sample()
        gpu, flags = self._gpu, {}
        locked = self._tuning.get(LOCKED_CLOCK)
        set_mhz = locked or self._tuning.get(APP_CLOCKS, [None, None])[1]
        speed = throttling.judge(self.moments, timed, set_mhz, self._usual_mhz)
        if speed.throttled:
            flags["throttled"] = f"{gpu}: {speed.throttled}. Try a lower --clock"
        highest = max(moment.sensors.sm_mhz or 0 for moment in self.moments)
        if locked and highest > _ABOVE_THE_LOCK * locked:
            clocks = f"{highest} MHz, above its lock of {locked}"
            flags["unlocked"] = f"{gpu} ran at {clocks}: someone reset it, or the driver was reloaded"
        if self._shared:
            flags["shared"] = f"{gpu}: {self._shared}"
        elif after := self._company.settled():
            flags["shared"] = f"{gpu}: {after.text} after the case"
        if any(moment.sensors.lost for moment in self.moments):
            flags["gpu-lost"] = f"{gpu} fell off the bus"
        return {"uuid": gpu.uuid, "timed_sm_mhz": speed.sm_mhz, **self._columns()}, flags

    def _columns(self) -> dict[str, list[Any]]:
        stride = -(-len(self.moments) // _MOST_STORED)
        moments = self.moments[::stride]
        return {
            "seconds": [round(moment.at - self._start, 2) for moment in moments],
            "sm_mhz": [moment.sensors.sm_mhz for moment in moments],
            "memory_mhz": [moment.sensors.memory_mhz for moment in moments],
            "temperature_c": [moment.sensors.temperature_c for moment in moments],
            "power_w": [moment.sensors.power_w for moment in moments],
            "memory_used_bytes": self._memory[::stride],
            "utilisation_percent": [moment.percent for moment in moments],
            "clock_event_reasons": [moment.sensors.reasons for moment in moments],
        }
