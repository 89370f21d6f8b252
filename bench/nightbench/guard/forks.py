"""Children that are forked from a template, which has paid for their imports. worker/template.py is the other side.

A template's forks share its luck: its hash seed, and where its code lies. So templates come in generations, and a
comparison gives no case two pairs from one generation.
multiprocessing's fork server would not do: it runs the host's Python, and gives no child an output of its own.
"""

import json
import math
import random
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from typing import Any

import psutil

from nightbench.base import signals
from nightbench.base.cpus import usable_cpus
from nightbench.guard import processes
from nightbench.guard.child import Child, GuardedChild, Ticker
from nightbench.guard.command import Command, Output

_MESSAGE_BYTES = 1 << 16
_MOST_ALIVE, _MOST_AT_ONCE = 6, 4  # each holds some hundred MB
_IMPORT_SECONDS, _FORK_SECONDS = 120, 20
_FEWEST_PAIRS = 3  # of any verdict
_LOOK_SECONDS = 0.25
_SEED = "PYTHONHASHSEED"
StartChild = Callable[[Command, int], AbstractContextManager[GuardedChild]]  # with this descriptor as its stdin


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _receive(connection: socket.socket) -> dict[str, Any]:
    """The next message. Empty once the other side has gone."""
    with suppress(OSError, ValueError):
        return dict(json.loads(connection.recv(_MESSAGE_BYTES)))
    return {}


class Template:
    def __init__(self, command: Command, generation: int, seed: int, start_child: StartChild) -> None:
        self.command, self.generation, self._stack = command, generation, ExitStack()
        if command.variables.get(_SEED, "random") == "random":
            seeded = {_SEED: str(seed), "NIGHTBENCH_CHOSE_THE_SEED": "1"}
            command = replace(command, variables={**command.variables, **seeded})
        self.connection, theirs = _socket_pair()
        self._stack.enter_context(self.connection)
        with theirs:
            self.child = self._stack.enter_context(start_child(command, theirs.fileno()))
        self.is_starting, self.refusal = True, ""

    def wait(self) -> None:
        self.child.wait(_IMPORT_SECONDS, Ticker(lambda: None), self.connection.fileno())
        said = _receive(self.connection) if self.child.running and not self.child.timed_out else {}
        if said.get("pid") not in [process.pid for process in self.child.processes()]:
            said["refusal"] = "the imports run out of our sight" if said else "the imports did not finish"
        self.is_starting, self.refusal = False, said["refusal"] or ""

    def close(self) -> None:
        self._stack.close()


class ForkedChild(Child):
    def __init__(self, template: Template, command: Command, output: Output) -> None:
        super().__init__(command, output)
        self._template = template
        self._was_stopped, self._looked = False, -math.inf

    def start(self) -> str | None:
        """Returns the template's reason, if it refuses to fork."""
        command, usual = self.command, self._template.command.variables
        assert command.fork
        variables = {name: value for name, value in command.variables.items() if name not in usual}
        variables.pop("PYTHONPATH", None)  # the worker adds to its own
        request = {"arguments": command.fork.arguments, "folders": command.fork.folders, "variables": variables}
        self._connection, theirs = _socket_pair()
        self._connection.settimeout(_FORK_SECONDS)
        with signals.deferred():
            with theirs, suppress(OSError):
                text = json.dumps(request | {"cwd": str(command.cwd)}).encode()
                socket.send_fds(self._template.connection, [text], [theirs.fileno(), *self._output.writers])
            said = _receive(self._connection)
            if refusal := said.get("refusal", "the process with the imports has ended"):
                self._connection.close()
                return str(refusal)
            self._keeper, self._session, self._started = psutil.Process(said["keeper"]), said["pid"], time.monotonic()
            self.running = True
            self._output.close_writers()
        self._output.add(self._template.child.printed)
        return None

    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return self._keeper.children(recursive=True)
        return []

    def _attend(self, seconds: float | None, others: Iterable[int] = ()) -> list[int]:
        if self.command.is_timed and time.monotonic() - self._looked >= _LOOK_SECONDS:
            self._looked = time.monotonic()
            self._was_stopped |= processes.is_any_stopped(self._session)
        return super()._attend(seconds, others)

    def _take_report(self) -> dict[str, Any]:
        with signals.deferred(), self._connection:
            self.running, seconds = False, time.monotonic() - self._started
            if not (report := _receive(self._connection)):  # without its keeper, only the guardian can find it all
                self._template.close()
            processes.end(self.processes)
        was_paused = self.command.is_timed and (self._was_stopped or report.get("was_paused", False))
        return {"code": report.get("code", -signal.SIGKILL), "seconds": seconds, "was_paused": was_paused}

    def _ask_to_stop(self) -> None:
        processes.end(self.processes)


class Forks:
    """The templates that are alive."""

    def __init__(self, start_child: StartChild) -> None:
        self._start_child, self._generation, self._first_seed = start_child, 0, random.SystemRandom().randrange(1 << 31)
        self._templates: list[Template] = []
        self._refusals: dict[tuple[str, ...], str] = {}  # by the modules, so that two sides start alike
        self._waited_seconds, self._generations_waited_for = 0.0, set[int]()

    @property
    def seconds_per_generation(self) -> float:
        return self._waited_seconds / max(1, len(self._generations_waited_for))

    def clock(self) -> float:
        """A monotonic clock that stands still while we wait for a template."""
        return time.monotonic() - self._waited_seconds

    def prepare(self, commands: Iterable[Command], ahead: bool = False) -> None:
        """Starts their templates side by side. With `ahead`, spare cores start those of the next generations too."""
        missing: list[Command] = []
        for fork in (command.fork for command in commands):
            if fork and sys.platform == "linux" and fork.modules not in self._refusals:
                if not (self._find(fork.template) or fork.template in missing):
                    missing.append(fork.template)
        for command in missing:
            at_once = min(len(command.pinning.cpus or usable_cpus()), _MOST_AT_ONCE) if ahead else 1
            if ahead and not self._generations_waited_for:
                at_once = max(at_once, _FEWEST_PAIRS)
            for generation in range(self._generation, self._generation + max(1, at_once // len(missing))):
                seed = self._first_seed + generation  # both sides get the same, so that it favours neither
                with signals.deferred():
                    self._templates.append(Template(command, generation, seed, self._start_child))
        while len(self._templates) > _MOST_ALIVE:
            self._templates.pop(0).close()

    def _find(self, command: Command) -> Template | None:
        """This generation's template for `command`. It moves to the end of the list, to be closed last."""
        for template in self._templates:
            if (template.command, template.generation) == (command, self._generation) and template.child.running:
                self._templates.remove(template)
                self._templates.append(template)
                return template
        return None

    def wait(self) -> None:
        """Wait until every template has finished its imports, which would disturb a case."""
        start = time.monotonic()
        for template in self._templates:
            if template.is_starting:
                template.wait()
                self._generations_waited_for.add(template.generation)
        self._waited_seconds += time.monotonic() - start

    def start(self, command: Command, output: Output) -> Child | None:
        """Fork the command from its template. None if it must be started afresh."""
        self.prepare([command])
        if command.fork or command.is_timed:
            self.wait()
        if not command.fork:
            return None
        if template := self._find(command.fork.template):
            child = ForkedChild(template, command, output)
            if not (refusal := template.refusal or child.start()):
                return child
            self._refusals[command.fork.modules] = refusal
        reason = self._refusals.setdefault(command.fork.modules, "the imports did not finish")
        output.add(f"nightbench: not forked, as {reason if sys.platform == 'linux' else 'that needs Linux'}\n")
        return None

    def renew(self) -> None:
        """Begin the next generation, so that later children get another hash seed and other addresses."""
        self._generation += 1
        for template in [template for template in self._templates if template.generation < self._generation]:
            self._templates.remove(template)
            template.close()

    def close(self) -> None:
        """End all templates, as before what is installed changes. Later children get new ones."""
        self._generation += _MOST_AT_ONCE
        self.renew()
        self._refusals.clear()
