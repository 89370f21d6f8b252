"""One pair of workers, both alive, that measure in short turns so that the machine's noise meets them alike."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from nightbench.envs.jobs import Job, Player, pipes_in
from nightbench.guard.child import Ticker
from nightbench.model.run import CaseRecord
from nightbench.stats.paired import standard_error
from nightbench.workloads.base import Measurement
from nightbench.workloads.context import CaseContext, RunJob

# Measures one side's case. Its worker is started through the function that it is given, if any.
Attempt = Callable[[RunJob | None], list[CaseRecord]]

_FEWEST_ROUNDS, _FEWEST_FOR_PRECISION = 2, 10
_LEAST_SHARE = 0.35  # of the start-up's time, for the turns
_PRECISION = 0.2  # a pair's standard error, as a share of the change that is to be seen


@dataclass(frozen=True)
class Aim:
    min_change: float
    seconds: float  # that a pair may take, if the budget is to pay for enough of them


@dataclass
class Turns:
    aim: Aim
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
        ticker = Ticker(self._sample_machine)
        with ExitStack() as stack:
            players = [self._start(context, job, ticker, stack) for context, job in self._jobs]
            self._conduct(*players)
            endings = [player.child.finished() for player in players]
        for (context, job), ending in zip(self._jobs, endings, strict=True):
            self._measurements.append(context.measurement_of(job, ending))

    def _sample_machine(self) -> None:
        for context, _ in self._jobs:
            context.watch.sample()

    @staticmethod
    def _start(context: CaseContext, job: Job, ticker: Ticker, stack: ExitStack) -> Player:
        pipes = stack.enter_context(pipes_in(job.folder))
        command = context.interpreter.command([*job.argv(context.python), str(job.folder)], {}, context.out)
        child = stack.enter_context(context.runtime.guard.child(command, context.log))
        return Player(child, pipes, context.timeout, ticker)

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
        seconds = min(start_up_seconds, max(self.aim.seconds - start_up_seconds, _LEAST_SHARE * start_up_seconds))
        deadline, chance = time.monotonic() + seconds, random.SystemRandom()
        differences: list[float] = []
        while all(player.tell("go") for player in chance.sample(players, 2)):
            one, other = (max(player.report["seconds"], 1e-12) for player in players)
            differences.append(math.log(other / one))
            is_late = len(differences) >= _FEWEST_ROUNDS and time.monotonic() >= deadline
            if is_late or all(player.report["has_enough"] for player in players) or self._is_precise(differences):
                return

    def _is_precise(self, differences: list[float]) -> bool:
        """Both sides count alike here, or stopping early would favour one."""
        wanted = _PRECISION * max(self.aim.min_change, abs(statistics.median(differences)))
        return len(differences) >= _FEWEST_FOR_PRECISION and standard_error(differences) <= wanted
