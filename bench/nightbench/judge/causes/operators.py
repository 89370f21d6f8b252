"""Causes in what the operators do: which run, how often, on what, and with which kernels."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from nightbench.judge.causes.parts import INPUTS, Lead, Ledger, Part, Row, Use, counted, duration

_ATTENTION = {"flash": "the flash kernel", "efficient": "the memory-efficient kernel", "cudnn": "the cuDNN kernel"}
_ATTENTION |= {"math": "math"}
_LEAST_REPLACED, _LARGE = 0.05, 0.25  # of the call
_MOST_NAMED = 3


def _backends(ledger: Ledger, side: str) -> dict[str, str]:
    """The operator of each attention backend that ran."""
    used = [p.name for p in ledger.parts if "_scaled_dot_product" in p.name and getattr(p, side).count]
    return {title: name for word, title in _ATTENTION.items() for name in reversed(used) if word in name}


def attention(ledger: Ledger) -> Iterator[Lead]:
    old, new = _backends(ledger, "base"), _backends(ledger, "head")
    if old.keys() == new.keys():
        return

    def is_inside(part: Part) -> bool:
        return any("scaled_dot_product" in row["name"] + row["within"] for row in part.rows)

    by_hand = any("softmax" in p.name and p.change == ("new" if old else "gone") for p in ledger.parts)
    if not (old and new) and not by_hand:
        return  # attention was added or taken out
    nested = any(row.get("within", "") not in ("", "aten::scaled_dot_product_attention") for row in _sdpa_rows(ledger))
    claimed = ledger.claim(
        lambda p: p.kind == "operator" and p.change and (nested or not (old and new) or is_inside(p))
    )
    before, after = (" and ".join(side) or "separate operators" for side in (old, new))
    name = next(iter((new or old).values()))
    yield Lead("kernel", name, f"attention moved from {before} to {after}", ledger.seconds_of(claimed), is_fact=True)


def _sdpa_rows(ledger: Ledger) -> Iterator[Row]:
    return (row for part in ledger.parts if "scaled_dot_product" in part.name for row in part.rows)


def inputs(ledger: Ledger) -> Iterator[Lead]:
    """One other input reaches many operators, so they make one cause."""
    # Other graphs have other inputs, and that is not what changed.
    kinds = ["operator", *["generated"] * all(len(set(ledger.compiler(fact))) == 1 for fact in ("graphs", "kernels"))]
    for aspect in INPUTS:
        if not (parts := ledger.claim(lambda p: p.change == aspect and p.kind in kinds)):  # noqa: B023 (called at once)
            continue
        first = max(parts, key=lambda part: max(part.base.seconds, part.head.seconds))
        old, new = first.base.inputs(aspect), first.head.inputs(aspect)
        before = next((text for text in old if text not in new), old[0])[:100]
        after = next((text for text in new if text not in old), new[0])[:100]
        if aspect == "dtypes":
            text = f"runs in {after} instead of {before}"
        elif aspect == "strides" and _is_strided(first.head) and not _is_strided(first.base):
            text = f"gets non-contiguous input, with strides {after} instead of {before}"
        else:
            text = f"gets the {aspect} {after} instead of {before}"
        if (caller := first.head.rows[0].get("within")) and all(part.name != caller for part in parts):
            text += f" inside {caller}"
        others = [part for part in parts if part is not first and ledger.extra(part) > 0.02 * ledger.base_seconds]
        text += f", and {counted(len(others), 'more operator')} likewise" * bool(others)
        if aspect == "dtypes" and (casts := ledger.claim(_converts)):
            parts, text = [*parts, *casts], f"{text}, with conversions in {casts[0].name}"
        is_large = first.base.seconds > _LARGE * ledger.base_seconds
        yield lead_for(first, f"{title(first)} {text}", ledger.seconds_of(parts), is_large)


def _converts(part: Part) -> bool:
    return part.change in ("new", "gone", "count") and any(row["within"] == "aten::to" for row in part.rows)


def _is_strided(use: Use) -> bool:
    """Whether an input of its costliest call is not contiguous."""
    with suppress(ValueError, TypeError, LookupError):  # lists of tensors, and long ones that were cut short
        shapes, strides = (json.loads(f"[{use.rows[0][key]}]") for key in ("shapes", "strides"))
        return any(
            size > 1 and step not in (0, math.prod(shape[axis + 1 :]))
            for shape, steps in zip(shapes, strides, strict=True)
            for axis, (size, step) in enumerate(zip(shape, steps, strict=True))
        )
    return False


def replacements(ledger: Ledger) -> Iterator[Lead]:
    """Operators that do the work of one that is gone cost only what they take beyond it."""
    gone = [p for p in ledger.open if p.change == "gone" and p.base.seconds > _LEAST_REPLACED * ledger.base_seconds]
    if not gone or not any(part.change in ("new", "count") for part in ledger.open):
        return
    claimed = ledger.claim(lambda part: part.change in ("new", "gone", "count"))
    grown = sorted((p for p in claimed if p.head.count > p.base.count), key=lambda p: p.base.seconds - p.head.seconds)
    if not grown:
        ledger.open += claimed
        return
    names = [p.name for p in grown if p.head.seconds >= _LEAST_REPLACED * grown[0].head.seconds]
    listed = ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    largest = max(gone, key=lambda part: part.base.seconds)
    text = f"{listed} {'run' if names[1:] else 'runs'} in place of {largest.name}"
    is_split = ledger.sign > 0 and len(gone) == 1 and len(names) > 1
    yield lead_for(grown[0], text + ", which fused that work" * is_split, ledger.seconds_of(claimed))


def single_operators(ledger: Ledger) -> Iterator[Lead]:
    for part in ledger.claim(lambda part: part.change in ("new", "gone", "count", "kernels")):
        base, head = part.base, part.head
        if part.change == "kernels":
            old, new = (
                next((k for k in a.kernels if k not in b.kernels), "none") for a, b in ((base, head), (head, base))
            )
            yield Lead("kernel", new, f"{part.name} runs the kernel {new} instead of {old}", ledger.extra(part))
            continue
        if part.change == "count":
            text = f"makes {counted(head.count, 'call')} instead of {round(base.count, 1):g}, {times(part)}"
        else:
            use = head if head.count else base
            text = f"is {part.change}, {counted(use.count, 'call')}, {duration(use.seconds)}"
        known = {row["within"] for row in base.rows}
        caller = next((row["within"] for row in head.rows if row["within"] and row["within"] not in known), None)
        where = f"inside {caller}" * bool(caller), "on non-contiguous input" * (_is_strided(head) > _is_strided(base))
        detail = ", ".join(filter(None, where))
        yield lead_for(part, f"{part.name} {text}" + f" ({detail})" * bool(detail), ledger.extra(part))


def times(part: Part) -> str:
    return f"{duration(part.head.seconds)} instead of {duration(part.base.seconds)}"


def title(part: Part) -> str:
    return {"generated": "the generated code", "wrapper": "torch.compile's own overhead"}.get(part.kind, part.name)


def lead_for(part: Part, text: str, seconds: float | None, is_fact: bool = False) -> Lead:
    return Lead("operator" if "::" in part.name else "kernel", title(part).removeprefix("the "), text, seconds, is_fact)


_LEAST_PART = 0.08  # of the call
_FEWEST_SAMPLES = 4
_NEARLY_ALL = 0.7
_NEIGHBOURS = {"python": ["python"], "wrapper": ["wrapper", "generated"], "compiling": ["compiling"]}


@dataclass(frozen=True)
class Bar:
    """By what factor a part must move beyond the rest of the call."""

    operator: float
    python: float


def outstanding(ledger: Ledger, bar: Bar, call_seconds: float) -> Iterator[Lead]:
    least = _LEAST_PART * call_seconds
    # Time that only moved between neighbours, after a renaming or by the luck of the samples, is no cause.
    most = {
        kind: ledger.seconds_of([part for part in ledger.open if part.kind in neighbours])
        for kind, neighbours in _NEIGHBOURS.items()
    }
    for part in ledger.claim(lambda part: ledger.extra(part) >= least):
        if part.kind in ("operator", "generated"):
            if ledger.factor(part) >= bar.operator:
                yield _lead(part, ledger.extra(part))
            continue
        # Python feels a busy core more than the operators do, and the yardstick is Python.
        factor = ledger.factor(part) / max(1.0, (ledger.yardstick / ledger.pace) ** ledger.sign)
        seconds = min(ledger.extra(part), most[part.kind])
        is_seen = sum(row["samples"] for row in part.rows) >= _FEWEST_SAMPLES
        if factor >= bar.python and seconds >= least and is_seen:
            yield _lead(part, seconds)


def whole_call(ledger: Ledger) -> Iterator[Lead]:
    """Where pairs have proved a change, a part that is nearly all of the call on both sides must hold it."""
    head_seconds = sum(part.head.seconds for part in ledger.parts)
    for part in ledger.parts:
        is_all = (
            part.base.seconds > _NEARLY_ALL * ledger.base_seconds and part.head.seconds > _NEARLY_ALL * head_seconds
        )
        if is_all and part.kind in ("operator", "generated") and not part.change:
            speed = "slower" if ledger.sign > 0 else "faster"
            yield lead_for(part, f"{title(part)} is nearly all of the call, and is {speed}", None)


def _lead(part: Part, seconds: float) -> Lead:
    if part.kind == "compiling":
        return Lead("recompile", "torch.compile", f"compiling in the timed calls takes {times(part)}", seconds)
    if part.kind == "wrapper":
        return Lead("python", "torch.compile", f"{title(part)} takes {times(part)}", seconds)
    if part.kind != "python":
        return lead_for(part, f"{title(part)} takes {times(part)}, on the same inputs", seconds)
    row = part.rows[0]
    spent = times(part) if part.base.seconds else duration(part.head.seconds)
    text = f"{part.name}() at {row['file']}:{row['line']} spends {spent} outside any operator"
    return Lead("python", part.name, text + f" (most often in {row['inside']})" * bool(row["inside"]), seconds)
