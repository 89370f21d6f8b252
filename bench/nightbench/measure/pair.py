"""One case of a comparison, measured on both sides in a fresh pair of processes, again and again."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from nightbench.measure.cases import CaseRunner
from nightbench.measure.turns import Aim, Turns
from nightbench.model.run import CaseRecord, Status
from nightbench.workloads.base import Case


@dataclass(eq=False)
class SharedCase:
    runners: Sequence[CaseRunner]
    places: Sequence[int]  # of its first entry in each side's run
    seconds: float = 0.0  # of its last pair
    why_apart: str | None = None  # once it is known that its sides cannot take turns
    _has_taken_turns: bool = False
    _orders: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if any(runner.side.environment.interpreter.container for runner in self.runners):
            self.why_apart = "a process in a container cannot be paused from outside"

    def case(self, side: int = 0) -> Case:
        return self.runners[side].side.plan.cases[self.places[side]]

    def statuses(self) -> set[Status]:
        return {r.run.record.cases[place].status for r, place in zip(self.runners, self.places, strict=True)}

    def is_unfinished(self) -> bool:
        return any(status.is_unfinished for status in self.statuses())

    def measure_pair(self, number: int, aim: Aim) -> None:
        start, order = time.monotonic(), self._next_order()
        places = [len(runner.run.record.cases) for runner in self.runners] if number else self.places
        attempts = [partial(self.runners[side].attempt, places[side], self.case(side), number) for side in order]
        turns, together = Turns(aim), None
        if not self.why_apart:
            together = turns.measure(*attempts)
        if together and not self._is_suspect(together, turns):
            results, self._has_taken_turns = together, True
            self.why_apart = None if _failure(together) else turns.why_not
        else:
            start, results = time.monotonic(), [attempt(None) for attempt in attempts]
            if together and not _failure(results):
                self.why_apart = f"it fails while both sides are alive ({_failure(together)})"
        for side, entries in zip(order, results, strict=True):
            self.runners[side].store(places[side], entries)
        # The entries' own times overlap in turns, and leave out a wait for the GPU.
        self.seconds = min(time.monotonic() - start, sum(entries[0].seconds for entries in results))

    def _next_order(self) -> list[int]:
        """The second pair reverses the first, so that a few pairs never agree only because one side always led."""
        is_second = len(self._orders) == 1
        self._orders.append(self._orders[0][::-1] if is_second else random.SystemRandom().sample(range(2), 2))
        return self._orders[-1]

    def _is_suspect(self, results: list[list[CaseRecord]], turns: Turns) -> bool:
        """Whether a failure may be our doing: the other side held the memory, a port or a lock."""
        ran_out = any(entries[0].status is Status.OOM for entries in results)
        return turns.were_together and bool(_failure(results)) and (ran_out or not self._has_taken_turns)


def _failure(results: list[list[CaseRecord]]) -> str | None:
    failed = (entries[0] for entries in results if entries[0].status.has_failed)
    return next(((entry.error or entry.status).partition("\n")[0][:200] for entry in failed), None)
