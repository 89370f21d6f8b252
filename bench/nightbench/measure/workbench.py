"""Puts a request's files in place, so that it can be planned: its commit, its suites and its lock."""

import dataclasses
from contextlib import chdir, suppress
from pathlib import Path

from nightbench.base.errors import BadInput, EnvironmentFailure
from nightbench.envs.build import find_interpreter
from nightbench.envs.environment import Inventory
from nightbench.guard.runtime import Runtime
from nightbench.history.access import complete_run
from nightbench.measure.plan import Plan, absolute_if_found, make_plan, requested_suites
from nightbench.measure.request import DEFAULT_ENV, Request, Stored
from nightbench.measure.source import commit_to_repeat
from nightbench.measure.worktrees import lend_spec_files, lend_suite, project_at
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import load_envspec, read_spec_file
from nightbench.specs.settings import load_settings
from nightbench.workloads.suite import load_suite

_OF_A_SIDE = ("root", "device", "installer", "tune", "gpus", "clocks", "flags")


class Workbench:
    def __init__(self, runtime: Runtime, head: Request | None = None) -> None:
        """All sides run the suites of the `head`, except those that repeat a stored run."""
        self._runtime, self._head = runtime, head
        self._roots: dict[str, Path] = {}

    def plan(self, request: Request) -> Plan:
        with chdir(self._start_of(request)):
            runtime = self._runtime
            if request.flags or request.cwd:
                own = load_settings({**request.flags, **runtime.settings.flags})
                runtime = runtime.with_settings(**{name: getattr(own, name) for name in _OF_A_SIDE})
            if request.repeats:
                request = dataclasses.replace(request, commit=commit_to_repeat(request.repeats.run, runtime))
            here, root = runtime.settings.root, self._root(request.commit, runtime)
            placed = dataclasses.replace(request, suites=self._suites(request, root, runtime))
            if request.repeats:
                placed = self._in_its_environment(placed, request.repeats)
            if root != here and not placed.python:
                placed = dataclasses.replace(placed, env=str(read_spec_file(placed.env or DEFAULT_ENV, here)[0]))
                lend_spec_files(load_envspec(str(placed.env), here), here, root)
            plan = make_plan(placed, runtime.with_settings(root=root))
            # The run stores what was asked for, not the temporary places.
            names = request.suites or (requested_suites(self._head, here) if self._head else ())
            return dataclasses.replace(plan, request=dataclasses.replace(request, suites=names, cwd=Path.cwd()))

    def _start_of(self, request: Request) -> Path:
        """A stored run may come from another clone, whose place this project takes."""
        root, cwd = self._runtime.settings.root, request.cwd
        if cwd and not request.is_resumed:
            return cwd if cwd.is_dir() and cwd.is_relative_to(root) else root
        return cwd if cwd and cwd.is_dir() else Path.cwd()

    def _root(self, commit: str | None, runtime: Runtime) -> Path:
        if commit is None or runtime.guard.journal is None:  # a task that only plans checks nothing out
            return runtime.settings.root
        if commit not in self._roots:
            self._roots[commit] = project_at(commit, runtime)
        return self._roots[commit]

    def _suites(self, request: Request, root: Path, runtime: Runtime) -> list[str]:
        owner = request if request.repeats or not self._head else self._head
        here, source = runtime.settings.root, self._root(owner.commit, runtime)
        paths = []
        for name in requested_suites(owner, here):
            own = Path(absolute_if_found(name))
            there = str(source / own.relative_to(here)) if is_path(name) and own.is_relative_to(here) else name
            try:
                suite, home = load_suite(there, source), source
            except BadInput:
                suite, home = load_suite(name, here), here  # not committed yet
            # The working tree is the user's, and is never written to.
            paths.append(str(suite.path if root == here else lend_suite(suite, home, root)))
        return paths

    def _in_its_environment(self, request: Request, stored: Stored) -> Request:
        """The run's own interpreter while its packages are unchanged. Else the lock rebuilds them."""
        if request.python:
            with suppress(EnvironmentFailure):
                inventory = Inventory.of(find_interpreter(request.python), self._runtime.guard)
                then = stored.run.environment
                if (inventory.python, inventory.packages) == (then.python, then.packages):
                    return request
            self._runtime.console.warn(
                f"{request.python} is gone or has other packages than in the run {stored.folder.name}, "
                "so they are installed anew from its lock"
            )
        complete_run(stored.folder, self._runtime, ["lock"])
        return dataclasses.replace(request, env=str(stored.folder / "lock"), python=None, date=None)
