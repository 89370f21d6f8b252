"""Copies of a venv or a conda environment. The original is only read."""

import json
import os
import shutil
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, suggest
from nightbench.envs.environment import Interpreter, setup_log
from nightbench.guard.runtime import Runtime

_LARGEST_SCRIPT = 1 << 20


def clone_venv(name: str, base: Interpreter, target: Path, runtime: Runtime) -> Interpreter:
    copy_prefix(find_venv(name, runtime.settings.root), target, link=False)
    return base.in_prefix(target)


def find_venv(name: str, root: Path) -> Path:
    folder = (root / Path(name).expanduser()).resolve()
    if not ((folder / "pyvenv.cfg").is_file() and (folder / "bin" / "python").exists()):
        raise EnvironmentFailure(f"{folder} is not a working venv: it needs a pyvenv.cfg and a bin/python")
    return folder


def copy_prefix(source: Path, target: Path, link: bool) -> None:
    """Copy an environment. `link` shares the files, which is safe with installers: they never edit in place."""
    try:
        shutil.copytree(source, target, symlinks=True, copy_function=files.link_or_copy if link else shutil.copy2)
    except shutil.Error as error:
        raise EnvironmentFailure(f"cannot copy {source}: {error.args[0][0][2]}") from error
    # Left alone, the copy's `pip` would install into the original.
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


def clone_conda(name: str, base: Interpreter, target: Path, runtime: Runtime) -> Interpreter:
    variables = base.all_variables()
    candidates = filter(None, (variables.get("CONDA_EXE"), variables.get("MAMBA_EXE"), "conda", "mamba", "micromamba"))
    if not (program := next(filter(None, (shutil.which(c, path=variables.get("PATH")) for c in candidates)), "")):
        raise EnvironmentFailure("the spec starts from a conda environment: put conda, mamba or micromamba on the PATH")

    def conda(*words: str) -> str:
        # An unregistered copy leaves no line in ~/.conda/environments.txt.
        quiet, log = {"CONDA_REGISTER_ENVS": "false", "MAMBA_REGISTER_ENVS": "false"}, setup_log(target.parent)
        finished = base.run(runtime.guard, [program, *words], quiet, capture_stdout=True, log_captured=True, log=log)
        if not finished.ok:
            raise EnvironmentFailure(f"cannot clone {name}: {program} {finished.ending}\n{finished.last_lines()}")
        return finished.stdout

    if "/" in name:
        if not ((source := (runtime.settings.root / Path(name).expanduser()).resolve()) / "conda-meta").is_dir():
            raise EnvironmentFailure(f"{source} is not a conda environment")
    else:
        prefixes = [Path(path) for path in reversed(json.loads(conda("env", "list", "--json"))["envs"])]
        by_name = {prefix.name: prefix for prefix in prefixes}
        by_name.update(("base", prefix) for prefix in prefixes if (prefix / "condabin").is_dir())
        if name not in by_name:
            raise EnvironmentFailure(f"there is no conda environment '{name}'. {suggest(name, by_name)}")
        source = by_name[name]
    conda("create", "--yes", "--quiet", "--prefix", str(target), "--clone", str(source))
    _copy_pip_packages(source, target)
    return base.activated(runtime, str(target), launcher=[program, "run", "--prefix", str(target)]).in_prefix(target)


def _copy_pip_packages(source: Path, target: Path) -> None:
    """Complete a clone: micromamba copies only what it installed itself, and a nightly torch usually came from pip."""
    for packages in {path.resolve() for path in source.glob("lib/python*/site-packages")}:
        copy = target / packages.relative_to(source.resolve())
        if set(os.listdir(packages)) - {"__pycache__"} != set(os.listdir(copy)) - {"__pycache__"}:
            shutil.rmtree(copy)
            shutil.copytree(packages, copy, symlinks=True)
    for script in (source / "bin").iterdir():
        if not os.path.lexists(copy := target / "bin" / script.name) and script.is_file():
            shutil.copy2(script, copy)
            _rewrite_script(copy, source, target)
