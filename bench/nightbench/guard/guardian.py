"""The guardian: parent of every child process, and the one who cleans up when the host cannot.

It lives in a process session of its own, so signals to the caller's group miss it. The host talks to it over a socket,
in JSON messages with open files attached.
The socket's closing tells of the host's death. Unlike a pidfd, that works on macOS too.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path
from typing import Any

from nightbench.guard import processes
from nightbench.guard.journal import UNDO_COMMAND_SECONDS, Journal, UndoTable

_LENGTH_BYTES = 4


class Order(StrEnum):
    """What the host can ask of a guardian. A message names it under `order`."""

    START = auto()  # a child; the answer comes when it has ended
    STOP = auto()
    HOLD = auto()  # the attached lock
    KEEP = auto()  # the locks held so far, until the guardian exits
    RELEASE = auto()  # the other locks; this is answered
    LEAVE = auto()


def send(connection: socket.socket, descriptors: Sequence[int] = (), **message: object) -> None:
    body = json.dumps(message).encode()
    socket.send_fds(connection, [len(body).to_bytes(_LENGTH_BYTES)], descriptors)
    connection.sendall(body)


def receive(connection: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Raises ConnectionError once the other side has gone."""
    header, descriptors, _, _ = socket.recv_fds(connection, _LENGTH_BYTES, 4)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    header += _exactly(connection, _LENGTH_BYTES - len(header))
    return json.loads(_exactly(connection, int.from_bytes(header))), descriptors


def _exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += chunk
    return data


_HOST_GRACE_SECONDS = 5.0
_LOOK_SECONDS, _FROZEN_SECONDS = 0.25, 1.0
_NOT_STARTED = 127  # as in a shell


class Guardian:
    def __init__(self, host: socket.socket, host_pid: int, lifeline: int | None) -> None:
        """`lifeline` becomes readable when the nox session that started the host has died."""
        self._host, self._host_pid, self._lifeline = host, host_pid, lifeline
        self._child: subprocess.Popen[bytes] | None = None
        self._started = 0.0
        self._lingers = self._is_timed = self._was_paused = False
        self._next_look = 0.0
        self._locks_of_task: list[int] = []
        self._kill_host_at: float | None = None
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        """Run the host's children until it leaves. Raises ConnectionError if it dies instead."""
        try:
            while self._attend():
                pass
        finally:
            if self._child:
                processes.end_tree(self._child)

    def _attend(self) -> bool:
        watched = [self._host.fileno(), self._signals, *([] if self._lifeline is None else [self._lifeline])]
        seconds = max(0.0, self._next_look - time.monotonic()) if self._child and self._is_timed else None
        ready, _, _ = select.select(watched, [], [], seconds if self._kill_host_at is None else 0.1)
        if self._child and self._is_timed:
            self._look_for_a_pause(self._child)
        if self._signals in ready and set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
            self._ask_host_to_end()
        if self._lifeline in ready:
            self._lifeline = None
            self._ask_host_to_end()
        if self._kill_host_at is not None and time.monotonic() > self._kill_host_at:
            self._signal_host(signal.SIGKILL)
        if self._child and self._child.poll() is not None and not (self._lingers and processes.reap_orphans()):
            self._finish_child()
        return self._obey() if self._host.fileno() in ready else True

    def _look_for_a_pause(self, child: subprocess.Popen[bytes]) -> None:
        """Note whether the child or its session was stopped. If we are late, we were frozen too, as in a container."""
        late = time.monotonic() - self._next_look
        self._was_paused |= late > _FROZEN_SECONDS or processes.has_been_stopped(child)
        if late >= 0:
            self._was_paused |= processes.is_any_stopped(session=child.pid)
            self._next_look = time.monotonic() + _LOOK_SECONDS

    def _obey(self) -> bool:
        message, descriptors = receive(self._host)
        match message["order"]:
            case Order.START:
                self._lingers, self._is_timed = message["lingers"], message["is_timed"]
                self._start_child(message, descriptors)
            case Order.STOP:
                self._finish_child()
            case Order.HOLD:
                self._locks_of_task += descriptors
            case Order.KEEP:
                self._locks_of_task.clear()  # they stay open for as long as this process lives
            case Order.RELEASE:
                while self._locks_of_task:
                    os.close(self._locks_of_task.pop())
                send(self._host)
        return bool(message["order"] != Order.LEAVE)

    def _start_child(self, message: dict[str, Any], streams: list[int]) -> None:
        argv, variables, cwd = message["argv"], message["variables"], message["cwd"]
        self._child, self._started = processes.spawn(argv, variables, cwd, streams, **message["pinning"])
        self._was_paused, self._next_look = False, time.monotonic() + _LOOK_SECONDS
        if not self._child:
            send(self._host, code=_NOT_STARTED, seconds=0, was_paused=False)

    def _finish_child(self) -> None:
        if child := self._child:
            seconds = time.monotonic() - self._started
            code, self._child = processes.end_tree(child), None
            send(self._host, code=code, seconds=seconds, was_paused=self._was_paused)

    def _ask_host_to_end(self) -> None:
        if self._kill_host_at is None:
            self._kill_host_at = time.monotonic() + _HOST_GRACE_SECONDS
            self._signal_host(signal.SIGTERM)

    def _signal_host(self, number: int) -> None:
        # While the host is our parent, its id cannot have been reused.
        if os.getppid() == self._host_pid:
            with suppress(ProcessLookupError):
                os.kill(self._host_pid, number)


def _run_for_undo(argv: Sequence[str], cwd: str | None = None) -> tuple[int, str]:
    # A pipe, not a file: the disk may be full.
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as output:
        code = _NOT_STARTED
        if child := processes.spawn(argv, os.environ, cwd, [writer, os.dup(writer)])[0]:
            with suppress(subprocess.TimeoutExpired):
                child.wait(UNDO_COMMAND_SECONDS)
            code = processes.end_tree(child)
        os.set_blocking(reader, False)
        return code, (output.read() or b"").decode(errors="replace")


def keep_watch(table: UndoTable) -> None:
    """A guardian's whole life. Unless the host takes its leave, this undoes what the host's journal holds."""
    setup = json.loads(sys.argv[1])
    journal = Journal(Path(setup["journal"]), setup["lock"]) if setup["journal"] else None
    processes.adopt_orphans()
    try:
        with suppress(ConnectionError):
            Guardian(socket.socket(fileno=setup["host"]), setup["host_pid"], setup["lifeline"]).serve()
            journal = None  # the host has cleaned up
    finally:
        if journal:
            outcome = table.undo(journal.due(), _run_for_undo)
            journal.close()
            with suppress(OSError):
                for step in outcome.failed:
                    print(f"nightbench: could not {step}. Run `cleanup` to try again.", file=sys.stderr, flush=True)
