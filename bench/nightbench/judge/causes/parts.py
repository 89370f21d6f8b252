"""A call on two sides, split into parts: each operator, each Python function, and the compiler's share."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import TypeVar

from nightbench.model.evidence import Evidence, PartKind, Row
from nightbench.model.verdict import CauseKind

T = TypeVar("T")

MOST_NAMED = 3
# An input that is not there in every call differs by chance, with the calls that were profiled.
_EVERY_CALL = 0.9
_LEAST_WITNESS = 0.05  # of the call: a smaller part's time is too rough to judge the machine by


class Change(StrEnum):
    """What differs in a part apart from its time. No noise can bring that about."""

    NEW = "new"
    GONE = "gone"
    COUNT = "count"
    DTYPES = "dtypes"
    SHAPES = "shapes"
    STRIDES = "strides"
    KERNELS = "kernels"


OF_CALLS = (Change.NEW, Change.GONE, Change.COUNT)
OF_INPUTS = (Change.DTYPES, Change.SHAPES, Change.STRIDES)  # each is also a field of a row


@dataclass(frozen=True)
class Lead:
    """A cause whose share is not worked out yet."""

    kind: CauseKind
    name: str
    text: str
    seconds: float | None  # none for one that takes whatever the others leave
    is_fact: bool = False  # worth a mention even where little time is traced to it


@dataclass(frozen=True)
class Use:
    """A part on one side."""

    rows: Sequence[Row] = ()  # the costliest first

    @cached_property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    @property
    def count(self) -> float:
        return sum(row.count for row in self.rows)

    def inputs(self, aspect: Change) -> list[str]:
        texts = [getattr(row, aspect) for row in self.rows if row.count >= _EVERY_CALL]
        if aspect is Change.DTYPES:
            texts = ", ".join(texts).split(", ")
        return list(dict.fromkeys(filter(None, texts)))

    @property
    def kernels(self) -> list[str]:
        return [name for row in self.rows for name in row.kernels]


@dataclass(frozen=True, eq=False)
class Part:
    kind: PartKind
    name: str
    base: Use
    head: Use

    @cached_property
    def change(self) -> Change | None:
        before, after = self.base.count, self.head.count
        if self.kind is PartKind.OPERATOR and abs(after - before) >= max(_EVERY_CALL, 0.05 * before):
            if before and after:
                return Change.COUNT
            return Change.NEW if after else Change.GONE
        for aspect in OF_INPUTS:
            old, new = (set(use.inputs(aspect)) for use in (self.base, self.head))
            if old and new and old != new:
                return aspect
        return Change.KERNELS if self.base.kernels and set(self.base.kernels) != set(self.head.kernels) else None

    @property
    def rows(self) -> list[Row]:
        return [*self.head.rows, *self.base.rows]


def _fastest(processes: Sequence[Evidence]) -> dict[tuple[PartKind, str, str], Use]:
    """The first process's parts, each as the process that ran it fastest saw it."""
    every = []
    for evidence in processes:
        rows = defaultdict(list)
        for row in (*(evidence.operators or ()), *evidence.functions):
            if row.kind is PartKind.GENERATED:
                row = row.model_copy(update={"count": 1, **evidence.compiler.inputs})
            rows[row.kind, row.name, row.file].append(row)
        every.append(rows)
    return {key: min((Use(rows[key]) for rows in every if key in rows), key=lambda u: u.seconds) for key in every[0]}


class Ledger:
    """The parts of a call, and which of them no cause has claimed yet. Each side has one process or more."""

    def __init__(self, bases: Sequence[Evidence], heads: Sequence[Evidence], is_slowdown: bool = True) -> None:
        self.base, self.head, self.is_slowdown = bases[0], heads[0], is_slowdown
        self.sign = 1 if is_slowdown else -1
        self.faster, self.slower = (self.base, self.head)[:: self.sign]
        self.parts: list[Part] = []
        self.yardstick = 1.0  # the head's over the base's
        profiled = [[one for one in side if one.operators is not None] for side in (bases, heads)]
        if all(profiled):
            old, new = map(_fastest, profiled)
            self.parts = [Part(key[0], key[1], old.get(key, Use()), new.get(key, Use())) for key in new | old]
            self.yardstick = min(one.yardstick for one in profiled[1]) / min(one.yardstick for one in profiled[0])
        self.open = list(self.parts)
        self.base_seconds = sum(part.base.seconds for part in self.parts)
        self.pace = self._pace()

    def _pace(self) -> float:
        """How much slower the head's process ran as a whole, going by the parts that did the same work."""
        steady = [p for p in self.parts if not p.change and (p.kind is PartKind.OPERATOR or self.is_same_code(p))]
        witnesses = [p for p in steady if p.head.seconds and p.base.seconds > _LEAST_WITNESS * self.base_seconds]
        if not witnesses:
            return 1.0  # the yardstick alone would overdo it: Python feels a busy core far more than kernels do
        ratios = [self.yardstick, *(part.head.seconds / part.base.seconds for part in witnesses)]
        return min(statistics.median_low(ratios), statistics.median_high(ratios), key=lambda r: abs(math.log(r)))

    def is_same_code(self, part: Part) -> bool:
        return part.kind is PartKind.GENERATED and same_code(self.base, self.head) is True

    def extra(self, *parts: Part) -> float:
        """The seconds that they add to the difference, at the slower process's pace: a sleep does not shrink."""
        return sum(self.sign * (p.head.seconds / self.pace - p.base.seconds) * max(self.pace, 1) for p in parts)

    def factor(self, part: Part) -> float:
        """How far it moved beyond the rest, in the direction of the difference."""
        faster, slower = (part.base.seconds, part.head.seconds / self.pace)[:: self.sign]
        return slower / faster if faster else math.inf

    def claim(self, is_wanted: Callable[[Part], object]) -> list[Part]:
        """Takes the wanted parts from the open ones, and returns them with the largest first."""
        claimed = [part for part in self.open if is_wanted(part)]
        self.open = [part for part in self.open if part not in claimed]
        return sorted(claimed, key=self.extra, reverse=True)


def same_code(base: Evidence, head: Evidence) -> bool | None:
    """None unless both sides generated code."""
    old, new = base.compiler.digest, head.compiler.digest
    return old == new if old and new else None


def differing(base: Mapping[str, T], head: Mapping[str, T]) -> dict[str, tuple[T, T]]:
    """The two values of each key that both have, where they differ."""
    return {key: (base[key], value) for key, value in head.items() if key in base and base[key] != value}
