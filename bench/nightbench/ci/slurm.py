"""Runs cells through submitit: as one job array on Slurm, or all at once on this machine.

submitit starts its children outside the guardian, so the journal holds the job array's name.
"""

import fnmatch
import importlib.util
import math
import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from nightbench.base import files, signals
from nightbench.base.errors import BadInput, EnvironmentFailure, RunFailure, failing_as, suggest
from nightbench.base.launch import module_command
from nightbench.base.masking import public_variables
from nightbench.ci.cells import Cell, CellOutcome, CellStatus, copy_runs, find_runs, outcome_of
from nightbench.guard.command import Command
from nightbench.guard.journal import RunCommand, run_command
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.model.conditions import Conditions
from nightbench.model.run import RunStatus
from nightbench.specs.documents import Model
from nightbench.specs.settings import Seconds

Commands = dict[str, list[str]]  # each cell's arguments to nightbench
_POLL_SECONDS = {"slurm": (1.0, 30.0), "local": (0.1, 1.0)}  # the first pause, and the longest
_SQUEUE_ATTEMPTS = 20
# Slurm's own default is one processor, on which a compile takes minutes and a GPU waits for its host.
_CPUS_PER_GPU, _GB_PER_GPU = 4, 16
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
# A variable wins over the script, and the array is found, indexed and ended by these.
_OURS_TO_SET = ("SBATCH_JOB_NAME", "SBATCH_ARRAY_INX", "SBATCH_SIGNAL")
_FILE, _FOLDER = "submission.json", ".submissions"
_FOR_BENCH = ("date", *Conditions.model_fields)
REMEMBERED = (*_FOR_BENCH, "executor", "gpus_per_cell", "time", "slurm")


class Resources(Model):
    """What each cell asks for. The fields are flags of `submit`."""

    model_config = ConfigDict(strict=False, extra="ignore")

    executor: Literal["slurm", "local"] = "slurm"
    gpus_per_cell: NonNegativeInt = 1
    time: Annotated[Seconds, Field(ge=120)] = 4 * 3600
    slurm: list[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*=[^\n]+$")]] = []

    @property
    def minutes(self) -> int:
        return math.ceil(self.time / 60)

    def sbatch_options(self) -> dict[str, str]:
        """sbatch refuses two ways of asking for the same thing, so the user's replaces ours."""
        given = {key.replace("-", "_"): value for key, _, value in (text.partition("=") for text in self.slurm)}
        ours = {"signal": "TERM@60"}  # submitit's own warning signal would kill the guardian. TERM gets the cleanup
        if self.gpus_per_cell and {"gres", "gpus"}.isdisjoint(given):
            ours["gpus_per_node"] = str(self.gpus_per_cell)
        if {"cpus_per_gpu", "exclusive"}.isdisjoint(given) and "SBATCH_CPUS_PER_GPU" not in os.environ:
            ours["cpus_per_task"] = str(_CPUS_PER_GPU * max(self.gpus_per_cell, 1))
        if {"mem_per_cpu", "mem_per_gpu"}.isdisjoint(given) and os.environ.keys().isdisjoint(_MEMORY_VARIABLES):
            ours["mem"] = f"{_GB_PER_GPU * max(self.gpus_per_cell, 1)}G"
        return ours | given

    def check_executor(self) -> None:
        if not importlib.util.find_spec("submitit"):
            raise EnvironmentFailure("submit needs submitit: `pip install submitit`, or nightbench's `slurm` extra")
        if self.executor == "slurm" and not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
            advice = "Run this on a login node, or use `--executor local`"
            raise EnvironmentFailure(f"Slurm's commands are not on the PATH. {advice}")


def run_locally(commands: Commands, folder: Path, resources: Resources, runtime: Runtime) -> dict[str, Path]:
    """Returns each cell's log, when all have ended."""
    import submitit

    executor, jobs = submitit.LocalExecutor(folder), {}
    executor.update_parameters(timeout_min=resources.minutes)
    try:
        with signals.deferred():
            jobs = _submit(executor, commands)
        _wait(jobs, lambda: {job.job_id: "running" for job in jobs.values() if not job.done()}, "local", runtime)
    finally:
        for job in (job for job in jobs.values() if not job.done()):
            os.kill(int(job.job_id), signal.SIGTERM)  # submitit's cancel() would end the cell with a kill
    return {cell: job.paths.stderr for cell, job in jobs.items()}


def run_on_slurm(commands: Commands, folder: Path, resources: Resources, runtime: Runtime) -> dict[str, Path]:
    """Returns each cell's log, when all have left the queue."""
    import submitit

    name, executor = f"nightbench-{uuid.uuid4().hex[:12]}", submitit.SlurmExecutor(folder)
    sbatch = resources.sbatch_options() | {"job_name": name}
    executor.update_parameters(time=resources.minutes, additional_parameters=sbatch, stderr_to_stdout=True)
    if cpus := sbatch.get("cpus_per_task"):
        executor.update_parameters(srun_args=[f"--cpus-per-task={cpus}"])  # srun 22.05 does not inherit it
    clusters = _clusters(sbatch)
    entry = runtime.guard.record("slurm", name=name, clusters=clusters)
    # submitit gives sbatch our own variables.
    hidden = {variable: os.environ.pop(variable) for variable in _OURS_TO_SET if variable in os.environ}
    try:
        with signals.deferred():
            jobs = _submit(executor, commands)
    except submitit.core.utils.FailedJobError as error:
        raise BadInput(f"Slurm refused the job array: {' '.join(str(error).split())}") from error
    finally:
        os.environ.update(hidden)
    _wait(jobs, lambda: _queue(name, clusters, runtime), "slurm", runtime)
    # A job that squeue does not show may still be there. If this fails, the cleanup tries again.
    runtime.guard.undo([entry])
    return {cell: job.paths.stdout for cell, job in jobs.items()}


def _clusters(sbatch: dict[str, str]) -> list[str]:
    """Those that sbatch may send the array to. An empty list stands for the local one."""
    named = (*map(os.environ.get, ("SBATCH_CLUSTERS", "SLURM_CLUSTERS")), *map(sbatch.get, ("clusters", "cluster")))
    clusters = sorted({name for names in named if names for name in names.split(",")})
    if "all" in clusters:
        advice = "Name the clusters, as in `--slurm clusters=a,b`"
        raise BadInput(f"clusters=all leaves no way to cancel the cells. {advice}")
    return clusters


def _submit(executor: Any, commands: Commands) -> dict[str, Any]:
    """The job becomes the task, so that Slurm's signals meet the task's own handlers."""
    argvs = [module_command(sys.executable, "nightbench.cli.program", *arguments) for arguments in commands.values()]
    return dict(zip(commands, executor.map_array(os.execv, [sys.executable] * len(argvs), argvs), strict=True))


def _queue(name: str, clusters: list[str], runtime: Runtime) -> dict[str, str]:
    """Each job's state. submitit would ask sacct, which a cluster without accounting cannot answer."""
    argv = ["squeue", "--all", "--noheader", "--array", f"--name={name}", "--format=%i %T"]
    if clusters:
        argv.append(f"--clusters={','.join(clusters)}")
    unfiltered = {key: text for key, text in public_variables().items() if not key.startswith("SQUEUE_")}
    for _ in range(_SQUEUE_ATTEMPTS):
        if (answer := runtime.guard.run(Command(argv, unfiltered), capture_stdout=True, timeout=120)).ok:
            return {words[0]: words[1] for words in map(str.split, answer.stdout.lower().splitlines()) if words[1:]}
        time.sleep(_POLL_SECONDS["slurm"][1])
    raise EnvironmentFailure(f"squeue keeps failing:\n{answer.last_lines(3)}")


def _wait(jobs: dict[str, Any], queue: Callable[[], dict[str, str]], executor: str, runtime: Runtime) -> None:
    pause, longest = _POLL_SECONDS[executor]
    states: dict[str, str | None] = {}
    for cell, job in jobs.items():
        runtime.console.say(f"{cell}: job {job.job_id}")
    while not states or any(states.values()):
        time.sleep(pause)
        pause, queued = min(pause * 1.2, longest), queue()
        for cell, job in jobs.items():
            if (state := queued.get(job.job_id)) != states.get(cell, ""):
                runtime.console.say(f"{cell}: {state or 'ended'}")
            states[cell] = state


def cancel_jobs(entry: dict[str, Any], run: RunCommand) -> None:
    """The undo of a job array."""
    filters = [word for name in os.environ if name.startswith("SCANCEL_") for word in ("-u", name)]
    scancel = [*(["env", *filters] if filters else []), "scancel", f"--name={entry['name']}"]
    for where in [[f"--clusters={cluster}"] for cluster in entry.get("clusters", [])] or [[]]:
        run_command({"argv": [*scancel, *where]}, run)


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
        return next((found for found in self.outcomes if found.cell == cell.name), outcome_of(cell.name, []))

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
            found = find_runs([self.folder / "cells" / cell.name], runtime)
            if any(run.status is RunStatus.RUNNING for run in found.values()):
                raise BadInput(f"the cell {cell.name} is still running. Wait for it, or cancel its job")
            if found or cell.name in logs:
                copy_runs(found, runtime)
                outcome = outcome_of(cell.name, list(found.values()))
                if outcome.status is not CellStatus.OK and cell.name in logs and logs[cell.name].exists():
                    runtime.console.line(f"The log of {cell.name} is {logs[cell.name]}")
                self.outcomes = [*(other for other in self.outcomes if other.cell != cell.name), outcome]
                self.save()
                for folder in found:
                    files.remove(folder)
