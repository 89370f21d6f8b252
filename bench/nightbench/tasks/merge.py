"""The `merge` task."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, RunFailure
from nightbench.tasks.matrix import Machines, chosen_cells
from nightbench.tasks.options import Repeated, Value
from nightbench.tasks.shared import Results

if TYPE_CHECKING:
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Merge(Machines, Results):
    """Join the cells' results, and name any that is missing.

    Example: merge --path artifacts
    """

    makes_runs = True

    path: Repeated = Repeated("A folder with runs at any depth.")
    matrix: Value = Value("The cells to expect: the output of `matrix --json`, or its file. Or give matrix's flags.")

    def check(self, settings: Settings) -> None:
        if not self.path:
            raise BadInput("merge needs the folder that holds the cells' results: --path FOLDER")


def merge(options: Merge, call: Call) -> object:
    from nightbench.ci import merge as merging
    from nightbench.ci.cells import read_cells
    from nightbench.measure.upload import history_destinations

    runtime, cells = call.runtime, []
    if options.matrix:
        cells = read_cells(options.matrix)
    elif options.env or options.suite or options.machine or options.shards:
        cells = chosen_cells(options, runtime.settings)
    folders = [Path(name).expanduser() for name in options.path]
    for folder in (folder for folder in folders if not folder.is_dir()):
        runtime.console.warn(f"there is no folder {folder}")
    destinations = history_destinations(runtime)
    found = merging.find_runs(folders, runtime)
    runs = list({run.id: run for run in found.values()}.values())
    if not runs and not cells:
        raise RunFailure(f"there are no runs in {', '.join(options.path)}")
    outcomes = [merging.outcome_of(c.name, list(filter(c.made, runs))) for c in cells or merging.cells_in(runs)]
    if options.plan:
        states = [f"{outcome.cell}: {outcome.status}" for outcome in outcomes]
        return call.show_plan({f"copy to {runtime.settings.results}": list(map(str, found)), "cells": states})
    call.chain.made = merging.copy_runs(found, runtime)
    runtime.console.line(f"{len(runs)} runs are in {runtime.settings.results}")
    return merging.conclude(outcomes, call.chain.made, destinations, runtime)
