"""Judges a card's SM clock while a case was timed.

The driver's reasons only explain a slowdown. A card can report its power cap at full speed, and slow down in silence.
"""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nightbench.machine.other_processes import IDLE_PERCENT
from nightbench.model.driver import POWER_CAP, Sensors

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
