"""A call on two sides, split into parts: each operator, each Python function, and the compiler's share."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from nightbench.history.evidence import Evidence


@dataclass(frozen=True)
class Lead:
    """A cause whose share is not worked out yet."""

    kind: str
    name: str
    text: str
    seconds: float | None  # none for one that takes whatever the others leave
    is_fact: bool = False  # worth a mention even where little time is traced to it


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def counted(number: float, noun: str) -> str:
    return f"{round(number, 1):g} {noun}{'s' * (round(number, 1) != 1)}"


def differing(base: Mapping[str, Any], head: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Among the keys that both have."""
    return {key: (base[key], value) for key, value in head.items() if key in base and base[key] != value}


Row = dict[str, Any]

INPUTS = ("dtypes", "shapes", "strides")
# An input that is not there in every call differs by chance, with the calls that were profiled.
_EVERY_CALL = 0.9
_LEAST_WITNESS = 0.05  # of the call: a smaller part's time is too rough to judge the machine by


@dataclass(frozen=True)
class Use:
    """A part on one side."""

    rows: Sequence[Row] = ()
    seconds: float = 0.0

    @property
    def count(self) -> float:
        return sum(row.get("count", 0) for row in self.rows)

    def inputs(self, aspect: str) -> list[str]:
        """Those of the costliest call first."""
        regular = (row[aspect] for row in self.rows if row.get("count", 0) >= _EVERY_CALL and row.get(aspect))
        every = (name for text in regular for name in (text.split(", ") if aspect == "dtypes" else [text]))
        return list(dict.fromkeys(every))

    @property
    def kernels(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.get("kernels", ())))


@dataclass(frozen=True, eq=False)
class Part:
    kind: str  # operator, python, generated (code), wrapper (of compiled code), or compiling
    name: str
    base: Use
    head: Use

    @cached_property
    def change(self) -> str | None:
        """What differs apart from its time, which no noise can bring about."""
        before, after = self.base.count, self.head.count
        if self.kind == "operator" and abs(after - before) >= max(_EVERY_CALL, 0.05 * before):
            return "new" if not before else "gone" if not after else "count"
        for aspect in INPUTS:
            old, new = (set(use.inputs(aspect)) for use in (self.base, self.head))
            if old and new and old != new:
                return aspect
        return "kernels" if self.base.kernels and set(self.base.kernels) != set(self.head.kernels) else None

    @property
    def rows(self) -> list[Row]:
        return [*self.head.rows, *self.base.rows]


def _uses(evidence: Evidence) -> dict[tuple[str, str, str], Use]:
    rows: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in evidence.get("operators", ()):
        rows["operator", row["name"], ""].append(row)
    for row in evidence.get("functions", ()):
        inputs = {"count": 1, **evidence.get("compiler", {}).get("inputs", {})} if row["kind"] == "generated" else {}
        rows[row["kind"], row["name"], row["file"]].append(row | inputs)
    return {key: Use(same, sum(row["seconds"] for row in same)) for key, same in rows.items()}


def _fastest(processes: Sequence[Evidence]) -> dict[tuple[str, str, str], Use]:
    """Each part as the process that ran it fastest saw it."""
    every = [_uses(evidence) for evidence in processes]
    return {key: min((uses[key] for uses in every if key in uses), key=lambda use: use.seconds) for key in every[0]}


@dataclass
class Ledger:
    """The parts that no cause has claimed yet. `sign` is 1 for a slowdown, and -1 for a speedup."""

    bases: Sequence[Evidence]
    heads: Sequence[Evidence]
    sign: int
    open: list[Part] = field(init=False)

    def __post_init__(self) -> None:
        self.base, self.head = self.bases[0], self.heads[0]
        profiled = [[one for one in side if "operators" in one] for side in (self.bases, self.heads)]
        old, new = map(_fastest, profiled) if all(profiled) else ({}, {})
        self.parts = [Part(key[0], key[1], old.get(key, Use()), new.get(key, Use())) for key in new | old]
        self.open = list(self.parts)
        self.base_seconds = sum(part.base.seconds for part in self.parts)
        yardsticks = [min((one["yardstick"] for one in side), default=1.0) for side in profiled]
        self.yardstick: float = yardsticks[1] / yardsticks[0] if all(profiled) else 1.0
        self.pace = self._pace()

    def _pace(self) -> float:
        """How much slower the head's process ran as a whole, going by the parts that did the same work."""
        steady = [p for p in self.parts if not p.change and (p.kind == "operator" or self.is_same_code(p))]
        witnesses = [p for p in steady if p.head.seconds and p.base.seconds > _LEAST_WITNESS * self.base_seconds]
        if not witnesses:
            return 1.0  # the yardstick alone would overdo it: Python feels a busy core far more than kernels do
        ratios = [self.yardstick, *(part.head.seconds / part.base.seconds for part in witnesses)]
        return min(statistics.median_low(ratios), statistics.median_high(ratios), key=lambda r: abs(math.log(r)))

    def is_same_code(self, part: Part) -> bool:
        return part.kind == "generated" and same_code(self.base, self.head) is True

    def compiler(self, fact: str, default: Any = 0) -> tuple[Any, Any]:
        return self.base.get("compiler", {}).get(fact, default), self.head.get("compiler", {}).get(fact, default)

    def extra(self, part: Part) -> float:
        """The seconds that it adds to the difference, at the slower process's pace: a sleep does not shrink."""
        return self.sign * (part.head.seconds / self.pace - part.base.seconds) * max(self.pace, 1)

    def factor(self, part: Part) -> float:
        """How far it moved beyond the rest, in the direction of the difference."""
        base, head = part.base.seconds, part.head.seconds / self.pace
        faster, slower = (base, head)[:: self.sign]
        return slower / faster if faster else math.inf

    def claim(self, is_wanted: Callable[[Part], object]) -> list[Part]:
        """Largest first."""
        claimed = [part for part in self.open if is_wanted(part)]
        self.open = [part for part in self.open if part not in claimed]
        return sorted(claimed, key=self.extra, reverse=True)

    def seconds_of(self, parts: Sequence[Part]) -> float:
        return sum(map(self.extra, parts))


def same_code(base: Evidence, head: Evidence) -> bool | None:
    """None unless both sides generated code."""
    old, new = (evidence.get("compiler", {}).get("digest") for evidence in (base, head))
    return old == new if old and new else None
