"""Puts a request's files in place, so that it can be planned: its commit, its suites and its lock.

A side may get a temporary copy of the project: at a commit, or as the working tree is. The working tree is only read.
"""

import os
import re
import shutil
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, EnvironmentFailure, failing_as
from nightbench.base.masking import without_url_credentials
from nightbench.envs.build import find_interpreter, temporary_folder
from nightbench.envs.checkouts import Repository
from nightbench.envs.environment import Inventory
from nightbench.envs.trees import Tree, is_compiled, is_part_of, is_program
from nightbench.guard.runtime import Runtime
from nightbench.history.access import complete_run
from nightbench.measure.plan import Plan, absolute_if_found, make_plan, requested_suites
from nightbench.measure.request import DEFAULT_ENV, Request, Stored
from nightbench.measure.source import commit_to_repeat, git, git_files, ignored_paths, untracked
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import Checkout, EnvSpec, load_envspec, read_spec_file
from nightbench.workloads.base import Suite
from nightbench.workloads.placeholders import build_commands
from nightbench.workloads.suite import load_suite

_BUILD_FOLDERS = {"build", "_build", "dist", "target"}
_LFS_POINTER = b"version https://git-lfs"


class Workbench:
    def __init__(self, runtime: Runtime, head: Request | None = None) -> None:
        """All sides run the suites of the `head`, except those that repeat a stored run."""
        self._runtime, self._head = runtime, head
        self._roots: dict[str, Path] = {}

    def plan(self, request: Request) -> Plan:
        with chdir(self._start_of(request)):
            runtime = self._runtime
            if request.flags or request.cwd:
                runtime = replace(runtime, settings=request.settings(runtime))
            if request.repeats:
                request = replace(request, commit=commit_to_repeat(request.repeats.run, runtime))
            here, suites = runtime.settings.root, self._suites(request, runtime)
            # Two sides never build in one folder, and neither does in the user's.
            builds = self._head and runtime.guard.journal and any(build_commands(suite) for suite, _ in suites)
            root = copy_of_project(request.commit, runtime) if builds else self._root(request.commit, runtime)
            paths = [suite.path if root == here else _lend_suite(suite, home, root, runtime) for suite, home in suites]
            placed = replace(request, suites=list(map(str, paths)))
            if request.repeats:
                placed = self._in_its_environment(placed, request.repeats)
            if root != here and not placed.python:
                placed = replace(placed, env=str(read_spec_file(placed.env or DEFAULT_ENV, here)[0]))
                _lend_spec_files(load_envspec(str(placed.env), here), here, root)
            plan = make_plan(placed, tree_at(root, runtime), runtime.with_settings(root=root))
            # The run stores what was asked for, not the temporary places.
            names = request.suites or (requested_suites(self._head, here) if self._head else ())
            return replace(plan, request=replace(request, suites=names, cwd=Path.cwd()))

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
            self._roots[commit] = copy_of_project(commit, runtime)
        return self._roots[commit]

    def _suites(self, request: Request, runtime: Runtime) -> list[tuple[Suite, Path]]:
        """Each with the root of the project that it is from."""
        owner = request if request.repeats or not self._head else self._head
        here, source = runtime.settings.root, self._root(owner.commit, runtime)
        suites = []
        for name in requested_suites(owner, here):
            own = Path(absolute_if_found(name))
            there = str(source / own.relative_to(here)) if is_path(name) and own.is_relative_to(here) else name
            try:
                suites.append((load_suite(there, source), source))
            except BadInput:
                suites.append((load_suite(name, here), here))  # not committed yet
        return suites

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
        return with_lock_of(stored.folder, request, self._runtime)


def with_lock_of(run: Path, request: Request, runtime: Runtime) -> Request:
    complete_run(run, runtime, ["lock"])
    return replace(request, env=str(run / "lock"), python=None, date=None)


def _lend_suite(suite: Suite, source: Path, root: Path, runtime: Runtime) -> Path:
    """Puts the suite of the project at `source` into the one at `root`, with those of its files that are missing.

    What a build has made is never lent: it is the code under test.
    """
    if root == source or not suite.path.is_relative_to(source):
        return suite.path
    content = suite.file.model_dump()
    words = [content.get("entry", "").rpartition(":")[0], *content.get("run", []), *content["params"].values()]
    named = [(suite.folder / word).resolve() for word in map(str, words) if 0 < len(word) < 200]
    beside = [] if suite.folder == source else [p for p in suite.folder.rglob("*") if "__pycache__" not in p.parts]
    ignored = [path for path in ignored_paths(source, runtime) if not suite.path.is_relative_to(path)]

    def is_product(path: Path) -> bool:
        is_in_build = not _BUILD_FOLDERS.isdisjoint(path.relative_to(source).parts)
        return is_compiled(path) or ((is_program(path) or is_in_build) and any(map(path.is_relative_to, ignored)))

    target = root / suite.path.relative_to(source)
    with failing_as(EnvironmentFailure, f"copy the suite {suite.name}"):
        files.remove(target)
        for path in (suite.path, *named, *beside):
            copy = root / os.path.relpath(path, source)
            if path.is_file() and is_part_of(path, source) and not copy.exists() and not is_product(path):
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


def tree_at(root: Path, runtime: Runtime) -> Tree:
    """`root` is the project's, in the working tree or in a copy."""
    here = runtime.settings.root
    working = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    return Tree(root, (root, *root.parents)[len(here.relative_to(working).parts)], working)


def copy_of_project(commit: str | None, runtime: Runtime) -> Path:
    """Returns the project's root there. Without a commit it has the working tree's files, except the ignored ones."""
    here = runtime.settings.root
    top = tree_at(here, runtime).working
    with failing_as(EnvironmentFailure, f"check out {commit or 'the working tree'}"):
        folder = temporary_folder(runtime) / top.name
        if start := commit or git(runtime, "rev-parse", "--verify", "--quiet", "HEAD"):
            _check_out(start, top, folder, runtime)
        if not commit:
            tracked = git_files(runtime, top, "ls-files", "--recurse-submodules")
            deleted = git_files(runtime, top, "diff", "--name-only", "--no-renames", "--diff-filter=D", "HEAD")
            paths = [top / name for name in (*tracked, *deleted)]
            loose = untracked(runtime, with_ignored=False, with_hidden=True)
            for path in (*paths, *(path for path in loose if not is_compiled(path))):
                _mirror(path, folder / path.relative_to(top))
    return folder / here.relative_to(top)


def _mirror(path: Path, copy: Path) -> None:
    if path.is_file() or path.is_symlink():
        files.remove(copy)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy, follow_symlinks=False)
    elif not path.exists():
        files.remove(copy)


def _check_out(commit: str, top: Path, folder: Path, runtime: Runtime) -> None:
    Repository(Checkout(repo=str(top), ref=commit), runtime, with_lfs=False).check_out(commit, folder)
    # The project's own remote names the repository in the run, and is where a submodule's relative URL starts.
    if origin := git(runtime, "config", "--get", "remote.origin.url"):
        git(runtime, "-C", str(folder), "remote", "set-url", "origin", without_url_credentials(origin))
    has_submodules = (folder / ".gitmodules").exists()
    if has_submodules and git(runtime, "-C", str(folder), "submodule", "update", "--init", "--recursive") is None:
        raise EnvironmentFailure(f"cannot fetch the submodules of {commit}")
    _fill_in_lfs_files(commit, top, folder, runtime)


def _fill_in_lfs_files(commit: str, top: Path, folder: Path, runtime: Runtime) -> None:
    """From the user's own store of them. Those that it lacks are fetched into it, with the clone's credentials."""
    there = ["-C", str(folder)]
    in_lfs = git_files(runtime, folder, "ls-files", ":(attr:filter=lfs)")
    wanted = [name for name in in_lfs if not _is_pointer(top / name)]
    if not wanted:
        return
    about = git(runtime, "lfs", "env") or ""
    if objects := re.search(r"(?m)^LocalMediaDir=(.+)", about):
        git(runtime, *there, "config", "lfs.storage", str(Path(objects[1]).parent))
        git(runtime, *there, "lfs", "install", "--local", "--skip-repo")
        git(runtime, *there, "lfs", "checkout")
        if lacking := [name for name in wanted if _is_pointer(folder / name)]:
            remote = min((git(runtime, "remote") or "origin").split(), key=lambda name: name != "origin")
            git(runtime, "-C", str(top), "lfs", "fetch", f"--include={','.join(lacking)}", remote, commit)
            git(runtime, *there, "lfs", "checkout")
    if lacking := [name for name in wanted if _is_pointer(folder / name) and (top / name).exists()]:
        way_out = f"Run `git lfs fetch origin {commit[:12]}`" if objects else "Install git-lfs"
        raise EnvironmentFailure(f"Git LFS cannot give {lacking[0]} as it was at {commit[:12]}. {way_out}")


def _is_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER)
