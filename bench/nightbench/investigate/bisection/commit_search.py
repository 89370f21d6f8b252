"""Bisects the commits of one package. Their Python is laid over the wheel first, and only then is anything built."""

from collections.abc import Sequence
from dataclasses import replace

from nightbench.base.errors import EnvironmentFailure
from nightbench.envs.overlays import Installed
from nightbench.envs.package_history import Commit, PackageHistory
from nightbench.investigate.bisection.halving import Halving, NothingToFind, Sides
from nightbench.investigate.bisection.trials import Tracer, raise_for_machine
from nightbench.measure.request import Request
from nightbench.model.bisection import Mark, Progress
from nightbench.model.run import PackageAt, Way
from nightbench.model.verdict import Outcome


class CommitSearch:
    """Between two commits, in the environment that `request` asks for."""

    def __init__(self, package: PackageAt, good: str, bad: str, request: Request, tracer: Tracer, sides: Sides) -> None:
        self._package, self._request, self._tracer, self._sides = package, request, tracer, sides
        self._history, self._good, self._bad = PackageHistory(package, tracer.runtime), good, bad
        installed = Installed.of(package.name, sides.of(request).environment, tracer.runtime)
        self._layout = self._history.layout(bad, installed)
        self.left = self._between(good, bad)  # the commits that may still be the one, the oldest first
        self.halving: Halving | None = None  # the last that has shown the change
        self.tried: list[Halving] = []
        self.note = ""
        self._likely: list[str] = []  # the commits to build first

    def _between(self, good: str, bad: str) -> list[Commit]:
        commits = reversed(list(self._history.log(f"{good}..{bad}")))
        return [each for each in commits if self._is_python(each) or (self.is_native(each) and not self._package.files)]

    def is_native(self, commit: Commit) -> bool:
        return any(map(self._layout.needs_a_build, commit.before))

    def installed_names(self, commit: Commit) -> set[str]:
        return set(filter(None, map(self._layout.installed_name, commit.before)))

    def _is_python(self, commit: Commit) -> bool:
        names = self.installed_names(commit)
        return bool(names.intersection(self._package.files) if self._package.files else names)

    @property
    def commit(self) -> Commit | None:
        return self.left[0] if self.halving and len(self.left) == 1 else None

    def run(self, is_python_ruled_out: bool = False, are_files_proven: bool = False) -> None:
        name, good, has_native = self._package.name, self._good, any(map(self.is_native, self.left))
        if not (has_native if is_python_ruled_out else self.left):
            what = f"the native code of {name}" if is_python_ruled_out else ", ".join(self._package.files) or name
            raise NothingToFind(f"no commit after {self._good[:10]} up to {self._bad[:10]} changes {what}")
        if any(map(self._is_python, self.left)) and not is_python_ruled_out:
            is_python_ruled_out = self._try_python(may_need_a_build=has_native and not self._package.files)
        if (found := self.commit) and self.is_native(found) and not are_files_proven:
            # Its Python may be slow only for want of its native code, as where that is a fallback.
            if not self._package.build:
                self.note = "Only its Python was measured, over the installed build. It changes native code too."
                return
            self._package, self._good, self.halving = self._package.model_copy(update={"files": []}), good, None
            self._likely, self.left = [*found.parents[:1], found.sha], self._between(good, self._bad)
        if self.commit or not any(map(self.is_native, self.left)):
            self.note = "" if self.commit else "The commits between could not be measured."
        elif self._package.build:
            self._try_builds()
        else:
            self.left = list(filter(self.is_native, self.left)) if is_python_ruled_out else self.left
            known = "The Python files are ruled out." if is_python_ruled_out else self.note
            self.note = f"{known} To try native code, give the spec a `build` command in [source.{name}].".strip()

    def _try_python(self, may_need_a_build: bool) -> bool:
        """Returns whether the Python files are ruled out."""
        halving = self._halving(Way.PYTHON, list(filter(self._is_python, self.left)))
        try:
            halving.mark_ends()
        except (NothingToFind, EnvironmentFailure) as failure:
            if isinstance(failure, EnvironmentFailure):
                raise_for_machine(failure, self._package.name, self._tracer.runtime.settings)
            if not may_need_a_build:
                raise
            self._tracer.note("The Python of these commits alone does not show a change")
            verdicts = halving.ends.verdicts if halving.ends else []
            is_same = verdicts and all(each.verdict in (Outcome.SAME, Outcome.IMPROVED) for each in verdicts)
            self.note = "Their Python alone did not show a change."
            return bool(is_same) or halving.progress.marks.get(halving.names[-1]) is Mark.GOOD
        if may_need_a_build and halving.tracer.target.verdict in (Outcome.FAILED, Outcome.MISSING):
            self.note = "Their Python alone fails on the installed build, perhaps for want of their native code."
            return False
        self._finish(halving, Way.PYTHON)
        return False

    def _try_builds(self) -> None:
        """The commits that need no build of their own come last."""
        halving, commits = self._halving(Way.BUILD, self.left), self.left
        try:
            halving.mark_ends()
        except NothingToFind as failure:
            if not self._tracer.progress.target and not self.halving:
                raise
            self.note = f"Builds of these commits do not show it: {failure}."
            return
        halving.halve(among=list(map(self._label, self._likely)))
        halving.halve(among=[self._label(commit.sha) for commit in commits if self.is_native(commit)])
        halving.halve(among=halving.bounds[1][-1:])
        self._finish(halving, Way.BUILD)
        self.note = "" if self.commit else "The commits between could not be built or measured."

    def _finish(self, halving: Halving, way: Way) -> None:
        """A merge is followed into the branch that it merges."""
        commits = {self._label(commit.sha): commit for commit in self.left}
        while True:
            halving.halve()
            good, untested, bad = halving.bounds
            merged = self._between(*commits[bad.side].parents[:2]) if commits[bad.side].parents[1:] else []
            if untested or not (merged := [each for each in merged if self._label(each.sha) not in commits]):
                break
            commits |= {self._label(commit.sha): commit for commit in merged}
            halving.insert([self._candidate(commit.sha, way) for commit in merged], before=bad.side)
        self._good, self.halving = good.side.partition(":")[2], halving
        self.left = self._between(self._good, commits[bad.side].sha) if untested else [commits[bad.side]]

    def _label(self, commit: str) -> str:
        return f"{self._package.name}:{commit}"

    def _candidate(self, commit: str, way: Way) -> Request:
        rival = self._bad if commit == self._good else self._good
        files = self._package.files if way is Way.PYTHON else []
        package = self._package.model_copy(update={"commit": commit, "way": way, "rival": rival, "files": files})
        return replace(self._request, label=self._label(commit), package=package)

    def _halving(self, way: Way, commits: Sequence[Commit]) -> Halving:
        """Each way has its own two ends, as a build of ours need not be as fast as the wheel."""
        outer, known = self._tracer, (self.halving or self._tracer).progress
        progress = outer.progress.inside.setdefault(way.value, Progress(target=known.target, only=known.only))
        tracer = replace(outer, progress=progress, save=lambda _: outer.save(outer.progress.model_copy(deep=True)))
        candidates = [self._candidate(sha, way) for sha in (self._good, *(commit.sha for commit in commits))]
        self.tried.append(Halving(candidates, tracer, self._sides))
        return self.tried[-1]
