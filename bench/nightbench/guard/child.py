"""The host's hold on one child process, which a guardian runs for it."""

import json
import math
import os
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

from nightbench.base import signals
from nightbench.base.errors import GuardianLost
from nightbench.base.launch import module_command
from nightbench.base.masking import mask, public_variables
from nightbench.guard import channel, processes
from nightbench.guard.command import Command, Finished
from nightbench.guard.journal import Journal
from nightbench.guard.output import LineEcho, Output
from nightbench.guard.processes import OWNER_VARIABLE

# A guardian learns of the host's death from a closed socket, which a fork of the user's program would keep open.
_connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_connections() -> None:
    for connection in _connections:
        connection.close()


os.register_at_fork(after_in_child=_close_connections)


class Link:
    def __init__(self, module: str, owner: str, journal: Journal | None = None, lifeline: int | None = None) -> None:
        self._owner = owner
        self.connection, theirs = socket.socketpair()
        _connections.add(self.connection)
        setup = {
            "host": theirs.fileno(),
            "host_pid": os.getpid(),
            "lifeline": lifeline,
            "journal": str(journal.folder) if journal else None,
            "journal_lock": journal.lock if journal else None,
        }
        variables = public_variables()
        # At the end of a job, GitHub's runner kills whatever carries this variable.
        variables.pop("RUNNER_TRACKING_ID", None)
        inherited = (theirs.fileno(), lifeline, journal.lock if journal else None)
        with theirs:
            self._guardian = subprocess.Popen(
                module_command(sys.executable, module, json.dumps(setup)),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in inherited if descriptor is not None],
                start_new_session=True,
            )

    def start(self, command: Command, outputs: Sequence[int], lingers: bool = False) -> None:
        """A child that `lingers` has ended only when its last descendant has."""
        message = {
            "do": "start",
            "argv": list(command.argv),
            "variables": {**command.variables, OWNER_VARIABLE: self._owner},
            "cwd": str(command.cwd or os.getcwd()),
            "lingers": lingers,
        }
        channel.send(self.connection, message, outputs)

    def descendants(self) -> list[psutil.Process]:
        """The child's whole tree, parents first. The guardian adopts its orphans."""
        with suppress(psutil.Error):
            return psutil.Process(self._guardian.pid).children(recursive=True)
        return []

    def leave(self) -> None:
        """Returns when the guardian has ended its child's whole tree, and gone."""
        with suppress(ConnectionError):
            channel.send(self.connection, {"do": "leave"})
        self._guardian.wait()


_RECOUNT_SECONDS = 1.0  # listing a process tree takes milliseconds


@contextmanager
def talking(on_loss: Callable[[], GuardianLost]) -> Iterator[None]:
    """For a message to or from a guardian, which no signal may cut in two."""
    with signals.deferred():
        try:
            yield
        except ConnectionError:
            raise on_loss() from None


class Ticker:
    """Calls `tick` four times a second, for as long as someone waits through it."""

    _SECONDS = 0.25

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick, self._due = tick, time.monotonic() + self._SECONDS

    def seconds_to_next(self) -> float:
        if (now := time.monotonic()) >= self._due:
            self._tick()
            self._due = now + self._SECONDS
        return self._due - now


class Child:
    def __init__(self, link: Link, output: Output, on_loss: Callable[[], GuardianLost]) -> None:
        self._link, self._output, self._on_loss = link, output, on_loss
        self._report: channel.Message = {}
        self._tree: list[psutil.Process] = []
        self._counted = -math.inf
        self.running = self.timed_out = False

    def start(self, command: Command) -> None:
        with talking(self._on_loss):
            self._link.start(command, self._output.writers)
            self.running = True
            self._output.close_writers()

    def wait(self, timeout: float, ticker: Ticker, or_readable: int | None = None) -> None:
        """Returns when the child has ended, when it has timed out, or when there is something to read."""
        deadline, others = time.monotonic() + timeout, [] if or_readable is None else [or_readable]
        while self.running:
            if (left := deadline - time.monotonic()) <= 0:
                self.timed_out = True
                return
            if or_readable in self._attend(min(left, ticker.seconds_to_next()), others):
                return

    def _attend(self, seconds: float | None, others: Sequence[int] = ()) -> list[int]:
        guardian = self._link.connection.fileno()
        ready, _, _ = select.select([guardian, *self._output.readers, *others], [], [], seconds)
        for reader in set(ready).intersection(self._output.readers):
            self._output.read(reader)
        if guardian in ready:
            with talking(self._on_loss):
                self.running = False
                self._report = channel.receive(self._link.connection)[0]
        return ready

    def suspend(self, recount: bool = False) -> None:
        """Stops the child and all its descendants, so that not even a spinning thread takes time from others."""
        if recount or time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self._tree, self._counted = self._link.descendants(), time.monotonic()
        processes.suspend(self._tree)

    def resume(self) -> None:
        for process in reversed(self._tree):
            with suppress(psutil.Error):
                process.resume()

    def stop(self) -> None:
        """When this returns, the child's whole process tree is gone."""
        if self.running:
            with talking(self._on_loss):
                self.running = False
                channel.send(self._link.connection, {"do": "stop"})
                self.running = True
            while self.running:
                # A log that cannot be written must not keep the child alive.
                with suppress(OSError):
                    self._attend(None)

    def finished(self) -> Finished:
        report = self._report
        if problem := report.get("problem"):
            self._output.add(os.fsencode(mask(problem + "\n")))
        return Finished(report["code"], self.timed_out, report["seconds"], *self._output.drain())


_LAST_WORDS_SECONDS = 2


class Beside:
    def __init__(self, link: Link, command: Command, echo: Callable[[str], None]) -> None:
        self.command, self._link = command, link
        self.ended: Finished | None = None  # set if it ended by itself
        reader, writer = os.pipe()
        try:
            link.start(command, [writer, writer], lingers=True)
        finally:
            os.close(writer)
        self._thread = threading.Thread(target=self._follow, args=(reader, LineEcho(echo)), daemon=True)
        self._thread.start()

    def _follow(self, reader: int, echo: LineEcho) -> None:
        with open(reader, "rb", buffering=0) as output:
            while chunk := output.read(65_536):
                echo.feed(chunk)
        echo.finish()
        with suppress(OSError):
            report, _ = channel.receive(self._link.connection)
            self.ended = Finished(report["code"], False, report["seconds"], report.get("problem", ""), "")

    def end(self) -> None:
        self._link.leave()
        self._thread.join(_LAST_WORDS_SECONDS)
        self._link.connection.close()
