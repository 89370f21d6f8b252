"""What the jobs that run another harness's benchmarks have in common."""

from __future__ import annotations

import os
import sys
from typing import Any


def enter(places: dict[str, Any], paths: list[str]) -> list[dict[str, Any]]:
    """Goes to the project, and makes its code importable. Returns an entry that says what is not there."""
    wanted = [places["cwd"], *(os.path.join(places["cwd"], path.partition("::")[0]) for path in paths)]
    for path in wanted:
        if not os.path.exists(path):
            return mistake(f"there is no {path}. `benchmarks` starts at `cwd`, by default the project's root")
    os.chdir(places["cwd"])
    sys.path[:0] = places["imports"]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*places["imports"], os.environ.get("PYTHONPATH")]))
    return []


def mistake(error: str) -> list[dict[str, Any]]:
    """A listing that says what is wrong with the suite's file."""
    return [{"name": "", "error": error, "is_mistake": True}]
