"""The causes of more memory: the lines whose allocations hold the difference."""

import difflib
from collections.abc import Iterator, Sequence

from nightbench.base.words import amount
from nightbench.model import units
from nightbench.model.evidence import Allocations, Holding
from nightbench.model.metrics import HELD_MEMORY, MEMORY_GROWTH
from nightbench.model.verdict import Cause, CauseKind, Verdict

_LEAST_SHARE, _MOST_LINES = 0.05, 5


def _size(number_of_bytes: float) -> str:
    return amount(number_of_bytes / 1e9, "GB")


def _grown(less: Sequence[Holding], more: Sequence[Holding]) -> list[tuple[Holding, int]]:
    """Each line with what it held before, the largest gain first. An edit moves lines, so they go by their text."""
    waiting, earlier = list(less), dict[int, int]()
    for least_likeness in (1.0, 0.6):
        for number, row in enumerate(more):
            alike = {old.source: old for old in waiting[::-1] if (old.file, old.function) == (row.file, row.function)}
            if number not in earlier and (near := difflib.get_close_matches(row.source, alike, 1, least_likeness)):
                waiting.remove(old := alike[near[0]])
                earlier[number] = old.amount
    found = [(row, earlier.get(number, 0)) for number, row in enumerate(more)]
    return sorted((pair for pair in found if pair[0].amount > pair[1]), key=lambda pair: pair[1] - pair[0].amount)


def _named(row: Holding) -> str:
    line = f"{row.place} (`{row.source}`)" if row.file else ""
    return " at ".join(filter(None, (row.operator, line))) or "code outside any line of Python"


def memory_causes(verdict: Verdict, base: Allocations | None, head: Allocations | None) -> Iterator[Cause]:
    old, new = verdict.base or 0, verdict.head or 0
    if verdict.metric == HELD_MEMORY and old:
        text = f"the tensors that outlast the set-up and the first call take {new / old - 1:+.0%} of memory"
        yield Cause(CauseKind.MEMORY, "set-up", text)
    change = (new - old) * (units.factor(verdict.unit, "B") or 0)
    if verdict.metric == HELD_MEMORY or not (change and base and head):
        return
    less, more = (base, head) if change > 0 else (head, base)
    is_growth, side = verdict.metric == MEMORY_GROWTH, "" if change > 0 else "on the base, "
    if is_growth and (keepers := _grown(less.keepers, more.keepers)):
        row = keepers[0][0]
        text = f"keeps something of every call, and memory grows by {_size(abs(change))} a call"
        yield Cause(CauseKind.MEMORY, row.place, f"{side}{_named(row)} {text}")
    grown = _grown(less.kept, more.kept) if is_growth else _grown(less.at_peak, more.at_peak)
    total = max(abs(change), sum(row.amount - before for row, before in grown))
    for number, (row, before) in enumerate(grown[:_MOST_LINES]):
        if (share := round((row.amount - before) / total, 2)) >= _LEAST_SHARE or (not number and share):
            size = _size(row.amount) + (f" instead of {_size(before)}" if before > row.amount / 1000 else "")
            holds = f"allocates {size} that outlive the call" if is_growth else f"holds {size} at the peak"
            text = f"{side}{_named(row)} {holds}: {share:.0%} of the difference"
            yield Cause(CauseKind.MEMORY, row.place or row.operator, text, share)
