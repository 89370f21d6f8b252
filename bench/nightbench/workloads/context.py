"""What a workload gets for one case: places, and ways to start its process."""

import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source
from nightbench.envs.environment import Interpreter
from nightbench.envs.jobs import Job
from nightbench.guard.command import Finished
from nightbench.guard.runtime import Runtime
from nightbench.machine.watch import MachineWatch
from nightbench.model.run import CaseRecord, Metric, Status
from nightbench.workloads.base import Measurement

RunJob = Callable[["CaseContext", Job], Measurement]


@dataclass(frozen=True)
class CaseContext:
    runtime: Runtime
    interpreter: Interpreter
    device: str
    sources: Mapping[ModelRef, Source]
    checkout: Path | None
    out: Path
    log: Path
    timeout: float
    entries: Sequence[CaseRecord]  # of the run so far
    watch: MachineWatch
    run_in_turns: RunJob | None = None  # with the other side of a comparison

    @property
    def python(self) -> str:
        return self.interpreter.python

    def with_variables(self, variables: Mapping[str, str]) -> "CaseContext":
        return replace(self, interpreter=self.interpreter.with_variables(variables))

    def run(self, argv: Sequence[str], variables: Mapping[str, str], cwd: Path, keep_stdout: bool = False) -> Finished:
        return self.interpreter.run(
            self.runtime.guard,
            argv,
            variables,
            cwd,
            log=self.log,
            timeout=self.timeout,
            tick=self.watch.sample,
            capture_stdout=keep_stdout,
            log_captured=keep_stdout,
        )

    def run_worker(self, job_name: str, **arguments: object) -> Measurement:
        job = Job.create(self.runtime.guard, job_name, arguments)
        return self.run_in_turns(self, job) if self.run_in_turns else self.run_alone(job)

    def run_alone(self, job: Job) -> Measurement:
        return self.measurement_of(job, self.run(job.argv(self.python), {}, self.out))

    def measurement_of(self, job: Job, finished: Finished) -> Measurement:
        reply = job.take_reply()
        if reply is None or (reply["status"] == "ok" and not finished.ok):
            return self.failure(finished)
        result = reply.get("result", {})
        metrics = {name: Metric(**metric) for name, metric in result.pop("metrics", {}).items()}
        measurement = Measurement(Status(reply["status"]), reply["error"], metrics, **result)
        measurement.details.update(reply.get("as_started", {}))
        return measurement

    def failure(self, finished: Finished) -> Measurement:
        if finished.timed_out:
            error = f"still running after {self.timeout:g} s. Raise it with `--set timeout=`"
            return Measurement(Status.TIMEOUT, error)
        said = "perhaps for lack of memory" if finished.code == -signal.SIGKILL else finished.last_lines(1)
        error = f"the process {finished.ending}: {said}" if said else f"the process {finished.ending}"
        ran_out = any(sign in finished.last_lines(3) for sign in ("MemoryError", "CUDA out of memory"))
        return Measurement(Status.OOM if ran_out else Status.FAILED, error)
