"""What `submit` remembers, so that cells can be submitted again."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nightbench.base import files
from nightbench.base.errors import BadInput, RunFailure, failing_as, suggest
from nightbench.ci.cells import Cell
from nightbench.ci.merge import Outcome
from nightbench.history import store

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
