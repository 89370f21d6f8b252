"""A case that both sides of a comparison have: its next pair of processes, and what its pairs say so far."""

import random
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from nightbench.history import evidence
from nightbench.judge.judging import Judge
from nightbench.judge.outputs.gaps import draws_differ
from nightbench.judge.pairs import Judged, Need, Pairs, last_search_found_stalls
from nightbench.measure.cases import CaseRunner
from nightbench.measure.servers import Servers
from nightbench.measure.turns import SECONDS_FOR_STALLS, Turns
from nightbench.model.run import CaseRecord, Status
from nightbench.model.verdict import IsClear, Outcome, Verdict
from nightbench.stats.comparison import FAR_WORSE, MOST_PAIRS, MUCH_WORSE
from nightbench.workloads.base import Case, Measurement, RunJob
from nightbench.workloads.server import server_key

Entries = Sequence[Mapping[str, list[CaseRecord]]]  # of each side, by the title of the case that measured them
_MOST_STARTS_AFTER_A_REGRESSION = 6  # for the sake of a case's other metrics
_MOST_SWEEPS = 8  # through the cases, on one start
_STARTS_PER_SWEEP = 4  # after so many the sweeps grow by one, since the noise is then rather the machine's


class SharedCase:
    def __init__(self, runners: Sequence[CaseRunner], places: Sequence[int], entries: Entries) -> None:
        """`places` are those of its first entry in each side's run."""
        self._runners, self._places, self._runtime = runners, places, runners[1].side.runtime
        self._title = runners[0].run.record.cases[places[0]].title  # as it is stored, with its secrets masked
        self._entries = [
            [e for e in side[self._title] if e.pair is not None and e.part_of is None and e.status.has_run]
            for side in entries
        ]
        keys = tuple(server_key(self.case(side)) for side in (0, 1))
        self.server_keys = keys if any(keys) else None  # equal in cases that share servers
        self.earlier_pairs = self.pairs  # of a comparison that is resumed
        self.seconds = 0.0  # of its last pair, without the import and the search for stalls
        self.why_apart: str | None = None  # once it is known that its sides cannot take turns
        if any(runner.side.environment.interpreter.container for runner in runners):
            self.why_apart = "a process in a container cannot be paused from outside"
        self.is_open, self.has_regressed, self.needs = True, False, set[Need]()
        self._open: list[Pairs] = []  # of the metrics that are still to be decided
        self._first_pass: list[Verdict] = []  # of a swap, until it has a pair
        self._has_trails = self._has_taken_turns = False
        self._profiles = max(0, self.pairs - 1)  # the first may have been a glance
        self._orders: list[list[int]] = []

    def case(self, side: int = 0) -> Case:
        return self._runners[side].side.plan.cases[self._places[side]]

    def statuses(self) -> set[Status]:
        return {r.run.record.cases[place].status for r, place in zip(self._runners, self._places, strict=True)}

    @property
    def pairs(self) -> int:
        """Those that met the same start of its servers count as one."""
        starts = {entry.server_start for entry in self._entries[1]} - {None}
        return len(starts or self._entries[1])

    @property
    def suspicion(self) -> float:
        """How much worse it looks. Zero unless that would matter."""
        return max([0.0, *(pairs.suspicion for pairs in self._open), *(each.worsening for each in self._first_pass)])

    @property
    def may_be_much_worse(self) -> bool:
        if self.pairs and 1 in self._unsearched and not self.has_regressed:  # a rare stall may hide any slowdown
            return True
        return any(each.may_be_much_worse for each in self._open) if self.pairs else self.suspicion >= MUCH_WORSE

    def pairs_to_settle(self) -> int:
        return max((pairs.to_settle(confidence=0.5) or MOST_PAIRS for pairs in self._open), default=1)

    @property
    def seconds_owed(self) -> float:
        """For the search for stalls, if that is still to come."""
        return SECONDS_FOR_STALLS if 1 in self._unsearched else 0.0

    @property
    def _unsearched(self) -> set[int]:
        return {side for side, entries in enumerate(self._entries) if all("brief" in each.details for each in entries)}

    def assess(self, entries: Entries, judge: Judge, is_clear: IsClear | None) -> None:
        """Judges its pairs so far, and makes the probes that its verdicts ask for."""
        while True:
            parts = list(judge.entries(entries[0][self._title], entries[1][self._title]))
            self.needs = _needs(parts, judge, is_clear) if self.statuses() == {Status.OK} else set()
            if Need.PROBE not in self.needs:
                break
            self._probe()
        outcomes = {each.verdict.verdict for part in parts for each in part}
        if Outcome.CHANGED in outcomes and self._runtime.settings.evidence and not self._has_trails:
            self._record_trails()
        self._open = [pairs for part in parts for pairs in _open_metrics(part, judge)]
        self.has_regressed = Outcome.REGRESSED in outcomes
        self._first_pass = [each.verdict for part in parts for each in part[:1] if not self.pairs]
        self.is_open = self.statuses() == {Status.OK} and not self._is_settled(parts, judge, is_clear)

    def _is_settled(self, parts: list[list[Judged]], judge: Judge, is_clear: IsClear | None) -> bool:
        # Exact numbers need no pair: any one process of each side settles them.
        if Need.PAIR in self.needs or not (self.pairs or self.case().workload.only_compiles):
            return False
        if is_clear:
            paired = (
                [e.verdict for e in part if e.pairs and (judge.is_named(e.verdict) or not e.pairs[0].is_cold)]
                for part in parts
            )
            return all(is_clear(own) for own in paired if own)
        if self.server_keys and self.has_regressed and self.pairs >= _MOST_STARTS_AFTER_A_REGRESSION:
            return True
        return not self._open

    def measure_pair(self, import_seconds: float, is_first: bool, is_a_glance: bool, is_cold: bool) -> None:
        """Short pairs would miss a rare stall. One pair looks for them, and so does the next after each find."""
        runtime, order, is_exact = self._runtime, self.next_order(), self.case().workload.only_compiles
        is_only_pair = is_first and not runtime.settings.budget
        on_both = not is_cold and (is_only_pair or last_search_found_stalls(self._entries))
        turns = Turns(runtime.settings.min_change, import_seconds, set() if is_a_glance else self._unsearched, on_both)
        # A second profile tells the cause of a small slowdown from the luck of one process.
        with_evidence = not is_a_glance and self._profiles < (2 if 0 < self.suspicion < FAR_WORSE else 1)
        with_evidence |= is_exact  # it costs nothing, and no other process follows
        self._profiles += with_evidence
        number = 0 if is_first else self.next_number()
        attempts = [partial(self.attempt, side, number, with_evidence, is_cold) for side in order]
        clock, start = runtime.guard.forks.clock, runtime.guard.forks.clock()
        together = None if self.why_apart or is_exact else turns.measure(attempts[0], attempts[1], order[0] == 1)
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
        return len(self._runners[side].run.record.cases) if number else self._places[side]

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
        return next(e for e in self._runners[side].run.record.cases if e.title == self._title and e.output)

    def _probe(self) -> None:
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

    def _record_trails(self) -> None:
        """For `explain`."""
        base, self._has_trails = self._first_entry(0).output, True
        for side in [] if base and base.is_only_work else [1] if base and base.variants else [0, 1]:
            self._record_trail(side)

    def _record_trail(self, side: int) -> Measurement:
        runner, log = self._runners[side], self._first_entry(side).log
        found = runner.probe(self.case(side), trail=runner.side.runtime.settings.evidence)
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


def _open_metrics(metrics: list[Judged], judge: Judge) -> list[Pairs]:
    """The main metric must be decided, as must those of --metric. Another counts only while it may have changed."""
    return [
        pairs[0]
        for place, (verdict, pairs, _) in enumerate(metrics)
        if pairs and verdict.verdict is Outcome.INCONCLUSIVE
        if place == 0 or judge.is_named(verdict) or (not pairs[0].is_cold and pairs[0].may_have_changed(pairs[1]))
    ]


def _needs(parts: list[list[Judged]], judge: Judge, is_clear: IsClear | None) -> set[Need]:
    """Of the verdicts that someone has asked for. A gain asks for the output, without which it is none."""

    def is_asked(verdict: Verdict, others: list[Judged]) -> bool:
        if is_clear:
            return not is_clear([verdict])
        has_gain = any(other.verdict.verdict is Outcome.IMPROVED for other in others)
        return not (judge.metrics and verdict.is_of_output) or judge.is_named(verdict) or has_gain

    return {each.need for part in parts for each in part if each.need and is_asked(each.verdict, part)}


def _failure(results: list[list[CaseRecord]]) -> str | None:
    failed = (entries[0] for entries in results if entries[0].status.has_failed)
    return next(((entry.error or entry.status).partition("\n")[0][:200] for entry in failed), None)


class _Step(NamedTuple):
    case: SharedCase
    side: int
    pair: int
    start: int  # the number of the case's first pair on these servers


def measure_on_new_servers(
    cases: list[SharedCase], runners: Sequence[CaseRunner], is_first: bool, is_cold: bool
) -> None:
    """The sides take turns, case by case. Where only one server can be up, it gets all its turns at once."""
    servers, began = runners[0].servers, time.monotonic()
    starts = [(case, 0 if is_first else case.next_number()) for case in cases]
    sweeps, before = 1 if is_first or is_cold else _sweeps(cases[0], servers), servers.start_seconds
    steps = [
        _Step(case, side, start + n, start)
        for n in range(sweeps)
        for case, start in starts
        for side in case.next_order()
    ]
    while steps:
        at_hand = (step for step in steps if servers.is_up(runners[step.side].run.folder))
        steps.remove(step := next(at_hand, steps[0]) if servers.why_apart(steps[0].case.case(1)) else steps[0])
        entries = step.case.attempt(step.side, step.pair, with_evidence=not step.pair, is_cold=is_cold)
        for entry in entries:
            entry.server_start = step.start
        step.case.store(step.side, entries)
        if entries[0].status.has_failed:
            steps = [later for later in steps if later.case is not step.case or later.pair <= step.pair]
    servers.stop()
    seconds, starting = time.monotonic() - began, servers.start_seconds - before
    for case in cases:
        case.seconds, case.why_apart = seconds / len(cases), servers.why_apart(case.case(1))
    servers.sweeps_per_start[cases[0].server_keys] = starting / max((seconds - starting) / sweeps, 1e-3)


def _sweeps(case: SharedCase, servers: Servers) -> int:
    """The servers stay up for about as long as they took to start."""
    per_start = servers.sweeps_per_start.get(case.server_keys, 0.0)
    return min(_MOST_SWEEPS, max(1, round(per_start), case.pairs // _STARTS_PER_SWEEP))
