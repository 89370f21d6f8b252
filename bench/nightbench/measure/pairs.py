"""A case that both sides of a comparison have: its next pair of processes, and what its pairs say so far."""

import random
from collections.abc import Sequence
from functools import partial

from nightbench.history import evidence
from nightbench.judge.outputs.gaps import draws_differ
from nightbench.judge.pairs import Need, Pairs, last_search_found_stalls
from nightbench.measure.cases import CaseRunner
from nightbench.measure.turns import SECONDS_FOR_STALLS, Turns
from nightbench.model.run import CaseRecord, Status
from nightbench.model.verdict import Verdict
from nightbench.stats.comparison import FAR_WORSE, MOST_PAIRS, MUCH_WORSE
from nightbench.workloads.base import Case, Measurement, RunJob
from nightbench.workloads.server import server_key


class SharedCase:
    def __init__(
        self, runners: Sequence[CaseRunner], places: Sequence[int], entries: Sequence[Sequence[CaseRecord]]
    ) -> None:
        """`places` are those of its first entry in each side's run, and `entries` all that each side has of it."""
        self._runners, self.places = runners, places
        self._entries = [
            [each for each in side if each.pair is not None and each.part_of is None and each.status.has_run]
            for side in entries
        ]
        self.server_keys = tuple(server_key(self.case(side)) for side in (0, 1))  # equal in cases that share servers
        self.earlier_pairs = self.pairs  # of a comparison that is resumed
        self.seconds = 0.0  # of its last pair, without the import and the search for stalls
        self.sweeps_per_start = 0.0  # through the cases of its servers, in the time that starting them takes
        self.why_apart: str | None = None  # once it is known that its sides cannot take turns
        if any(runner.side.environment.interpreter.container for runner in runners):
            self.why_apart = "a process in a container cannot be paused from outside"
        self.open: list[Pairs] = []  # of the metrics that are still to be decided
        self.needs: set[Need] = set()
        self.first_pass: list[Verdict] = []  # of a swap, until it has a pair
        self.has_regressed = self.has_trails = self._has_taken_turns = False
        self._profiles = max(0, self.pairs - 1)  # the first may have been a glance
        self._orders: list[list[int]] = []

    def case(self, side: int = 0) -> Case:
        return self._runners[side].side.plan.cases[self.places[side]]

    def statuses(self) -> set[Status]:
        return {r.run.record.cases[place].status for r, place in zip(self._runners, self.places, strict=True)}

    @property
    def is_exact(self) -> bool:
        """Then any one process of each side settles it."""
        return self.case().workload.only_compiles

    @property
    def has_server(self) -> bool:
        return any(self.server_keys)

    @property
    def pairs(self) -> int:
        """Those that met the same start of its servers count as one."""
        starts = {entry.server_start for entry in self._entries[1]} - {None}
        return len(starts or self._entries[1])

    @property
    def suspicion(self) -> float:
        """How much worse it looks. Zero unless that would matter."""
        return max([0.0, *(pairs.suspicion for pairs in self.open), *(each.worsening for each in self.first_pass)])

    @property
    def may_be_much_worse(self) -> bool:
        if self.pairs and 1 in self._unsearched and not self.has_regressed:  # a rare stall may hide any slowdown
            return True
        return any(each.may_be_much_worse for each in self.open) if self.pairs else self.suspicion >= MUCH_WORSE

    def pairs_to_settle(self) -> int:
        return max((pairs.to_settle(confidence=0.5) or MOST_PAIRS for pairs in self.open), default=1)

    @property
    def seconds_owed(self) -> float:
        """For the search for stalls, if that is still to come."""
        return SECONDS_FOR_STALLS if 1 in self._unsearched else 0.0

    @property
    def _unsearched(self) -> set[int]:
        return {side for side, entries in enumerate(self._entries) if all("brief" in each.details for each in entries)}

    def measure_pair(self, import_seconds: float, is_first: bool, is_a_glance: bool, is_cold: bool = False) -> None:
        """Short pairs would miss a rare stall. One pair looks for them, and so does the next after each find."""
        runtime, order = self._runners[1].side.plan.runtime, self.next_order()
        on_both = not is_cold and (
            last_search_found_stalls(self._entries) or (is_first and not runtime.settings.budget)
        )
        turns = Turns(runtime.settings.min_change, import_seconds, set() if is_a_glance else self._unsearched, on_both)
        # A second profile tells the cause of a small slowdown from the luck of one process.
        with_evidence = not is_a_glance and self._profiles < (2 if 0 < self.suspicion < FAR_WORSE else 1)
        self._profiles += with_evidence
        number = 0 if is_first else self.next_number()
        attempts = [partial(self.attempt, side, number, with_evidence, is_cold) for side in order]
        clock = runtime.guard.forks.clock
        is_apart = self.why_apart or self.is_exact
        start, together = clock(), None if is_apart else turns.measure(attempts[0], attempts[1], order[0] == 1)
        if together and not self._may_be_our_fault(together, turns):
            results, self._has_taken_turns = together, True
            self.why_apart = None if _failure(together) else turns.why_not
        else:
            start, results = clock(), [attempt(None) for attempt in attempts]
            turns.brief_sides, turns.surplus_seconds = set(), 0.0
            if together and not _failure(results):
                self.why_apart = f"it fails while both sides are alive ({_failure(together)})"
        # The entries' own times overlap in turns, and leave out a wait for the GPU.
        self.seconds = min(clock() - start, sum(entries[0].seconds for entries in results))
        self.seconds -= min(self.seconds, turns.surplus_seconds)
        for side, entries in zip(order, results, strict=True):
            seconds = self.seconds + runtime.guard.forks.seconds_per_generation
            entries[0].details = entries[0].details | {"pair_seconds": round(seconds, 3)}
            if side in turns.brief_sides:
                entries[0].details["brief"] = True
                entries[0].flags.pop("drifting", None)  # so few samples drift by chance
            self.store(side, entries)

    def next_number(self) -> int:
        return 1 + max((entry.pair or 0 for side in self._entries for entry in side), default=0)

    def _place(self, side: int, number: int | None) -> int:
        return len(self._runners[side].run.record.cases) if number else self.places[side]

    def attempt(
        self, side: int, number: int, with_evidence: bool, is_cold: bool, run_in_turns: RunJob | None = None
    ) -> list[CaseRecord]:
        place = self._place(side, number)
        return self._runners[side].attempt(place, self.case(side), number, with_evidence, is_cold, run_in_turns)

    def store(self, side: int, entries: list[CaseRecord]) -> None:
        """Before anything else is stored in that side's run."""
        self._runners[side].store(self._place(side, entries[0].pair), entries)
        self._entries[side].append(entries[0])

    def _first_entry(self, side: int) -> CaseRecord:
        """With an output, which the first pairs of a resumed comparison may lack."""
        cases = self._runners[side].run.record.cases
        return next(entry for entry in cases if entry.title == cases[self.places[side]].title and entry.output)

    def probe(self) -> None:
        """Adds a variant to the base's output. The first is undisturbed, and leaves the base's trail."""
        base, head = (self._first_entry(side).output for side in (0, 1))
        assert base and head
        if number := len(base.variants):
            task = {"seed": number if draws_differ(base, head) else 0, "rounding": number if head.rtol is None else 0}
            found = self._runners[0].probe(self.case(0), **task)
        else:
            found = self._record_trail(0)
        if found.output:
            base.variants = [*base.variants, found.output]
        else:
            base.probe_error = (found.error or found.status).partition("\n")[0][:200]

    def record_trails(self) -> None:
        """For `explain`."""
        base, self.has_trails = self._first_entry(0).output, True
        for side in [] if base and base.is_only_work else [1] if base and base.variants else [0, 1]:
            self._record_trail(side)

    def _record_trail(self, side: int) -> Measurement:
        runner, log = self._runners[side], self._first_entry(side).log
        found = runner.probe(self.case(side), trail=runner.side.plan.runtime.settings.evidence)
        if log and found.output and "steps" in found.details:
            evidence.keep_trail((runner.run.folder / log).parent, found.details | {"output": found.output.as_json()})
        return found

    def next_order(self) -> list[int]:
        """The second pair reverses the first, so that a few pairs never agree only because one side always led."""
        is_second = len(self._orders) == 1
        self._orders.append(self._orders[0][::-1] if is_second else random.SystemRandom().sample(range(2), 2))
        return self._orders[-1]

    def _may_be_our_fault(self, results: list[list[CaseRecord]], turns: Turns) -> bool:
        """Of a failure: the other side held the memory, a port, a lock or a file."""
        ran_out = any(entries[0].status is Status.OOM for entries in results)
        return (
            turns.were_together
            and bool(_failure(results))
            and (ran_out or turns.overlapped or not self._has_taken_turns)
        )


def _failure(results: list[list[CaseRecord]]) -> str | None:
    failed = (entries[0] for entries in results if entries[0].status.has_failed)
    return next(((entry.error or entry.status).partition("\n")[0][:200] for entry in failed), None)
