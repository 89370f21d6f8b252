"""A submission: the cells that `submit` runs, with its flags and their outcomes, kept so that it can be resumed."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from nightbench.base import files
from nightbench.base.errors import BadInput, RunFailure, failing_as, suggest
from nightbench.ci import merge
from nightbench.ci.cells import Cell
from nightbench.ci.merge import CellOutcome, CellStatus
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.model.conditions import Conditions
from nightbench.model.run import RunStatus

_FILE, _FOLDER = "submission.json", ".submissions"
_FOR_BENCH = ("date", *Conditions.model_fields)
REMEMBERED = (*_FOR_BENCH, "executor", "gpus_per_cell", "time", "slurm")


class Submission(BaseModel):
    folder: Path = Field(exclude=True)
    format: Literal[1]
    cells: list[Cell]
    flags: dict[str, object]
    outcomes: list[CellOutcome] = []

    @classmethod
    def new(cls, results: Path, cells: list[Cell]) -> Self:
        folder = results / _FOLDER / store.new_id("submission")
        return cls(folder=folder, format=1, cells=cells, flags={"cwd": str(Path.cwd())})

    @classmethod
    def load(cls, results: Path, name: str) -> Self:
        known = {path.parent.name: path for path in (results / _FOLDER).glob(f"*/{_FILE}")}
        if (path := known.get(max(known, default="") if name == "latest" else name)) is None:
            raise BadInput(f"there is no submission '{name}' in {results}. {suggest(name, known)}")
        try:
            return cls.model_validate((files.read_json_object(path) or {}) | {"folder": path.parent})
        except ValueError as error:
            raise BadInput(f"{path} is damaged, or from a newer nightbench") from error

    def save(self) -> None:
        with failing_as(RunFailure, f"write to {self.folder}"):
            store.make_results_folder(self.folder.parents[1])
            self.folder.mkdir(parents=True, exist_ok=True)
            files.write_json(self.folder / _FILE, self.model_dump(mode="json"))

    def outcome(self, cell: Cell) -> CellOutcome:
        return next((found for found in self.outcomes if found.cell == cell.name), merge.outcome_of(cell.name, []))

    def cells_named(self, patterns: Sequence[str]) -> list[Cell]:
        for pattern in patterns:
            if not fnmatch.filter(names := [cell.name for cell in self.cells], pattern):
                raise BadInput(f"--cell '{pattern}' matches no cell. {suggest(pattern, names)}")
        return [cell for cell in self.cells if any(fnmatch.fnmatch(cell.name, pattern) for pattern in patterns)]

    def arguments_of(self, cell: Cell) -> list[str]:
        """To nightbench, in the cell's job."""
        flags: list[tuple[str, object]] = [(name, getattr(cell, name)) for name in ("env", "suite", "machine", "shard")]
        flags += [("set", text) for text in cell.set]
        flags += [(name, self.flags.get(name)) for name in _FOR_BENCH]
        flags += [("results", self.folder / "cells" / cell.name)]
        return ["bench", *(f"--{name.replace('_', '-')}={value}" for name, value in flags if value)]

    def collect(self, logs: dict[str, Path], runtime: Runtime) -> None:
        """Moves what the cells have made into the store. `logs` are those of the cells that have just run."""
        for cell in self.cells:
            found = merge.find_runs([self.folder / "cells" / cell.name], runtime)
            if any(run.status is RunStatus.RUNNING for run in found.values()):
                raise BadInput(f"the cell {cell.name} is still running. Wait for it, or cancel its job")
            if found or cell.name in logs:
                merge.copy_runs(found, runtime)
                outcome = merge.outcome_of(cell.name, list(found.values()))
                if outcome.status is not CellStatus.OK and cell.name in logs and logs[cell.name].exists():
                    runtime.console.line(f"The log of {cell.name} is {logs[cell.name]}")
                self.outcomes = [*(other for other in self.outcomes if other.cell != cell.name), outcome]
                self.save()
                for folder in found:
                    files.remove(folder)
