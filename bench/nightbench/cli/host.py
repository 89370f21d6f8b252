"""Finds a Python that has the host's dependencies, so that `pip install nox` is all the set-up.

Standard library only: this runs inside nox, before any of them is there.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.base.launch import PACKAGE
from nightbench.base.masking import declare_secrets_in, mask, public_variables


def checkout_project() -> dict[str, list[str]] | None:
    """The dependencies and dependency groups, if the package runs from a checkout of its own repository."""
    pyproject = PACKAGE.parents[1] / "pyproject.toml"
    content = (
        tomllib.loads(pyproject.read_text("utf-8")) if PACKAGE.parent.name == "bench" and pyproject.is_file() else {}
    )
    if content.get("project", {}).get("name") != "nightbench":
        return None
    return {"host": content["project"]["dependencies"], **content["dependency-groups"]}


def _is_installed(line: str) -> bool:
    from packaging.requirements import Requirement  # nox depends on it

    requirement = Requirement(line)
    if requirement.marker and not requirement.marker.evaluate():
        return True
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def python_with(groups: Sequence[str] = ()) -> str:
    project = checkout_project()
    if project is None:
        return sys.executable  # an installed package has its dependencies
    requirements = sorted({line for group in ("host", *groups) for line in project[group]})
    if all(map(_is_installed, requirements)):
        return sys.executable
    with failing_as(EnvironmentFailure, "install nightbench's own dependencies"):
        return _stamped_venv(PACKAGE.parents[1] / ".nox" / "-".join(("host", *groups)), requirements)


def _stamped_venv(folder: Path, requirements: list[str]) -> str:
    python, stamp = folder / "bin" / "python", folder / "stamp"
    wanted = hashlib.sha256(repr((os.path.realpath(sys.executable), str(folder), requirements)).encode()).hexdigest()
    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (python.exists() and stamp.is_file() and stamp.read_text() == wanted):
            print(f"==> Installing nightbench's own dependencies into {folder} (once)", file=sys.stderr, flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            _set_up([sys.executable, "-m", "venv", str(folder)])
            # pip finds the mirror of the venv that nox is in through this file.
            if (pip_config := Path(sys.prefix, "pip.conf")).is_file():
                shutil.copy(pip_config, folder)
            # Bytecode is written as modules are first used, unless the user has turned that off.
            compiling = "--compile" if sys.dont_write_bytecode else "--no-compile"
            _set_up([str(python), "-m", "pip", "install", "--no-input", compiling, *requirements])
            stamp.write_text(wanted)
    return str(python)


def _set_up(argv: list[str]) -> None:
    variables = public_variables(allowed=[name for name in os.environ if name.startswith("PIP_")])
    variables.pop("PYTHONPATH", None)
    finished = subprocess.run(
        argv, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if finished.returncode:
        declare_secrets_in(os.environ)
        said = "\n".join(finished.stdout.splitlines()[-15:])
        raise EnvironmentFailure(mask(f"cannot install nightbench's own dependencies:\n{said}"))
