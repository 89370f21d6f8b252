"""A verdict on one series, as `compare` and `check` report it."""

import dataclasses
import fnmatch
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

from nightbench.base.words import figure
from nightbench.model import units

_LARGEST_LOG = 700  # of a float
# The packages that most often move a benchmark, the likeliest first.
_MAIN_PACKAGES = (
    "torch",
    r"(pytorch-)?triton(-rocm|-xpu)?",
    "torchao",
    "transformers",
    r"nvidia-(cudnn|cublas)(-cu\d+)?",
)


class Outcome(StrEnum):
    """The worst news first."""

    CHANGED = "changed"  # of an output
    REGRESSED = "regressed"
    FAILED = "failed"
    MISSING = "missing"
    IMPROVED = "improved"
    INCONCLUSIVE = "inconclusive"
    SAME = "same"

    @property
    def rank(self) -> int:
        return list(Outcome).index(self)

    @property
    def is_bad(self) -> bool:
        return self in (Outcome.CHANGED, Outcome.REGRESSED, Outcome.FAILED, Outcome.MISSING)

    @property
    def is_news(self) -> bool:
        return self not in (Outcome.INCONCLUSIVE, Outcome.SAME)


class Doubt(StrEnum):
    """Why a verdict says less than its numbers do."""

    LOOKS_WORSE = "looks worse"  # and more measuring would settle it
    LOOKS_MUCH_WORSE = "looks much worse"  # so much that it fails a task as a regression does
    FLAGGED = "flagged"
    NOT_COMPARABLE = "not comparable"
    NO_BASE = "no base"  # the case does not run on the base
    NO_WORK = "no work"  # the calls that were timed lack the case's work
    OTHER_OUTPUT = "other output"  # so a gain is none
    CLEARED = "cleared"  # measured again, the suspected change is not there


@dataclass(frozen=True)
class Finding:
    """What a statistical method concludes. `change` and its bounds are logarithms, in which above zero is worse."""

    verdict: Outcome
    reason: str
    change: float | None = None
    low: float = -math.inf
    high: float = math.inf


class CauseKind(StrEnum):
    OPERATOR = "operator"
    KERNEL = "kernel"
    COPY = "copy"
    WAIT = "wait"
    COMMUNICATION = "communication"
    IDLE = "idle"
    GRAPH_BREAK = "graph-break"
    RECOMPILE = "recompile"
    PYTHON = "python"
    SETTING = "setting"
    PACKAGE = "package"
    MACHINE = "machine"
    OUTPUT = "output"
    MEMORY = "memory"
    COMPILE = "compile"


@dataclass(frozen=True)
class Cause:
    kind: CauseKind
    name: str
    text: str
    share: float | None = None  # of the difference


@dataclass(frozen=True)
class Verdict:
    __pydantic_config__ = {"extra": "ignore"}  # a stored one may have keys that a later release added

    series: str  # its name, for people
    suite: str
    case: str
    metric: str | None  # none where the whole case failed or is missing
    verdict: Outcome
    reason: str  # for people. No code reads it
    ratio: float | None = None  # head over base
    interval: list[float] | None = None
    unit: str = ""
    better: str | None = None
    base: float | None = None
    head: float | None = None
    since: str | None = None  # the run in which a shift began
    packages: dict[str, list[str | None]] = field(default_factory=dict)  # those that differ: base, head
    flags: dict[str, str] = field(default_factory=dict)
    differs_in: dict[str, object] = field(default_factory=dict)  # parameters, from other series of its name
    muted: bool = False  # it is shown, but never fails a task
    cause: Cause | None = None  # of a regression: the first that `explain` gives
    same_code: bool | None = None  # of a regression: whether torch.compile generated the same code on both sides
    doubt: Doubt | None = None
    advice: str | None = None  # what would settle one that looks worse
    error: str | None = None  # of a case that failed
    where: str = ""  # the environment, the machine and the branch
    benchmark_differs: list[str] = field(default_factory=list)  # those of its own files that differ between the sides
    # Of `check`: the smallest slowdown that the history would report, as a share. None while it has too few runs.
    visible: float | None = None
    blind: bool = False  # that is more than the smallest change that matters
    difference: float | None = None  # of an output: the error of its worst part, as a share of that part's size
    exact: bool = False  # its metric has no noise

    @property
    def is_of_output(self) -> bool:
        """Another tool's number may have that name too, but is judged only with a direction."""
        return self.metric == "output" and self.better is None

    @property
    def has_compared(self) -> bool:
        return self.metric is not None and self.doubt not in (Doubt.NO_BASE, Doubt.NOT_COMPARABLE, Doubt.NO_WORK)

    @property
    def looks_worse(self) -> bool:
        """It is undecided, and must not pass in silence."""
        return self.doubt in (Doubt.LOOKS_WORSE, Doubt.LOOKS_MUCH_WORSE)

    @property
    def title(self) -> str:
        return self.case if self.suite in ("", self.case) else f"{self.suite}/{self.case}"

    @property
    def severity(self) -> float:
        """The size of the change either way, for sorting. One with no ratio, as from zero, counts as the largest."""
        return abs(math.log(self.ratio)) if self.ratio else math.inf

    @property
    def worsening(self) -> float:
        """The logarithm of the ratio, above zero if the head is worse."""
        return math.log(self.ratio or 1) * (-1 if self.better == "higher" else 1)

    @property
    def worst_case(self) -> float:
        """The largest `worsening` that the interval allows."""
        sign = -1 if self.better == "higher" else 1
        return max(sign * math.log(end) for end in self.interval) if self.interval else math.inf

    def matches(self, globs: Sequence[str]) -> bool:
        """By its case, its suite and case, either of those with `/METRIC`, or its whole series."""
        names = [self.series, self.case, self.title, f"{self.case}/{self.metric}", f"{self.title}/{self.metric}"]
        return any_matches(names, globs)

    def found(self, finding: Finding, has_ratio: bool = True) -> Self:
        sign, ratio = -1 if self.better == "higher" else 1, None
        if has_ratio and finding.change is not None and abs(finding.change) < _LARGEST_LOG:
            ratio = math.exp(sign * finding.change)
        ends = sorted((sign * finding.low, sign * finding.high))
        interval = list(map(math.exp, ends)) if ratio and max(map(abs, ends)) < _LARGEST_LOG else None
        return dataclasses.replace(self, verdict=finding.verdict, reason=finding.reason, ratio=ratio, interval=interval)

    def noting(self, *remarks: str) -> Self:
        return dataclasses.replace(self, reason="; ".join([self.reason, *remarks]))

    def held_back(self, reason: str, doubt: Doubt | None = None) -> Self:
        return dataclasses.replace(self, verdict=Outcome.INCONCLUSIVE, reason=reason, doubt=doubt)

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"cause": self.cause and dataclasses.asdict(self.cause)}


# Says of one case's verdicts, its main metric first, whether more pairs are needless.
IsClear = Callable[[list[Verdict]], bool]


def any_matches(names: Sequence[str], globs: Sequence[str]) -> bool:
    """A name with brackets also matches itself."""
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs for name in names)


def worsening_of(verdict: Verdict) -> str:
    """The word for this metric's getting worse."""
    name, unit = verdict.metric or "", verdict.unit
    if verdict.exact:
        return f"more {name}"
    if units.measures_time(name, unit) or units.is_rate(unit) or re.search(r"speed ?up|throughput", name.lower()):
        return "slower"
    is_memory = re.search(r"mem|rss|v?ram\b|alloc|peak", name.lower()) and (units.is_size(unit) or not unit)
    return "more memory" if is_memory and verdict.better == "lower" else "worse"


def on_figures(verdicts: Sequence[Verdict]) -> Sequence[Verdict]:
    """Without those on outputs, unless there are no others."""
    return [verdict for verdict in verdicts if not verdict.is_of_output] or verdicts


def with_mutes(verdicts: Sequence[Verdict], globs: Sequence[str]) -> list[Verdict]:
    return [dataclasses.replace(verdict, muted=True) if verdict.matches(globs) else verdict for verdict in verdicts]


def package_rank(name: str) -> float:
    """Infinite for all but the main ones."""
    return next((rank for rank, pattern in enumerate(_MAIN_PACKAGES) if re.fullmatch(pattern, name)), math.inf)


def differing_packages(base: Mapping[str, str], head: Mapping[str, str]) -> dict[str, list[str | None]]:
    """The likeliest to blame first: the main ones, and then those that both sides have."""
    names = {name for name, _ in base.items() ^ head.items()}
    ordered = sorted(names, key=lambda name: (package_rank(name), name not in base or name not in head, name))
    return {name: [base.get(name), head.get(name)] for name in ordered}


def percent(ratio: float | None) -> str:
    """A ratio as people read it everywhere: `+20.0%` or `+1,100%`. Only an absurd one is a factor."""
    if ratio is None:
        return "-"
    if ratio < 11:
        return f"{ratio - 1:+z.1%}"
    return f"{ratio - 1:+,.0%}" if ratio < 1e4 else f"{figure(ratio)}x"
