"""Causes in what the parts of a call do: which run, how often, on what, and with which kernels."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress

from nightbench.base.words import counted, listed
from nightbench.judge.causes import gpu
from nightbench.judge.causes.calls import beginnings
from nightbench.judge.causes.parts import MOST_NAMED, OF_CALLS, OF_INPUTS, Change, Lead, Ledger, Part, Use, duration
from nightbench.model.evidence import PartKind, Site
from nightbench.model.verdict import CauseKind

_ATTENTION = {"flash": "the flash kernel", "efficient": "the memory-efficient kernel", "cudnn": "the cuDNN kernel"}
_ATTENTION |= {"math": "math"}
_OF_KERNELS = (Change.KERNELS, Change.LAUNCHES)
_SDPA = "scaled_dot_product"
_LEAST_REPLACED, _LARGE = 0.05, 0.25  # of the call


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
    compilers, explained = (ledger.base.compiler, ledger.head.compiler), beginnings(ledger)
    same_graphs = len({(c.graphs, c.kernels, c.inputs.get("dtypes", "").count(",")) for c in compilers}) == 1
    kinds = (PartKind.OPERATOR, PartKind.GENERATED) if same_graphs else (PartKind.OPERATOR,)
    for aspect in OF_INPUTS:
        parts = ledger.claim(lambda p: p.change is aspect and p.kind in kinds and p not in explained)  # noqa: B023
        if not parts:
            continue
        first = max(parts, key=lambda part: max(part.base.seconds, part.head.seconds))
        before, after = first.other_inputs(aspect)
        if aspect is Change.DTYPES:
            text = f"runs in {after} instead of {before}"
        elif aspect is Change.STRIDES and _became_strided(first):
            text = f"gets non-contiguous input, with strides {after} instead of {before}"
        else:
            text = f"gets the {aspect} {after} instead of {before}"
        if (caller := first.head.rows[0].within) and all(part.name != caller for part in parts):
            text += f" inside {caller}"
        text += ledger.where(first)
        if others := [part for part in parts if part is not first and ledger.extra(part) > 0.02 * ledger.base_seconds]:
            text += f", and {counted(len(others), 'more operator')} likewise"
        if aspect is Change.DTYPES and (casts := ledger.claim(_converts)):
            parts, text = [*parts, *casts], f"{text}, with conversions in {casts[0].name}"
        names = {part.name for part in parts}  # on other inputs an operator may call others
        parts += ledger.claim(lambda p: p.change in OF_CALLS and names.intersection(ledger.graphs.path_to(p.name)[:1]))  # noqa: B023
        is_large = first.base.seconds > _LARGE * ledger.base_seconds
        yield first.lead(f"{first.title} {text}", ledger.extra(*parts), is_large)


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
    operators = [part for part in ledger.open if part.kind is PartKind.OPERATOR]
    gone = [part for part in operators if part.change is Change.GONE and part.base.seconds > least]
    grown = [part for part in operators if part.change in OF_CALLS and part.head.count > part.base.count]
    if not (gone and grown):
        return
    grown.sort(key=lambda part: part.base.seconds - part.head.seconds)
    names = [part.title for part in grown if part.head.seconds >= _LEAST_REPLACED * grown[0].head.seconds]
    largest = max(gone, key=lambda part: part.base.seconds)
    text = f"{listed(names, MOST_NAMED)} {'run' if names[1:] else 'runs'} in place of {largest.title}"
    if ledger.is_slowdown and len(gone) == 1 and len(names) > 1:
        text += ", which fused that work"
    seconds = ledger.extra(*ledger.claim(lambda part: part.change in OF_CALLS))
    yield grown[0].lead(text + ledger.where(grown[0]), seconds)


def single_operators(ledger: Ledger) -> Iterator[Lead]:
    """The longest first, as that one is named where the profile's times are too noisy to rank them.

    It stands for the others that the same line has added or dropped.
    """
    changed = ledger.claim(lambda part: part.kind is PartKind.OPERATOR and part.change in (*OF_CALLS, *_OF_KERNELS))
    by_line: dict[object, list[Part]] = {}
    for part in sorted(changed, key=lambda part: -max(part.base.seconds, part.head.seconds)):
        site = _site_of(part, ledger)
        by_line.setdefault((site.place, site.phase) if site.place else part, []).append(part)
    for parts in by_line.values():
        part = max(parts, key=lambda part: abs(ledger.extra(part)))
        base, head = part.base, part.head
        if part.change in _OF_KERNELS:
            yield gpu.other_kernels(part, ledger)
            continue
        if part.change is Change.COUNT:
            text = f"makes {_calls(head)} instead of {round(base.count, 1):g}, {part.times}"
        else:
            use = head if head.count else base
            text = f"is {part.change}, {_calls(use)}, {duration(use.seconds)}"
        known = {"", *(row.within for row in base.rows)}
        details = [f"inside {row.within}" for row in head.rows if row.within not in known][:1]
        details += [name for name in part.copies if name != part.name][:1]
        if _became_strided(part):
            details.append("on non-contiguous input")
        if ledger.graphs.functions and part.distinct_row.inputs:
            details.append(part.distinct_row.inputs)
        if details:
            text += f" ({', '.join(details)})"
        yield part.lead(f"{part.title} {text}{_site_of(part, ledger).where}", ledger.extra(*parts))


def _site_of(part: Part, ledger: Ledger) -> Site:
    path = ledger.graphs.path_to(part.name) if part.change in OF_CALLS else []
    return ledger.graphs.site_of(*path[-2:]) if path else Site()


def _calls(use: Use) -> str:
    return "1 call" if round(use.count, 1) == 1 else f"{round(use.count, 1):g} calls"
