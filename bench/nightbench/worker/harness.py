"""What the jobs for pytest-benchmark and asv share. Given an `entry`, they run it. Without one, they list all."""

import os
import sys
from typing import Any


def enter(places: dict[str, Any], paths: list[str]) -> list[dict[str, Any]]:
    """Goes to the project, and makes its code importable. If a path is missing, returns the listing that says so."""
    wanted = [places["cwd"], *(os.path.join(places["cwd"], path.partition("::")[0]) for path in paths)]
    if missing := [path for path in wanted if not os.path.exists(path)]:
        return mistake(f"there is no {missing[0]}. `benchmarks` starts at `cwd`, by default the project's root")
    os.chdir(places["cwd"])
    sys.path[:0] = places["imports"]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*places["imports"], os.environ.get("PYTHONPATH")]))
    return []


def never_ran(kind: str, harness: str) -> str:
    return f"the benchmark gives a {kind}, which {harness} never runs. Time a plain function that runs it to its end"


def mistake(error: str) -> list[dict[str, Any]]:
    """A listing that says what is wrong with the suite's file."""
    return [{"name": "", "error": error, "is_mistake": True}]
