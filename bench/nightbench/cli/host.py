"""Finds a Python that has the host's dependencies, so that `pip install nox` is all the set-up.

This runs inside nox, before any of them is there, so it imports only what nox itself needs.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.base.launch import PACKAGE
from nightbench.base.masking import declare_secrets_in, mask, public_variables

_CHECKOUT = PACKAGE.parents[1]


def _install(folder: Path, requirements: list[str]) -> None:
    """uv takes a fifth of pip's time, and is given pip's configuration. pip has the last word where uv fails."""
    from nightbench.envs.pipconfig import PipConfig

    python, has_pip = str(folder / "bin/python"), bool(importlib.util.find_spec("pip"))
    _set_up([sys.executable, "-m", "venv", "--clear", *(["--without-pip"] if has_pip else []), str(folder)])
    config = PipConfig.read(os.environ)
    pip = [sys.executable, "-m", "pip", "--python", python] if has_pip else [python, "-m", "pip"]
    # Bytecode is written as modules are first used, unless the user has turned that off.
    pip += ["install", "--no-input", "--compile" if sys.dont_write_bytecode else "--no-compile"]
    uv = [python, "-m", "uv", "pip", "install", "--python", python, *config.uv_flags()]
    uv += ["--compile-bytecode"] if sys.dont_write_bytecode else []
    _set_up([*pip, *(line for line in requirements if re.match(r"uv\b", line))], config.for_pip())
    try:
        _set_up([*uv, *requirements], config.for_uv())
    except EnvironmentFailure:
        _set_up([*pip, *requirements], config.for_pip())


def python_with(group: str = "") -> str:
    """This Python if it has the dependencies, and those of a dependency `group`. Else that of a venv in .nox."""
    pyproject = _CHECKOUT / "pyproject.toml"
    is_checkout = PACKAGE.parent.name == "bench" and pyproject.is_file()
    declared = tomllib.loads(pyproject.read_text("utf-8")) if is_checkout else {}
    if declared.get("project", {}).get("name") != "nightbench":
        return sys.executable  # an installed package has its dependencies
    requirements = declared["project"]["dependencies"] + declared["dependency-groups"].get(group, [])
    if all(map(_is_installed, requirements)):
        return sys.executable
    folder = _CHECKOUT / ".nox" / f"host-{group}".rstrip("-")
    python, stamp = folder / "bin/python", folder / "stamp"
    wanted = files.short_digest([os.path.realpath(sys.executable), folder, requirements])
    with failing_as(EnvironmentFailure, "install nightbench's own dependencies"):
        folder.parent.mkdir(exist_ok=True)
        with files.locked(folder.with_suffix(".lock"), lambda: None):
            if not (python.exists() and stamp.is_file() and stamp.read_text() == wanted):
                print(f"==> Installing nightbench's own dependencies into {folder} (once)", file=sys.stderr, flush=True)
                _install(folder, requirements)
                # pip finds the mirror of the venv that nox is in through this file.
                if (pip_config := Path(sys.prefix, "pip.conf")).is_file():
                    shutil.copy(pip_config, folder)
                stamp.write_text(wanted)
    return str(python)


def _is_installed(line: str) -> bool:
    from packaging.requirements import Requirement  # nox depends on it

    requirement = Requirement(line)
    if requirement.marker and not requirement.marker.evaluate():
        return True
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def _set_up(argv: list[str], settings: Mapping[str, str] | None = None) -> None:
    variables = public_variables() | dict(settings or {})
    variables.pop("PYTHONPATH", None)
    finished = subprocess.run(argv, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if finished.returncode:
        declare_secrets_in(os.environ)
        said = "\n".join(finished.stdout.splitlines()[-15:])
        raise EnvironmentFailure(mask(f"cannot install nightbench's own dependencies:\n{said}"))
