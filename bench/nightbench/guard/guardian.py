"""The guardian: parent of every child process, and the one who cleans up when the host cannot.

It lives in a process session of its own, so signals to the caller's group miss it.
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
from pathlib import Path

from nightbench.guard import channel, processes
from nightbench.guard.journal import Journal
from nightbench.guard.undo import UNDO_COMMAND_SECONDS, UndoTable

_HOST_GRACE_SECONDS = 5.0


class Guardian:
    def __init__(self, host: socket.socket, host_pid: int, lifeline: int | None) -> None:
        self._host = host
        self._host_pid = host_pid
        self._lifeline = lifeline
        self._child: subprocess.Popen[bytes] | None = None
        self._started = 0.0
        self._lingers = False
        self._locks_of_task: list[int] = []
        self._kill_host_at: float | None = None
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)

    def serve(self) -> bool:
        """Run the host's children until it leaves. Returns whether it had cleaned up by then."""
        try:
            while self._attend():
                pass
        except ConnectionError:
            return False
        finally:
            if self._child:
                processes.end_tree(self._child)
        return True

    def _attend(self) -> bool:
        watched = [self._host.fileno(), self._signals, *([] if self._lifeline is None else [self._lifeline])]
        ready, _, _ = select.select(watched, [], [], None if self._kill_host_at is None else 0.1)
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

    def _obey(self) -> bool:
        message, descriptors = channel.receive(self._host)
        if message["do"] == "start":
            self._start_child(message, *descriptors)
        elif message["do"] == "stop":
            self._finish_child()
        elif message["do"] == "hold":
            self._locks_of_task += descriptors
        elif message["do"] == "keep":
            self._locks_of_task.clear()  # they stay open for as long as this process lives
        elif message["do"] == "let go":
            while self._locks_of_task:
                os.close(self._locks_of_task.pop())
            channel.send(self._host, {})
        return bool(message["do"] != "leave")

    def _start_child(self, message: channel.Message, stdout: int, stderr: int) -> None:
        self._lingers = message["lingers"]
        try:
            self._child = processes.spawn(message["argv"], message["variables"], message["cwd"], stdout, stderr)
            self._started = time.perf_counter()
        except (OSError, ValueError) as error:
            problem = f"cannot start {message['argv'][0]}: {error}"
            channel.send(self._host, {"code": 127, "problem": problem, "seconds": 0})
        finally:
            os.close(stdout)
            os.close(stderr)

    def _finish_child(self) -> None:
        if child := self._child:
            seconds = time.perf_counter() - self._started
            processes.end_tree(child)
            self._child = None
            code = -signal.SIGKILL if child.returncode is None else child.returncode
            channel.send(self._host, {"code": code, "seconds": seconds})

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
        try:
            child = processes.spawn(argv, os.environ, cwd, writer, writer)
        except OSError as error:
            return 127, f"cannot start {argv[0]}: {error}"
        finally:
            os.close(writer)
        with suppress(subprocess.TimeoutExpired):
            child.wait(UNDO_COMMAND_SECONDS)
        processes.end_tree(child)
        os.set_blocking(reader, False)
        code = -signal.SIGKILL if child.returncode is None else child.returncode
        return code, (output.read() or b"").decode(errors="replace")


def _clean_up_for_host(journal: Journal, table: UndoTable) -> None:
    outcome = table.undo(journal.due(), _run_for_undo)
    journal.close()
    with suppress(OSError):
        for step in outcome.failed:
            print(f"nightbench: could not {step}. Run `cleanup` to try again.", file=sys.stderr, flush=True)


def keep_watch(table: UndoTable) -> None:
    setup = json.loads(sys.argv[1])
    processes.adopt_orphans()
    guardian = Guardian(socket.socket(fileno=setup["host"]), setup["host_pid"], setup["lifeline"])
    tidy = False
    try:
        tidy = guardian.serve()
    finally:
        if not tidy and setup["journal"]:
            _clean_up_for_host(Journal(Path(setup["journal"]), setup["journal_lock"]), table)
