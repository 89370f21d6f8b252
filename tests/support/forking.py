"""Runs `invoke` in a real process that is forked from a server which has already imported nightbench.

The imports are most of what a short task costs. All else is as in a new process: its own signals, exit code, pipes,
variables and simulated GPUs. Run as a script, this file is the server.
"""

import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "bench/nightbench"
# A process reads these only as it starts, so a fork cannot be given other values.
_READ_AT_START = ("LD_", "PYTHON", "LANG", "LC_", "TZ")


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


class ForkServer:
    """It starts on first use, and ends when its socket is closed."""

    def __init__(self, env):
        self._env, self._socket, self._busy = env, None, threading.Lock()

    def run(self, tool, arguments, env, cwd, seconds=600):
        """Returns the exit code, stdout and stderr. Returns None, having run nothing, where a fork will not do."""
        if _read_at_start(env) != _read_at_start(self._env) or not self._busy.acquire(blocking=False):
            return None
        try:
            return self._run({"tool": tool, "arguments": arguments, "env": env, "cwd": str(cwd)}, seconds)
        except BaseException:
            self.close()  # an answer may still be on its way
            raise
        finally:
            self._busy.release()

    def _start(self):
        self._socket, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-P", __file__, str(theirs.fileno())]
            self._server = subprocess.Popen(argv, env=self._env, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])

    def _run(self, request, seconds):
        if not self._socket:
            self._start()
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(self._socket, [json.dumps(request).encode() + b"\n"], writers)
        for writer in writers:
            os.close(writer)
        pid = _receive_number(self._socket)
        try:
            stdout, stderr = _read_to_the_end(readers, seconds)
        except BaseException:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            raise
        return _receive_number(self._socket), stdout, stderr

    def close(self):
        if self._socket:
            self._socket.close()
            self._socket = None
            self._server.wait()


def _read_to_the_end(readers, seconds):
    chunks, unfinished = {reader: [] for reader in readers}, list(readers)
    while unfinished:
        ready, _, _ = select.select(unfinished, [], [], seconds)
        assert ready, f"the task has been silent for {seconds} s"
        for reader in ready:
            chunks[reader].append(os.read(reader, 1 << 16))
            if not chunks[reader][-1]:
                unfinished.remove(reader)
                os.close(reader)
    return [b"".join(parts).decode() for parts in chunks.values()]


def _send_number(connection, number):
    with suppress(BrokenPipeError):
        connection.sendall(number.to_bytes(4, signed=True))


def _receive_number(connection):
    answer = connection.recv(4, socket.MSG_WAITALL)
    assert answer, "the fork server has ended"
    return int.from_bytes(answer, signed=True)


def _import_the_host():
    sys.path.insert(0, str(PACKAGE.parent))
    # It reads HF_ENDPOINT and HF_HOME on import, so each task must import it, and whatever needs it, by itself.
    sys.modules["huggingface_hub"] = None
    for module in pkgutil.walk_packages([str(PACKAGE)], "nightbench."):
        if not module.name.startswith(("nightbench.worker", "nightbench.__main__")):
            with suppress(ImportError):
                _build_models(importlib.import_module(module.name))
    del sys.modules["huggingface_hub"], sys.path[0]
    gc.freeze()


def _build_models(module):
    """Some are otherwise built on first use, in every task."""
    from pydantic import BaseModel

    for value in list(vars(module).values()):
        if isinstance(value, type(BaseModel)) and value.__module__ == module.__name__:
            value.model_rebuild(raise_errors=False)


def _fork_for_each_request(connection):
    """Returns a request and its two pipes, in the new process."""
    while True:
        text, pipes, _, _ = socket.recv_fds(connection, 1 << 16, 2)
        if not text:
            sys.exit()
        while not text.endswith(b"\n"):
            text += connection.recv(1 << 16)
        if not (pid := os.fork()):
            return json.loads(text), pipes
        for pipe in pipes:
            os.close(pipe)
        _send_number(connection, pid)
        _send_number(connection, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _serve():
    _import_the_host()
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        request, pipes = _fork_for_each_request(connection)
    os.setsid()
    for number, pipe in enumerate(pipes, 1):
        os.dup2(pipe, number)
        os.close(pipe)
    # The old streams remember what kind of file the server's output was.
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, closefd=False, errors="backslashreplace")  # noqa: SIM115
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    sys.argv[1:] = request["arguments"]
    runpy.run_module(request["tool"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
