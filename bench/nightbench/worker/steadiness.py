"""Whether a case's calls all cost the same. A median hides a stall on every eighth call, and a steady rise."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from .timers import Reading

# A sample is a stall if it is so many times as long as its quickest neighbour, or as a quick sample of the whole case.
_LONG, _LONG_IN_A_RHYTHM, _LONG_IN_A_ROW = 2.0, 1.25, 3.0
_FEWEST_STALLS, _FEWEST_IN_A_RHYTHM = 3, 10  # fewer may be pauses of the machine
_LEAST_SHARE, _SHARE_TO_WAIT_FOR = 0.05, 0.2  # of the time of all other calls
_STRETCHES, _LEAST_STEP, _LEAST_DRIFT = 6, 1.02, 1.5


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
