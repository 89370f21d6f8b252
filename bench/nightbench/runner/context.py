"""What a workload gets for one case: places, and ways to start its process."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.checkpoints.source import Source
from nightbench.envs.interpreter import Interpreter
from nightbench.guard.command import Finished
from nightbench.results.record import CaseRecord
from nightbench.runner.evidence import Evidence
from nightbench.runner.jobs import Job
from nightbench.runtime import Runtime
from nightbench.workloads.base import Measurement, ModelRef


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
    evidence: Evidence

    @property
    def python(self) -> str:
        return self.interpreter.python

    def run(self, argv: Sequence[str], variables: Mapping[str, str], cwd: Path) -> Finished:
        finished = self.interpreter.run(
            self.runtime.guard, argv, variables, cwd, log=self.log, timeout=self.timeout, tick=self.evidence.sample
        )
        self.evidence.case_cpu_seconds += finished.cpu_seconds
        return finished

    def run_worker(self, job_name: str, **arguments: Any) -> Measurement:
        job = Job.create(self.runtime.guard, job_name, arguments)
        finished = self.run(job.argv(self.python), {}, self.out)
        reply = job.take_reply()
        if reply is None or (reply["status"] == "ok" and not finished.ok):
            return self.failure(finished)
        return Measurement(reply["status"], reply["error"], **reply.get("result", {}))

    def failure(self, finished: Finished) -> Measurement:
        if finished.timed_out:
            return Measurement("timeout", f"still running after {self.timeout:g} s. Raise it with `--set timeout=`")
        said = finished.last_lines(1)
        if finished.code == -signal.SIGKILL:
            said = "perhaps for lack of memory"
        ran_out = any(sign in finished.last_lines(3) for sign in ("MemoryError", "CUDA out of memory"))
        return Measurement("oom" if ran_out else "failed", f"the process {finished.ending}" + (said and f": {said}"))
