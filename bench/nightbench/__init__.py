"""Nightly PyTorch benchmarks. The names in `__all__` are the whole Python API; all else is internal.

Importing this package loads only the standard library, so that `nox -l` needs only nox and stays quick.
"""

import os
from typing import TYPE_CHECKING, Any

from nightbench.base.errors import Failure

if TYPE_CHECKING:
    from invoke.collection import Collection

    from nightbench.cli.api import Chain

__all__ = ["Failure", "chain", "load_runs", "register_sessions", "task_namespace"]


def register_sessions(root: str | os.PathLike[str] = ".") -> None:
    """Add one nox session for each file in `root`/envspecs. Call it in noxfile.py."""
    from nightbench.cli import sessions

    sessions.register(root)


def task_namespace() -> "Collection":
    """The invoke tasks. In tasks.py: `namespace = task_namespace()`."""
    from nightbench.cli import program

    return program.namespace()


def chain() -> "Chain":
    """Tasks and steps of your own under one cleanup: `with nightbench.chain() as night: night.bench(...)`."""
    from nightbench.cli.api import Chain

    return Chain()


def load_runs(results: str | os.PathLike[str] = "benchmark-results") -> list[dict[str, Any]]:
    """The run records in a results folder, oldest first. A damaged one is passed over with a warning."""
    from pathlib import Path

    from nightbench.history.store import readable_runs

    return [run.as_json() for run in readable_runs(Path(results))]
