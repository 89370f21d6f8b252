"""Compile time is judged cold against cold: which processes count for it, and when another cold pair is worth it."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from nightbench.judge.pairs import Judged, Need
from nightbench.model.metrics import COMPILE_TIME, comes_and_goes
from nightbench.model.run import CaseRecord
from nightbench.model.verdict import Doubt, Outcome, Verdict


def entries_for(metric: str, side: Sequence[CaseRecord]) -> list[CaseRecord]:
    """A cold pair serves only the compile time. In any other pair, what inductor's caches held decides that."""
    cold, warm = ([entry for entry in side if entry.is_cold is wanted] for wanted in (True, False))
    if metric != COMPILE_TIME:
        return warm or cold
    return cold or [e for e in warm if e.pair is None or not e.details.get("compile_phases", {}).get("inductor")]


def compile_phases(entries: Sequence[CaseRecord]) -> dict[str, float]:
    """Each phase's median seconds. Empty where nothing was compiled."""
    timed = [found for entry in entries if (found := entry.details.get("compile_phases"))]
    names = dict.fromkeys(name for phases in timed for name in phases)
    return {name: statistics.median(phases.get(name, 0) for phases in timed) for name in names}


def without_cold_pairs(blank: Verdict, base: Sequence[CaseRecord], head: Sequence[CaseRecord]) -> Judged:
    """The row of a compile time that has nothing to be compared with."""

    def seconds(side: Sequence[CaseRecord]) -> float | None:
        return next((entry.metrics[COMPILE_TIME].median for entry in side if COMPILE_TIME in entry.metrics), None)

    blank = replace(blank, unit="s", better="lower", base=seconds(base), head=seconds(head))
    for name, other in (("head", base), ("base", head)):
        if not any(comes_and_goes(metric) for entry in other for metric in entry.metrics):
            return Judged(blank.held_back(f"only the {name} compiles", Doubt.NO_BASE))
    verdict = blank.held_back("the two were not both compiled with empty caches", Doubt.NO_BASE)
    return Judged(verdict, need=None if any(entry.is_cold for entry in head) else Need.COLD_PAIR)


def with_cold_pairs(judged: Judged) -> Judged:
    """Another is worth its time only while the head looks much worse."""
    verdict, pairs, _ = judged
    is_open = pairs and verdict.verdict is Outcome.INCONCLUSIVE and pairs[0].may_have_changed(pairs[1])
    verdict = replace(verdict, reason=f"{verdict.reason}, with empty caches")
    return Judged(verdict, pairs, Need.COLD_PAIR if is_open else None)
