"""The `matrix` and `merge` tasks."""

from pathlib import Path

from nightbench.ci import merge as merging
from nightbench.ci.cells import MOST_CELLS, list_cells, read_cells
from nightbench.cli.lifecycle import Call
from nightbench.errors import BadInput, RunFailure
from nightbench.steps.upload import history_destinations, upload_runs


def matrix(call: Call) -> None:
    console = call.runtime.console
    cells = list_cells(call.flags, call.runtime.settings)
    if len(cells) > MOST_CELLS:
        console.warn(f"the matrix has {len(cells)} cells, and GitHub Actions takes {MOST_CELLS}")
    rows = [[cell.name, cell.env, cell.suite, cell.machine, cell.shard] for cell in cells]
    console.table(["cell", "env", "suite", "machine", "shard"], rows)
    # On one line, as $GITHUB_OUTPUT wants it.
    console.document({"include": [cell.for_actions() for cell in cells]}, indent=None)


def merge(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    if not flags["path"]:
        raise BadInput("merge needs the folder that holds the cells' results: --path FOLDER")
    if flags["matrix"]:
        cells = read_cells(flags["matrix"])
    else:
        cells = (
            list_cells(flags, runtime.settings)
            if any(flags[key] for key in ("env", "suite", "machine", "shards"))
            else []
        )
    folders = [Path(name).expanduser() for name in flags["path"]]
    for folder in (folder for folder in folders if not folder.is_dir()):
        runtime.console.warn(f"there is no folder {folder}")
    destinations = history_destinations(runtime)
    found = merging.find_runs(folders, runtime)
    runs = list({run["id"]: run for run in found.values()}.values())
    if not runs and not cells:
        raise RunFailure(f"there are no runs in {', '.join(flags['path'])}")
    outcomes = [merging.outcome_of(c.name, list(filter(c.made, runs))) for c in cells or merging.cells_in(runs)]
    if call.only_plans:
        states = [f"{outcome.cell}: {outcome.status}" for outcome in outcomes]
        call.show_plan({f"copy to {runtime.settings.results}": list(map(str, found)), "cells": states})
        return
    copies = merging.copy_runs(found, runtime)
    merging.show_outcomes(outcomes, runtime)
    runtime.console.line(f"{len(runs)} runs are in {runtime.settings.results}")
    upload_runs(copies, destinations, runtime)
    merging.raise_for_cells(outcomes)
