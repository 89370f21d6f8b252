"""A verdict on one series, as `compare` and `check` report it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from nightbench.analysis.finding import Finding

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


def differing_packages(base: Mapping[str, str], head: Mapping[str, str]) -> dict[str, list[str | None]]:
    names = sorted({name for name, _ in base.items() ^ head.items()}, key=lambda name: (name != "torch", name))
    return {name: [base.get(name), head.get(name)] for name in names}
