"""Finds the Python that a spec asks for. uv fetches one that is missing."""

import platform
import sys
from pathlib import Path

from nightbench.envs.installer import uv_program
from nightbench.envs.interpreter import Interpreter
from nightbench.errors import EnvironmentFailure
from nightbench.guard.command import Finished
from nightbench.runtime import Runtime

_FETCH_SECONDS = 300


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
