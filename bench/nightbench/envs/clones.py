"""Copies of a venv or a conda environment. The original is only read."""

import json
import os
import shutil
from pathlib import Path

from nightbench.base.errors import EnvironmentFailure, suggest
from nightbench.envs import activate
from nightbench.envs.interpreter import Interpreter
from nightbench.guard.runtime import Runtime

_LARGEST_SCRIPT = 1 << 20


def find_venv(name: str, root: Path) -> Path:
    folder = (root / Path(name).expanduser()).resolve()
    if not ((folder / "pyvenv.cfg").is_file() and (folder / "bin" / "python").exists()):
        raise EnvironmentFailure(f"{folder} is not a working venv: it needs a pyvenv.cfg and a bin/python")
    return folder


def copy_prefix(source: Path, target: Path, link: bool) -> None:
    """`link` shares the files, for a copy that only an installer will change: it never edits in place."""

    def link_or_copy(file: str, copy: str) -> None:
        try:
            os.link(file, copy)
        except OSError:
            shutil.copy2(file, copy)

    try:
        shutil.copytree(source, target, symlinks=True, copy_function=link_or_copy if link else shutil.copy2)
    except shutil.Error as error:
        raise EnvironmentFailure(f"cannot copy {source}: {error.args[0][0][2]}") from error
    _point_at_copy(source, target)


def _point_at_copy(source: Path, target: Path) -> None:
    """Left alone, the copy's `pip` would install into the original."""
    for path in (*target.iterdir(), *(target / "bin").iterdir()):
        if path.is_symlink():
            if (pointed_at := path.readlink()).is_relative_to(source):
                path.unlink()
                path.symlink_to(target / pointed_at.relative_to(source))
        elif path.parent != target and path.is_file() and path.stat().st_size < _LARGEST_SCRIPT:
            _rewrite_script(path, source, target)


def _rewrite_script(path: Path, source: Path, target: Path) -> None:
    content, mode = path.read_bytes(), path.stat().st_mode
    if b"\0" in content:
        return
    first, _, rest = content.partition(b"\n")
    if first.startswith(b"#!/") and b"/bin/python" in first:
        # By way of sh, as a shebang line can hold neither spaces nor a long path.
        changed = b"#!/bin/sh\n'''exec' \"%s\" \"$0\" \"$@\"\n' '''\n%s" % (os.fsencode(target / "bin/python"), rest)
    else:
        changed = content.replace(os.fsencode(source), os.fsencode(target))
    if changed != content:
        path.unlink()
        path.write_bytes(changed)
        path.chmod(mode)


class Conda:
    def __init__(self, base: Interpreter, runtime: Runtime) -> None:
        self._base, self._runtime = base, runtime
        variables = base.all_variables()
        candidates = (variables.get("CONDA_EXE"), variables.get("MAMBA_EXE"), "conda", "mamba", "micromamba")
        found = (shutil.which(name, path=variables.get("PATH")) for name in candidates if name)
        if not (program := next(filter(None, found), None)):
            raise EnvironmentFailure(
                "the spec starts from a conda environment: put conda, mamba or micromamba on the PATH"
            )
        self._program = program

    def _run(self, doing: str, *arguments: str, log: Path | None = None) -> str:
        # An unregistered copy leaves no line in ~/.conda/environments.txt.
        variables = {"CONDA_REGISTER_ENVS": "false", "MAMBA_REGISTER_ENVS": "false"}
        guard = self._runtime.guard
        finished = self._base.run(
            guard, [self._program, *arguments], variables, guard.scratch, capture_stdout=not log, log=log
        )
        if not finished.ok:
            raise EnvironmentFailure(f"cannot {doing}: {self._program} {finished.ending}\n{finished.last_lines()}")
        return finished.stdout

    def find(self, name: str) -> Path:
        if "/" in name:
            folder = (self._runtime.settings.root / Path(name).expanduser()).resolve()
            if not (folder / "conda-meta").is_dir():
                raise EnvironmentFailure(f"{folder} is not a conda environment")
            return folder
        prefixes = [Path(path) for path in json.loads(self._run("list environments", "env", "list", "--json"))["envs"]]
        by_name = {prefix.name: prefix for prefix in reversed(prefixes)}
        if roots := [prefix for prefix in prefixes if (prefix / "condabin").is_dir()]:
            by_name["base"] = roots[0]
        if name not in by_name:
            raise EnvironmentFailure(f"there is no conda environment '{name}'. {suggest(name, by_name)}")
        return by_name[name]

    def clone(self, source: Path, target: Path, log: Path) -> Interpreter:
        self._run(
            f"clone {source}", "create", "--yes", "--quiet", "--prefix", str(target), "--clone", str(source), log=log
        )
        _copy_pip_packages(source, target)
        launcher = [self._program, "run", "--prefix", str(target)]
        return activate.activated(self._base, activate.inside(launcher), str(target), self._runtime).in_prefix(target)


def _copy_pip_packages(source: Path, target: Path) -> None:
    """micromamba clones only what it installed itself, and a nightly torch usually came from pip."""
    for packages in {path.resolve() for path in source.glob("lib/python*/site-packages")}:
        copy = target / packages.relative_to(source.resolve())
        if set(os.listdir(packages)) - {"__pycache__"} != set(os.listdir(copy)) - {"__pycache__"}:
            shutil.rmtree(copy)
            shutil.copytree(packages, copy, symlinks=True)
    for script in (source / "bin").iterdir():
        if not os.path.lexists(copy := target / "bin" / script.name) and script.is_file():
            shutil.copy2(script, copy)
            _rewrite_script(copy, source, target)
