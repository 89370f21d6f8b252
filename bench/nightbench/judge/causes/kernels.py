"""What has changed in a kernel's code: what it was given, Triton's IR of it, and its machine code."""

from collections import Counter
from collections.abc import Iterator, Mapping

from nightbench.base.words import listed
from nightbench.judge.causes.graph import diff_lines
from nightbench.judge.causes.parts import MOST_NAMED, differing, totals
from nightbench.model.bisection import BlamedFunction
from nightbench.model.evidence import Evidence, Kernel
from nightbench.model.metrics import OF_KERNELS
from nightbench.model.verdict import Cause, CauseKind, Verdict

_MOST_LINES, _LONGEST_LINE, _MOST_KINDS, _MUCH_OF_IT = 30, 200, 5, 0.4


def _facts(old: Kernel, new: Kernel, first: str | None = None) -> list[str]:
    changed = sorted(differing(old.facts, new.facts).items(), key=lambda item: item[0] != first)
    units = {metric: f"{unit} of " for metric, unit in OF_KERNELS.items() if unit}
    return [f"{after:,} {units.get(metric, '')}{metric} instead of {before:,}" for metric, (before, after) in changed]


def other_facts(base: Evidence, head: Evidence, name: str) -> str:
    """As in `128 registers instead of 96`."""
    old, new = ({kernel.name: kernel for kernel in side.kernels}.get(name) for side in (base, head))
    return ", ".join(_facts(old, new)) if old and new else ""


def _gains(old: Mapping[str, float], new: Mapping[str, float]) -> dict[str, float]:
    """The largest first, either way."""
    gains = {name: new.get(name, 0) - old.get(name, 0) for name in {**new, **old}}
    return {name: gains[name] for name in sorted(gains, key=lambda name: -abs(gains[name])) if gains[name]}


def _counts(old: Mapping[str, int], new: Mapping[str, int]) -> str:
    return listed((f"{name} {old.get(name, 0)} -> {new.get(name, 0)}" for name in _gains(old, new)), _MOST_KINDS)


def explain_kernel(verdict: Verdict, base: Evidence, head: Evidence) -> tuple[list[Cause], str, list[BlamedFunction]]:
    """The causes, a note and the diff. Causes are in the order of compiling, as each brings the later ones about."""
    old, new = (next((k for k in s.kernels if f"/{verdict.case}".endswith(f"/{k.name}")), None) for s in (base, head))
    if not (old and new):
        return [], "A side has no evidence of this kernel's code.", []
    facts = _facts(old, new, verdict.metric)
    texts = [*_in_the_source(old, new), *_in_the_ir(old, new, verdict), *_in_the_machine_code(old, new)]
    texts[0] = ": ".join([*facts[:1], texts[0]])
    note = f"It also has {', and '.join(facts[1:])}." if facts[1:] else ""
    if old.source != new.source:
        diff = _diff(new.name, "py", old.source, new.source)
    else:
        diff = _diff(new.name, "ttgir", dict(base.kernel_code).get(old.name), dict(head.kernel_code).get(new.name))
    return [Cause(CauseKind.KERNEL, new.name, text) for text in texts], note, diff


def _in_the_source(old: Kernel, new: Kernel) -> Iterator[str]:
    if changed := differing(old.arguments, new.arguments):
        yield listed((f"{name} is {now} instead of {then}" for name, (then, now) in changed.items()), MOST_NAMED)
    if old.source != new.source:
        yield "the kernel's source has changed"


def _in_the_ir(old: Kernel, new: Kernel, verdict: Verdict) -> list[str]:
    """Never empty."""
    found = []
    if counts := _counts(old.operations, new.operations):
        found.append(f"Triton's IR has other operations: {counts}")
    before, after = (Counter(kind for kind, _ in kernel.buffers) for kernel in (old, new))
    if gains := _gains(before, after):
        places = {kind: f" at {place}" for kind, place in (*old.buffers, *new.buffers) if place}
        said = (f"{after[kind]} of {kind} instead of {before[kind]}{places.get(kind, '')}" for kind in gains)
        found.append(f"its buffers in shared memory differ: {listed(said, MOST_NAMED)}")
    if found:
        return found[::-1] if verdict.metric == "shared memory" else found
    if old.ir_digest == new.ir_digest:
        return ["Triton's IR is the same, so the change arises later, in LLVM or ptxas"]
    return ["Triton's IR has the same operations, in other layouts, sizes or order"]


def _in_the_machine_code(old: Kernel, new: Kernel) -> Iterator[str]:
    if counts := _counts(old.instructions, new.instructions):
        yield f"the machine code has other instructions: {counts}{_line_that_moved(old, new)}"
    if old.assembler != new.assembler:
        yield f"ptxas is {new.assembler} instead of {old.assembler}"


def _line_that_moved(old: Kernel, new: Kernel) -> str:
    """The line that holds much of the change in instructions, if any. An edit moves lines, so they go by their text."""
    before, after = (totals((line.source, line.amount) for line in kernel.lines) for kernel in (old, new))
    gains = _gains(before, after)
    if not gains or abs(gains[source := next(iter(gains))]) < _MUCH_OF_IT * sum(map(abs, gains.values())):
        return ""
    place = next(line.place for line in (*new.lines, *old.lines) if line.source == source)
    return f"; {place} (`{source}`) has {after.get(source, 0):,.0f} instead of {before.get(source, 0):,.0f}"


def _diff(name: str, suffix: str, old: str | None, new: str | None) -> list[BlamedFunction]:
    if not (old and new) or old == new:
        return []
    lines = diff_lines(old, new, f"{name}.{suffix}", context=0)
    shown = [line[:_LONGEST_LINE] for line in lines[:_MOST_LINES]]
    rest = [f"and {len(lines) - _MOST_LINES} more lines"] if lines[_MOST_LINES:] else []
    return [BlamedFunction(name=name, file=f"{name}.{suffix}", diff="\n".join([*shown, *rest]))]
