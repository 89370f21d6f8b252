"""Causes in what the parts of a call do: which run, how often, on what, with which kernels, and for how long."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress

from nightbench.base.words import counted, listed
from nightbench.judge.causes.parts import MOST_NAMED, OF_CALLS, OF_INPUTS, Change, Lead, Ledger, Part, Use
from nightbench.model.evidence import PartKind
from nightbench.model.verdict import CauseKind

_ATTENTION = {"flash": "the flash kernel", "efficient": "the memory-efficient kernel", "cudnn": "the cuDNN kernel"}
_ATTENTION |= {"math": "math"}
_SDPA = "scaled_dot_product"
_TITLES = {PartKind.GENERATED: "the generated code", PartKind.WRAPPER: "torch.compile's own overhead"}
_LEAST_REPLACED, _LEAST_SLOWER, _LARGE, _NEARLY_ALL = 0.05, 0.08, 0.25, 0.7  # of the call
_FEWEST_SAMPLES = 4


def attention(ledger: Ledger) -> Iterator[Lead]:
    def backends(operators: list[str]) -> dict[str, str]:
        """The operator of each backend that ran."""
        used = [name for name in reversed(operators) if f"_{_SDPA}" in name]
        return {title: name for word, title in _ATTENTION.items() for name in used if word in name}

    old = backends([part.name for part in ledger.parts if part.base.count])
    new = backends([part.name for part in ledger.parts if part.head.count])
    by_hand = any("softmax" in p.name and p.change is (Change.NEW if old else Change.GONE) for p in ledger.parts)
    if old.keys() == new.keys() or not ((old and new) or by_hand):
        return  # it is as it was, or was added or taken out
    # A row names only its outermost caller. If that is not attention itself, what ran inside attention is not known.
    callers = {row.within for part in ledger.parts if _SDPA in part.name for row in part.rows}
    is_traceable = old and new and callers <= {"", f"aten::{_SDPA}_attention"}

    def follows(part: Part) -> bool:
        is_inside = not is_traceable or any(_SDPA in row.name + row.within for row in part.rows)
        return part.kind is PartKind.OPERATOR and bool(part.change) and is_inside

    before, after = (" and ".join(side) or "separate operators" for side in (old, new))
    name, seconds = next(iter((new or old).values())), ledger.extra(*ledger.claim(follows))
    yield Lead(CauseKind.KERNEL, name, f"attention moved from {before} to {after}", seconds, is_fact=True)


def inputs(ledger: Ledger) -> Iterator[Lead]:
    """One other input reaches many operators, so they make one cause."""
    # Other graphs have other inputs, and that is not what changed.
    same_graphs = len({(side.compiler.graphs, side.compiler.kernels) for side in (ledger.base, ledger.head)}) == 1
    for aspect in OF_INPUTS:
        parts = ledger.claim(lambda p: p.change is aspect and (same_graphs or p.kind is PartKind.OPERATOR))  # noqa: B023
        if not parts:
            continue
        first = max(parts, key=lambda part: max(part.base.seconds, part.head.seconds))
        old, new = first.base.inputs(aspect), first.head.inputs(aspect)
        before = next((text for text in old if text not in new), old[0])[:100]
        after = next((text for text in new if text not in old), new[0])[:100]
        if aspect is Change.DTYPES:
            text = f"runs in {after} instead of {before}"
        elif aspect is Change.STRIDES and _became_strided(first):
            text = f"gets non-contiguous input, with strides {after} instead of {before}"
        else:
            text = f"gets the {aspect} {after} instead of {before}"
        if (caller := first.head.rows[0].within) and all(part.name != caller for part in parts):
            text += f" inside {caller}"
        if others := [part for part in parts if part is not first and ledger.extra(part) > 0.02 * ledger.base_seconds]:
            text += f", and {counted(len(others), 'more operator')} likewise"
        if aspect is Change.DTYPES and (casts := ledger.claim(_converts)):
            parts, text = [*parts, *casts], f"{text}, with conversions in {casts[0].name}"
        is_large = first.base.seconds > _LARGE * ledger.base_seconds
        yield _lead(first, f"{_title(first)} {text}", ledger.extra(*parts), is_large)


def _converts(part: Part) -> bool:
    return part.change in OF_CALLS and any(row.within == "aten::to" for row in part.rows)


def _became_strided(part: Part) -> bool:
    return _is_strided(part.head) and not _is_strided(part.base)


def _is_strided(use: Use) -> bool:
    """Whether an input of its costliest call is not contiguous."""
    with suppress(ValueError, TypeError, LookupError):  # lists of tensors, and long ones that were cut short
        shapes, strides = json.loads(f"[{use.rows[0].shapes}]"), json.loads(f"[{use.rows[0].strides}]")
        return any(
            size > 1 and step not in (0, math.prod(shape[axis + 1 :]))
            for shape, steps in zip(shapes, strides, strict=True)
            for axis, (size, step) in enumerate(zip(shape, steps, strict=True))
        )
    return False


def replacements(ledger: Ledger) -> Iterator[Lead]:
    """Operators that do the work of one that is gone cost only what they take beyond it."""
    least = _LEAST_REPLACED * ledger.base_seconds
    gone = [part for part in ledger.open if part.change is Change.GONE and part.base.seconds > least]
    grown = [part for part in ledger.open if part.change in OF_CALLS and part.head.count > part.base.count]
    if not (gone and grown):
        return
    grown.sort(key=lambda part: part.base.seconds - part.head.seconds)
    names = [part.name for part in grown if part.head.seconds >= _LEAST_REPLACED * grown[0].head.seconds]
    largest = max(gone, key=lambda part: part.base.seconds)
    text = f"{listed(names, MOST_NAMED)} {'run' if names[1:] else 'runs'} in place of {largest.name}"
    if ledger.is_slowdown and len(gone) == 1 and len(names) > 1:
        text += ", which fused that work"
    yield _lead(grown[0], text, ledger.extra(*ledger.claim(lambda part: part.change in OF_CALLS)))


def single_operators(ledger: Ledger) -> Iterator[Lead]:
    """The longest first, as that one is named where the profile's times are too noisy to rank them."""
    changed = ledger.claim(lambda part: part.change in (*OF_CALLS, Change.KERNELS))
    for part in sorted(changed, key=lambda part: -max(part.base.seconds, part.head.seconds)):
        base, head = part.base, part.head
        if part.change is Change.KERNELS:
            old = next((name for name in base.kernels if name not in head.kernels), "none")
            new = next((name for name in head.kernels if name not in base.kernels), "none")
            yield Lead(CauseKind.KERNEL, new, f"{part.name} runs the kernel {new} instead of {old}", ledger.extra(part))
            continue
        if part.change is Change.COUNT:
            text = f"makes {_calls(head)} instead of {round(base.count, 1):g}, {_times(part)}"
        else:
            use = head if head.count else base
            text = f"is {part.change}, {_calls(use)}, {_duration(use)}"
        known = {"", *(row.within for row in base.rows)}
        details = [f"inside {row.within}" for row in head.rows if row.within not in known][:1]
        if _became_strided(part):
            details.append("on non-contiguous input")
        if details:
            text += f" ({', '.join(details)})"
        yield _lead(part, f"{part.name} {text}", ledger.extra(part))


def slower_parts(ledger: Ledger, operator_factor: float, python_factor: float, call_seconds: float) -> Iterator[Lead]:
    """Parts that do the same work and take longer. Noise looks like that too, so they must stand out by a factor."""
    least, unclaimed = _LEAST_SLOWER * call_seconds, ledger.open
    for part in ledger.claim(lambda part: ledger.extra(part) >= least):
        if part.kind in (PartKind.OPERATOR, PartKind.GENERATED):
            if ledger.factor(part) >= operator_factor:
                yield _lead(part, f"{_title(part)} takes {_times(part)}, on the same inputs", ledger.extra(part))
            continue
        # Python feels a busy core more than the operators do, and the yardstick is Python.
        factor = ledger.factor(part) / max(1.0, (ledger.yardstick / ledger.pace) ** ledger.sign)
        # Time that only moved between neighbours, after a renaming or by the luck of the samples, is no cause.
        neighbours = (part.kind, PartKind.GENERATED) if part.kind is PartKind.WRAPPER else (part.kind,)
        seconds = min(ledger.extra(part), ledger.extra(*(other for other in unclaimed if other.kind in neighbours)))
        if factor < python_factor or seconds < least or sum(row.samples for row in part.rows) < _FEWEST_SAMPLES:
            continue
        if part.kind is PartKind.COMPILING:
            text = f"compiling in the timed calls takes {_times(part)}"
            yield Lead(CauseKind.RECOMPILE, "torch.compile", text, seconds)
        elif part.kind is PartKind.WRAPPER:
            yield Lead(CauseKind.PYTHON, "torch.compile", f"{_title(part)} takes {_times(part)}", seconds)
        else:
            row, spent = part.rows[0], _times(part) if part.base.seconds else _duration(part.head)
            inside = f" (most often in {row.inside})" if row.inside else ""
            text = f"{part.name}() at {row.file}:{row.line} spends {spent} outside any operator{inside}"
            yield Lead(CauseKind.PYTHON, part.name, text, seconds)


def whole_call(ledger: Ledger) -> Iterator[Lead]:
    """Where pairs have proved a change, a part that is nearly all of the call on both sides must hold it."""
    least = _NEARLY_ALL * ledger.base_seconds, _NEARLY_ALL * sum(part.head.seconds for part in ledger.parts)
    for part in ledger.parts:
        is_all = part.base.seconds > least[0] and part.head.seconds > least[1]
        if is_all and part.kind in (PartKind.OPERATOR, PartKind.GENERATED) and not part.change:
            speed = "slower" if ledger.is_slowdown else "faster"
            yield _lead(part, f"{_title(part)} is nearly all of the call, and is {speed}", None)


def _lead(part: Part, text: str, seconds: float | None, is_fact: bool = False) -> Lead:
    kind = CauseKind.OPERATOR if "::" in part.name else CauseKind.KERNEL
    return Lead(kind, _title(part).removeprefix("the "), text, seconds, is_fact)


def _title(part: Part) -> str:
    return _TITLES.get(part.kind, part.name)


def _calls(use: Use) -> str:
    return "1 call" if round(use.count, 1) == 1 else f"{round(use.count, 1):g} calls"


def _times(part: Part) -> str:
    return f"{_duration(part.head)} instead of {_duration(part.base)}"


def _duration(use: Use) -> str:
    if use.seconds >= 1:
        return f"{use.seconds:.3g} s"
    return f"{use.seconds * 1e3:.3g} ms" if use.seconds >= 1e-4 else f"{use.seconds * 1e6:.3g} us"
