"""Causes that show only in time: a part does the same work, and takes longer. Noise looks like that too."""

from collections.abc import Iterator
from dataclasses import dataclass

from nightbench.judge.causes.cause import Lead, duration
from nightbench.judge.causes.operators import lead_for, times, title
from nightbench.judge.causes.parts import Ledger, Part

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
