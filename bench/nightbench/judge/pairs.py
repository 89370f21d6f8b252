"""What the pairs of a comparison say of one metric."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from nightbench.base.words import duration
from nightbench.model import units
from nightbench.model.metrics import OF_COMPILING
from nightbench.model.run import CaseRecord
from nightbench.model.verdict import Finding, Outcome, Verdict
from nightbench.stats import comparison
from nightbench.stats.comparison import FAR_WORSE, MUCH_WORSE, standard_error, worsening

_ADVICE_HOLDS = 0.85  # of the time
MOST_FOR_COMPILING = 6  # pairs that a time of compiling may ask for


class Need(Enum):
    """What would settle a verdict that the usual pairs do not."""

    PAIR = auto()  # one more, whatever the budget
    PROBE = auto()
    COLD_PAIR = auto()


class Noise(Enum):
    """How a metric varies from pair to pair."""

    OF_TIME = auto()
    OF_COMPILING = auto()
    HARDLY = auto()  # perhaps
    OF_SERVERS = auto()  # each start has luck of its own, which all its pairs share

    @classmethod
    def of(cls, name: str, unit: str) -> "Noise":
        if name in OF_COMPILING:
            return cls.OF_COMPILING
        return cls.OF_TIME if units.measures_time(name, unit) or units.is_rate(unit) or unit == "x" else cls.HARDLY


class Process(NamedTuple):
    entry: CaseRecord
    samples: list[float]  # of one metric, in the unit of the verdict
    power: int = 0  # of the call's time that the metric is: 1, -1 for a rate, or 0 for neither

    @classmethod
    def of(cls, entry: CaseRecord, name: str, unit: str) -> Self:
        metric = entry.metrics[name]
        scale = units.factor(metric.unit, unit) or 1.0  # units that do not convert make the sides incomparable
        rate_power = -1 if "time" in entry.metrics and units.is_rate(unit) else 0
        return cls(entry, [sample * scale for sample in metric.samples], 1 if name == "time" else rate_power)

    def without_waiting(self) -> Self | None:
        """As if other programs had never held its core, where the worker could tell."""
        shares = self.entry.details.get("running_share")
        if not (self.power and shares and len(shares) == len(self.samples) and min(shares) > 0):
            return None
        return self._replace(samples=[x * share**self.power for x, share in zip(self.samples, shares, strict=True)])

    def by_turn(self) -> list[list[float]]:
        """Empty unless the metric has its samples from turns."""
        counts = self.entry.details.get("turns")
        if not isinstance(counts, list) or sum(counts) != len(self.samples):
            return []
        return [self.samples[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


@dataclass(frozen=True)
class Pairs:
    differences: list[float]  # one for each pair of processes, or of their servers; above zero is worse
    values: list[list[float]]  # of the base and of the head in each pair, from the same samples as the differences
    seconds: float  # that a pair takes
    error_rate: float
    min_change: float
    least_scatter: float = 0.0  # of the differences, as the samples within a pair show it
    noise: Noise = Noise.OF_TIME
    is_cold: bool = False  # its processes had empty compile caches

    @classmethod
    def of(
        cls,
        sides: Sequence[Sequence[Process]],
        better: str,
        error_rate: float,
        min_change: float,
        noise: Noise = Noise.OF_TIME,
    ) -> Self | None:
        base, head = ({each.entry.pair: each for each in side if each.entry.pair is not None} for side in sides)
        if not (both := [(base[number], head[number]) for number in sorted(base.keys() & head.keys())]):
            return None
        if noise is Noise.OF_TIME and last_search_found_stalls([[each.entry for each in side] for side in sides]):
            both = [pair for pair in both if not any("brief" in each.entry.details for each in pair)] or both[-1:]
        groups: dict[int | None, list[tuple[Process, Process]]] = {}
        for pair in both:
            entry = pair[1].entry
            groups.setdefault(entry.pair if entry.server_start is None else entry.server_start, []).append(pair)
        if noise is not Noise.OF_COMPILING and both[0][1].entry.server_start is not None:
            noise = Noise.OF_SERVERS
        seconds = statistics.median(sum(_seconds(*pair) for pair in group) for group in groups.values())
        matches = [[match for pair in group for match in _matched_samples(*pair)] for group in groups.values()]
        # A neighbour that comes or goes between two turns spoils many matches, so only the middle one is trusted.
        changes = [[worsening(*values, better) for values in own] for own in matches]
        differences = list(map(statistics.median, changes))
        values = [[statistics.median(match[side] for match in own) for own in matches] for side in (0, 1)]
        return cls(
            differences,
            values,
            seconds,
            error_rate,
            min_change,
            standard_error(changes[-1]),
            noise,
            both[0][1].entry.is_cold,
        )

    @property
    def levels(self) -> list[float]:
        return list(map(statistics.median, self.values))

    def finding(self) -> Finding:
        if self.noise is Noise.OF_SERVERS:
            return comparison.judge_starts(self.differences, self.error_rate, self.min_change)
        finding = comparison.judge_pairs(self.differences, self.error_rate, self.min_change)
        if finding.verdict is not Outcome.INCONCLUSIVE or self.noise is Noise.OF_TIME:
            return finding
        if self.noise is Noise.OF_COMPILING:
            return comparison.judge_dear(self.differences, self.min_change) or finding
        return comparison.judge_steady(self.differences, self.error_rate, self.min_change) or finding

    def may_have_changed(self, finding: Finding) -> bool:
        """Whether it looks worse. While the pairs are too few for an interval, any one that differs is enough."""
        if self.noise is Noise.OF_COMPILING:  # it is too rough for less, and must not hold up the verdict on time
            return self.suspicion >= MUCH_WORSE and len(self.differences) < MOST_FOR_COMPILING
        change = max(map(abs, self.differences)) if math.isinf(finding.low) else finding.change or 0.0
        return change >= math.log1p(self.min_change)

    @cached_property
    def _change(self) -> float:
        return comparison.estimate(self.differences)

    @property
    def suspicion(self) -> float:
        """How much worse it looks. Zero unless that would matter."""
        return self._change if self._change >= math.log1p(self.min_change) else 0.0

    @property
    def looks_much_worse(self) -> bool:
        """So much that it fails a task without proof. Compiling is not timed in turns, and so is rougher."""
        return self.suspicion >= (FAR_WORSE if self.noise is Noise.OF_COMPILING else MUCH_WORSE)

    @property
    def may_be_much_worse(self) -> bool:
        """Whether it looks so, or the pairs scatter so widely that far worse is still plausible."""
        count = len(self.differences)
        reach = 2 * max(self.least_scatter, statistics.stdev(self.differences) if count > 1 else 0) / math.sqrt(count)
        return self.suspicion >= MUCH_WORSE or self._change + reach >= max(FAR_WORSE, math.log1p(self.min_change))

    def to_settle(self, confidence: float) -> int | None:
        return comparison.pairs_to_settle(
            self.differences, self.error_rate, self.min_change, self.least_scatter, confidence
        )

    def remedy(self) -> str:
        """What would settle an undecided metric. One more pair's time is for a new start."""
        more = self.to_settle(_ADVICE_HOLDS)
        return f"about {duration((more + 1) * self.seconds)} more" if more else "only a quieter machine"


class Judged(NamedTuple):
    verdict: Verdict
    pairs: tuple[Pairs, Finding] | None = None  # where more of them could change the verdict
    need: Need | None = None


def last_search_found_stalls(sides: Sequence[Sequence[CaseRecord]]) -> bool:
    """Then a brief pair proves nothing, as it may have ended before the next stall."""
    searches = ([entry for entry in side if "brief" not in entry.details] for side in sides)
    return any("stalls" in entries[-1].details for entries in searches if entries)


def _matched_samples(base: Process, head: Process) -> list[tuple[float, float]]:
    """Turns of one round met the same noise, and samples at one place in them met equally warm caches.

    Without turns, the two processes are one match.
    """
    if (one := base.without_waiting()) and (other := head.without_waiting()):
        base, head = one, other
    rounds = zip(base.by_turn(), head.by_turn(), strict=False)
    matches = [match for one_turn, other_turn in rounds for match in zip(one_turn, other_turn, strict=False)]
    return matches or [(statistics.median(base.samples), statistics.median(head.samples))]


def _seconds(*pair: Process) -> float:
    return float(pair[0].entry.details.get("pair_seconds") or sum(process.entry.seconds for process in pair))
