"""Puts a request's files in place, so that it can be planned: its commit, its suites and its lock.

Another commit is checked out in a temporary folder. The user's repository and working tree are only read.
"""

import dataclasses
import os
import shutil
from contextlib import chdir, suppress
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, EnvironmentFailure, failing_as
from nightbench.base.masking import without_url_credentials
from nightbench.envs.build import find_interpreter, temporary_folder
from nightbench.envs.checkouts import Repository
from nightbench.envs.environment import Environment, Inventory
from nightbench.guard.runtime import Runtime
from nightbench.history.access import complete_run
from nightbench.measure.plan import Plan, absolute_if_found, make_plan, requested_suites
from nightbench.measure.request import DEFAULT_ENV, Request, Stored
from nightbench.measure.source import commit_to_repeat, git
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import Checkout, EnvSpec, load_envspec, read_spec_file
from nightbench.specs.settings import Settings
from nightbench.workloads.base import Suite
from nightbench.workloads.suite import load_suite


class Workbench:
    def __init__(self, runtime: Runtime, head: Request | None = None) -> None:
        """All sides run the suites of the `head`, except those that repeat a stored run."""
        self._runtime, self._head = runtime, head
        self._roots: dict[str, Path] = {}

    def plan(self, request: Request) -> Plan:
        with chdir(self._start_of(request)):
            runtime = self._runtime
            if request.flags or request.cwd:
                runtime = dataclasses.replace(runtime, settings=request.settings(runtime))
            if request.repeats:
                request = dataclasses.replace(request, commit=commit_to_repeat(request.repeats.run, runtime))
            here, root = runtime.settings.root, self._root(request.commit, runtime)
            placed = dataclasses.replace(request, suites=self._suites(request, root, runtime))
            if request.repeats:
                placed = self._in_its_environment(placed, request.repeats)
            if root != here and not placed.python:
                placed = dataclasses.replace(placed, env=str(read_spec_file(placed.env or DEFAULT_ENV, here)[0]))
                _lend_spec_files(load_envspec(str(placed.env), here), here, root)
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
            self._roots[commit] = _project_at(commit, runtime)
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
            paths.append(str(suite.path if root == here else _lend_suite(suite, home, root)))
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


def _project_at(commit: str, runtime: Runtime) -> Path:
    """Returns the project's root there."""
    top, prefix = git(runtime, "rev-parse", "--show-toplevel"), git(runtime, "rev-parse", "--show-prefix")
    assert top is not None and prefix is not None
    with failing_as(EnvironmentFailure, f"check out {commit}"):
        folder = temporary_folder(runtime) / Path(top).name
        Repository(Checkout(repo=top, ref=commit), runtime).check_out(commit, folder)
    # The project's own remote names the repository in the run, and is where a submodule's relative URL starts.
    if origin := git(runtime, "config", "--get", "remote.origin.url"):
        git(runtime, "-C", str(folder), "remote", "set-url", "origin", without_url_credentials(origin))
    has_submodules = (folder / ".gitmodules").exists()
    if has_submodules and git(runtime, "-C", str(folder), "submodule", "update", "--init", "--recursive") is None:
        raise EnvironmentFailure(f"cannot fetch the submodules of {commit}")
    return folder / prefix


def _lend_suite(suite: Suite, source: Path, root: Path) -> Path:
    """Puts the suite of the project at `source` into the one at `root`, with those of its files that are missing."""
    if root == source or not suite.path.is_relative_to(source):
        return suite.path
    content = suite.file.model_dump()
    named = [content.get("entry", "").rpartition(":")[0], *content.get("run", []), *content["params"].values()]
    paths = [suite.path, *((suite.folder / word).resolve() for word in map(str, named) if 0 < len(word) < 200)]
    if suite.folder != source:
        paths += [path for path in suite.folder.rglob("*") if "__pycache__" not in path.parts]
    target = root / suite.path.relative_to(source)
    with failing_as(EnvironmentFailure, f"copy the suite {suite.name}"):
        files.remove(target)
        for path in paths:
            copy = root / os.path.relpath(path, source)
            if path.is_file() and path.is_relative_to(source) and not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
    return target


def _lend_spec_files(spec: EnvSpec, source: Path, root: Path) -> None:
    """A venv, a wheel or a site's own script is seldom committed. Both sides use the working tree's."""
    kind, name = spec.base
    paths = [archive for entry in spec.entries for archive in entry.archives]
    if spec.file.activate:
        paths.append(spec.activate_script(source))
    if kind in ("venv", "conda"):
        paths.append(source / name)
    with failing_as(EnvironmentFailure, f"link the files of {spec.name}"):
        for path in (path for path in paths if path.exists() and path.is_relative_to(source)):
            link = Path(os.path.normpath(root / path.relative_to(source)))
            if link.is_relative_to(root) and not os.path.lexists(link):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)


def on_own_code(environment: Environment, commit: str, root: Path, settings: Settings) -> Environment:
    """The environment, with PYTHONPATH moved to the commit's `root`. It must not import the working tree's code."""
    here = settings.root
    for name, source in environment.inventory.source_folders.items():
        folder = source.resolve()
        is_ours = name != "nightbench" and folder.is_relative_to(here)
        if is_ours and not folder.is_relative_to(settings.cache_dir.resolve()):
            raise BadInput(
                f"{name} is installed from the working tree ({folder}), so {commit[:12]} would not run its own code. "
                'Use --env, with install = ["."] in the spec'
            )
    interpreter = environment.interpreter
    if not (search_path := interpreter.all_variables().get("PYTHONPATH")):
        return environment
    entries = map(Path, search_path.split(os.pathsep))
    moved = (root / entry.relative_to(here) if entry.is_relative_to(here) else entry for entry in entries)
    variables = {"PYTHONPATH": os.pathsep.join(map(str, moved))}
    return dataclasses.replace(environment, interpreter=interpreter.with_variables(variables))
