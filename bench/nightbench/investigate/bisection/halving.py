"""Finds the first bad one of a row of candidates."""

import functools
from collections.abc import Sequence

from nightbench.base.errors import RunFailure
from nightbench.history.store import RECORD
from nightbench.investigate.bisection.trials import Tracer, choose_target, step_of
from nightbench.investigate.comparing import Comparison, measuring_cases
from nightbench.investigate.explaining import open_run
from nightbench.investigate.sides import require_one_torch
from nightbench.measure.request import Request, Stored
from nightbench.measure.sides import Rivals, Side
from nightbench.model.bisection import Mark, Step
from nightbench.model.verdict import Outcome, Verdict


def _outputs_are_decided(verdicts: list[Verdict]) -> bool:
    return all(verdict.verdict is not Outcome.INCONCLUSIVE for verdict in verdicts if verdict.is_of_output)


class NothingToFind(RunFailure):
    """Measured again, the bad end is no worse than the good one."""


class Sides:
    """Prepares each candidate once. All run the suites of `head`."""

    def __init__(self, head: Request, tracer: Tracer) -> None:
        self._rivals, self._tracer = Rivals(head, tracer.runtime), tracer
        self._prepared: list[tuple[Request, Side]] = []

    def of(self, request: Request) -> Side:
        if not (side := next((side for other, side in self._prepared if other is request), None)):
            self._tracer.seconds_left()
            [side] = self._rivals.prepare(request)
            self._prepared.append((request, side))
        return side


class Halving:
    def __init__(self, candidates: Sequence[Request], tracer: Tracer, sides: Sides) -> None:
        self.candidates = {request.label: request for request in candidates}
        self.names, self.tracer, self.progress = list(self.candidates), tracer, tracer.progress
        self._sides, self._good_end = sides, self.names[0]
        self.ends: Comparison | None = None  # if they were measured just now

    def side(self, name: str) -> Side:
        side = self._sides.of(self.candidates[name])
        if name.startswith("git:") and name != self._good_end:
            require_one_torch(self.good_end, side)
        return side

    @property
    def good_end(self) -> Side:
        return self.side(self._good_end)

    @property
    def bounds(self) -> tuple[Step, list[str], Step]:
        return self.progress.bounds(self.names)

    def mark_ends(self, series: Verdict | None = None) -> None:
        """Finds what to trace. Where that is known, the bad end must still show it."""
        progress, good, bad = self.progress, self._good_end, self.names[-1]
        if progress.target:
            if bad not in progress.marks:
                self._mark(bad, must_fail_alike=True)
            if progress.marks[bad] is not Mark.BAD:
                raise NothingToFind(f"{bad} is {progress.marks[bad]}: {progress.steps[bad].reason}")
            return
        is_clear = _outputs_are_decided if series and series.is_of_output else None  # a noisy time need not be
        ends = self.ends = self.tracer.measure(self.side(good), self.side(bad), is_clear)
        if not (target := choose_target(ends, series)):
            if any(verdict.verdict is Outcome.INCONCLUSIVE for verdict in ends.verdicts):
                self.tracer.give_up_if_hurried()
            said = "; ".join(f"{v.case}: {v.verdict} ({v.reason})" for v in ends.verdicts[:3]) or "no case ran"
            raise NothingToFind(f"{bad} is not worse than {good}, so there is nothing to find: {said}")
        progress.target, progress.only = target, measuring_cases(ends.base, [target])[0]
        progress.marks |= {good: Mark.GOOD, bad: Mark.BAD}
        progress.steps[good] = step_of("the good end", ends.base)
        progress.steps[bad] = step_of(target.reason, ends.head, ends.base.id)
        self.tracer.note(f"Tracing {target.case}, {target.metric or 'its failure'}: {target.reason}")

    def halve(self, among: Sequence[str] | None = None) -> None:
        """With `among`, it tries only those candidates."""
        while True:
            good, between, bad = self.bounds
            names = [good.side, *(name for name in between if among is None or name in among), bad.side]
            if not (name := self.progress.next_candidate(names)):
                return
            self._mark(name, must_fail_alike=False)

    def insert(self, candidates: Sequence[Request], before: str) -> None:
        new = {request.label: request for request in candidates if request.label not in self.candidates}
        self.names[self.names.index(before) : self.names.index(before)] = new
        self.candidates |= new

    def _mark(self, name: str, must_fail_alike: bool) -> None:
        mark, step = self.tracer.mark(self.good_end, name, functools.partial(self.side, name), must_fail_alike)
        self.progress.marks[name], self.progress.steps[name] = mark, step
        if mark is not Mark.SKIPPED:  # they were about another pair
            self.progress.explained, self.progress.packages = [], []
        self.tracer.note(f"{name} is {mark}: {step.reason}")

    def last_step(self) -> tuple[Stored, Stored]:
        """Runs of the last good and the first bad side by side. They are measured unless that has been done."""
        (good, _, bad), progress, runtime = self.bounds, self.progress, self.tracer.runtime
        names = progress.explained or (bad.against if good.side == self._good_end else None, bad.run)
        folders = [runtime.settings.results / str(name) for name in names]
        if not all((folder / RECORD).exists() for folder in folders):
            folders = list(self.tracer.measure(self.side(good.side), self.side(bad.side)).folders)
            progress.explained = [folder.name for folder in folders]
            self.tracer.save(progress.model_copy(deep=True))
        return open_run(folders[0], runtime), open_run(folders[1], runtime)
