"""Joins the runs of a matrix's cells in one store, and says how each cell ended."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from nightbench.base.errors import BadInput, RunFailure, carrying, failing_as
from nightbench.ci.cells import Cell
from nightbench.formats.destination import Destination
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.measure.upload import upload_runs
from nightbench.model.run import Run, RunStatus, Status
from nightbench.report import markdown
from nightbench.stores.folder import FolderStore


class CellStatus(StrEnum):
    OK = "ok"
    FAILED = "failed"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    MISSING = "missing"


@dataclass(frozen=True)
class CellOutcome:
    cell: str
    status: CellStatus
    runs: list[str]
    note: str = ""


def find_runs(folders: Iterable[Path], runtime: Runtime) -> dict[Path, Run]:
    """At any depth, since each artifact unpacks into a folder of its own. Oldest first."""
    runs = {}
    for parent, inner, names in (step for folder in folders for step in os.walk(folder)):
        if store.RECORD in names:
            inner.clear()
            try:
                runs[Path(parent).absolute()] = store.read_run(Path(parent))
            except BadInput as error:
                runtime.console.warn(str(error))
    return dict(sorted(runs.items(), key=lambda pair: pair[1].started))


def copy_runs(runs: dict[Path, Run], runtime: Runtime) -> list[Path]:
    results = runtime.settings.results
    with failing_as(RunFailure, f"store results in {results}"):
        store.make_results_folder(results)
    here = Destination(FolderStore(results.as_uri()))
    copies = []
    for folder, run in runs.items():
        items = here.items(folder)
        copies.append(copy := (results / items[-1].key).parent)
        # The stored copy may have been resumed since.
        if not (copy / store.RECORD).exists() or store.read_run(copy).status is RunStatus.INTERRUPTED:
            here.store.send(items, run.id, runtime.guard)
    return copies


def outcome_of(cell: str, runs: list[Run]) -> CellOutcome:
    """A cell that ran twice counts by its newer attempt."""
    newest = [run for run in runs if run.group == runs[-1].group]
    if not newest:
        return CellOutcome(cell, CellStatus.MISSING, [])
    cases = [case for run in newest for case in run.cases]
    status = CellStatus(next((run.status for run in newest if run.status is not RunStatus.OK), RunStatus.OK))
    if [run.variant for run in newest] == ["base"]:
        return CellOutcome(cell, CellStatus.FAILED, [newest[0].id], "the swapped variant did not run")
    good, failed = sum(case.status is Status.OK for case in cases), sum(case.status.has_failed for case in cases)
    return CellOutcome(cell, status, [run.id for run in newest], f"{good} of {len(cases)} cases ok, {failed} failed")


def cells_in(runs: list[Run]) -> list[Cell]:
    """Without the matrix, only a shard can be missed: its siblings say how many there are."""
    cells = []
    for run in (run for run in runs if not run.is_ingested):
        env, count = run.request.env or run.environment.name, int((run.request.shard or "/0").partition("/")[2])
        for case in run.cases[:1] if count else run.cases:
            for shard in [f"{index}/{count}" for index in range(1, count + 1)] or [""]:
                cells.append(Cell.of(env, case.suite, run.request.machine or "", shard))
    return list({cell.name: cell for cell in cells}.values())


def conclude(
    outcomes: list[CellOutcome], runs: list[Path], to: list[Destination], runtime: Runtime, advice: str = ""
) -> object:
    """Shows the outcomes, uploads the runs, and fails unless all cells are ok. Returns the document."""
    header = ["cell", "status", "", "runs"]
    rows = [[outcome.cell, outcome.status, outcome.note, " ".join(outcome.runs)] for outcome in outcomes]
    runtime.console.line()
    runtime.console.table(header, rows)
    runtime.console.summarise(f"### Cells\n\n{markdown.table(header, rows)}\n")
    missing = [outcome.cell for outcome in outcomes if outcome.status is CellStatus.MISSING]
    with carrying({"cells": list(map(vars, outcomes)), "missing": missing}) as document:
        upload_runs(runs, to, runtime)
        if bad := [f"{outcome.cell} ({outcome.status})" for outcome in outcomes if outcome.status is not CellStatus.OK]:
            raise RunFailure(f"{len(bad)} of {len(outcomes)} cells are not ok: {', '.join(bad)}{advice}")
    return document
