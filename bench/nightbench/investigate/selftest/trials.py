"""What a check can do: run a worker job or a case within its time, and say why it did not pass."""

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nightbench.envs.jobs import Job
from nightbench.guard.runtime import Runtime
from nightbench.machine.selection import Selection
from nightbench.measure.cases import CaseRunner
from nightbench.measure.placement import Placement
from nightbench.model.run import CaseRecord

_SHORTEST_LIMIT = 1.0


class Failed(Exception):
    """The machine's numbers cannot be trusted in this respect."""


class Skipped(Exception):
    """The check does not apply here."""


@dataclass
class Trials:
    runner: CaseRunner
    cards: Selection  # as the driver shows them, whether or not torch can use them
    deadline: float = 0.0  # of the check that is running
    readings: dict[str, Any] = field(default_factory=dict)  # saved beside the results

    @property
    def runtime(self) -> Runtime:
        return self.runner.side.plan.runtime

    @property
    def placement(self) -> Placement:
        return self.runner.side.placement

    @property
    def device(self) -> str:
        return device_of(self.placement)

    def require_cuda(self) -> None:
        if self.device != "cuda":
            raise Skipped(f"needs a CUDA GPU, and {self.placement.selection.why_none}")

    def _seconds_left(self) -> float:
        return max(_SHORTEST_LIMIT, round(self.deadline - time.monotonic()))

    def job(self, name: str, tick: Callable[[], None] = lambda: None, **arguments: Any) -> dict[str, Any]:
        guard, seconds = self.runtime.guard, self._seconds_left()
        interpreter = self.runner.side.environment.interpreter.with_variables(self.placement.variables(self.device))
        job, log = Job.create(guard, name, arguments), Path(self.runner.run.folder, f"{name}.log")
        finished = interpreter.run(
            guard, job.argv(interpreter.python), {}, guard.scratch, log=log, timeout=seconds, tick=tick
        )
        if not (reply := job.take_reply()):
            raise Failed(_out_of_time(seconds) if finished.timed_out else f"the process {finished.ending}. See {log}")
        _raise_unless_ok(reply["status"], reply["error"])
        return dict(reply["result"])

    def cases(self, workload: str) -> list[CaseRecord]:
        side, records = self.runner.side, []
        for index, case in enumerate(side.plan.cases):
            if case.suite.file.workload == workload:
                seconds = self._seconds_left()
                entries = self.runner.attempt(index, dataclasses.replace(case, timeout=seconds))
                self.runner.store(index, entries)
                status = entries[0].status
                _raise_unless_ok(status, _out_of_time(seconds) if status == "timeout" else entries[0].error)
                records.append(entries[0])
        if not records:
            raise Skipped(f"{side.environment.name} lacks transformers. Add it to the environment to check this")
        return records


def device_of(placement: Placement) -> str:
    """Where the shipped workloads run."""
    return "cuda" if placement.torch and placement.torch["device"] == "cuda" else "cpu"


def _out_of_time(seconds: float) -> str:
    return f"stopped at its limit of {seconds:g} s. The machine may be busy, or the check may hang"


def _raise_unless_ok(status: str, error: str | None) -> None:
    if status != "ok":
        raise (Skipped if status == "skipped" else Failed)(error or status)
