"""The steps of a bisection in order: the two ends, the candidates between, the culprit, and the causes."""

import dataclasses
import glob
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nightbench.base.errors import EnvironmentFailure, RunFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.store import RECORD
from nightbench.history.upgrade import upgrade
from nightbench.investigate.bisection import trials as faults
from nightbench.investigate.bisection.candidates import Candidates, between_runs
from nightbench.investigate.bisection.culprit import CulpritSearch
from nightbench.investigate.bisection.progress import Marked, Progress
from nightbench.investigate.bisection.trials import Clock, OutOfTime, Tracer, choose_target
from nightbench.investigate.explaining import document_of, explain_runs, open_run
from nightbench.investigate.filing import commit_range
from nightbench.investigate.sides import require_one_torch
from nightbench.measure.request import Request
from nightbench.measure.sides import Side, prepare
from nightbench.measure.source import git
from nightbench.measure.workbench import Workbench
from nightbench.model import bisection as model
from nightbench.model.verdict import Outcome, Verdict, differing_packages
from nightbench.stats import search

Save = Callable[[dict[str, Any]], None]


class NothingToFind(RunFailure):
    """Measured again, the bad end is no worse than the good one."""


def trace_between(
    good: Path,
    bad: Path,
    series: Verdict,
    runtime: Runtime,
    progress: model.Progress | None,
    save: Callable[[model.Progress], None],
    seconds: float,
) -> model.Bisection:
    """Traces a series between two stored runs. The result's `finished` is false if `seconds` were too few."""
    state = progress.as_json() if progress else None
    document = bisect_runs(good, bad, series, runtime, state, lambda s: save(model.Progress.model_validate(s)), seconds)
    found = model.Bisection.model_validate(document)
    if (commit := found.first_bad.commit) and commit != found.last_good.commit:
        found.subject = git(runtime, "log", "-1", "--format=%s", commit)
    return found


def bisect_runs(
    good: Path, bad: Path, series: Verdict, runtime: Runtime, state: dict[str, Any] | None, save: Save, seconds: float
) -> dict[str, Any]:
    """Traces a series between two stored runs, and returns `bisect`'s document, whose `finished` may be false.

    `save` gets the state after each step. Given the last one, a later call goes on from there. No step begins after
    `seconds`, but a build and one pair that have begun run to their end.
    """
    clock, cases = Clock(runtime, time.monotonic() + seconds), open_run(good, runtime).run.cases
    own = [i for i, case in enumerate(cases) if (case.suite, case.name) == (series.suite, series.case)]
    only = [glob.escape(cases[cases[i].whole_index(i)].title) for i in own[:1]]
    candidates = between_runs(good, bad, Request(only=only), runtime)
    candidates = {name: dataclasses.replace(request, shard=None) for name, request in candidates.items()}
    return Bisection(candidates, Progress.of(state), save, clock, series).run()


class Bisection:
    def __init__(
        self, candidates: Candidates, progress: Progress, save: Save, clock: Clock, series: Verdict | None = None
    ) -> None:
        self._candidates, self._names, self._progress, self._series = candidates, list(candidates), progress, series
        self._save: Callable[[], None] = lambda: save(progress.state())
        self._clock, self._runtime = clock, clock.runtime
        self._workbench = Workbench(self._runtime, candidates[self._names[-1]])
        self._sides: dict[str, Side] = {}

    def run(self) -> dict[str, Any]:
        found: dict[str, Any] = {"finished": False, "culprit": {"packages": [], "setting": None}, "workaround": {}}
        found["explanation"] = None
        try:
            self._search(found)
            found["finished"] = True
        except OutOfTime:
            self._runtime.console.line("The time for bisecting is spent")
        return self._bounds() | found

    def _search(self, found: dict[str, Any]) -> None:
        progress = self._progress
        if not progress.target:
            self._measure_ends()
        assert progress.target
        tracer = Tracer(
            self._side(self._names[0]), upgrade(Verdict, progress.target, "the bisection"), progress.only, self._clock
        )
        while name := search.next_candidate(self._names, progress.marks):
            progress.note(name, self._try(name, tracer))
            self._save()
            self._runtime.console.line(f"{name} is {progress.marks[name]}: {progress.steps[name]['reason']}")
        good, bad = (self._names[index] for index in search.bounds(self._names, progress.marks))
        if progress.steps[good]["packages"] != progress.steps[bad]["packages"]:
            below = CulpritSearch(self._side(good), self._side(bad), tracer, progress, self._save, self._runtime)
            found["culprit"]["packages"] = below.packages(
                progress.steps[good].get("commit") == progress.steps[bad].get("commit")
            )
            if "torch" in progress.steps[bad]["packages"]:
                found["workaround"] = below.workaround()
                found["culprit"]["setting"] = ", ".join(found["workaround"]) or None
        if tracer.target.verdict is Outcome.REGRESSED:
            found["explanation"] = self._explain(good, bad, tracer)

    def _side(self, name: str) -> Side:
        if name not in self._sides:
            self._clock.left()
            side = prepare(self._workbench.plan(self._candidates[name]), self._runtime.settings)[0]
            if name.startswith("git:") and name != self._names[0]:
                require_one_torch(self._side(self._names[0]), side)
            self._sides[name] = side
        return self._sides[name]

    def _measure_ends(self) -> None:
        good, bad = self._names[0], self._names[-1]
        ends, was_hurried = self._clock.compare([self._side(good), self._side(bad)])
        if not (chosen := choose_target(ends, self._series)):
            if was_hurried and any(verdict.verdict is Outcome.INCONCLUSIVE for verdict in ends.verdicts):
                raise OutOfTime
            said = "; ".join(f"{v.case}: {v.verdict} ({v.reason})" for v in ends.verdicts[:3]) or "no case ran"
            raise NothingToFind(f"{bad} is not worse than {good}, so there is nothing to find: {said}")
        target, self._progress.only = chosen
        self._progress.target = target.as_json()
        self._progress.note(good, Marked("good", "the good end", ends.base))
        self._progress.note(bad, Marked("bad", target.reason, ends.head, ends.base.id))
        self._save()
        self._runtime.console.line(f"Tracing {target.case}, {target.metric or 'its failure'}: {target.reason}")

    def _try(self, name: str, tracer: Tracer) -> Marked:
        try:
            side = self._side(name)
        except EnvironmentFailure as failure:
            faults.raise_unless_candidates(failure, name, self._runtime.settings)
            return Marked("skipped", str(failure).partition("\n")[0])
        return tracer.try_side(side)

    def _explain(self, good: str, bad: str, tracer: Tracer) -> dict[str, Any]:
        """The last good and the first bad, side by side, unless a step has already measured them so."""
        step, results = self._progress.steps[bad], self._runtime.settings.results
        names: list[str] = [step.get("against", ""), step["run"]]
        if good != self._names[0] or not all(name and (results / name / RECORD).exists() for name in names):
            measured = tracer.measure(self._side(good), self._side(bad))[0]
            names = [measured.base.id, measured.head.id]
        base, head = (open_run(results / name, self._runtime) for name in names)
        traced = (tracer.target.suite, tracer.target.case, tracer.target.metric)
        verdicts = [v for v in head.run.verdicts if (v.suite, v.case, v.metric) == traced]
        return document_of(base, head, explain_runs(base, head, verdicts, self._runtime))

    def _bounds(self) -> dict[str, Any]:
        progress = self._progress
        low, high = search.bounds(self._names, progress.marks)
        unmeasured: dict[str, Any] = {"reason": "not measured yet", "run": None, "packages": {}, "torch_commit": None}
        good, bad = ({"side": n, **progress.steps.get(n, unmeasured)} for n in (self._names[low], self._names[high]))
        packages = differing_packages(good["packages"], bad["packages"])
        return {
            "last_good": good,
            "first_bad": bad,
            "untested": self._names[low + 1 : high],
            "packages": packages,
            "commits": commit_range(good["torch_commit"], bad["torch_commit"]) if "torch" in packages else None,
            "traced": progress.target,
            "steps": [{"side": n, "mark": m, "reason": progress.steps[n]["reason"]} for n, m in progress.marks.items()],
            "trials": [{"side": name, **trial} for name, trial in progress.trials.items()],
        }
