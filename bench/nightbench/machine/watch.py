"""Samples the GPUs while a case runs, and flags the case unless it had them to itself at full speed.

Speed is judged by the SM clock. The driver's reasons only explain a slowdown: a card can report its power cap at full
speed, and slow down in silence.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nightbench.machine.host import LoadWatch
from nightbench.machine.other_processes import IDLE_PERCENT, Neighbours, Patience
from nightbench.model.driver import LOCKED_CLOCK, POWER_CAP, Sensors, Tuning
from nightbench.model.run import CaseRecord

# A case's number is a median, which a few slow moments do not move.
_SLOW_SHARE = 0.2
_HELD = 0.95
# An unlocked card at its power cap wanders by about a tenth from one moment to the next.
_HELD_UNLOCKED = 0.85
_ABOVE_THE_LOCK = 1.02
_MOST_STORED = 512


@dataclass(frozen=True, slots=True)
class Moment:
    at: float  # as time.time()
    sensors: Sensors
    percent: int | None
    memory_bytes: int | None = None

    @property
    def is_busy(self) -> bool:
        """Whether the card had work. An idle card lowers its clock, and nothing is lost by that."""
        if self.sensors.slowdowns:
            return True
        return not self.sensors.idle and (self.percent is None or self.percent > IDLE_PERCENT)


def judge_speed(
    moments: Sequence[Moment], timed: Sequence[Sequence[float]], set_mhz: int | None, usual_mhz: float | None
) -> tuple[float | None, str | None]:
    """The median clock in the `timed` intervals, or else in the whole case, and why it counts as throttled, if so."""
    judged = _while_timed(moments, timed)
    clocks = _clocks(judged)
    median = statistics.median(clocks) if clocks else None
    if set_mhz:
        expected, source, held = float(set_mhz), "that was set", _HELD
    elif usual_mhz:
        expected, source, held = usual_mhz, "that is usual for this case", _HELD_UNLOCKED
    else:
        reached = sorted(_clocks([moment for moment in moments if moment.is_busy])) or [0]
        expected, source, held = reached[len(reached) * 3 // 4], "that it reached", _HELD_UNLOCKED
    has_yardstick = bool(set_mhz or usual_mhz)
    slow = [moment for moment in judged if _is_slow(moment.sensors, held * expected, has_yardstick)]
    if len(slow) < max(min(2, len(judged)), _SLOW_SHARE * len(judged)):
        slow = []
    if not slow and usual_mhz and not set_mhz and median and median < _HELD * usual_mhz:
        slow = [moment for moment in judged if (moment.sensors.sm_mhz or usual_mhz) < _HELD * usual_mhz]
    if not slow:
        return median, None
    reasons = Counter(name for moment in slow for name in moment.sensors.slowdowns)
    text = f"{' and '.join(reasons) or 'slowed with no reason given'} in {len(slow)} of {len(judged)} samples"
    if (lows := _clocks(slow)) and (low := statistics.median(lows)) < expected:
        text += f", at {low:.0f} MHz instead of the {expected:.0f} {source}"
    return median, text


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


def _is_slow(sensors: Sensors, lowest_mhz: float, has_yardstick: bool) -> bool:
    if sensors.braked or (sensors.sm_mhz and sensors.sm_mhz < lowest_mhz):
        return True
    # Where the clock cannot tell, the driver's word is taken. Many a healthy card lives at its power cap.
    return not (sensors.sm_mhz and has_yardstick) and any(name != POWER_CAP for name in sensors.slowdowns)


class GpuSampler:
    def __init__(
        self, neighbours: Neighbours, tuning: Tuning, usual_mhz: float | None = None, patience: Patience | None = None
    ) -> None:
        """With `patience`, it first waits until no one else computes on the card."""
        self._neighbours, self._tuning, self._usual_mhz = neighbours, tuning, usual_mhz
        before = neighbours.settled(patience)
        self._shared = f"{before.evidence} before the case" if before else None
        self._start = time.time()
        self.moments: list[Moment] = []
        self.clock_mhz: float | None = None  # known when it is finished

    def sample(self) -> None:
        usage, sensors = self._neighbours.usage(), self._neighbours.driver.sensors(self._neighbours.gpu.uuid)
        self.moments.append(Moment(time.time(), sensors, usage.percent, usage.memory_bytes))
        self._shared = self._shared or self._neighbours.during_a_case(usage)

    def finish(self, timed: Sequence[Sequence[float]]) -> dict[str, str]:
        """Judge the samples, and return the reason for each flag that the case gets."""
        if not self.moments:
            self.sample()
        gpu, set_mhz, flags = self._neighbours.gpu, self._tuning.sm_mhz, {}
        self.clock_mhz, throttled = judge_speed(self.moments, timed, set_mhz, self._usual_mhz)
        if throttled:
            flags["throttled"] = f"{gpu}: {throttled}. Try a lower --clock"
        highest = max(_clocks(self.moments), default=0)
        if set_mhz and LOCKED_CLOCK in self._tuning.settings and highest > _ABOVE_THE_LOCK * set_mhz:
            clocks = f"{highest} MHz, above its lock of {set_mhz}"
            flags["unlocked"] = f"{gpu} ran at {clocks}: someone reset it, or the driver was reloaded"
        if self._shared:
            flags["shared"] = f"{gpu}: {self._shared}"
        elif after := self._neighbours.settled():
            flags["shared"] = f"{gpu}: {after.evidence} after the case"
        if any(moment.sensors.lost for moment in self.moments):
            flags["gpu-lost"] = f"{gpu} fell off the bus"
        return flags

    def telemetry(self) -> dict[str, object]:
        moments = self.moments[:: math.ceil(len(self.moments) / _MOST_STORED)]
        return {
            "uuid": self._neighbours.gpu.uuid,
            "timed_sm_mhz": self.clock_mhz,
            "seconds": [round(moment.at - self._start, 2) for moment in moments],
            "sm_mhz": [moment.sensors.sm_mhz for moment in moments],
            "memory_mhz": [moment.sensors.memory_mhz for moment in moments],
            "temperature_c": [moment.sensors.temperature_c for moment in moments],
            "power_w": [moment.sensors.power_w for moment in moments],
            "memory_used_bytes": [moment.memory_bytes for moment in moments],
            "utilisation_percent": [moment.percent for moment in moments],
            "clock_event_reasons": [moment.sensors.reasons for moment in moments],
        }


@dataclass(frozen=True)
class MachineWatch:
    samplers: Sequence[GpuSampler]
    load: LoadWatch
    on_first_gpu: bool  # of those that the driver lists to the case

    def sample(self) -> None:
        for sampler in self.samplers:
            sampler.sample()

    def finish(self, case: CaseRecord) -> dict[str, object]:
        """Sets the flags of a case that has its details, and its slowest card's clock. Returns the telemetry."""
        cpu, busy = self.load.finish()
        timed = case.details.get("timed") or ()
        case.flags = {name: reason for sampler in self.samplers for name, reason in sampler.finish(timed).items()}
        # A busy host slows a GPU case only if the GPU has to wait for it.
        if busy and (case.details.get("host_bound") or not self.samplers):
            case.flags["busy"] = busy
        if clocks := [sampler.clock_mhz for sampler in self.samplers if sampler.clock_mhz]:
            case.clock_mhz = min(clocks)
        gpus = [sampler.telemetry() for sampler in self.samplers]
        return {"cpu": cpu, "gpus": gpus} if gpus else {"cpu": cpu}
