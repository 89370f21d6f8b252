"""A template: a process that imports torch once, and forks a worker for each job. guard/forks.py is the host's side.

Its stdin is a socket. A worker's parent is a keeper, which adopts whatever the worker leaves and reports its end.
"""

from __future__ import annotations

import atexit
import ctypes
import glob
import importlib
import json
import os
import random
import signal
import socket
import stat
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, NoReturn

from .protocol import answer, import_quickly, note_open_files, open_files

_MESSAGE_BYTES = 1 << 16
_PR_SET_CHILD_SUBREAPER = 36
_LOOK_SECONDS, _FROZEN_SECONDS = 0.25, 1.0
_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri", "/dev/dxg")
_startup = importlib.import_module(".startup.sitecustomize", __package__)
_imported: dict[str, str] = {}
_padding: list[object] = []


def serve(modules: list[str]) -> NoReturn:
    host = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if os.environ.pop("NIGHTBENCH_CHOSE_THE_SEED", None):
        os.environ.pop("PYTHONHASHSEED", None)
    import_quickly(modules)
    _send(host, pid=os.getpid(), refusal=_why_unsafe())
    _imported.update(_startup.top_level_modules())
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False  # torch's would take its operators apart, in every fork
    while True:
        text, descriptors, _, _ = socket.recv_fds(host, _MESSAGE_BYTES, 3)
        if not text:
            os._exit(0)
        if not os.fork():
            host.close()
            _work(json.loads(text), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _send(connection: socket.socket, **message: object) -> None:
    connection.send(json.dumps(message).encode())


def _why_unsafe() -> str | None:
    if not (trial := os.fork()):  # a library that can be forked, such as OpenBLAS, ends its threads at this
        os._exit(0)
    os.waitpid(trial, 0)
    if len(os.listdir("/proc/self/task")) > 1:
        return "the imports start a thread"
    for link in glob.glob("/proc/self/fd/*"):
        if (path := os.path.realpath(link)).startswith(_DEVICES):
            return "the imports open a GPU"
        if os.path.isfile(path) and os.lstat(link).st_mode & stat.S_IWUSR and int(os.path.basename(link)) > 2:
            return f"the imports begin to write {os.path.basename(path)}"
    return "the imports load torch's compiler" if "torch._dynamo" in sys.modules else None  # it has read its variables


def _work(request: dict[str, Any], status: int, stdout: int, stderr: int) -> NoReturn:
    for number, pipe in enumerate((stdout, stderr), 1):
        os.dup2(pipe, number)
        os.close(pipe)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    with socket.socket(fileno=status) as host:
        if worker := os.fork():
            _keep(worker, host)
        os.setsid()
        os.chdir(request["cwd"])
        os.environ.update({**request["variables"], **os.environ})  # what a wrapper of Python has set wins
        importlib.invalidate_caches()
        hidden = _startup.watch_a_fork(_imported, request["folders"])
        _send(host, keeper=os.getppid(), pid=os.getpid(), refusal=hidden and f"the project has its own {hidden}")
    if hidden:
        os._exit(0)
    _draw_new_luck(moves_the_heap=len(request["arguments"]) > 1)
    sys.argv[1:] = request["arguments"]
    answer(*request["arguments"])
    _leave()


def _keep(worker: int, host: socket.socket) -> NoReturn:
    """If this process is late itself, it was frozen with the worker, as in a container."""
    was_paused = False
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    try:
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not pid:
                due = time.monotonic() + _LOOK_SECONDS
                signal.sigtimedwait([signal.SIGCHLD], _LOOK_SECONDS)
                was_paused |= time.monotonic() - due > _FROZEN_SECONDS
            elif pid == worker and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                was_paused = True
            elif pid == worker:
                _send(host, code=os.waitstatus_to_exitcode(status), was_paused=was_paused)
    finally:  # no child is left
        os._exit(0)


def _draw_new_luck(moves_the_heap: bool) -> None:
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    if moves_the_heap:  # or a longer path on one side would shift its data by the same bytes in every pair
        chance = random.SystemRandom()
        _padding.extend(bytes(chance.randrange(1 << bits)) for bits in range(5, 15) for _ in range(chance.randrange(9)))


def _leave() -> NoReturn:
    """As Python ends, but without taking its modules apart, which takes half a second with torch."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    note_open_files()
    for file in [*open_files, sys.stdout, sys.stderr]:
        with suppress(OSError, ValueError):
            file.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(0)
