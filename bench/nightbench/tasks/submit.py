"""The `submit` task."""

from __future__ import annotations

import shlex
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, carrying
from nightbench.tasks.options import Repeated, Value
from nightbench.tasks.shared import Cells, Clocks, Date, Device, Installer, Results, Uploads

if TYPE_CHECKING:
    from nightbench.ci.submission import Submission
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
        others = (name for name in ("env", "suite", "set", "shards") if name in self.given())
        if self.resume and (other := next(others, None)):
            raise BadInput(
                f"--resume takes its cells from the submission, so --{other} has no place. Choose with --cell"
            )


def _submission(options: Submit, settings: Settings) -> Submission:
    from nightbench.ci.submission import REMEMBERED, Submission
    from nightbench.envs.nightlies import parse_day

    given = {name: value for name, value in options.given().items() if name in REMEMBERED}
    if options.date:
        given["date"] = str(parse_day(options.date))  # a cell may start after midnight
    if not options.resume:
        cells = options.cells((), settings.model_copy(update={"machines": []}))
        return Submission.new(settings.results, cells, given | {"cwd": str(Path.cwd())})
    submission = Submission.load(settings.results, options.resume)
    submission.flags |= given
    return submission


def submit(options: Submit, call: Call) -> object:
    from nightbench.ci import merge
    from nightbench.ci import submission as submitting
    from nightbench.ci.slurm import check_executor, run_array
    from nightbench.measure.upload import checked_destinations, history_destinations, upload_runs

    runtime = call.runtime
    submission = _submission(options, runtime.settings)
    resources = submitting.resources_of(submission)
    named = submitting.cells_named(submission.cells, options.cell)
    if named and not options.resume:
        submission.cells = named
    destinations = checked_destinations(runtime.settings.upload, {}, runtime) + history_destinations(runtime)
    if not options.plan:
        check_executor(resources)
        submitting.collect(submission, {}, runtime)
    chosen = named or [cell for cell in submission.cells if submission.outcome(cell).status != "ok"]
    commands = {cell.name: submitting.arguments_of(cell, submission) for cell in chosen}
    if options.plan:
        asked = f"{resources.executor}, each for {resources.minutes} minutes with {resources.gpus} GPUs"
        return call.show_plan({asked: [f"{name}: {shlex.join(words)}" for name, words in commands.items()]})
    if commands:
        submission.save()
        runtime.console.step(f"Submission {submission.folder.name}")
        with chdir(submission.flags["cwd"]):
            logs = run_array(commands, submission.folder / "logs", resources, runtime)
        submitting.collect(submission, logs, runtime)
    outcomes = [submission.outcome(cell) for cell in submission.cells]
    call.chain.made = [runtime.settings.results / run for outcome in outcomes for run in outcome.runs]
    with carrying(merge.show_outcomes(outcomes, runtime)) as document:
        upload_runs(call.chain.made, destinations, runtime)
        again = shlex.join(["submit", "--resume", submission.folder.name, *runtime.settings.results_as_flag])
        merge.raise_for_cells(outcomes, f". Submit them again with `{again}`")
    return document
