"""Finds the Python that a spec asks for, or one that its torch supports. uv fetches one that is missing."""

import dataclasses
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nightbench.base.errors import EnvironmentFailure
from nightbench.envs.family import torch_request
from nightbench.envs.installer import Installer, InstallerError, Uv, installer_for, uv_program
from nightbench.envs.interpreter import Interpreter
from nightbench.envs.recipe import Needs, Recipe, resolve_recipe
from nightbench.guard.command import Finished
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import OLDEST_PYTHON, EnvSpec

_FETCH_SECONDS = 300
_NEWER_PYTHONS_TRIED = 2


def satisfies(version: str, wanted: str | None) -> bool:
    return wanted is None or f"{version}.".startswith(f"{wanted.removesuffix('t')}.")


def find_python(wanted: str | None, base: Interpreter, runtime: Runtime, fetch: bool) -> tuple[str, str] | None:
    """Its path and full version. None if it is missing and may not be fetched."""
    if wanted is None or (satisfies(platform.python_version(), wanted) and not wanted.endswith("t")):
        return str(Path(sys.executable).resolve()), platform.python_version()
    ours = {"UV_PYTHON_INSTALL_DIR": str(runtime.settings.cache_dir / "pythons")}

    def uv_python(variables: dict[str, str], *arguments: str) -> Finished:
        argv = [uv_program(), "python", *arguments, wanted, "--no-cache", "--color", "never"]
        return base.run(
            runtime.guard, argv, variables, runtime.guard.scratch, capture_stdout=True, timeout=_FETCH_SECONDS
        )

    def find(variables: dict[str, str]) -> tuple[str, str] | None:
        if not (found := uv_python(variables, "find", "--no-project", "--system", "--resolve-links")).ok:
            return None
        version = uv_python(variables, "find", "--no-project", "--system", "--show-version").stdout.strip()
        return found.stdout.strip(), version + "t" * wanted.endswith("t")

    if (found := find({}) or find(ours)) or not fetch:
        return found
    runtime.console.say(f"Python {wanted} is not installed; fetching it with uv")
    fetched = uv_python(ours, "install", "--no-bin", *(["--offline"] if runtime.settings.offline else []))
    if found := find(ours):
        return found
    raise EnvironmentFailure(
        f"Python {wanted} is not installed, and uv could not fetch it. Install it, or change `python` in the "
        f"spec:\n{fetched.last_lines(4)}"
    )


def resolve_for_a_python(spec: EnvSpec, needs: Needs, python: str, installer: Installer) -> tuple[Recipe, Interpreter]:
    """A spec that names no Python gets the host's, unless its torch has no wheel for that."""
    base, runtime = installer.interpreter, installer.runtime
    try:
        return resolve_recipe(spec, needs, python, installer), base
    except InstallerError as error:
        may_choose = error.unsolvable and not spec.file.python
        if not (supported := list(_others_with_a_wheel(spec, python, installer)) if may_choose else []):
            raise
    installed = next((version for version in supported if find_python(version, base, runtime, fetch=False)), None)
    version = installed or supported[0]
    runtime.console.say(f"{spec.file.torch} has no wheel for Python {python}, so Python {version} is used")
    if not (found := find_python(version, base, runtime, fetch=installer.log is not None)):
        raise EnvironmentFailure(f"the plan needs Python {version}, which is not installed. A run would fetch it")
    base = dataclasses.replace(base, python=found[0])
    return resolve_recipe(spec, needs, found[1], installer_for(base, runtime, installer.log)), base


def _others_with_a_wheel(spec: EnvSpec, python: str, installer: Installer) -> Iterator[str]:
    """The nearest first. None at all if `python` has one, as the fault then lies elsewhere."""
    uv = Uv(installer.interpreter, installer.runtime, installer.log)

    def has_wheel(version: str) -> bool:
        if torch := spec.for_python(version).torch:
            request = torch_request(torch, []).without_dependencies()
            options = [*request.options, ("--python-version", version)]
            with suppress(InstallerError):
                return "torch" in uv.resolve(dataclasses.replace(request, options=options))
        return False

    ours = int(python.split(".")[1])
    if not has_wheel(f"3.{ours}"):
        minors = (*range(ours - 1, OLDEST_PYTHON - 1, -1), *range(ours + 1, ours + 1 + _NEWER_PYTHONS_TRIED))
        yield from filter(has_wheel, (f"3.{minor}" for minor in minors))
