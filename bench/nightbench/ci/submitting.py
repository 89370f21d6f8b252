"""The steps of `submit`: what each cell asks for and runs, and what it has made."""

import fnmatch
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, NonNegativeInt

from nightbench.base import files
from nightbench.base.errors import BadInput, suggest
from nightbench.ci import merge
from nightbench.ci.cells import Cell
from nightbench.ci.slurm import Resources
from nightbench.ci.submission import Submission
from nightbench.guard.runtime import Runtime
from nightbench.model.run import RunStatus
from nightbench.specs.documents import Model, validate
from nightbench.specs.settings import Seconds

_FOR_BENCH = ("date", "device", "tune", "clock", "app_clocks", "power_limit", "installer")
REMEMBERED = (*_FOR_BENCH, "executor", "gpus_per_cell", "time", "slurm")


class _Flags(Model):
    model_config = ConfigDict(strict=False, extra="ignore")

    executor: Literal["slurm", "local"] = "slurm"
    gpus_per_cell: NonNegativeInt = 1
    time: Annotated[Seconds, Field(ge=120)] = 4 * 3600
    slurm: list[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*=[^\n]+$")]] = []


def resources_of(submission: Submission) -> Resources:
    given = validate(_Flags, submission.flags, "submit")
    sbatch = {key.replace("-", "_"): value for key, _, value in (text.partition("=") for text in given.slurm)}
    return Resources(given.executor, given.gpus_per_cell, math.ceil(given.time / 60), sbatch)


def cells_named(cells: list[Cell], patterns: Sequence[str]) -> list[Cell]:
    for pattern in patterns:
        if not fnmatch.filter(names := [cell.name for cell in cells], pattern):
            raise BadInput(f"--cell '{pattern}' matches no cell. {suggest(pattern, names)}")
    return [cell for cell in cells if any(fnmatch.fnmatch(cell.name, pattern) for pattern in patterns)]


def arguments_of(cell: Cell, submission: Submission) -> list[str]:
    shared = [f"--{name.replace('_', '-')}={submission.flags[name]}" for name in _FOR_BENCH if name in submission.flags]
    return ["bench", *cell.bench_flags(), *shared, f"--results={submission.results_of(cell)}"]


def collect(submission: Submission, logs: dict[str, Path], runtime: Runtime) -> None:
    """Moves what the cells have made into the store."""
    for cell in submission.cells:
        found = merge.find_runs([submission.results_of(cell)], runtime)
        if any(run.status is RunStatus.RUNNING for run in found.values()):
            raise BadInput(f"the cell {cell.name} is still running. Wait for it, or cancel its job")
        if found or cell.name in logs:
            merge.copy_runs(found, runtime)
            outcome = merge.outcome_of(cell.name, list(found.values()))
            if outcome.status != "ok" and cell.name in logs and logs[cell.name].exists():
                runtime.console.line(f"The log of {cell.name} is {logs[cell.name]}")
            submission.outcomes[cell.name] = outcome
            submission.save()
            for folder in found:
                files.remove(folder)
