"""The `submit` task."""

from __future__ import annotations

import shlex
from contextlib import chdir
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput
from nightbench.tasks.options import Repeated, Value
from nightbench.tasks.shared import Cells, Clocks, Date, Device, Installer, Results, Uploads

if TYPE_CHECKING:
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Submit(Date, Cells, Device, Installer, Clocks, Uploads, Results):
    """Run the cells on Slurm, wait, and merge.

    Example: submit --env nightly --slurm partition=gpu
    """

    makes_runs = True

    cell: Repeated = Repeated("Submit only the cells that match this glob.")
    resume: Value = Value("Submit again the cells of this submission (or `latest`) that are not ok.")
    gpus_per_cell: Value = Value("GPUs for each cell (default: 1).")
    time: Value = Value("The time limit of each cell (default: 4h).")
    slurm: Repeated = Repeated("KEY=VALUE for sbatch, such as partition=gpu, cpus-per-task=8 or mem=64G.")
    executor: Value = Value("slurm (the default), or local to run all cells here at once.")

    def check(self, settings: Settings) -> None:
        if self.resume and (others := [name for name in ("env", "suite", "set", "shards") if name in self.given()]):
            advice = f"so --{others[0]} has no place. Choose with --cell"
            raise BadInput(f"--resume takes its cells from the submission, {advice}")


def submit(options: Submit, call: Call) -> object:
    from nightbench.ci.cells import list_cells
    from nightbench.ci.merge import CellStatus, conclude
    from nightbench.ci.slurm import Resources, run_locally, run_on_slurm
    from nightbench.ci.submission import REMEMBERED, Submission
    from nightbench.envs.nightlies import parse_day
    from nightbench.measure.upload import checked_destinations, history_destinations
    from nightbench.specs.documents import validate

    runtime, settings = call.runtime, call.runtime.settings
    if options.resume:
        submission = Submission.load(settings.results, options.resume)
    else:
        cells = list_cells(options.env, options.suite, options.set, options.shards or 1, {"": None}, settings.root)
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
    chosen = named or [cell for cell in submission.cells if submission.outcome(cell).status is not CellStatus.OK]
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
    return conclude(outcomes, made, destinations, runtime, f". Submit them again with `{again}`")
