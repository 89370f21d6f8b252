"""Measures one side against the good end, and says which end it is like.

A fault of this machine stops the bisection instead, since it says nothing about the side.
"""

import math
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, IndexUnreachable, RunFailure
from nightbench.envs.installer import InstallerError
from nightbench.guard.runtime import Runtime
from nightbench.investigate.comparing import Comparison, compare_sides
from nightbench.judge.causes.cases import is_of_speed
from nightbench.judge.judging import entries_of
from nightbench.measure.sides import Side
from nightbench.model.bisection import Mark, Progress, Step
from nightbench.model.metrics import COMPILE_TIME, comes_and_goes
from nightbench.model.run import CaseRecord, Run, Status
from nightbench.model.verdict import Doubt, IsClear, Outcome, Verdict
from nightbench.report.verdicts import levels
from nightbench.specs.settings import Settings

_FAULTS = {
    r"No space left on device|Disk quota exceeded|the disk is full": "the disk is full",
    r"File too large": "a file has reached the limit on its size",
    r"Read-only file system": "a file system is read-only",
    r"Input/output error|Stale file handle": "a disk cannot be read or written",
    r"Too many open files in system": "the system has too many files open",
    r"uncorrectable ECC|fallen off the bus|busy or unavailable|GPU is lost": "a GPU is lost or unavailable",
}
_OF_THE_NETWORK = re.compile(r"connection refused|network is unreachable|dns error|name resolution", re.IGNORECASE)
_LEAST_FREE_BYTES, _LOG_BYTES = 1 << 20, 4000
_GO_ON = "That says nothing about the candidate. Mend it, and the same command goes on where it stopped"


class OutOfTime(Exception):
    """The step that this cut short is not noted."""


@dataclass(frozen=True)
class Tracer:
    progress: Progress
    save: Callable[[Progress], None]
    runtime: Runtime
    deadline: float  # on the monotonic clock

    def seconds_left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return seconds

    def give_up_if_hurried(self) -> None:
        """For a comparison that ended undecided. A later call may have the whole budget for it."""
        if self.seconds_left() < self.runtime.settings.budget:
            raise OutOfTime

    def note(self, text: str) -> None:
        self.save(self.progress.model_copy(deep=True))
        self.runtime.console.line(text)

    def measure(self, base: Side, head: Side, is_clear: IsClear | None = None) -> Comparison:
        """Once there is a target, only its case is measured, until that has its mark. Before, until `is_clear`."""
        budget = min(self.runtime.settings.budget, self.seconds_left())
        sides = [self._narrowed(side, budget) for side in (base, head)]
        measured = compare_sides(sides, "bisect", self._is_clear if self.progress.target else is_clear)
        for run in (measured.base, measured.head):
            _raise_for_failed_cases(run, self.runtime.settings)
        return measured

    def _narrowed(self, side: Side, budget: float) -> Side:
        cases = side.plan.cases
        if traced := next((case for case in cases if case.title == self.progress.only), None):
            cases = [case for case in cases if case is traced or case.params == traced.workload.baseline_of(traced)]
        elif self.progress.only:
            cases = cases[:1]  # a workload may list its cases anew at each commit. The verdict is then `missing`
        runtime = side.plan.runtime.with_settings(budget=budget)
        return replace(side, plan=replace(side.plan, cases=cases, runtime=runtime))

    @property
    def target(self) -> Verdict:
        assert self.progress.target
        return self.progress.target

    def _own(self, verdicts: list[Verdict]) -> Verdict | None:
        return next((verdict for verdict in verdicts if _is_about(verdict, self.target)), None)

    def _is_clear(self, verdicts: list[Verdict]) -> bool:
        own = self._own(verdicts)
        if own and self.target.verdict is Outcome.CHANGED:
            return own.verdict is not Outcome.INCONCLUSIVE
        if own and own.metric == COMPILE_TIME and own.doubt is Doubt.NO_BASE:  # it has had no cold pair yet
            return self.target.metric != COMPILE_TIME
        if self.target.verdict is not Outcome.REGRESSED or own is None or own.head is None:
            return True
        return _nearer_end(own, self.target)[1]

    def mark(self, good: Side, name: str, build: Callable[[], Side], must_fail_alike: bool) -> tuple[Mark, Step]:
        """Builds a side, and measures it against the good end."""
        self.seconds_left()
        try:
            side = build()
        except EnvironmentFailure as failure:
            raise_for_machine(failure, name, self.runtime.settings)
            return Mark.SKIPPED, Step(reason=str(failure).partition("\n")[0], run=None)
        measured = self.measure(good, side)
        if failed := next((case for case in self._processes(measured.base) if case.status.has_failed), None):
            where = f"fails in {measured.base.id}: {failed.error}"
            raise RunFailure(f"bisect stops, as the good end worked before and {where}. {_GO_ON}")
        mark, reason = self._judge(own := self._own(measured.verdicts), measured.head, must_fail_alike)
        step = step_of(reason, measured.head, measured.base.id)
        is_by_size = mark is not Mark.SKIPPED and self.target.verdict is Outcome.REGRESSED
        if own and is_by_size and not _nearer_end(own, self.target)[1]:
            self.give_up_if_hurried()
            step.is_guess, step.reason = True, f"{reason}; a guess, as the budget was spent"
        return mark, step

    def _processes(self, run: Run) -> list[CaseRecord]:
        return [case for case in run.cases if case.title == self.progress.only and case.part_of is None]

    def _judge(self, own: Verdict | None, run: Run, must_fail_alike: bool) -> tuple[Mark, str]:
        target, processes = self.target, self._processes(run)
        works = _works(run, target) and all(case.status is Status.OK for case in processes)
        if target.verdict is Outcome.REGRESSED:
            if own and own.doubt is Doubt.NOT_COMPARABLE:
                return Mark.SKIPPED, own.reason
            if own and own.head is not None and works:
                return _nearer_end(own, target)[0], "{1} against {0}".format(*levels(own))
        elif target.verdict is Outcome.CHANGED:
            if own and works:
                return {Outcome.CHANGED: Mark.BAD, Outcome.SAME: Mark.GOOD}.get(own.verdict, Mark.SKIPPED), own.reason
        elif own and ((own.verdict, own.metric) == (target.verdict, target.metric) or not processes):
            if must_fail_alike and _without_particulars(own.error) != _without_particulars(target.error):
                return Mark.SKIPPED, f"it fails in another way: {own.reason}"
            return Mark.BAD, own.reason
        elif works:
            return Mark.GOOD, "it works"
        error = next((f": {case.error.splitlines()[0]}" for case in processes if case.error), "")
        return Mark.SKIPPED, f"the case does not run there{error}"


def step_of(reason: str, run: Run, against: str | None = None) -> Step:
    packages, torch, commit = run.environment.packages, run.environment.torch_commit, run.source.sha
    return Step(reason=reason, run=run.id, against=against, packages=packages, torch_commit=torch, commit=commit)


def choose_target(ends: Comparison, series: Verdict | None) -> Verdict | None:
    """What to trace: a new failure, else the clearest slowdown, a changed output, or what else has regressed."""

    def clarity(verdict: Verdict) -> tuple[bool, bool, bool, float]:
        size = min(abs(math.log(end)) for end in verdict.interval) if verdict.interval else math.inf
        return is_of_speed(verdict), verdict.is_of_output, not comes_and_goes(verdict.metric or ""), size

    verdicts = [v for v in ends.verdicts if _works(ends.base, v) and (not series or _is_about(v, series))]
    broken = [v for v in verdicts if v.verdict in (Outcome.FAILED, Outcome.MISSING)]
    slower = [v for v in verdicts if v.verdict in (Outcome.REGRESSED, Outcome.CHANGED) and _works(ends.head, v)]
    return broken[0] if broken else max(slower, key=clarity, default=None)


def _works(run: Run, verdict: Verdict) -> bool:
    return {c.status for c in entries_of(run) if (c.suite, c.name) == (verdict.suite, verdict.case)} == {Status.OK}


def _is_about(verdict: Verdict, series: Verdict) -> bool:
    is_metric = verdict.metric == series.metric or None in (verdict.metric, series.metric)
    return (verdict.suite, verdict.case) == (series.suite, series.case) and is_metric


def _without_particulars(error: str | None) -> str:
    """Paths and numbers differ between two failures of one kind."""
    return re.sub(r"\S*[/\d]\S*", "", error or "")


def _nearer_end(measured: Verdict, target: Verdict) -> tuple[Mark, bool]:
    """Also says whether the interval rules the other end out."""
    if not (measured.ratio and target.ratio):
        assert measured.head is not None and target.base is not None and target.head is not None
        is_bad = abs(measured.head - target.head) < abs(measured.head - target.base)
        return Mark.BAD if is_bad else Mark.GOOD, measured.verdict is not Outcome.INCONCLUSIVE
    # On this scale the good end is 0, and the bad end is 1.
    ends = [math.log(end, target.ratio) for end in measured.interval or ()]
    if math.log(measured.ratio, target.ratio) > 0.5:
        return Mark.BAD, min(ends, default=0) > 0
    return Mark.GOOD, max(ends, default=1) < 1


def raise_for_machine(failure: EnvironmentFailure, name: str, settings: Settings) -> None:
    """Returns only if the side itself is to blame that it could not be built."""
    if fault := _fault_in(str(failure), settings):
        raise EnvironmentFailure(f"bisect stops at {name}, as {fault}. {_GO_ON}.\n{failure}") from failure
    is_network = isinstance(failure, InstallerError) and (failure.transient or _OF_THE_NETWORK.search(failure.said))
    if is_network or isinstance(failure, IndexUnreachable) or isinstance(failure.__cause__, OSError):
        raise failure


def _raise_for_failed_cases(run: Run, settings: Settings) -> None:
    """Returns only if the machine is to blame for none of them."""
    for case in (case for case in run.cases if case.status.has_failed):
        said = case.error or ""
        with suppress(OSError), (settings.results / run.id / (case.log or "")).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - _LOG_BYTES))
            said += log.read().decode(errors="replace")
        if fault := _fault_in(said, settings):
            raise RunFailure(f"bisect stops, as {fault}: {case.title} failed in {run.id}. {_GO_ON}")


def _fault_in(text: str, settings: Settings) -> str | None:
    """A program may hide why it failed, so the disks are asked too."""
    named = (fault for sign, fault in _FAULTS.items() if re.search(sign, text, re.IGNORECASE))
    folders = (settings.cache_dir, settings.results, Path(tempfile.gettempdir()))
    full = (f"the disk is full ({folder})" for folder in folders if files.free_bytes(folder) < _LEAST_FREE_BYTES)
    return next(named, None) or next(full, None)
