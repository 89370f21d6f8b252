"""What has changed in a kernel's code: what it was given, Triton's IR of it, and its machine code."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

from nightbench.base.words import listed
from nightbench.judge.causes.parts import MOST_NAMED, differing
from nightbench.model.bisection import BlamedFunction
from nightbench.model.evidence import Evidence, Kernel
from nightbench.model.metrics import OF_KERNELS
from nightbench.model.verdict import Cause, CauseKind, Verdict

T = TypeVar("T")
_MOST_LINES, _LONGEST_LINE, _MOST_KINDS, _MUCH_OF_IT = 30, 200, 5, 0.4


def compilers_first(packages: Mapping[str, T]) -> dict[str, T]:
    return dict(sorted(packages.items(), key=lambda item: not item[0].endswith("triton")))


def _facts(old: Kernel, new: Kernel, first: str | None = None) -> list[str]:
    changed = sorted(differing(old.facts, new.facts).items(), key=lambda item: item[0] != first)
    units = {metric: f"{unit} of " for metric, unit in OF_KERNELS.items() if unit}
    return [f"{after:,} {units.get(metric, '')}{metric} instead of {before:,}" for metric, (before, after) in changed]


def other_facts(base: Evidence, head: Evidence, name: str) -> str:
    """As in `128 registers instead of 96`."""
    old, new = ({kernel.name: kernel for kernel in side.kernels}.get(name) for side in (base, head))
    return ", ".join(_facts(old, new)) if old and new else ""


def _gains(old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, int]:
    """The largest first, either way."""
    gains = {name: new.get(name, 0) - old.get(name, 0) for name in {**new, **old}}
    return {name: gains[name] for name in sorted(gains, key=lambda name: -abs(gains[name])) if gains[name]}


def _counts(old: Mapping[str, int], new: Mapping[str, int]) -> str:
    return listed((f"{name} {old.get(name, 0)} -> {new.get(name, 0)}" for name in _gains(old, new)), _MOST_KINDS)


@dataclass(frozen=True)
class Pair:
    """One kernel on both sides, with its IR where that was kept."""

    old: Kernel
    new: Kernel
    code: tuple[str | None, str | None]

    @classmethod
    def of(cls, base: Evidence, head: Evidence, case: str) -> Self | None:
        old, new = (next((k for k in side.kernels if f"/{case}".endswith(f"/{k.name}")), None) for side in (base, head))
        if not (old and new):
            return None
        return cls(old, new, (dict(base.kernel_code).get(old.name), dict(head.kernel_code).get(new.name)))

    def causes(self, verdict: Verdict) -> list[Cause]:
        """What comes first in compiling comes first here. Each has brought the later ones about."""
        first, *others = [*self._given(), *self._in_the_ir(verdict), *self._in_the_machine_code()] or [
            "its code differs"
        ]
        texts = [f"{_facts(self.old, self.new, verdict.metric)[0]}: {first}", *others]
        return [Cause(CauseKind.KERNEL, self.new.name, text) for text in texts]

    def note(self, verdict: Verdict) -> str:
        others = _facts(self.old, self.new, verdict.metric)[1:]
        return f"It also has {', and '.join(others)}." if others else ""

    def _given(self) -> Iterator[str]:
        if changed := differing(self.old.arguments, self.new.arguments):
            yield listed((f"{name} is {now} instead of {then}" for name, (then, now) in changed.items()), MOST_NAMED)
        if self.old.source != self.new.source:
            yield "the kernel's source has changed"

    def _in_the_ir(self, verdict: Verdict) -> Iterator[str]:
        old, new = (Counter(kind for kind, _ in kernel.buffers) for kernel in (self.old, self.new))
        buffers = operations = ""
        if gains := _gains(old, new):
            places = {kind: f" at {place}" for kind, place in (*self.old.buffers, *self.new.buffers) if place}
            said = (f"{new[kind]} of {kind} instead of {old[kind]}{places.get(kind, '')}" for kind in gains)
            buffers = f"its buffers in shared memory differ: {listed(said, MOST_NAMED)}"
        if counts := _counts(self.old.operations, self.new.operations):
            operations = f"Triton's IR has other operations: {counts}"
        yield from filter(None, (buffers, operations) if verdict.metric == "shared memory" else (operations, buffers))
        if not (buffers or operations):
            is_same = self.old.ir_digest == self.new.ir_digest
            same = "is the same, so the change arises later, in LLVM or ptxas"
            yield f"Triton's IR {same if is_same else 'has the same operations, in other layouts, sizes or order'}"

    def _in_the_machine_code(self) -> Iterator[str]:
        old, new = self.old, self.new
        if counts := _counts(old.instructions, new.instructions):
            yield f"the machine code has other instructions: {counts}{self._line()}"
        if old.assembler != new.assembler:
            yield f"ptxas is {new.assembler} instead of {old.assembler}"

    def _line(self) -> str:
        """An edit moves lines, so they go by their text."""
        old, new = Counter[str](), Counter[str]()
        for kernel, amounts in ((self.old, old), (self.new, new)):
            for line in kernel.lines:
                amounts[line.source] += line.amount
        gains = _gains(old, new)
        if not gains or abs(gains[source := next(iter(gains))]) < _MUCH_OF_IT * sum(map(abs, gains.values())):
            return ""
        place = next(line.place for line in (*self.new.lines, *self.old.lines) if line.source == source)
        return f"; {place} (`{source}`) has {new[source]:,} instead of {old[source]:,}"

    def differences(self) -> list[BlamedFunction]:
        """Of the source if that has changed, and else of the IR."""
        sources, name = (self.old.source, self.new.source), self.new.name
        (old, new), file = (sources, f"{name}.py") if sources[0] != sources[1] else (self.code, f"{name}.ttgir")
        if not (old and new) or old == new:
            return []
        lines = list(
            difflib.unified_diff(old.splitlines(), new.splitlines(), f"base/{file}", f"head/{file}", n=0, lineterm="")
        )
        shown = [line[:_LONGEST_LINE] for line in lines[:_MOST_LINES]]
        rest = [f"and {len(lines) - _MOST_LINES} more lines"] if lines[_MOST_LINES:] else []
        return [BlamedFunction(name=name, file=file, diff="\n".join([*shown, *rest]))]
