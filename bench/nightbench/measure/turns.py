"""One pair of workers, both alive, that measure in short turns so that the machine's noise meets them alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence, Set
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from nightbench.envs.jobs import Job, Player, pipes_in
from nightbench.guard.child import Ticker
from nightbench.model.run import CaseRecord
from nightbench.stats.comparison import FAR_WORSE, standard_error
from nightbench.workloads.base import CaseContext, Measurement, RunJob

# Measures one side's case. Its worker is started through the function that it is given, if any.
Attempt = Callable[[RunJob | None], list[CaseRecord]]

_FEWEST_ROUNDS, _FEWEST_FOR_PRECISION = 2, 6
SECONDS_FOR_STALLS = 1.0  # as long as `bench` samples at the least
_ENDING_SECONDS = 0.05  # of two forks that record no profile
_PRECISION, _LARGEST_TO_SEE = 0.3, 0.06  # a pair's standard error is this share of the change that is to be seen


def _is_brief(report: dict[str, Any]) -> bool:
    return report["elapsed"] < SECONDS_FOR_STALLS and not report["has_enough"]


def _needs_more(player: Player) -> bool:
    return _is_brief(player.report) or player.report["must_go_on"]


@dataclass
class Turns:
    min_change: float
    import_seconds: float  # this pair's share of what its templates cost
    unsearched: Set[int] = frozenset()  # the sides that are still to be searched for rare stalls: 0 is the base
    searches_both: bool = False  # whatever they show
    were_together: bool = False  # one side was set up while the other held its memory
    overlapped: bool = False  # both ran at once
    why_not: str | None = "it does not use nightbench's timer"
    brief_sides: Set[int] = frozenset()  # those that have sampled too little to see a rare stall
    surplus_seconds: float = 0.0  # that the search for stalls and the profiles took
    _start = _precise_at = 0.0
    _jobs: list[tuple[CaseContext, Job]] = field(default_factory=list)
    _measurements: list[Measurement] = field(default_factory=list)

    def measure(self, first: Attempt, second: Attempt, head_is_first: bool) -> list[list[CaseRecord]]:
        """A workload waits for its worker, so the second side's attempt is made while the first one waits."""
        of_second: list[CaseRecord] = []

        def run_first(context: CaseContext, job: Job) -> Measurement:
            self._jobs.append((context, job))
            of_second.extend(second(run_second))
            return self._measurements[0] if self._measurements else context.run_alone(job)

        def run_second(context: CaseContext, job: Job) -> Measurement:
            self._jobs.append((context, job))
            self._run_both(head_is_first)
            return self._measurements[1]

        return [first(run_first), of_second or second(None)]

    def _run_both(self, head_is_first: bool) -> None:
        ticker, players, runtime = Ticker(self._sample_machine), [], self._jobs[0][0].runtime
        forks = runtime.guard.forks
        commands = [context.interpreter.command_for(job, context.out, str(job.folder)) for context, job in self._jobs]
        forks.prepare(commands, ahead=runtime.settings.budget > 0)
        forks.wait()
        self._start = time.monotonic()
        with ExitStack() as stack:
            for (context, job), command in zip(self._jobs, commands, strict=True):
                pipes = stack.enter_context(pipes_in(job.folder))
                child = stack.enter_context(context.runtime.guard.child(command, context.log))
                players.append(Player(child, pipes, context.timeout, ticker))
            self._conduct(players[0], players[1], head_is_first)
            if self._precise_at and not self.searches_both:
                self.surplus_seconds = max(0.0, time.monotonic() - self._precise_at - _ENDING_SECONDS)
            endings = [player.child.finished() for player in players]
        for (context, job), ending in zip(self._jobs, endings, strict=True):
            self._measurements.append(context.measurement_of(job, ending))

    def _sample_machine(self) -> None:
        for context, _ in self._jobs:
            context.watch.sample()

    def _conduct(self, first: Player, second: Player, head_is_first: bool) -> None:
        """Both start at once. From then on only one runs at a time."""
        first.listen()
        second.listen()
        if first.tell("go") and not first.report["has_room"]:
            self.why_not = "both sides do not fit in memory"
            first.tell("alone")
        self.were_together = first.child.running
        if second.tell("go") and first.child.running:
            self.why_not = None
            self._take_turns([second, first] if head_is_first else [first, second])
        self._run_at_once([first, second], "stop")  # reading a profile takes up to a second
        for player in (first, second):
            while player.child.running:
                player.tell("stop" if "seconds" in player.report else "alone")

    def _take_turns(self, base_and_head: Sequence[Player]) -> None:
        """Turns that last longer than a start-up teach less than a new pair, which also draws new luck."""
        deadline = time.monotonic() + (time.monotonic() - self._start + self.import_seconds)
        chance, differences = random.SystemRandom(), list[float]()
        while all(player.tell("go") for player in chance.sample(base_and_head, 2)):
            reports = [player.report for player in base_and_head]
            base, head = (max(report["seconds"], 1e-12) for report in reports)
            differences.append(math.log(head / base))
            if any(report["must_go_on"] for report in reports):
                continue
            is_late = len(differences) >= _FEWEST_ROUNDS and time.monotonic() >= deadline
            if is_late or all(report["has_enough"] for report in reports) or self._is_precise(differences):
                self._precise_at = time.monotonic()
                self._search(base_and_head, statistics.median(differences))
                return

    def _search(self, base_and_head: Sequence[Player], change: float) -> None:
        """For rare stalls. The head's would make a slowdown, and the base's could explain one away."""
        sides = self.unsearched & ({0, 1} if change >= math.log1p(self.min_change) else {1})
        sides = {0, 1} if self.searches_both else sides if change < FAR_WORSE else set()
        players = [base_and_head[side] for side in sides]
        while all(player.child.running for player in players) and any(map(_needs_more, players)):
            at_once = len(players) == 1 or (not self.searches_both and self._run_at_once(players, "long"))
            for player in random.SystemRandom().sample(players, len(players)):
                player.tell("long" if at_once else "go")
        self.brief_sides = {side for side, player in enumerate(base_and_head) if _is_brief(player.report)}

    def _run_at_once(self, players: Sequence[Player], word: str) -> bool:
        """Lets both run, if each is one thread with a core to itself."""
        if has_cores := all(player.report.get("leaves_a_core") for player in players):
            self.overlapped = True
            for player in players:
                player.send(word)
        return has_cores

    def _is_precise(self, differences: list[float]) -> bool:
        """Both sides count alike here, or stopping early would favour one."""
        wanted = _PRECISION * max(self.min_change, min(abs(statistics.median(differences)), _LARGEST_TO_SEE))
        return len(differences) >= _FEWEST_FOR_PRECISION and standard_error(differences) <= wanted
