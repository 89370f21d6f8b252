"""Runs cells as one job array, through submitit."""

import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.base import signals
from nightbench.base.errors import BadInput, CleanupIncomplete, EnvironmentFailure
from nightbench.base.launch import module_command
from nightbench.base.masking import public_variables
from nightbench.guard.command import Command
from nightbench.guard.runtime import Runtime
from nightbench.guard.undo import RunCommand, run_command

_POLL_SECONDS = {"slurm": (1.0, 30.0), "local": (0.1, 1.0)}
_SQUEUE_ERRORS_BORNE = 20
# Slurm's own default is one processor, on which a compile takes minutes and a GPU waits for its host.
_CPUS_PER_GPU, _GB_PER_GPU = 4, 16
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
# A variable wins over the script, and the array is found, indexed and ended by these.
_OURS_TO_SET = ("SBATCH_JOB_NAME", "SBATCH_ARRAY_INX", "SBATCH_SIGNAL")


@dataclass(frozen=True)
class Resources:
    executor: str = "slurm"
    gpus: int = 1
    minutes: int = 240
    sbatch: Mapping[str, str] | None = None


def check_executor(resources: Resources) -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise EnvironmentFailure(
            "submit needs submitit: `pip install submitit`, or nightbench's `slurm` extra"
        ) from None
    if resources.executor == "slurm" and not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
        raise EnvironmentFailure(
            "Slurm's commands are not on the PATH. Run this on a login node, or use `--executor local`"
        )


def _executor(folder: Path, name: str, resources: Resources) -> Any:
    import submitit

    if resources.executor == "local":
        local = submitit.LocalExecutor(folder)
        local.update_parameters(timeout_min=resources.minutes)
        return local
    executor = submitit.SlurmExecutor(folder)
    # submitit's own warning signal would kill the guardian. TERM gets the cleanup.
    sbatch = {"signal": "TERM@60", **_default_size(resources), **(resources.sbatch or {}), "job_name": name}
    gpus = resources.gpus if {"gres", "gpus"}.isdisjoint(sbatch) else 0
    executor.update_parameters(
        time=resources.minutes, gpus_per_node=gpus or None, additional_parameters=sbatch, stderr_to_stdout=True
    )
    if cpus := sbatch.get("cpus_per_task"):
        executor.update_parameters(srun_args=[f"--cpus-per-task={cpus}"])  # srun 22.05 does not inherit it
    return executor


def _default_size(resources: Resources) -> dict[str, str]:
    """sbatch refuses two ways of asking for the same thing, so the user's replaces ours."""
    given, gpus, size = resources.sbatch or {}, max(resources.gpus, 1), {}
    if {"cpus_per_gpu", "exclusive"}.isdisjoint(given) and "SBATCH_CPUS_PER_GPU" not in os.environ:
        size["cpus_per_task"] = str(_CPUS_PER_GPU * gpus)
    if {"mem_per_cpu", "mem_per_gpu"}.isdisjoint(given) and os.environ.keys().isdisjoint(_MEMORY_VARIABLES):
        size["mem"] = f"{_GB_PER_GPU * gpus}G"
    return size


def _clusters(resources: Resources) -> list[str]:
    """Those that sbatch may send the array to. None stands for the local one."""
    given = resources.sbatch or {}
    named = (*map(os.environ.get, ("SBATCH_CLUSTERS", "SLURM_CLUSTERS")), *map(given.get, ("clusters", "cluster")))
    clusters = sorted({name for names in named if names for name in names.split(",")})
    if "all" in clusters:
        raise BadInput(
            "clusters=all leaves no way to cancel the cells. Name the clusters, as in `--slurm clusters=a,b`"
        )
    return clusters


@contextmanager
def _without_variables(names: tuple[str, ...]) -> Iterator[None]:
    """submitit gives sbatch our own environment."""
    removed = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(removed)


def run_array(commands: dict[str, list[str]], folder: Path, resources: Resources, runtime: Runtime) -> dict[str, Path]:
    """`commands` are each cell's arguments to nightbench. Returns their logs, when all have left the queue."""
    from submitit.core.utils import FailedJobError

    name = f"nightbench-{uuid.uuid4().hex[:12]}"
    argvs = [module_command(sys.executable, "nightbench.cli.program", *arguments) for arguments in commands.values()]
    clusters = _clusters(resources) if resources.executor == "slurm" else []
    entry = runtime.guard.record("slurm", name=name, clusters=clusters) if resources.executor == "slurm" else None
    jobs: dict[str, Any] = {}
    try:
        with signals.deferred(), _without_variables(_OURS_TO_SET):
            # The job becomes the task, so that Slurm's signals meet its own handlers.
            submitted = _executor(folder, name, resources).map_array(os.execv, [sys.executable] * len(argvs), argvs)
            jobs = dict(zip(commands, submitted, strict=True))
        for cell, job in jobs.items():
            runtime.console.say(f"{cell}: job {job.job_id}")
        _wait(jobs, _squeue(name, clusters), resources.executor, runtime)
    except FailedJobError as error:
        raise BadInput(f"Slurm refused the job array: {' '.join(str(error).split())}") from error
    finally:
        for job in jobs.values() if entry is None else ():
            if not job.done():
                os.kill(int(job.job_id), signal.SIGTERM)  # submitit's cancel() would end the cell with a kill
    if entry:
        # A job that squeue does not show may still be there. If this fails, the cleanup tries again.
        with suppress(CleanupIncomplete):
            cancel_jobs({"name": name, "clusters": clusters}, runtime.guard.run_briefly)
            entry.finish()
    return {cell: job.paths.stdout if entry else job.paths.stderr for cell, job in jobs.items()}


def _squeue(name: str, clusters: list[str]) -> Command:
    """submitit asks sacct, which a cluster without accounting cannot answer. Nothing may filter this list."""
    argv = ["squeue", "--all", "--noheader", "--array", f"--name={name}", "--format=%i %T"]
    argv += [f"--clusters={','.join(clusters)}"] * bool(clusters)
    return Command(argv, {key: text for key, text in public_variables().items() if not key.startswith("SQUEUE_")})


def _wait(jobs: dict[str, Any], squeue: Command, executor: str, runtime: Runtime) -> None:
    pause, longest = _POLL_SECONDS[executor]
    states: dict[str, str] = {}
    errors = 0
    while set(states.values()) != {"ended"}:
        time.sleep(pause)
        pause = min(pause * 1.2, longest)
        if executor == "local":
            queue = {job.job_id: "running" for job in jobs.values() if not job.done()}
        else:
            answer = runtime.guard.run(squeue, capture_stdout=True, timeout=120)
            if (errors := 0 if answer.ok else errors + 1) > _SQUEUE_ERRORS_BORNE:
                raise EnvironmentFailure(f"squeue keeps failing:\n{answer.last_lines(3)}")
            if errors:
                continue
            queue = {
                words[0]: words[1].lower() for line in answer.stdout.splitlines() if len(words := line.split()) == 2
            }
        for cell, job in jobs.items():
            if (state := queue.get(job.job_id, "ended")) != states.get(cell):
                states[cell] = state
                runtime.console.say(f"{cell}: {state}")


def cancel_jobs(entry: dict[str, Any], run: RunCommand) -> None:
    """The undo of a job array."""
    filters = [word for name in os.environ if name.startswith("SCANCEL_") for word in ("-u", name)]
    scancel = [*(["env", *filters] if filters else []), "scancel", f"--name={entry['name']}"]
    for where in [[f"--clusters={cluster}"] for cluster in entry.get("clusters", [])] or [[]]:
        run_command({"argv": [*scancel, *where]}, run)
