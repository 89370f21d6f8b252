"""Measures one side against the good end, and says which end it is like."""

import dataclasses
import math
import re
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, IndexUnreachable, RunFailure
from nightbench.envs.installer import InstallerError
from nightbench.guard.runtime import Runtime
from nightbench.investigate.bisection.progress import Marked
from nightbench.investigate.comparing import Comparison, compare_sides
from nightbench.measure.sides import Side
from nightbench.model.run import CaseRecord, Run, Status, comes_and_goes
from nightbench.model.verdict import IsClear, Outcome, Verdict
from nightbench.specs.settings import Settings

_SIGNS = {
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


def _fault_in(text: str, settings: Settings) -> str | None:
    """A program may hide why it failed, so the disks are asked too."""
    named = (fault for sign, fault in _SIGNS.items() if re.search(sign, text, re.IGNORECASE))
    folders = (settings.cache_dir, settings.results, Path(tempfile.gettempdir()))
    full = (f"the disk is full ({folder})" for folder in folders if files.free_bytes(folder) < _LEAST_FREE_BYTES)
    return next(named, None) or next(full, None)


def raise_unless_candidates(failure: EnvironmentFailure, name: str, settings: Settings) -> None:
    """For a candidate that could not be built."""
    if fault := _fault_in(str(failure), settings):
        raise EnvironmentFailure(f"bisect stops at {name}, as {fault}. {_GO_ON}.\n{failure}") from failure
    is_network = isinstance(failure, InstallerError) and (failure.transient or _OF_THE_NETWORK.search(failure.said))
    if is_network or isinstance(failure, IndexUnreachable) or isinstance(failure.__cause__, OSError):
        raise failure


def raise_for_machine(run: Run, settings: Settings) -> None:
    """For a run in which a case may have failed."""
    for case in (case for case in run.cases if case.status.has_failed):
        said = case.error or ""
        with suppress(OSError), (settings.results / run.id / (case.log or "")).open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - _LOG_BYTES))
            said += log.read().decode(errors="replace")
        if fault := _fault_in(said, settings):
            raise RunFailure(f"bisect stops, as {fault}: {case.title} failed in {run.id}. {_GO_ON}")


def good_end_failed(run: Run, error: str | None) -> RunFailure:
    return RunFailure(f"bisect stops, as the good end worked before and fails in {run.id}: {error}. {_GO_ON}")


class OutOfTime(Exception):
    """The step that this cut short is not noted."""


@dataclass(frozen=True)
class Clock:
    runtime: Runtime
    deadline: float = math.inf  # of the whole bisection, on the monotonic clock

    def left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        return seconds

    def compare(self, sides: Sequence[Side], is_clear: IsClear | None = None) -> tuple[Comparison, bool]:
        """Also says whether the deadline left it less than its budget."""
        usual = self.runtime.settings.budget
        budget = min(usual, self.left())
        plans = [dataclasses.replace(s.plan, runtime=s.plan.runtime.with_settings(budget=budget)) for s in sides]
        hurried = [dataclasses.replace(side, plan=plan) for side, plan in zip(sides, plans, strict=True)]
        measured = compare_sides(hurried, "bisect", is_clear)
        for run in (measured.base, measured.head):
            raise_for_machine(run, self.runtime.settings)
        return measured, budget < usual


def _entries(run: Run, verdict: Verdict) -> list[CaseRecord]:
    """The case's own, and those of the processes that reported it."""
    own = [case for case in run.cases if (case.suite, case.name) == (verdict.suite, verdict.case)]
    return own + [run.cases[case.part_of] for case in own if case.part_of is not None]


def _works(run: Run, verdict: Verdict) -> bool:
    """A failed case is no measurement, whatever it wrote."""
    return {case.status for case in _entries(run, verdict)} == {"ok"}


def choose_target(ends: Comparison, series: Verdict | None) -> tuple[Verdict, str] | None:
    """What to trace, and the title of the case that measures it: a new failure, else the clearest slowdown."""
    verdicts = [v for v in ends.verdicts if _works(ends.base, v) and (not series or _is_about(v, series))]
    broken = [v for v in verdicts if v.verdict in (Outcome.FAILED, Outcome.MISSING)]
    slower = [v for v in verdicts if v.verdict is Outcome.REGRESSED and _works(ends.head, v)]
    if not (found := broken or sorted(slower, key=_clarity, reverse=True)):
        return None
    return found[0], _entries(ends.base, found[0])[-1].title


def _is_about(verdict: Verdict, series: Verdict) -> bool:
    is_metric = verdict.metric == series.metric or None in (verdict.metric, series.metric)
    return (verdict.suite, verdict.case) == (series.suite, series.case) and is_metric


def _clarity(verdict: Verdict) -> tuple[bool, float]:
    is_steady = not comes_and_goes(verdict.metric or "")
    return is_steady, min(abs(math.log(end)) for end in verdict.interval) if verdict.interval else math.inf


def narrowed(side: Side, title: str) -> Side:
    """Only that case is measured, after its baseline if it has one."""
    if not (traced := next((case for case in side.plan.cases if case.title == title), None)):
        # A workload may list its cases anew at each commit. The verdict is then `missing`.
        return dataclasses.replace(side, plan=dataclasses.replace(side.plan, cases=side.plan.cases[:1]))
    cases = [c for c in side.plan.cases if c is traced or c.params == traced.workload.baseline_of(traced)]
    return dataclasses.replace(side, plan=dataclasses.replace(side.plan, cases=cases))


@dataclass(frozen=True)
class Tracer:
    good: Side
    target: Verdict
    title: str
    clock: Clock

    def measure(self, base: Side, head: Side) -> tuple[Comparison, bool]:
        def is_clear(verdicts: list[Verdict]) -> bool:
            own = self._own(verdicts)
            return (
                self.target.verdict is not Outcome.REGRESSED
                or own is None
                or own.head is None
                or _mark(own, self.target)[1]
            )

        return self.clock.compare([narrowed(base, self.title), narrowed(head, self.title)], is_clear)

    def try_side(self, side: Side, must_fail_alike: bool = False) -> Marked:
        measured, was_hurried = self.measure(self.good, side)
        if failed := next((c for c in self._processes(measured.base) if c.status.has_failed), None):
            raise good_end_failed(measured.base, failed.error)
        own = self._own(measured.verdicts)
        if self.target.verdict is not Outcome.REGRESSED:
            mark, reason = self._mark_of_failure(own, measured.head, must_fail_alike)
        elif own is None or own.head is None or not self._is_whole(measured.head):
            mark, reason = "skipped", "the case does not run there"
        else:
            mark, is_sure = _mark(own, self.target)
            if was_hurried and not is_sure:
                raise OutOfTime
            reason = f"{own.head:.4g} against {own.base:.4g} {own.unit}"
            reason += "" if is_sure else "; a guess, as the budget was spent"
        return Marked(mark, reason, measured.head, measured.base.id)

    def _processes(self, run: Run) -> list[CaseRecord]:
        return [case for case in run.cases if case.title == self.title and case.part_of is None]

    def _is_whole(self, run: Run) -> bool:
        return _works(run, self.target) and all(case.status is Status.OK for case in self._processes(run))

    def _own(self, verdicts: list[Verdict]) -> Verdict | None:
        return next((verdict for verdict in verdicts if _is_about(verdict, self.target)), None)

    def _mark_of_failure(self, own: Verdict | None, run: Run, must_fail_alike: bool) -> tuple[str, str]:
        is_alike = own and (own.verdict, own.metric) == (self.target.verdict, self.target.metric)
        if own and (is_alike or not self._processes(run)):
            if must_fail_alike and _gist(own.error) != _gist(self.target.error):
                return "skipped", f"it fails in another way: {own.reason}"
            return "bad", own.reason
        return ("good", "it works") if self._is_whole(run) else ("skipped", "the case does not run there")


def _gist(error: str | None) -> str:
    return re.sub(r"\S*[/\d]\S*", "", error or "")


def _mark(measured: Verdict, target: Verdict) -> tuple[str, bool]:
    """Nearer to which end, and whether the interval rules the other out."""
    if not (measured.ratio and target.ratio):
        assert measured.head is not None and target.base is not None and target.head is not None
        is_bad = abs(measured.head - target.head) < abs(measured.head - target.base)
        return "bad" if is_bad else "good", measured.verdict is not Outcome.INCONCLUSIVE
    share = math.log(measured.ratio) / math.log(target.ratio)
    ends = sorted(math.log(end) / math.log(target.ratio) for end in measured.interval or ())
    return ("bad", bool(ends) and ends[0] > 0) if share > 0.5 else ("good", bool(ends) and ends[1] < 1)
