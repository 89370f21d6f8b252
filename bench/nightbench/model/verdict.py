"""A verdict on one series, as `compare` and `check` report it."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from nightbench.model import units
from nightbench.stats.finding import Finding

ORDER = ("regressed", "failed", "missing", "improved", "inconclusive", "same")
_LARGEST_LOG = 700  # of a float


@dataclass(frozen=True)
class Verdict:
    series: str
    suite: str
    case: str
    metric: str | None  # none where the whole case failed or is missing
    verdict: str
    reason: str
    ratio: float | None = None  # head over base
    interval: list[float] | None = None
    unit: str = ""
    better: str | None = None
    base: float | None = None
    head: float | None = None
    since: str | None = None  # the run in which a shift began
    packages: Mapping[str, list[str | None]] = field(default_factory=dict)  # those that differ: base, head
    flags: Mapping[str, str] = field(default_factory=dict)
    differs_in: Mapping[str, Any] = field(default_factory=dict)  # parameters, from other series of its name
    muted: bool = False  # it is shown, but never fails a task
    cause: Mapping[str, Any] | None = None  # of a regression: the first that `explain` gives
    same_code: bool | None = None  # of a regression: whether torch.compile generated the same code on both sides

    @property
    def title(self) -> str:
        return self.case if self.suite in ("", self.case) else f"{self.suite}/{self.case}"

    def matches(self, globs: Sequence[str]) -> bool:
        """By its case, its suite and case, either of those with `/METRIC`, or its whole series."""
        names = [self.series, self.case, self.title, f"{self.case}/{self.metric}", f"{self.title}/{self.metric}"]
        return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs for name in names)

    def found(self, finding: Finding, has_ratio: bool = True) -> Self:
        sign = -1 if self.better == "higher" else 1
        ratio = (
            math.exp(sign * finding.change)
            if has_ratio and finding.change is not None and abs(finding.change) < _LARGEST_LOG
            else None
        )
        ends = sorted((sign * finding.low, sign * finding.high))
        interval = list(map(math.exp, ends)) if ratio and max(map(abs, ends)) < _LARGEST_LOG else None
        return dataclasses.replace(self, verdict=finding.verdict, reason=finding.reason, ratio=ratio, interval=interval)

    def held_back(self, reason: str) -> Self:
        return dataclasses.replace(self, verdict="inconclusive", reason=reason)

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))


# Says of one case's verdicts, its main metric first, whether more pairs are needless.
IsClear = Callable[[list[Verdict]], bool]


def worsening_of(verdict: Verdict) -> str:
    """The word for this metric's getting worse."""
    name, unit = verdict.metric or "", verdict.unit
    if units.measures_time(name, unit) or units.is_rate(unit) or re.search(r"speed ?up|throughput", name.lower()):
        return "slower"
    is_memory = re.search(r"mem|rss|v?ram\b|alloc|peak", name.lower()) and (units.is_size(unit) or not unit)
    return "more memory" if is_memory and verdict.better == "lower" else "worse"


def severity(verdict: Verdict) -> float:
    """The size of a change either way, for sorting. One with no ratio, as from zero, counts as the largest."""
    return abs(math.log(verdict.ratio)) if verdict.ratio else math.inf


def with_mutes(verdicts: Sequence[Verdict], globs: Sequence[str]) -> list[Verdict]:
    return [dataclasses.replace(verdict, muted=True) if verdict.matches(globs) else verdict for verdict in verdicts]


def differing_packages(base: Mapping[str, str], head: Mapping[str, str]) -> dict[str, list[str | None]]:
    names = sorted({name for name, _ in base.items() ^ head.items()}, key=lambda name: (name != "torch", name))
    return {name: [base.get(name), head.get(name)] for name in names}
