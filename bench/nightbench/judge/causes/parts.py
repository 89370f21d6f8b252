"""A call on two sides, split into parts: each operator, each Python function, and the compiler's share.

Each finder of causes claims from a `Ledger` the parts that it can account for, and yields a `Lead` with their time.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from itertools import zip_longest
from operator import attrgetter
from typing import Any, TypeVar

from nightbench.base.words import counted
from nightbench.judge.causes.graph import Graph, Graphs
from nightbench.model.evidence import Evidence, PartKind, Row
from nightbench.model.verdict import Cause, CauseKind
from nightbench.worker.timeline import COMMUNICATION

T = TypeVar("T")
_Key = tuple[PartKind, str, str]  # of a part: its kind, name and file

MOST_NAMED, MOST_CAUSES, LEAST_SHARE = 3, 6, 0.1
# An input that is not there in every call differs by chance, with the calls that were profiled.
EVERY_CALL = 0.9
_NOISE_IN_A_NAME, _LONGEST_NAME = re.compile(r"^void |at::(native::|detail::)?|\(anonymous namespace\)::"), 100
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
    LAUNCHES = "launches"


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
    functions: Sequence[str] = ()  # the keys of those that it blames, the one where the change begins first

    def without_share(self) -> Cause:
        return Cause(self.kind, self.name, self.text)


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
        texts = [getattr(row, aspect) for row in self.rows if row.count >= EVERY_CALL]
        # The compiler orders a graph's inputs as it likes.
        if aspect is Change.DTYPES or any(row.kind is PartKind.GENERATED for row in self.rows):
            texts = ", ".join(texts).split(", ")
        return list(dict.fromkeys(filter(None, texts)))

    @cached_property
    def launches(self) -> dict[str, float]:
        """By kernel. Older evidence has only their names."""
        return totals((name, n) for row in self.rows for name, n in zip_longest(row.kernels, row.launches, fillvalue=0))

    @cached_property
    def kernel_seconds(self) -> dict[str, float]:
        return totals(pair for row in self.rows for pair in zip(row.kernels, row.kernel_seconds, strict=False))

    def kernels_beyond(self, other: "Use") -> list[str]:
        """Those that the other lacks, the costliest first."""
        names = [name for name, count in self.launches.items() if not 0 < count < EVERY_CALL]
        return sorted(set(names) - set(other.launches), key=lambda name: (-self.kernel_seconds.get(name, 0), name))


@dataclass(frozen=True, eq=False)
class Part:
    kind: PartKind
    name: str
    base: Use
    head: Use

    @cached_property
    def change(self) -> Change | None:
        before, after = self.base.count, self.head.count
        if self.kind in (PartKind.OPERATOR, PartKind.FUNCTION) and _are_other_counts(before, after):
            if before and after:
                return Change.COUNT
            return Change.NEW if after else Change.GONE
        for aspect in OF_INPUTS:
            old, new = (set(use.inputs(aspect)) for use in (self.base, self.head))
            if old and new and old != new:
                return aspect
        if self.base.launches and (self.head.kernels_beyond(self.base) or self.base.kernels_beyond(self.head)):
            return Change.KERNELS
        before, after = (sum(use.launches.values()) for use in (self.base, self.head))
        return Change.LAUNCHES if before and after and _are_other_counts(before, after) else None

    @property
    def rows(self) -> list[Row]:
        return [*self.head.rows, *self.base.rows]

    @property
    def distinct_row(self) -> Row:
        """The costliest row that the base lacks, or else the costliest of all."""
        call = attrgetter("within", "dtypes", "shapes", "strides", "count")
        known = set(map(call, self.base.rows))
        return next((row for row in self.head.rows if call(row) not in known), self.rows[0])

    def other_inputs(self, aspect: Change) -> tuple[str, str]:
        """An input of the base and one of the head, each one that the other side lacks if there is one."""
        old, new = self.base.inputs(aspect), self.head.inputs(aspect)
        before = next((text for text in old if text not in new), old[0])
        after = next((text for text in new if text not in old), new[0])
        return before[:100], after[:100]

    @property
    def title(self) -> str:
        if self.kind is PartKind.GENERATED:
            return "the generated code"
        return short_kernel(self.name) if self.name in self.kernels else self.name

    @cached_property
    def kernels(self) -> list[str]:
        return list(self.head.launches | self.base.launches)

    @property
    def copies(self) -> list[str]:
        """Those of its kernels that only move or set memory."""
        return [name for name in self.kernels if name.lower().startswith(("memcpy", "memset"))]

    @property
    def cause_kind(self) -> CauseKind:
        if any(map(COMMUNICATION.search, self.kernels)):
            return CauseKind.COMMUNICATION
        if self.kernels and self.copies == self.kernels:
            return CauseKind.COPY
        is_operator = self.name not in self.kernels if self.kernels else "::" in self.name
        return CauseKind.OPERATOR if is_operator else CauseKind.KERNEL

    def lead(self, text: str, seconds: float | None, is_fact: bool = False) -> Lead:
        name = self.name if self.kernels else self.title.removeprefix("the ")
        return Lead(self.cause_kind, name, text, seconds, is_fact)

    @property
    def times(self) -> str:
        return f"{duration(self.head.seconds)} instead of {duration(self.base.seconds)}"


def _are_other_counts(before: float, after: float) -> bool:
    return abs(after - before) >= max(EVERY_CALL, 0.05 * before)


def _fastest(processes: Sequence[Evidence], apart: Collection[str], graph: Graph) -> dict[_Key, Use]:
    """The first process's parts, each as the process that ran it fastest saw it. Functions in `apart` are parts."""
    every = []
    for evidence in processes:
        rows = defaultdict(list)
        for key in filter(graph.counts.get, apart):
            rows[PartKind.FUNCTION, key, ""].append(Row(name=key, seconds=0, count=graph.counts[key]))
        for row in (*(evidence.operators or ()), *evidence.functions):
            if row.kind is PartKind.GENERATED:
                row = row.model_copy(update={"count": 1, **evidence.compiler.inputs})
            own = (PartKind.FUNCTION, row.function, "") if row.function in apart else (row.kind, row.name, row.file)
            rows[own].append(row)
        every.append(rows)
    return {key: min((Use(rows[key]) for rows in every if key in rows), key=lambda u: u.seconds) for key in every[0]}


class Ledger:
    """The parts of a call, and which of them no cause has claimed yet. Each side has one process or more."""

    def __init__(self, bases: Sequence[Evidence], heads: Sequence[Evidence], is_slowdown: bool = True) -> None:
        profiled = [[one for one in side if one.operators is not None] for side in (bases, heads)]
        self.base, self.head, self.is_slowdown = (profiled[0] or bases)[0], (profiled[1] or heads)[0], is_slowdown
        self.graphs = Graphs(self.base, self.head)
        self.other_builds = differing(self.base.build, self.head.build)
        self.sign = 1 if is_slowdown else -1  # `(base, head)[::sign]` is the faster and the slower, and the reverse
        self.faster, self.slower = (self.base, self.head)[:: self.sign]
        self.parts: list[Part] = []
        self.yardstick = 1.0  # the head's over the base's
        if all(profiled):
            apart = dict.fromkeys(filter(self._is_apart, self.graphs.functions))
            old, new = _fastest(profiled[0], apart, self.graphs.base), _fastest(profiled[1], apart, self.graphs.head)
            self.parts = [Part(key[0], key[1], old.get(key, Use()), new.get(key, Use())) for key in new | old]
            self.yardstick = min(one.yardstick for one in profiled[1]) / min(one.yardstick for one in profiled[0])
        self.open = list(self.parts)
        self.base_seconds = sum(part.base.seconds for part in self.parts)
        self.pace = self._pace()

    def _is_apart(self, key: str) -> bool:
        graphs = self.graphs
        differs = key in graphs.edited or _are_other_counts(graphs.base.counts[key], graphs.head.counts[key])
        return differs and graphs.functions[key].is_of_a_library

    def _pace(self) -> float:
        """How much slower the head's process ran as a whole, going by the parts that did the same work."""
        if self.head.idle:  # a busy host does not slow kernels, and nothing measures the pace of someone's trace
            return 1.0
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

    def where(self, part: Part) -> str:
        """The user's line that runs the operator's costliest call, of those whose inputs the other side lacks."""
        row, graph = part.distinct_row, self.graphs.head if part.head.rows else self.graphs.base
        return graph.site(row.site).where

    def claim(self, is_wanted: Callable[[Part], object]) -> list[Part]:
        """Takes the wanted parts from the open ones, and returns them with the largest first."""
        claimed = [part for part in self.open if is_wanted(part)]
        self.open = [part for part in self.open if not is_wanted(part)]
        return sorted(claimed, key=self.extra, reverse=True)

    def ranked(self, leads: list[Lead], measured: float) -> list[Cause]:
        """Turns leads into causes, each with its share of the `measured` seconds of difference. The largest first."""
        # The profiler swells short operators, so what is traced may exceed what was measured.
        traced = sum(max(lead.seconds or 0, 0) for lead in leads)
        total, causes = max(measured, traced), []
        small = [lead for lead in leads if lead.kind is CauseKind.OPERATOR and not lead.is_fact]
        small = [lead for lead in small if 0 < (lead.seconds or 0) < LEAST_SHARE * total]
        if len(small) > 1:
            first, others = small[0], counted(len(small) - 1, "more operator")
            text = f"{first.name} and {others} are new or do other work, each a little"
            text += f"; for one, {first.text}" if self.graphs.functions else ""
            together = replace(first, text=text, seconds=sum(lead.seconds or 0 for lead in small))
            leads = [*(lead for lead in leads if lead not in small), together]
        for lead in leads:
            seconds = total - traced if lead.seconds is None else lead.seconds
            if total and (share := round(seconds / total, 2)) >= LEAST_SHARE:
                text = f"{lead.text}: {share:.0%} of the {'slowdown' if self.is_slowdown else 'speedup'}"
                causes.append(Cause(lead.kind, lead.name, text, share))
            elif lead.is_fact:
                causes.append(lead.without_share())
        return sorted(causes, key=lambda cause: -(cause.share or 0))[:MOST_CAUSES]


def short_kernel(name: str, beside: str = "") -> str:
    """Without what all of torch's have. Where it begins as another does, it is shown up to where they part."""
    short, other = (_NOISE_IN_A_NAME.sub("", each) for each in (name, beside))
    same = next((place for place, pair in enumerate(zip_longest(short, other)) if pair[0] != pair[1]), 0)
    if same > _LONGEST_NAME - 20:
        short = f"{short[:30]}...{short[same - 20 :]}"
    return short if len(short) <= _LONGEST_NAME else f"{short[:_LONGEST_NAME]}..."


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} us"


def totals(amounts: Iterable[tuple[Any, float]]) -> dict[str, float]:
    """The sum for each name, in the order in which the names first come."""
    found: dict[str, float] = defaultdict(float)
    for name, amount in amounts:
        found[name] += amount
    return dict(found)


def same_code(base: Evidence, head: Evidence) -> bool | None:
    """None unless both sides generated code."""
    old, new = base.compiler.digest, head.compiler.digest
    return old == new if old and new else None


def differing(base: Mapping[str, T], head: Mapping[str, T]) -> dict[str, tuple[T, T]]:
    """The two values of each key that both have, where they differ."""
    return {key: (base[key], value) for key, value in head.items() if key in base and base[key] != value}
