"""The tasks that work on a matrix's cells: `matrix`, `merge` and `submit`."""

import shlex
from contextlib import chdir
from pathlib import Path

from nightbench.base.errors import RunFailure
from nightbench.ci import cells as ci
from nightbench.ci.slurm import REMEMBERED, Resources, Submission, run_locally, run_on_slurm
from nightbench.envs.nightlies import parse_day
from nightbench.measure.upload import checked_destinations, history_destinations
from nightbench.specs.documents import validate
from nightbench.specs.settings import Settings
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Machines, Matrix, Merge, Submit


def _chosen_cells(options: Machines, settings: Settings) -> list[ci.Cell]:
    machines = ci.chosen_machines(options.machine, settings)
    return ci.list_cells(options.env, options.suite, options.set, options.shards or 1, machines, settings.root)


def matrix(options: Matrix, call: Call) -> object:
    console, cells = call.runtime.console, _chosen_cells(options, call.runtime.settings)
    if len(cells) > ci.MOST_CELLS:
        console.warn(f"the matrix has {len(cells)} cells, and GitHub Actions takes {ci.MOST_CELLS}")
    rows = [[cell.name, cell.env, cell.suite, cell.machine, cell.shard] for cell in cells]
    console.table(["cell", "env", "suite", "machine", "shard"], rows)
    return {"include": [cell.model_dump(by_alias=True) for cell in cells]}


def merge(options: Merge, call: Call) -> object:
    runtime, cells = call.runtime, []
    if options.matrix:
        cells = ci.read_cells(options.matrix)
    elif options.env or options.suite or options.machine or options.shards:
        cells = _chosen_cells(options, runtime.settings)
    folders = [Path(name).expanduser() for name in options.path]
    for folder in (folder for folder in folders if not folder.is_dir()):
        runtime.console.warn(f"there is no folder {folder}")
    destinations = history_destinations(runtime)
    found = ci.find_runs(folders, runtime)
    runs = list({run.id: run for run in found.values()}.values())
    if not runs and not cells:
        raise RunFailure(f"there are no runs in {', '.join(options.path)}")
    outcomes = [ci.outcome_of(c.name, list(filter(c.made, runs))) for c in cells or ci.cells_in(runs)]
    if options.plan:
        states = [f"{outcome.cell}: {outcome.status}" for outcome in outcomes]
        return call.show_plan({f"copy to {runtime.settings.results}": list(map(str, found)), "cells": states})
    call.chain.made = ci.copy_runs(found, runtime)
    runtime.console.line(f"{len(runs)} runs are in {runtime.settings.results}")
    return ci.conclude(outcomes, call.chain.made, destinations, runtime)


def submit(options: Submit, call: Call) -> object:
    runtime, settings = call.runtime, call.runtime.settings
    if options.resume:
        submission = Submission.load(settings.results, options.resume)
    else:
        cells = ci.list_cells(options.env, options.suite, options.set, options.shards or 1, {"": None}, settings.root)
        submission = Submission.new(settings.results, cells)
        submission.cells = submission.cells_named(options.cell) or cells
    submission.flags |= {name: value for name, value in options.given().items() if name in REMEMBERED}
    if options.date:
        submission.flags["date"] = str(parse_day(options.date))  # a cell may start after midnight
    resources, named = validate(Resources, submission.flags, "submit"), submission.cells_named(options.cell)
    destinations = checked_destinations(settings.upload, {}, runtime) + history_destinations(runtime)
    if not options.plan:
        resources.check_executor()
        submission.collect({}, runtime)
    chosen = named or [cell for cell in submission.cells if submission.outcome(cell).status is not ci.CellStatus.OK]
    commands = {cell.name: submission.arguments_of(cell) for cell in chosen}
    if options.plan:
        asked = f"{resources.executor}, each for {resources.minutes} minutes with {resources.gpus_per_cell} GPUs"
        return call.show_plan({asked: [f"{name}: {shlex.join(words)}" for name, words in commands.items()]})
    if commands:
        submission.save()
        runtime.console.step(f"Submission {submission.folder.name}")
        run_cells = run_locally if resources.executor == "local" else run_on_slurm
        with chdir(str(submission.flags["cwd"])):
            logs = run_cells(commands, submission.folder / "logs", resources, runtime)
        submission.collect(logs, runtime)
    outcomes = list(map(submission.outcome, submission.cells))
    call.chain.made = made = [settings.results / run for outcome in outcomes for run in outcome.runs]
    again = shlex.join(["submit", "--resume", submission.folder.name, *settings.results_as_flag])
    return ci.conclude(outcomes, made, destinations, runtime, f". Submit them again with `{again}`")
