"""Measures two sides in fresh-process pairs, in random order, until each case is clear or the budget is spent."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nightbench.analysis.verdict import Verdict
from nightbench.comparison.judging import Judge, compare_runs, entries_by_case
from nightbench.results.record import CaseRecord
from nightbench.runner.cases import CaseRunner
from nightbench.runtime import Runtime
from nightbench.workloads.base import Case

MOST_PAIRS = 100
_PROGRESS_SECONDS = 10

# Says of one case's verdicts, its main metric first, whether more pairs are needless.
IsClear = Callable[[list[Verdict]], bool]


def clear_beyond(min_change: float) -> IsClear:
    def is_clear(verdicts: list[Verdict]) -> bool:
        if not verdicts or any(
            verdict.verdict in ("regressed", "failed") or not verdict.metric for verdict in verdicts
        ):
            return True
        main, *others = verdicts
        # Another metric holds the case open only while it looks worse.
        suspects = (v for v in others if v.verdict == "inconclusive" and v.metric != "compile time")
        return main.verdict != "inconclusive" and not any(_worse_by(v) >= math.log1p(min_change) for v in suspects)

    return is_clear


def _worse_by(verdict: Verdict) -> float:
    sign = -1 if verdict.better == "higher" else 1
    if verdict.ratio:
        return sign * math.log(verdict.ratio)
    return math.inf if sign * ((verdict.head or 0) - (verdict.base or 0)) > 0 else 0.0


@dataclass
class _Tally:
    cases: Sequence[Case]  # on each side
    entries: tuple[list[CaseRecord], list[CaseRecord]] = field(default_factory=lambda: ([], []))
    seconds: float = 0.0  # of its last pair


@dataclass
class Pairing:
    runners: Sequence[CaseRunner]
    cases: Sequence[Sequence[Case]]  # on each side, in the same order
    runtime: Runtime
    is_clear: IsClear

    def __post_init__(self) -> None:
        self._tallies = [_Tally(cases) for cases in zip(*self.cases, strict=True)]
        self._start = self._last_line = time.monotonic()

    def first_round(self) -> None:
        """Every case gets one pair, whatever the budget."""
        for index, tally in enumerate(self._tallies):
            self.runtime.console.say(f"[{index + 1}/{len(self._tallies)}] {tally.cases[0].title}")
            self._pair(tally, 0, index)

    def take_first_pass(self) -> None:
        for index, tally in enumerate(self._tallies):
            for entries, runner in zip(tally.entries, self.runners, strict=True):
                cases = runner.run.record["cases"]
                entries += [cases[index], *(case for case in cases if case.get("part_of") == index)]

    def _pair(self, tally: _Tally, number: int, index: int | None = None) -> None:
        start = time.monotonic()
        for side in random.SystemRandom().sample(range(2), 2):
            runner = self.runners[side]
            place = len(runner.run.record["cases"]) if index is None else index
            tally.entries[side].extend(runner.run_case(place, tally.cases[side], number))
        tally.seconds = time.monotonic() - start

    def go_on(self) -> list[Verdict]:
        settings, (base, head) = self.runtime.settings, (runner.run.record for runner in self.runners)
        count = len(entries_by_case([case for case in (*base["cases"], *head["cases"]) if case["status"] == "ok"]))
        judge = Judge(base, head, settings.min_change, count or 1)
        waiting = self._tallies
        for number in range(1, MOST_PAIRS):
            waiting = self._still_open(waiting, judge)
            left = settings.budget - (time.monotonic() - self._start)
            if not (affordable := [tally for tally in waiting if tally.seconds < left]):
                break
            for tally in affordable:
                if time.monotonic() - self._start + tally.seconds < settings.budget:
                    self._pair(tally, number)
            self._progress(number, len(waiting))
        if waiting := self._still_open(waiting, judge):
            limit = f"{MOST_PAIRS} pairs are the limit" if affordable else "the budget is spent"
            self.runtime.console.say(f"{limit}, with {len(waiting)} of {len(self._tallies)} cases not yet clear")
            if not affordable:
                self.runtime.console.say("a larger --budget, or a quieter machine, would narrow the intervals")
        return compare_runs(base, head, settings.min_change)

    def _still_open(self, tallies: list[_Tally], judge: Judge) -> list[_Tally]:
        def is_open(tally: _Tally) -> bool:
            has_pairs = any("pair" in entry for entry in tally.entries[0])
            both_work = all(side[0]["status"] == "ok" for side in tally.entries)
            return both_work and not (has_pairs and all(map(self.is_clear, judge.entries(*tally.entries))))

        still = list(filter(is_open, tallies))
        # A case that is measured against a baseline needs that baseline measured again too.
        baselines = [tally.cases[0].workload.baseline_of(tally.cases[0]) for tally in still]
        return [
            tally
            for tally in self._tallies
            if any(tally is other for other in still) or tally.cases[0].params in baselines
        ]

    def _progress(self, number: int, open_cases: int) -> None:
        if time.monotonic() - self._last_line >= _PROGRESS_SECONDS:
            self._last_line = time.monotonic()
            self.runtime.console.say(
                f"pair {number} after {self._last_line - self._start:.0f} s; open cases: {open_cases}"
            )


def compare_after_first_pass(runners: Sequence[CaseRunner], cases: list[Case], runtime: Runtime) -> list[Verdict]:
    """The first pass ran one side after the other, on cold caches, so it counts as no pair."""
    runtime.console.step("Comparison")
    pairing = Pairing(runners, [cases, cases], runtime, clear_beyond(runtime.settings.min_change))
    pairing.take_first_pass()
    return pairing.go_on()
