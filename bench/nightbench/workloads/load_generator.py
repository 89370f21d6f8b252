"""The host's hold on GuideLLM. One process loads the servers of both sides, so that its own speed favours neither."""

import json
from collections.abc import Mapping
from contextlib import ExitStack

from nightbench.base.cpus import usable_cpus
from nightbench.envs.environment import Interpreter
from nightbench.envs.jobs import Job, Player, pipes_in
from nightbench.guard.child import Child, Ticker
from nightbench.model.run import Status
from nightbench.workloads.base import CaseContext, Measurement

_CORES_PER_PROCESS, _MOST_PROCESSES = 4, 10  # the other cores are the server's
_ORDER = "order.json"


class LoadGenerator:
    """It starts when it is first needed, and is stopped between loads."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter, self._stack = interpreter, ExitStack()
        self._running: tuple[Child, list[int], Job] | None = None

    def send(self, spec: Mapping[str, object], context: CaseContext) -> Measurement:
        """It has no metrics. They are in the file that the `spec` names."""
        self._log = context.log
        try:
            is_new = not self._running
            child, pipes, job = self._running or self._start(context)
            player = Player(child, pipes, child.seconds_waited + context.timeout, Ticker(context.tick))
            (job.folder / _ORDER).write_text(json.dumps(spec), encoding="utf-8")
            is_set_up = not is_new or (player.listen() and player.tell("go"))
            if is_set_up and player.tell("go"):
                return Measurement(Status.OK, details=player.report)
            failure = context.measurement_of(job, child.finished())
        except BaseException:
            self.close()  # it may be in the middle of a load
            raise
        self.close()
        return Measurement(failure.status, f"the load generator failed: {failure.error}")

    def _start(self, context: CaseContext) -> tuple[Child, list[int], Job]:
        guard, cores = context.runtime.guard, len(self._interpreter.pinning.cpus or usable_cpus())
        processes = min(_MOST_PROCESSES, max(1, cores // _CORES_PER_PROCESS))
        job = Job.create(guard, "load", {"order": _ORDER, "processes": processes})
        variables = self._interpreter.all_variables()
        direct = {
            name: f"{variables.get(name, '')},127.0.0.1,localhost".lstrip(",") for name in ("NO_PROXY", "no_proxy")
        }
        interpreter = self._interpreter.with_variables(direct | context.runtime.driver.variables([]))
        pipes = self._stack.enter_context(pipes_in(job.folder))
        command = interpreter.command_for(job, job.folder, str(job.folder))
        self._running = self._stack.enter_context(guard.child(command, None, echo=self._to_log)), pipes, job
        return self._running

    def _to_log(self, lines: str) -> None:
        with self._log.open("a", encoding="utf-8") as log:
            print(lines, file=log)

    def close(self) -> None:
        self._running = None
        self._stack.close()
