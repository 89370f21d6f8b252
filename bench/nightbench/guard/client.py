"""The host's side of the guard: the one way to start a child process or to promise an undo."""

import json
import math
import os
import select
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from nightbench import files
from nightbench.errors import RunFailure
from nightbench.guard import channel, signals
from nightbench.guard.command import Command, Finished
from nightbench.guard.journal import Entry, Journal
from nightbench.guard.output import Output
from nightbench.guard.processes import OWNER_VARIABLE
from nightbench.guard.undo import Outcome, undo
from nightbench.launch import LIFELINE_VARIABLE, module_command
from nightbench.masking import mask, public_variables

_TICK_SECONDS = 0.25
_UNDO_COMMAND_SECONDS = 60.0


class Guard:
    def __init__(self, state_dir: Path | None) -> None:
        """With no `state_dir` nothing is journalled: that is for tasks which change nothing."""
        self.journal = Journal.create(state_dir) if state_dir else None
        self._owner = self.journal.name if self.journal else uuid.uuid4().hex
        self._unjournalled = ExitStack()
        self._scratch: Path | None = None
        lifeline = os.environ.pop(LIFELINE_VARIABLE, None)
        self._lifeline = int(lifeline) if lifeline else None
        self._start_guardian()
        if self.journal:
            self.record("processes", owner=self._owner)

    def _start_guardian(self) -> None:
        self._connection, theirs = socket.socketpair()
        setup = {
            "host": theirs.fileno(),
            "host_pid": os.getpid(),
            "lifeline": self._lifeline,
            "journal": str(self.journal.folder) if self.journal else None,
            "journal_lock": self.journal.lock if self.journal else None,
        }
        variables = public_variables()
        # At the end of a job, GitHub's runner kills whatever carries this variable.
        variables.pop("RUNNER_TRACKING_ID", None)
        inherited = (theirs.fileno(), self._lifeline, self.journal.lock if self.journal else None)
        with theirs:
            self._guardian = subprocess.Popen(
                module_command(sys.executable, "nightbench.guard.guardian", json.dumps(setup)),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in inherited if descriptor is not None],
                start_new_session=True,
            )

    @property
    def guardian_pid(self) -> int:
        return self._guardian.pid

    def record(self, kind: str, **data: Any) -> Entry:
        assert self.journal, "a task that only plans must change nothing"
        return self.journal.record(kind, **data)

    def hold(self, lock: int) -> None:
        """Share a lock with the guardian, so that it lasts until the guardian has cleaned up."""
        self._send({"do": "hold"}, [lock])

    def remove_at_end(self, path: Path) -> Entry:
        """`path` must not exist yet: the cleanup deletes only what we created."""
        if os.path.lexists(path):
            raise FileExistsError(f"{path} is in the way")
        return self.record("path", path=str(path.absolute()))

    @contextmanager
    def temporary(self, path: Path) -> Iterator[Path]:
        """A name to create something under. Whatever is there after the block, or after a kill, is deleted."""
        entry = self.remove_at_end(path)
        try:
            yield path
        finally:
            with signals.deferred():
                self.undo([entry])

    @property
    def scratch(self) -> Path:
        """A private temporary folder for this task."""
        if self._scratch is None:
            folder = Path(tempfile.gettempdir(), f"nightbench-{uuid.uuid4().hex[:12]}")
            if self.journal:
                self.remove_at_end(folder)
            else:
                self._unjournalled.callback(files.remove, folder)
            folder.mkdir(mode=0o700)
            self._scratch = folder
        return self._scratch

    def scratch_folder(self, purpose: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{purpose}-", dir=self.scratch))

    def run(
        self,
        command: Command,
        *,
        log: Path | None = None,
        timeout: float | None = None,
        capture_stdout: bool = False,
        tick: Callable[[], None] = lambda: None,
    ) -> Finished:
        """Run a child to its end. When this returns or raises, its whole process tree is gone."""
        with ExitStack() as stack:
            log_file = stack.enter_context(log.open("ab")) if log else None
            if log_file:
                log_file.write(os.fsencode(mask(f"$ {shlex.join(command.argv)}\n")))
            output = stack.enter_context(closing(Output(log_file, capture_stdout)))
            report: channel.Message = {}
            timed_out = False
            try:
                self._start(command, output, report)
                timed_out = not self._wait(output, report, timeout or math.inf, tick)
            finally:
                with signals.deferred():
                    self._stop(output, report)
            if problem := report.get("problem"):
                output.add(os.fsencode(mask(problem + "\n")))
            return Finished(report["code"], timed_out, report["seconds"], report["cpu_seconds"], *output.drain())

    def run_briefly(self, argv: Sequence[str]) -> tuple[int, str]:
        finished = self.run(Command(argv), timeout=_UNDO_COMMAND_SECONDS)
        return finished.code, finished.output

    def _start(self, command: Command, output: Output, report: channel.Message) -> None:
        message = {
            "do": "start",
            "argv": list(command.argv),
            "variables": {**command.variables, OWNER_VARIABLE: self._owner},
            "cwd": str(command.cwd) if command.cwd else None,
        }
        with signals.deferred():
            self._send(message, output.writers)
            report["running"] = True
            output.close_writers()

    def _wait(self, output: Output, report: channel.Message, timeout: float, tick: Callable[[], None]) -> bool:
        deadline = time.monotonic() + timeout
        next_tick = time.monotonic() + _TICK_SECONDS
        while (now := time.monotonic()) < deadline:
            if now >= next_tick:
                tick()
                next_tick = now + _TICK_SECONDS
            self._attend(output, report, min(deadline, next_tick) - now)
            if not report["running"]:
                return True
        return False

    def _attend(self, output: Output, report: channel.Message, seconds: float | None) -> None:
        ready, _, _ = select.select([self._connection.fileno(), *output.readers], [], [], seconds)
        for reader in set(ready).intersection(output.readers):
            output.read(reader)
        if self._connection.fileno() in ready:
            with signals.deferred():
                report["running"] = False
                try:
                    report.update(channel.receive(self._connection)[0])
                except ConnectionError:
                    raise self._lost_guardian() from None

    def _stop(self, output: Output, report: channel.Message) -> None:
        if report.get("running"):
            self._send({"do": "stop"})
            while report["running"]:
                # A log that cannot be written must not keep the child alive.
                with suppress(OSError):
                    self._attend(output, report, None)

    def _send(self, message: channel.Message, descriptors: Sequence[int] = ()) -> None:
        with signals.deferred():
            try:
                channel.send(self._connection, message, descriptors)
            except ConnectionError:
                raise self._lost_guardian() from None

    def _lost_guardian(self) -> RunFailure:
        """The task cannot go on, as its child's fate is unknown. The cleanup gets a new guardian."""
        self._guardian.wait()
        self._connection.close()
        self._start_guardian()
        if self.journal:
            self.undo([entry for entry in self.journal.entries() if entry.kind == "processes"])
            with suppress(OSError):
                self.record("processes", owner=self._owner)
        return RunFailure("the guardian process was killed, so the task was stopped. Run it again")

    def undo(self, entries: Sequence[Entry]) -> Outcome:
        with signals.deferred():
            return undo(entries, self.run_briefly)

    def close(self) -> Outcome:
        """Undo all that the journal still holds, and let the guardian go."""
        outcome = Outcome()
        self._unjournalled.close()
        if self.journal:
            outcome = self.undo(self.journal.due())
            self.journal.close()
        with suppress(ConnectionError):
            channel.send(self._connection, {"do": "leave"})
        self._connection.close()
        self._guardian.wait()
        return outcome
