"""One start of a suite's `[server]`: its process, its health, and what it costs."""

import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from nightbench.envs.environment import Interpreter
from nightbench.guard.child import BackgroundChild
from nightbench.guard.command import last_lines
from nightbench.guard.readiness import Address, free_port
from nightbench.guard.runtime import Runtime
from nightbench.model.driver import Gpu
from nightbench.model.metrics import SERVER_GPU_MEMORY, SERVER_MEMORY, START_UP
from nightbench.model.run import Metric, Status
from nightbench.specs.documents import as_text
from nightbench.workloads.base import Case, Measurement, status_after
from nightbench.workloads.placeholders import (
    Places,
    UsersWorkload,
    files_named_by,
    filled_variables,
    placeholders_of_server,
    server_of,
)

_RECOVERY_SECONDS = 10  # in which it must be ready again after a case
_ROOM_TO_SPARE = 1.2
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def server_key(case: Case) -> tuple[str, ...] | None:
    """Equal for the cases that one server can serve. None for a case without a server."""
    if not server_of(case.suite):
        return None
    names = placeholders_of_server(case.suite)
    names |= {"model", "revision"} if "checkpoint" in names else set()
    return case.suite.name, *(as_text(value) for name, value in case.params.items() if name in names)


class _Gone(Exception):
    """The server has ended, so waiting for its client is of no use."""


class Server:
    def __init__(
        self, case: Case, interpreter: Interpreter, places: Places, gpus: Sequence[Gpu], runtime: Runtime
    ) -> None:
        """`places.out` lies in the folder that gets its log."""
        file, workload = server_of(case.suite), case.workload
        assert file and isinstance(workload, UsersWorkload)
        self.key, self.port, self.log = server_key(case), free_port(), places.out.with_name("log.txt")
        fill = workload.filler_at(case, places._replace(port=self.port), case.params)
        self.cwd = case.path_to(fill(file.cwd))
        argv, variables = list(map(fill, file.run)), filled_variables(case, fill, runtime.driver)
        self._command = interpreter.command(argv, variables, self.cwd)
        self.named = files_named_by(self._command.argv, self.cwd, self._command.variables, interpreter.python)
        self.address = Address.parse(fill(file.ready), f"{case.suite.path}: [server] 'ready'")
        self.patience = file.timeout or case.timeout
        self._runtime, self._gpus, self._tree = runtime, gpus, list[psutil.Process]()
        self.until_stopped = ExitStack()
        self._child: BackgroundChild | None = None
        self.failure: Measurement | None = None
        self.visits = Counter[str]()  # by the case's title
        self.start_seconds, self._peak_bytes = 0.0, 0
        # The other side's server may be on the card too, so only what grows while this one runs is its own.
        self._gpu_bytes = self._used_before = [0] * len(gpus)

    def start(self, seconds: float) -> None:
        """Afterwards it is ready, or has a `failure`."""
        if self.address.is_taken:
            error = f"another program already listens at {self.address.url}. Let nightbench choose a {{port}}"
            self.failure = Measurement(Status.FAILED, error)
            return
        self._used_before = self._used()
        self._child = self.until_stopped.enter_context(self._runtime.guard.server(self._command, self.log))
        if problem := self.address.wait(self._child, seconds):
            self._fail(problem if self._child.is_alive else f"{problem} before it was ready")
        self.start_seconds = time.monotonic() - self._child.started
        self._take_stock()

    def serve(self, case: Case, measure: Callable[[], Measurement]) -> Measurement:
        """Whatever the client has measured, it counts only if the server is still well."""
        if self.failure:
            return self.failure
        assert self._child
        measurement, self._peak_bytes, self._used_before = None, 0, self._used()
        try:
            with suppress(_Gone):
                measurement = measure()
        finally:
            self.visits[case.title] += 1
        if (problem := self.address.wait(self._child, _RECOVERY_SECONDS)) or not measurement:
            return self._fail(
                f"stopped being ready under load: it {problem}" if self._child.is_alive else f"{problem} under load"
            )
        self._take_stock()
        if measurement.status is Status.TIMEOUT:  # the requests that were left behind would load the next case
            self.failure = measurement
        return replace(measurement, metrics=measurement.metrics | self._metrics())

    def _fail(self, what_it_did: str) -> Measurement:
        assert self._child
        self.stop()
        if self._child.ended and self._child.ended.code == 0:
            what_it_did += " (it must stay in the foreground)"
        end = last_lines(self._child.printed)
        said = f": {last_lines(end, 1)}\nThe end of its log:\n{end}" if end else ". It printed nothing"
        self.failure = Measurement(
            status_after(end), f"the server {what_it_did}{said}", details={"server_failed": True}
        )
        return self.failure

    @property
    def may_have_lacked_memory(self) -> bool:
        was_killed = bool(self._child and self._child.ended and self._child.ended.code == -signal.SIGKILL)
        return bool(self.failure and (was_killed or self.failure.status is Status.OOM))

    def look(self) -> None:
        """While a case runs."""
        if not (self._child and self._child.is_alive):
            raise _Gone
        self._peak_bytes = max(self._peak_bytes, sum(map(_resident_bytes, self._tree)))

    def processes(self) -> list[psutil.Process]:
        return self._child.processes() if self._child else []

    def _take_stock(self) -> None:
        self._tree, used = self.processes(), self._used()
        self._peak_bytes = max(self._peak_bytes, sum(map(_resident_bytes, self._tree)))
        self._gpu_bytes = [
            own + now - then for own, now, then in zip(self._gpu_bytes, used, self._used_before, strict=True)
        ]

    def _used(self) -> list[int]:
        return [self._runtime.driver.usage(gpu.instance or gpu.uuid).memory_bytes or 0 for gpu in self._gpus]

    def _metrics(self) -> dict[str, Metric]:
        """They are not judged unless the suite says so, as they depend on the caches and on the cases before."""
        found = {START_UP: (self.start_seconds, "s"), SERVER_MEMORY: (self._peak_bytes / 1e9, "GB")}
        if self._gpus:
            found[SERVER_GPU_MEMORY] = max(0, sum(self._gpu_bytes)) / 1e9, "GB"
        return {name: Metric(unit=unit, better=None, samples=[value]) for name, (value, unit) in found.items()}

    @property
    def leaves_room_for_another(self) -> bool:
        free = psutil.virtual_memory().available
        with suppress(OSError, ValueError):
            free = min(free, int(_CONTAINER_LIMIT.read_text()) - self._peak_bytes)
        cards = zip(self._gpus, self._gpu_bytes, self._used(), strict=True)
        on_cards = all(gpu.memory_bytes - used >= _ROOM_TO_SPARE * own for gpu, own, used in cards if gpu.memory_bytes)
        return on_cards and free >= _ROOM_TO_SPARE * self._peak_bytes

    def suspend(self) -> None:
        """Many a server spins while it waits for requests."""
        if self._child:
            self._child.suspend(recount=True)

    def resume(self) -> None:
        if self._child:
            self._child.resume()

    def stop(self) -> None:
        self.until_stopped.close()


def _resident_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
