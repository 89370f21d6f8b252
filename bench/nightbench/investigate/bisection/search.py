"""The steps of a bisection in order: the candidates, the causes, the package, its files, and its commits."""

import glob
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from nightbench.base.errors import BadInput, EnvironmentFailure
from nightbench.envs.overlays import Installed
from nightbench.envs.package_commits import source_of
from nightbench.envs.package_history import PackageHistory
from nightbench.guard.runtime import Runtime
from nightbench.investigate.bisection.candidates import between_runs
from nightbench.investigate.bisection.commit_search import CommitSearch
from nightbench.investigate.bisection.culprit import CulpritSearch, Files, guilty_files
from nightbench.investigate.bisection.halving import Halving, NothingToFind, Sides
from nightbench.investigate.bisection.trials import OutOfTime, Tracer
from nightbench.investigate.commits import commit_range
from nightbench.investigate.comparing import measuring_cases
from nightbench.investigate.explaining import explain_runs, open_run, witness
from nightbench.investigate.sides import require_same_accelerator, specs_of
from nightbench.judge.causes.graph import file_of
from nightbench.judge.causes.suspects import clues_in, likeliest_first
from nightbench.measure.own_code.check import ProvesNothing
from nightbench.measure.request import Request, Stored
from nightbench.measure.source import git
from nightbench.model.bisection import Bisection, Culprit, Explanation, Progress, Suspect, Trial, is_spread
from nightbench.model.evidence import Evidence, Origin
from nightbench.model.run import PackageAt
from nightbench.model.verdict import Outcome, Verdict, differing_packages

Save = Callable[[Progress], None]


def trace_between(
    good: Path, bad: Path, series: Verdict, runtime: Runtime, progress: Progress | None, save: Save, seconds: float
) -> Bisection:
    """Traces a series between two stored runs. The result's `finished` is false if `seconds` were too few.

    `save` gets the progress after each step. Given the last one, a later call goes on from there. No step begins after
    `seconds`, but a build and one pair that have begun run to their end.
    """
    tracer = Tracer((progress or Progress()).resumed(), save, runtime, time.monotonic() + seconds)
    require_same_accelerator(run := open_run(good, runtime).run, runtime)
    only = list(map(glob.escape, measuring_cases(run, [series])[:1]))
    candidates = [replace(request, shard=None) for request in between_runs(good, bad, Request(only=only), runtime)]
    return Search(candidates, tracer, series).run()


class Search:
    """`asked` has the flags that were given for all candidates."""

    def __init__(
        self, candidates: Sequence[Request], tracer: Tracer, series: Verdict | None = None, asked: Request | None = None
    ) -> None:
        self._sides, self._tracer, self._runtime = Sides(candidates[-1], tracer), tracer, tracer.runtime
        self._halving, self._series, self._asked = Halving(candidates, tracer, self._sides), series, asked
        self._culprit = Culprit(packages=[], setting=None, commit=None, files=[])
        self._workaround: dict[str, object] = {}
        self._explanation: Explanation | None = None
        self._evidence: list[Evidence] = []
        self._commits: CommitSearch | None = None
        self._notes: list[str] = []  # why the search ended where it did

    def run(self) -> Bisection:
        first, *_, last = self._halving.candidates.values()
        try:
            if first.package and last.package and not last.repeats:
                self._within_commits(first.package.commit, last.package, replace(last, package=None, label=""))
            else:
                self._between_builds()
        except OutOfTime:
            self._runtime.console.line("The time for bisecting is spent")
            return self._result(finished=False)
        return self._result(finished=True)

    def _within_commits(self, good: str, bad: PackageAt, plain: Request) -> None:
        commits = self._commits = CommitSearch(bad, good, bad.commit, plain, self._tracer, self._sides)
        commits.run()
        self._culprit.packages = [bad.name]
        if commits.halving:
            self._halving = commits.halving
            self._explain()
            self._find_files(self._culprit.packages)
        for ends in (halving.ends for halving in commits.tried if halving.ends and not self._evidence):
            self._read_evidence(ends.verdicts[:1], Stored(ends.folders[1], ends.head))

    def _between_builds(self) -> None:
        self._halving.mark_ends(self._series)
        self._halving.halve()
        self._explain()
        progress, (good, _, bad) = self._tracer.progress, self._halving.bounds
        if good.packages != bad.packages:
            progress.packages = progress.packages or self._below.packages(good.commit == bad.commit)
            self._workaround = self._below.workaround() if "torch" in bad.packages else {}
            self._culprit.packages = progress.packages
        is_the_projects = not self._culprit.packages and good.commit != bad.commit
        if is_the_projects or is_spread(progress.target, len(progress.marks), self._explanation):
            return
        files = self._find_files(self._culprit.packages)
        if files.guilty:
            self._culprit.packages = self._below.owners_of(files.guilty) or self._culprit.packages
        if len(self._culprit.packages) == 1:
            try:
                self._find_commit(self._culprit.packages[0], files)
            except (BadInput, EnvironmentFailure, NothingToFind) as failure:  # what is known by now still holds
                self._commits = None
                self._notes.append(f"Its commits were not bisected: {str(failure).splitlines()[0]}.")

    @cached_property
    def _below(self) -> CulpritSearch:
        """Once the first bad candidate is known."""
        halving, (good, _, bad) = self._halving, self._halving.bounds
        return CulpritSearch(halving.tracer, halving.good_end, halving.side(good.side), halving.side(bad.side))

    def _explain(self) -> None:
        if (target := self._halving.tracer.target).verdict in (Outcome.REGRESSED, Outcome.CHANGED):
            base, head = self._halving.last_step()
            verdicts = [v for v in head.run.verdicts if (v.title, v.metric) == (target.title, target.metric)]
            self._explanation = explain_runs(base, head, verdicts, self._runtime)
            self._read_evidence(verdicts, base, head)

    def _read_evidence(self, verdicts: Sequence[Verdict], *runs: Stored) -> None:
        self._evidence += [one for run in runs for v in verdicts for one in witness(run, v, self._runtime).evidence[:1]]

    def _find_files(self, packages: Sequence[str]) -> Files:
        cases = self._explanation.cases if self._explanation else []
        functions = (each for one in self._evidence if one.call_graph for each in one.call_graph.functions.items())
        ran = [file_of(key) for key, function in functions if function.origin is Origin.PACKAGE]
        try:
            files = guilty_files(self._below, packages, [each.file for case in cases for each in case.functions], ran)
        except ProvesNothing as failure:
            self._runtime.console.warn(f"no single files are tried, as {failure}")
            return Files([], False)
        self._culprit.files = files.guilty
        for case in cases if files.guilty and not self._halving.tracer.target.exact else ():
            if innocent := [each for each in case.functions if each.diff and each.file not in files.guilty]:
                case.functions = [each for each in case.functions if each not in innocent]
                case.note = f"{case.note} The change comes without the edit of {innocent[0].name}().".strip()
        if packages and files.are_ruled_out:
            self._notes.append("The Python files are ruled out.")
        elif packages and not files.guilty:
            self._notes.append("No mix of Python files that runs brings it.")
        return files

    def _find_commit(self, name: str, files: Files) -> None:
        halving, runtime, (good, _, bad) = self._halving, self._runtime, self._halving.bounds
        sides = [halving.side(step.side) for step in (good, bad)]
        specs = specs_of(self._asked, runtime) if self._asked and self._asked.env else []
        if not (package := source_of(name, [*specs, *(s.plan.spec.file for s in sides[::-1] if s.plan.spec)], runtime)):
            self._notes.append(f"To bisect its commits, give --source {name}=REPOSITORY.")
            return
        builds = [Installed.of(name, side.environment, runtime) for side in sides]
        is_unnamed = any(".dev" in build.version and not build.commit for build in builds)
        if is_unnamed and package.repo.startswith("https://github.com/"):
            raise BadInput(f"a build of {name} does not name its commit")  # not worth a download of gigabytes
        history = PackageHistory(package, runtime, self._tracer.seconds_left())
        old, new = map(history.commits_of, builds)
        if not (old and new):
            why = f". Offline, nothing is fetched: give --source {name}=YOUR_CLONE" if runtime.settings.offline else ""
            raise BadInput(f"no commit of {package.repo} is known to be {name} {builds[bool(old)].version}{why}")
        package.files = files.guilty
        self._commits = CommitSearch(package, old[-1], new[0], halving.candidates[good.side], self._tracer, self._sides)
        self._commits.run(files.are_ruled_out, files.are_proven)
        if (found := self._commits.commit) and not self._commits.installed_names(found).intersection(files.guilty):
            self._culprit.files = []  # builds have shown that it was not them

    def _suspects(self, commits: CommitSearch) -> list[Suspect]:
        cases = self._explanation.cases if self._explanation else []
        clues = [self._halving.progress.only, *(cause.name for case in cases for cause in case.causes)]
        clues += [clue for one in self._evidence for clue in clues_in(one)]
        left = {commit.sha: (commit.subject, list(commit.before)) for commit in commits.left}
        on_cpu = bool(self._evidence) and self._evidence[0].device == "cpu"
        # Unless their Python has shown the change, it is likelier to be native.
        native = {commit.sha for commit in commits.left if commits.is_native(commit) and not commits.halving}
        ranked = sorted(likeliest_first(left, clues, on_cpu), key=lambda sha: sha not in native)
        return [Suspect(commit=sha, subject=left[sha][0]) for sha in ranked]

    def _result(self, finished: bool) -> Bisection:
        progress, culprit = self._halving.progress, self._culprit.model_copy()
        good, untested, bad = self._halving.bounds
        commit = bad.commit if bad.commit != good.commit else None
        subject = commit and git(self._runtime, "log", "-1", "--format=%s", commit)
        commits, suspects = self._commits, []
        if commits and commits.commit:
            culprit.commit, subject = commits.commit.sha, commits.commit.subject
        elif commits:
            suspects = self._suspects(commits)
        elif not (untested or culprit.packages):
            culprit.commit = commit
        if is_spread(progress.target, len(progress.marks), self._explanation):
            culprit.commit = None
        culprit.setting = ", ".join(self._workaround) or None
        inner = (halving.progress for halving in commits.tried if halving is not self._halving) if commits else ()
        trials = [trial.model_copy(update={"side": name}) for name, trial in progress.trials.items()]
        return Bisection(
            last_good=good,
            first_bad=bad,
            untested=untested,
            packages=differing_packages(good.packages, bad.packages) if good.packages else {},
            commits=commit_range(good.torch_commit, bad.torch_commit),
            traced=progress.target,
            steps=_steps(progress),
            trials=trials + [step for each in inner for step in _steps(each)],
            finished=finished,
            culprit=culprit,
            workaround=self._workaround,
            explanation=self._explanation,
            subject=subject,
            suspects=suspects,
            note=commits.note if commits else " ".join(self._notes),
        )


def _steps(progress: Progress) -> list[Trial]:
    return [
        progress.steps[name].as_trial(mark).model_copy(update={"side": name}) for name, mark in progress.marks.items()
    ]
