"""The `submit` task."""

import dataclasses
import fnmatch
import math
import shlex
from contextlib import chdir
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt

from nightbench import files
from nightbench.ci import merge
from nightbench.ci.cells import Cell, list_cells
from nightbench.ci.slurm import Resources, check_executor, run_array
from nightbench.ci.submission import Submission
from nightbench.cli.lifecycle import Call
from nightbench.envs.nightlies import parse_day
from nightbench.errors import BadInput, suggest
from nightbench.runtime import Runtime
from nightbench.specs.documents import Model, validate
from nightbench.specs.settings import Seconds
from nightbench.steps.upload import checked_destinations, history_destinations, upload_runs

_FOR_BENCH = ("date", "device", "tune", "clock", "app_clocks", "power_limit", "installer")
_REMEMBERED = (*_FOR_BENCH, "executor", "gpus_per_cell", "time", "slurm")


class _Flags(Model):
    model_config = ConfigDict(strict=False, extra="ignore")

    executor: Literal["slurm", "local"] = "slurm"
    gpus_per_cell: NonNegativeInt = 1
    time: Annotated[Seconds, Field(ge=120)] = 4 * 3600
    slurm: list[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*=[^\n]+$")]] = []


def _resources(flags: dict[str, Any]) -> Resources:
    given = validate(_Flags, flags, "submit")
    sbatch = {key.replace("-", "_"): value for key, _, value in (text.partition("=") for text in given.slurm)}
    return Resources(given.executor, given.gpus_per_cell, math.ceil(given.time / 60), sbatch)


def _submission(call: Call) -> Submission:
    flags, settings = call.flags, call.runtime.settings
    given = {name: flags[name] for name in _REMEMBERED if flags[name]}
    if flags["date"]:
        given["date"] = str(parse_day(flags["date"]))  # a cell may start after midnight
    if not flags["resume"]:
        cells = list_cells(flags, dataclasses.replace(settings, machines=[]))
        return Submission.new(settings.results, cells, given | {"cwd": str(Path.cwd())})
    if other := next((name for name in ("env", "suite", "set", "shards") if flags[name]), None):
        raise BadInput(f"--resume takes its cells from the submission, so --{other} has no place. Choose with --cell")
    submission = Submission.load(settings.results, flags["resume"])
    submission.flags |= given
    return submission


def _named(cells: list[Cell], patterns: list[str]) -> list[Cell]:
    for pattern in patterns:
        if not fnmatch.filter(names := [cell.name for cell in cells], pattern):
            raise BadInput(f"--cell '{pattern}' matches no cell. {suggest(pattern, names)}")
    return [cell for cell in cells if any(fnmatch.fnmatch(cell.name, pattern) for pattern in patterns)]


def _arguments(cell: Cell, submission: Submission) -> list[str]:
    shared = [f"--{name.replace('_', '-')}={submission.flags[name]}" for name in _FOR_BENCH if name in submission.flags]
    return ["bench", *cell.bench_flags(), *shared, f"--results={submission.results_of(cell)}"]


def _collect(submission: Submission, logs: dict[str, Path], runtime: Runtime) -> None:
    """Moves what the cells have made into the store."""
    for cell in submission.cells:
        found = merge.find_runs([submission.results_of(cell)], runtime)
        if any(run["status"] == "running" for run in found.values()):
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


def submit(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    submission = _submission(call)
    resources = _resources(submission.flags)
    named = _named(submission.cells, flags["cell"])
    if named and not flags["resume"]:
        submission.cells = named
    destinations = checked_destinations(runtime.settings.upload, flags, runtime) + history_destinations(runtime)
    if not call.only_plans:
        check_executor(resources)
        _collect(submission, {}, runtime)
    chosen = named or [cell for cell in submission.cells if submission.outcome(cell).status != "ok"]
    commands = {cell.name: _arguments(cell, submission) for cell in chosen}
    if call.only_plans:
        asked = f"{resources.executor}, each for {resources.minutes} minutes with {resources.gpus} GPUs"
        call.show_plan({asked: [f"{name}: {shlex.join(words)}" for name, words in commands.items()]})
        return
    if commands:
        submission.save()
        runtime.console.step(f"Submission {submission.folder.name}")
        with chdir(submission.flags["cwd"]):
            logs = run_array(commands, submission.folder / "logs", resources, runtime)
        _collect(submission, logs, runtime)
    outcomes = [submission.outcome(cell) for cell in submission.cells]
    merge.show_outcomes(outcomes, runtime)
    upload_runs([runtime.settings.results / run for outcome in outcomes for run in outcome.runs], destinations, runtime)
    merge.raise_for_cells(outcomes, f". Submit them again with `submit --resume {submission.folder.name}`")
