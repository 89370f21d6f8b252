"""Gathers what the machine did during one case."""

import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nightbench.machine.drivers import driver
from nightbench.machine.load import LoadWatch
from nightbench.machine.other_processes import IDLE_PERCENT, Company, Sign
from nightbench.model.driver import APP_CLOCKS, LOCKED_CLOCK, POWER_CAP, Sensors

# A case's number is a median, which a few slow moments do not move.
_SLOW_SHARE = 0.2
_HELD = 0.95
# An unlocked card at its power cap wanders by about a tenth from one moment to the next.
_HELD_UNLOCKED = 0.85


@dataclass(frozen=True, slots=True)
class Moment:
    at: float  # as time.time()
    sensors: Sensors
    percent: int | None

    @property
    def is_busy(self) -> bool:
        """An idle card lowers its clock, and nothing is lost by that."""
        if self.sensors.slowdowns:
            return True
        return not self.sensors.idle and (self.percent is None or self.percent > IDLE_PERCENT)


@dataclass(frozen=True)
class Speed:
    sm_mhz: float | None  # the median while the case was timed
    throttled: str | None


def judge(
    moments: Sequence[Moment], timed: Sequence[Sequence[float]], set_mhz: int | None, usual_mhz: float | None
) -> Speed:
    """With no `timed` intervals, the whole case counts. `usual_mhz` is from this case's earlier runs."""
    judged = _while_timed(moments, timed)
    clocks = _clocks(judged)
    median = statistics.median(clocks) if clocks else None
    if set_mhz:
        expected, source, held = float(set_mhz), "that was set", _HELD
    elif usual_mhz:
        expected, source, held = usual_mhz, "that is usual for this case", _HELD_UNLOCKED
    else:
        expected, source, held = _upper_quartile(moments), "that it reached", _HELD_UNLOCKED
    has_yardstick = bool(set_mhz or usual_mhz)
    slow = [moment for moment in judged if _is_slow(moment.sensors, held * expected, has_yardstick)]
    if len(slow) < max(min(2, len(judged)), _SLOW_SHARE * len(judged)):
        slow = []
    if not slow and usual_mhz and not set_mhz and median and median < _HELD * usual_mhz:
        slow = [moment for moment in judged if (moment.sensors.sm_mhz or usual_mhz) < _HELD * usual_mhz]
    if not slow:
        return Speed(median, None)
    reasons = Counter(name for moment in slow for name in moment.sensors.slowdowns)
    text = f"{' and '.join(reasons) or 'slowed with no reason given'} in {len(slow)} of {len(judged)} samples"
    if (lows := _clocks(slow)) and (low := statistics.median(lows)) < expected:
        text += f", at {low:.0f} MHz instead of the {expected:.0f} {source}"
    return Speed(median, text)


def _while_timed(moments: Sequence[Moment], timed: Sequence[Sequence[float]]) -> list[Moment]:
    if not timed:
        return [moment for moment in moments if moment.is_busy]
    # Utilisation lags, and a host-bound case keeps it low. Here we know that there was work.
    awake = [moment for moment in moments if not moment.sensors.idle]
    within = [moment for moment in awake if any(start <= moment.at <= end for start, end in timed)]
    # Turns that are shorter than our sampling period can all fall between two samples.
    first, last = min(start for start, _ in timed), max(end for _, end in timed)
    return within or [moment for moment in awake if first <= moment.at <= last and moment.is_busy]


def _clocks(moments: Sequence[Moment]) -> list[int]:
    return [moment.sensors.sm_mhz for moment in moments if moment.sensors.sm_mhz]


def _upper_quartile(moments: Sequence[Moment]) -> float:
    clocks = sorted(_clocks([moment for moment in moments if moment.is_busy]))
    return clocks[len(clocks) * 3 // 4] if clocks else 0.0


def _is_slow(sensors: Sensors, lowest_mhz: float, has_yardstick: bool) -> bool:
    if sensors.braked or (sensors.sm_mhz and sensors.sm_mhz < lowest_mhz):
        return True
    # Where the clock cannot tell, the driver's word is taken. Many a healthy card lives at its power cap.
    return not (sensors.sm_mhz and has_yardstick) and any(name != POWER_CAP for name in sensors.slowdowns)


_ABOVE_THE_LOCK = 1.02
_MOST_STORED = 512


class GpuSampler:
    def __init__(
        self, company: Company, before: Sign | None, tuning: Mapping[str, Any], usual_mhz: float | None = None
    ) -> None:
        self._company, self._gpu = company, company.gpu
        self._tuning, self._usual_mhz = tuning, usual_mhz
        self._shared = before and f"{before.text} before the case"
        self.moments: list[Moment] = []
        self._memory: list[int | None] = []
        self._start = time.time()

    def sample(self) -> None:
        usage = self._company.usage()
        self.moments.append(Moment(time.time(), driver.sensors(self._gpu.uuid), usage.percent))
        self._memory.append(usage.memory_bytes)
        self._shared = self._shared or self._company.during_a_case(usage)

    def finish(self, timed: Sequence[Sequence[float]] = ()) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the telemetry and the flags."""
        if not self.moments:
            self.sample()
        gpu, flags = self._gpu, {}
        locked = self._tuning.get(LOCKED_CLOCK)
        set_mhz = locked or self._tuning.get(APP_CLOCKS, [None, None])[1]
        speed = judge(self.moments, timed, set_mhz, self._usual_mhz)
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


class MachineWatch:
    def __init__(self, samplers: Sequence[GpuSampler], load: LoadWatch, on_first_gpu: bool) -> None:
        self._samplers, self._load = samplers, load
        self.on_first_gpu = on_first_gpu  # of those that the driver lists to the case

    def sample(self) -> None:
        for sampler in self._samplers:
            sampler.sample()

    def finish(self, details: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the telemetry and the flags. `details` are what the case says of itself."""
        cpu, busy = self._load.finish()
        if not self._samplers:
            return {"cpu": cpu}, busy
        finished = [sampler.finish(details.get("timed") or ()) for sampler in self._samplers]
        flags = {name: reason for _, found in finished for name, reason in found.items()}
        # A busy host slows a GPU case only if the GPU has to wait for it.
        flags |= busy if details.get("host_bound") else {}
        return {"cpu": cpu, "gpus": [telemetry for telemetry, _ in finished]}, flags


def clock_of(telemetry: Mapping[str, Any]) -> float | None:
    """The SM clock while the case was timed. Of several cards, the slowest counts."""
    return min(filter(None, (card.get("timed_sm_mhz") for card in telemetry.get("gpus", ()))), default=None)
