"""Measures two sides in fresh pairs of processes, until each case is clear or the budget is spent."""

import math
import random
import shlex
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from nightbench.envs.jobs import Job, Player, pipes_in
from nightbench.guard.child import Ticker
from nightbench.guard.runtime import Runtime
from nightbench.judge.judging import Judge, Judged, entries_of
from nightbench.measure.cases import CaseRunner
from nightbench.measure.own_code.check import OwnCodeCheck
from nightbench.model.run import CaseRecord, Run, Status
from nightbench.model.verdict import IsClear, Outcome, Verdict
from nightbench.report.verdicts import warnings_for
from nightbench.stats.comparison import standard_error
from nightbench.workloads.base import Case, CaseContext, Measurement, RunJob

# Measures one side's case. Its worker is started through the function that it is given, if any.
Attempt = Callable[[RunJob | None], list[CaseRecord]]

MOST_PAIRS = 100
_USUAL_PAIRS = 20  # enough for a verdict on a noisy machine
_PROGRESS_SECONDS = 10
_FEWEST_ROUNDS, _FEWEST_FOR_PRECISION = 2, 10
_LEAST_SHARE = 0.35  # of the start-up's time, for the turns
_SECONDS_FOR_STALLS = 1.0  # as long as `bench` samples at the least
_PRECISION = 0.2  # a pair's standard error, as a share of the change that is to be seen


@dataclass
class Turns:
    """One pair of workers, both alive, that measure in short turns so that the machine's noise meets them alike."""

    min_change: float
    affordable: float  # the seconds that a pair may take, if the budget is to pay for enough of them
    least_seconds: float = 0.0  # that each side samples, however precise the ratio is
    were_together: bool = False  # one side was set up while the other held its memory
    why_not: str | None = "it does not use nightbench's timer"
    _jobs: list[tuple[CaseContext, Job]] = field(default_factory=list)
    _measurements: list[Measurement] = field(default_factory=list)

    def measure(self, first: Attempt, second: Attempt) -> list[list[CaseRecord]]:
        """A workload waits for its worker, so the second side's attempt is made while the first one waits."""
        of_second: list[CaseRecord] = []

        def run_first(context: CaseContext, job: Job) -> Measurement:
            self._jobs.append((context, job))
            of_second.extend(second(run_second))
            return self._measurements[0] if self._measurements else context.run_alone(job)

        def run_second(context: CaseContext, job: Job) -> Measurement:
            self._jobs.append((context, job))
            self._run_both()
            return self._measurements[1]

        return [first(run_first), of_second or second(None)]

    def _run_both(self) -> None:
        ticker, players = Ticker(self._sample_machine), []
        with ExitStack() as stack:
            for context, job in self._jobs:
                pipes = stack.enter_context(pipes_in(job.folder))
                command = context.interpreter.command([*job.argv(context.python), str(job.folder)], {}, context.out)
                child = stack.enter_context(context.runtime.guard.child(command, context.log))
                players.append(Player(child, pipes, context.timeout, ticker))
            self._conduct(*players)
            endings = [player.child.finished() for player in players]
        for (context, job), ending in zip(self._jobs, endings, strict=True):
            self._measurements.append(context.measurement_of(job, ending))

    def _sample_machine(self) -> None:
        for context, _ in self._jobs:
            context.watch.sample()

    def _conduct(self, first: Player, second: Player) -> None:
        """Both import torch at once. From then on only one runs at a time."""
        start = time.monotonic()
        first.listen()
        second.listen()
        if first.tell("go") and not first.report["has_room"]:
            self.why_not = "both sides do not fit in memory"
            first.tell("alone")
        self.were_together = first.child.running
        if second.tell("go") and first.child.running:
            self.why_not = None
            self._take_turns([first, second], start_up_seconds=time.monotonic() - start)
        for player in (first, second):
            while player.child.running:
                player.tell("stop" if "seconds" in player.report else "alone")

    def _take_turns(self, players: Sequence[Player], start_up_seconds: float) -> None:
        """Turns that last longer than a start-up teach less than a new pair, which also draws new luck."""
        seconds = min(start_up_seconds, max(self.affordable - start_up_seconds, _LEAST_SHARE * start_up_seconds))
        deadline, chance = time.monotonic() + seconds, random.SystemRandom()
        differences: list[float] = []
        while all(player.tell("go") for player in chance.sample(players, 2)):
            one, other = (max(player.report["seconds"], 1e-12) for player in players)
            differences.append(math.log(other / one))
            reports = [player.report for player in players]
            if any(r["must_go_on"] or (r["elapsed"] < self.least_seconds and not r["has_enough"]) for r in reports):
                continue
            is_late = len(differences) >= _FEWEST_ROUNDS and time.monotonic() >= deadline
            if is_late or all(report["has_enough"] for report in reports) or self._is_precise(differences):
                return

    def _is_precise(self, differences: list[float]) -> bool:
        """Both sides count alike here, or stopping early would favour one."""
        wanted = _PRECISION * max(self.min_change, abs(statistics.median(differences)))
        return len(differences) >= _FEWEST_FOR_PRECISION and standard_error(differences) <= wanted


@dataclass(eq=False)
class SharedCase:
    """A case that both sides have."""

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

    def least_seconds(self) -> float:
        """Short pairs would miss a rare stall. The first looks for one, and if it finds any, all are as long."""
        title = self.case().title
        entries = [entry for runner in self.runners for entry in runner.run.record.cases if entry.title == title]
        is_first = all(entry.pair is None for entry in entries)
        return _SECONDS_FOR_STALLS if is_first or any("stalls" in entry.details for entry in entries) else 0.0

    def measure_pair(self, number: int, turns: Turns) -> None:
        start, order = time.monotonic(), self._next_order()
        places = [len(runner.run.record.cases) for runner in self.runners] if number else self.places
        attempts = [partial(self.runners[side].attempt, places[side], self.case(side), number) for side in order]
        together = None if self.why_apart else turns.measure(*attempts)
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


def is_settled(metrics: list[Judged], all_matter: bool) -> bool:
    """The main metric must be decided. Another holds the case open only while it may have changed."""
    return not any(
        place == 0 or (verdict.metric != "compile time" and (all_matter or pairs[0].may_have_changed(pairs[1])))
        for place, (verdict, pairs) in enumerate(metrics)
        if pairs and verdict.verdict is Outcome.INCONCLUSIVE
    )


def _by_title_of_whole(run: Run) -> dict[str, list[CaseRecord]]:
    found: dict[str, list[CaseRecord]] = {}
    for index, entry in enumerate(entries_of(run)):
        found.setdefault(run.cases[entry.whole_index(index)].title, []).append(entry)
    return found


@dataclass
class Pairing:
    runners: Sequence[CaseRunner]
    runtime: Runtime
    is_clear: IsClear | None

    def __post_init__(self) -> None:
        base, head = (runner.side.plan.cases for runner in self.runners)
        on_base = {case.title: place for place, case in enumerate(base)}
        places = [(on_base[case.title], place) for place, case in enumerate(head) if case.title in on_base]
        self._cases = [SharedCase(self.runners, both) for both in places]
        self._records = [runner.run.record for runner in self.runners]
        self._start = time.monotonic()
        self._said_apart: set[str] = set()
        self._own_code = OwnCodeCheck([runner.witness for runner in self.runners])

    def compare(self) -> list[Verdict]:
        if self._records[1].purpose:
            # Every case gets one pair, whatever the budget. One that a side lacks runs once.
            for index, case in enumerate(self._cases):
                if any(status.is_unfinished for status in case.statuses()):
                    self.runtime.console.say(f"[{index + 1}/{len(self._cases)}] {case.case().title}")
                    self._pair(case, 0)
            for runner in self.runners:
                runner.run_unfinished()
        else:  # a swap's first pass ran one side after the other, on cold caches, so it counts as no pair
            self.runtime.console.step("Comparison")
        self._own_code.verify()
        return self._go_on()

    def _pair(self, case: SharedCase, number: int) -> None:
        settings = self.runtime.settings
        affordable = settings.budget / len(self._cases) / _USUAL_PAIRS
        case.measure_pair(number, Turns(settings.min_change, affordable, case.least_seconds()))
        if case.why_apart and case.statuses() == {Status.OK}:
            text = f"{case.case().suite.name}: the sides run one after the other, not in turns,\n  as {case.why_apart}"
            if text not in self._said_apart:
                self._said_apart.add(text)
                self.runtime.console.say(text)

    def _go_on(self) -> list[Verdict]:
        settings, (base, head) = self.runtime.settings, self._records
        judge = Judge(base, head, settings.min_change, metrics=settings.judged_metrics)
        judge.require_metrics()
        first = 1 + max((entry.pair or 0 for run in self._records for entry in run.cases), default=0)
        waiting, limit = self._still_open(self._cases, judge), f"{MOST_PAIRS} pairs are the limit"
        last_line = self._start
        for number in range(first, first + MOST_PAIRS - 1):
            if not any(map(self._can_afford, waiting)):
                limit = "the budget is spent"
                break
            for case in filter(self._can_afford, waiting):
                self._pair(case, number)
            self._own_code.verify()
            waiting = self._still_open(waiting, judge)
            if time.monotonic() - last_line >= _PROGRESS_SECONDS:
                last_line = time.monotonic()
                progress = f"pair {number + 1} after {last_line - self._start:.0f} s; open cases: {len(waiting)}"
                self.runtime.console.say(progress)
        verdicts = judge.verdicts()
        if waiting:
            self._say_what_is_open(f"{limit}, with {len(waiting)} of {len(self._cases)} cases not yet clear", verdicts)
        return verdicts

    def _can_afford(self, case: SharedCase) -> bool:
        return time.monotonic() - self._start + case.seconds < self.runtime.settings.budget

    def _still_open(self, cases: list[SharedCase], judge: Judge) -> list[SharedCase]:
        entries = list(map(_by_title_of_whole, self._records))

        def is_open(case: SharedCase) -> bool:
            base, head = (side[self._records[0].cases[case.places[0]].title] for side in entries)
            has_pairs = any(entry.pair is not None for entry in base)
            return case.statuses() == {Status.OK} and not (
                has_pairs and all(map(self._is_clear, judge.entries(base, head)))
            )

        still = set(filter(is_open, cases))
        # A case that is measured against a baseline needs that baseline measured again too.
        baselines = [case.case().workload.baseline_of(case.case()) for case in still]
        return [case for case in self._cases if case in still or case.case().params in baselines]

    def _is_clear(self, metrics: list[Judged]) -> bool:
        if self.is_clear and any(judged.pairs for judged in metrics):
            return self.is_clear([judged.verdict for judged in metrics])
        return is_settled(metrics, all_matter=bool(self.runtime.settings.judged_metrics))

    def _say_what_is_open(self, text: str, verdicts: list[Verdict]) -> None:
        console, head = self.runtime.console, self._records[1]
        console.say(text)
        if self.is_clear:  # the caller has asked another question, and tells its answer itself
            return
        for warning in (warnings := warnings_for(verdicts)):
            console.warn(warning)
        if (head.purpose or "compare") == "compare":
            command = shlex.join(["compare", "--resume", head.id, *self.runtime.settings.results_as_flag])
            (console.warn if warnings else console.say)(f"add pairs with `{command}`")
