"""Runs cells as one job array, through submitit."""

import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.errors import BadInput, EnvironmentFailure
from nightbench.guard import signals
from nightbench.guard.command import Command
from nightbench.launch import module_command
from nightbench.runtime import Runtime

_POLL_SECONDS = {"slurm": (1.0, 30.0), "local": (0.1, 1.0)}
_SQUEUE_ERRORS_BORNE = 20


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
    sbatch = {"signal": "TERM@60", **(resources.sbatch or {}), "job_name": name}
    gpus = resources.gpus if {"gres", "gpus"}.isdisjoint(sbatch) else 0
    executor.update_parameters(
        time=resources.minutes, gpus_per_node=gpus or None, additional_parameters=sbatch, stderr_to_stdout=True
    )
    return executor


def run_array(commands: dict[str, list[str]], folder: Path, resources: Resources, runtime: Runtime) -> dict[str, Path]:
    """`commands` are each cell's arguments to nightbench. Returns their logs, when all have left the queue."""
    from submitit.core.utils import FailedJobError

    name = f"nightbench-{uuid.uuid4().hex[:12]}"
    argvs = [module_command(sys.executable, "nightbench.cli.program", *arguments) for arguments in commands.values()]
    entry = runtime.guard.record("slurm", name=name) if resources.executor == "slurm" else None
    jobs: dict[str, Any] = {}
    try:
        with signals.deferred():
            # The job becomes the task, so that Slurm's signals meet its own handlers.
            submitted = _executor(folder, name, resources).map_array(os.execv, [sys.executable] * len(argvs), argvs)
            jobs = dict(zip(commands, submitted, strict=True))
        for cell, job in jobs.items():
            runtime.console.say(f"{cell}: job {job.job_id}")
        _wait(jobs, name, resources.executor, runtime)
    except FailedJobError as error:
        raise BadInput(f"Slurm refused the job array: {' '.join(str(error).split())}") from error
    finally:
        for job in jobs.values() if entry is None else ():
            if not job.done():
                os.kill(int(job.job_id), signal.SIGTERM)  # submitit's cancel() would end the cell with a kill
    if entry:
        entry.finish()
    return {cell: job.paths.stdout if entry else job.paths.stderr for cell, job in jobs.items()}


def _wait(jobs: dict[str, Any], name: str, executor: str, runtime: Runtime) -> None:
    pause, longest = _POLL_SECONDS[executor]
    states: dict[str, str] = {}
    errors = 0
    while set(states.values()) != {"ended"}:
        time.sleep(pause)
        pause = min(pause * 1.2, longest)
        if executor == "local":
            queue = {job.job_id: "running" for job in jobs.values() if not job.done()}
        else:
            # submitit asks sacct, which a cluster without accounting cannot answer.
            command = Command(["squeue", "--noheader", "--array", f"--name={name}", "--format=%i %T"])
            answer = runtime.guard.run(command, capture_stdout=True, timeout=120)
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
