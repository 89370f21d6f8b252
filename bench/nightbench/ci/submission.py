"""What `submit` remembers, so that cells can be submitted again."""

import dataclasses
import fnmatch
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeInt

from nightbench.base import files
from nightbench.base.errors import BadInput, RunFailure, failing_as, suggest
from nightbench.ci import merge
from nightbench.ci.cells import Cell
from nightbench.ci.merge import Outcome
from nightbench.ci.slurm import Resources
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.model.run import RunStatus
from nightbench.specs.documents import Model, validate
from nightbench.specs.settings import Seconds

_FORMAT, _FILE, _FOLDER = 1, "submission.json", ".submissions"


@dataclass
class Submission:
    folder: Path
    cells: list[Cell]
    flags: dict[str, Any]
    outcomes: dict[str, Outcome] = dataclasses.field(default_factory=dict)

    @classmethod
    def new(cls, results: Path, cells: list[Cell], flags: dict[str, Any]) -> Self:
        return cls(results / _FOLDER / store.new_id("submission"), cells, flags)

    @classmethod
    def load(cls, results: Path, name: str) -> Self:
        known = {path.parent.name: path for path in sorted((results / _FOLDER).glob(f"*/{_FILE}"))}
        if (path := known.get(max(known, default="") if name == "latest" else name)) is None:
            raise BadInput(f"there is no submission '{name}' in {results}. {suggest(name, known)}")
        content = files.read_json_object(path) or {}
        if content.get("format") != _FORMAT:
            raise BadInput(f"{path} is damaged, or from a newer nightbench")
        outcomes = {outcome["cell"]: Outcome(**outcome) for outcome in content["outcomes"]}
        return cls(path.parent, [Cell(**cell) for cell in content["cells"]], content["flags"], outcomes)

    def results_of(self, cell: Cell) -> Path:
        return self.folder / "cells" / cell.name

    def outcome(self, cell: Cell) -> Outcome:
        return self.outcomes.get(cell.name, Outcome(cell.name, "missing", []))

    def save(self) -> None:
        content = {"format": _FORMAT, "cells": list(map(vars, self.cells)), "flags": self.flags}
        with failing_as(RunFailure, f"write to {self.folder}"):
            store.make_results_folder(self.folder.parents[1])
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_json(self.folder / _FILE, content | {"outcomes": list(map(vars, self.outcomes.values()))})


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
