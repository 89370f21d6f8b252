"""The host's hold on a child process: the link to the guardian that runs it, and waiting for it."""

import json
import math
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import psutil

from nightbench.base import signals
from nightbench.base.errors import GuardianLost
from nightbench.base.launch import module_command
from nightbench.base.masking import public_variables
from nightbench.guard import processes
from nightbench.guard.command import Command, Finished, Output
from nightbench.guard.guardian import Order, receive, send
from nightbench.guard.journal import Journal

_TICK_SECONDS, _LONGEST_STEP_SECONDS = 0.25, 1.0
_RECOUNT_SECONDS = 1.0  # listing a process tree takes milliseconds
_LAST_OUTPUT_SECONDS = 2

# A guardian learns of the host's death from a closed socket, which a fork of the user's program would keep open.
_connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_connections() -> None:
    for connection in _connections:
        connection.close()


os.register_at_fork(after_in_child=_close_connections)


class Link:
    """Starts a guardian process, and talks to it. `on_loss` is called if the guardian turns out to be dead."""

    def __init__(
        self, module: str, on_loss: Callable[[], None], journal: Journal | None = None, lifeline: int | None = None
    ) -> None:
        self._on_loss = on_loss
        self.connection, theirs = socket.socketpair()
        _connections.add(self.connection)
        inherited = {"host": theirs.fileno(), "lifeline": lifeline, "lock": journal.lock if journal else None}
        setup = inherited | {"host_pid": os.getpid(), "journal": str(journal.folder) if journal else None}
        variables = public_variables()
        # At the end of a job, GitHub's runner kills whatever carries this variable.
        variables.pop("RUNNER_TRACKING_ID", None)
        with theirs:
            self.guardian = subprocess.Popen(
                module_command(sys.executable, module, json.dumps(setup)),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[descriptor for descriptor in inherited.values() if descriptor is not None],
                start_new_session=True,
            )

    @contextmanager
    def talking(self) -> Iterator[socket.socket]:
        """Yield the socket for one message to or from the guardian, and hold signals back meanwhile."""
        with signals.deferred():
            try:
                yield self.connection
            except ConnectionError:
                self._on_loss()
                raise GuardianLost("the guardian process was killed, so the task was stopped. Run it again") from None

    def send(self, order: Order, descriptors: Sequence[int] = (), **details: object) -> None:
        with self.talking() as connection:
            send(connection, descriptors, order=order, **details)

    def release(self) -> None:
        """Frees the locks of the task. It returns once the guardian is up, and has done so."""
        with self.talking() as connection:
            send(connection, order=Order.RELEASE)
            receive(connection)

    def leave(self) -> None:
        """Returns when the guardian has ended its child's whole tree, and has exited."""
        with suppress(ConnectionError):
            send(self.connection, order=Order.LEAVE)
        self.guardian.wait()
        self.connection.close()


class Ticker:
    """Calls `tick` four times a second, for as long as someone waits through it."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick, self._due = tick, time.monotonic() + _TICK_SECONDS

    def seconds_to_next(self) -> float:
        if (now := time.monotonic()) >= self._due:
            self._tick()
            self._due = now + _TICK_SECONDS
        return self._due - now


class Child(ABC):
    _connection: socket.socket  # to the child's parent, whose report arrives when the child has ended

    def __init__(self, command: Command, output: Output) -> None:
        self.command, self._output = command, output
        self._tree: list[psutil.Process] = []
        self._counted = -math.inf
        self.running = self.timed_out = False
        self.seconds_waited, self._resumptions = 0.0, signals.resumptions()

    @abstractmethod
    def processes(self) -> list[psutil.Process]:
        """The child and all its descendants."""

    @abstractmethod
    def _take_report(self) -> dict[str, Any]:
        """Read how the child ended. When this returns, it is not `running`, and its whole process tree is gone."""

    @abstractmethod
    def _ask_to_stop(self) -> None: ...

    @property
    def printed(self) -> str:
        return self._output.tail

    def wait(self, timeout: float, ticker: Ticker, or_readable: int | None = None) -> None:
        """Returns when the child has ended, when all waits for it reach `timeout`, or when there is something to read.

        The time in which this process was stopped does not count.
        """
        while self.running:
            if (left := timeout - self.seconds_waited) <= 0:
                self.timed_out = True
                return
            start = time.monotonic()
            ready = self._attend(min(left, ticker.seconds_to_next()), [] if or_readable is None else [or_readable])
            self.seconds_waited += min(time.monotonic() - start, _LONGEST_STEP_SECONDS)
            if or_readable in ready:
                return

    def _attend(self, seconds: float | None, others: Iterable[int] = ()) -> list[int]:
        ready = self._output.read(seconds, [self._connection.fileno(), *others])
        if self._connection.fileno() in ready:
            self._report = self._take_report()
        return ready

    def suspend(self, recount: bool = False) -> None:
        """Stops the child and all its descendants, so that not even a spinning thread takes time from others."""
        if recount or time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self._tree, self._counted = self.processes(), time.monotonic()
        processes.suspend(self._tree)

    def resume(self) -> None:
        for process in reversed(self._tree):
            with suppress(psutil.Error):
                process.resume()

    def stop(self) -> None:
        """When this returns, the child's whole process tree is gone."""
        with signals.deferred():
            if self.running:
                self._ask_to_stop()
            while self.running:
                # A log that cannot be written must not keep the child alive.
                with suppress(OSError):
                    self._attend(None)

    def finished(self) -> Finished:
        report, (output, stdout) = self._report, self._output.drain()
        # While we are stopped, nobody empties its pipe.
        was_held_up = signals.resumptions() > self._resumptions and self._output.could_fill_a_pipe
        was_paused = report["was_paused"] or was_held_up
        return Finished(report["code"], self.timed_out, report["seconds"], output, stdout, was_paused)


class GuardedChild(Child):
    """A child that a guardian starts."""

    def __init__(self, link: Link, command: Command, owner: str, output: Output) -> None:
        """`owner` marks the child's processes, so that they can be found even when their guardian is dead."""
        super().__init__(command, output)
        self._link, self._connection, self._owner = link, link.connection, owner

    def start(self, lingers: bool = False, stdin: int | None = None) -> None:
        """A child that `lingers` has ended only when its last descendant has."""
        argv, cwd = list(self.command.argv), str(self.command.cwd or os.getcwd())
        variables = {**self.command.variables, processes.OWNER_VARIABLE: self._owner}
        manner = {"lingers": lingers, "is_timed": self.command.is_timed, "pinning": asdict(self.command.pinning)}
        descriptors = self._output.writers + ([] if stdin is None else [stdin])
        with signals.deferred():
            self._link.send(Order.START, descriptors, argv=argv, variables=variables, cwd=cwd, **manner)
            self.running = True
            self._output.close_writers()

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return psutil.Process(self._link.guardian.pid).children(recursive=True)
        return []

    def _take_report(self) -> dict[str, Any]:
        with self._link.talking() as connection:
            self.running = False
            return receive(connection)[0]

    def _ask_to_stop(self) -> None:
        with suppress(ConnectionError):  # a dead guardian is noticed in waiting for its answer
            send(self._connection, order=Order.STOP)


class BackgroundChild(GuardedChild):
    """A child that runs beside the chain, such as a server. A thread passes its output on."""

    ended: Finished | None = None  # set if it ended by itself

    def start(self, lingers: bool = True, stdin: int | None = None) -> None:
        self._link.release()  # so that the guardian's start is no part of the child's
        self.started = time.monotonic()
        super().start(lingers, stdin)
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() and self._link.guardian.poll() is None

    @property
    def ending(self) -> str:
        """How it ended, as in `exited with code 1`. Ask only once it is not alive."""
        return self.ended.ending if self.ended else "lost its guardian process"

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes()]

    def _follow(self) -> None:
        while self._output.readers:
            with suppress(OSError):  # a log that cannot be written must not hold the child up
                self._output.read(None)
        output = self._output.drain()
        with suppress(OSError):  # not through `talking`, which is for the main thread
            report, _ = receive(self._connection)
            self.ended = Finished(report["code"], False, report["seconds"], *output)

    def end(self) -> None:
        with signals.deferred():
            self._link.leave()
            self._thread.join(_LAST_OUTPUT_SECONDS)
