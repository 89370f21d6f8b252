"""The steps of a bisection in order: the two ends, the candidates between, the culprit, and the causes."""

import functools
import glob
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nightbench.base.errors import RunFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.store import RECORD
from nightbench.investigate.bisection.candidates import between_runs
from nightbench.investigate.bisection.culprit import CulpritSearch
from nightbench.investigate.bisection.trials import OutOfTime, Tracer, choose_target, step_of
from nightbench.investigate.commits import commit_range
from nightbench.investigate.explaining import explain_runs, open_run
from nightbench.investigate.sides import require_one_torch, require_same_accelerator
from nightbench.measure.request import Request
from nightbench.measure.sides import Rivals, Side
from nightbench.measure.source import git
from nightbench.measure.workbench import Workbench
from nightbench.model.bisection import Bisection, Culprit, Explanation, Mark, Progress, Step, Trial
from nightbench.model.run import Run
from nightbench.model.verdict import Outcome, Verdict, differing_packages

Save = Callable[[Progress], None]


class NothingToFind(RunFailure):
    """Measured again, the bad end is no worse than the good one."""


def trace_between(
    good: Path, bad: Path, series: Verdict, runtime: Runtime, progress: Progress | None, save: Save, seconds: float
) -> Bisection:
    """Traces a series between two stored runs. The result's `finished` is false if `seconds` were too few.

    `save` gets the progress after each step. Given the last one, a later call goes on from there. No step begins after
    `seconds`, but a build and one pair that have begun run to their end.
    """
    tracer = Tracer((progress or Progress()).resumed(), save, runtime, time.monotonic() + seconds)
    require_same_accelerator(run := open_run(good, runtime).run, runtime)
    only = list(map(glob.escape, _measuring_case(run, series)))
    candidates = [replace(request, shard=None) for request in between_runs(good, bad, Request(only=only), runtime)]
    return Search(candidates, tracer, series).run()


def _measuring_case(run: Run, verdict: Verdict) -> list[str]:
    """The title of the case whose process measures the verdict's case, if the run has that."""
    own = [index for index, case in enumerate(run.cases) if (case.suite, case.name) == (verdict.suite, verdict.case)]
    return [run.cases[run.cases[index].whole_index(index)].title for index in own[:1]]


class Search:
    def __init__(self, candidates: Sequence[Request], tracer: Tracer, series: Verdict | None = None) -> None:
        self._candidates = {request.label: request for request in candidates}
        self._names, self._series = list(self._candidates), series
        self._tracer, self._progress, self._runtime = tracer, tracer.progress, tracer.runtime
        self._workbench, self._rivals = Workbench(self._runtime, candidates[-1]), Rivals()
        self._sides: dict[str, Side] = {}

    def run(self) -> Bisection:
        progress, guilty, workaround, explanation, finished = self._progress, [], {}, None, False
        try:
            self._mark_candidates()
            good, _, bad = progress.bounds(self._names)
            if good.packages != bad.packages:
                below = CulpritSearch(self._tracer, *map(self._side, (self._names[0], good.side, bad.side)))
                guilty = below.packages(good.commit == bad.commit)
                workaround = below.workaround() if "torch" in bad.packages else {}
            if self._tracer.target.verdict in (Outcome.REGRESSED, Outcome.CHANGED):
                explanation = self._explain(good, bad)
            finished = True
        except OutOfTime:
            self._runtime.console.line("The time for bisecting is spent")
        good, untested, bad = progress.bounds(self._names)
        commit = bad.commit if bad.commit != good.commit else None
        return Bisection(
            last_good=good,
            first_bad=bad,
            untested=untested,
            packages=differing_packages(good.packages, bad.packages),
            commits=commit_range(good.torch_commit, bad.torch_commit),
            traced=progress.target,
            steps=[Trial(side=n, mark=mark, reason=progress.steps[n].reason) for n, mark in progress.marks.items()],
            trials=[trial.model_copy(update={"side": name}) for name, trial in progress.trials.items()],
            finished=finished,
            culprit=Culprit(packages=guilty, setting=", ".join(workaround) or None),
            workaround=workaround,
            explanation=explanation,
            subject=commit and git(self._runtime, "log", "-1", "--format=%s", commit),
        )

    def _side(self, name: str) -> Side:
        if name not in self._sides:
            self._tracer.seconds_left()
            [side] = self._rivals.prepare([self._workbench.plan(self._candidates[name])])
            if name.startswith("git:") and name != self._names[0]:
                require_one_torch(self._side(self._names[0]), side)
            self._sides[name] = side
        return self._sides[name]

    def _mark_candidates(self) -> None:
        progress, good_end = self._progress, self._side(self._names[0])
        if not progress.target:
            self._mark_ends(self._names[0], self._names[-1])
        while name := progress.next_candidate(self._names):
            mark, step = self._tracer.mark(good_end, name, functools.partial(self._side, name), must_fail_alike=False)
            progress.marks[name], progress.steps[name] = mark, step
            self._tracer.note(f"{name} is {mark}: {step.reason}")

    def _mark_ends(self, good: str, bad: str) -> None:
        progress, ends = self._progress, self._tracer.measure(self._side(good), self._side(bad))
        if not (target := choose_target(ends, self._series)):
            if any(verdict.verdict is Outcome.INCONCLUSIVE for verdict in ends.verdicts):
                self._tracer.give_up_if_hurried()
            said = "; ".join(f"{v.case}: {v.verdict} ({v.reason})" for v in ends.verdicts[:3]) or "no case ran"
            raise NothingToFind(f"{bad} is not worse than {good}, so there is nothing to find: {said}")
        progress.target, [progress.only] = target, _measuring_case(ends.base, target)
        progress.marks |= {good: Mark.GOOD, bad: Mark.BAD}
        progress.steps[good] = step_of("the good end", ends.base)
        progress.steps[bad] = step_of(target.reason, ends.head, ends.base.id)
        self._tracer.note(f"Tracing {target.case}, {target.metric or 'its failure'}: {target.reason}")

    def _explain(self, good: Step, bad: Step) -> Explanation:
        """The last good and the first bad, side by side, unless a step has already measured them so."""
        folders = [self._runtime.settings.results / str(name) for name in (bad.against, bad.run)]
        if good.side != self._names[0] or not all((folder / RECORD).exists() for folder in folders):
            folders = list(self._tracer.measure(self._side(good.side), self._side(bad.side)).folders)
        base, head = (open_run(folder, self._runtime) for folder in folders)
        target = self._tracer.target
        verdicts = [v for v in head.run.verdicts if (v.title, v.metric) == (target.title, target.metric)]
        return explain_runs(base, head, verdicts, self._runtime)
