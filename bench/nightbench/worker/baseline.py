"""A case's `baseline`, in a process of its own: neither set-up can then patch a class or a setting for the other."""

from __future__ import annotations

import os
import pickle
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from . import sampling
from .benchmark import Benchmark
from .checking import copied_leaves
from .protocol import Problem
from .timers import Reading, Timer, reader_of

_WAKING_SECONDS, _ELEMENTS_PER_THREAD = 0.005, 1 << 15  # torch gives a thread no fewer
SetUp = Callable[[ExitStack], Benchmark]


class Baseline:
    """Its timer. Make it before any of the user's code runs, and before the GPU is touched, because it forks.

    One of the two processes is always stopped, as its idle threads would spin on the other's cores.
    """

    def __init__(self, set_up: SetUp) -> None:
        self._connection, theirs = Pipe()
        case, self._keeper = os.getpid(), os.fork()
        if not self._keeper:
            self._connection.close()
            _keep(lambda: _Server(set_up, theirs, case).serve(), case)
        theirs.close()
        self._pid: int = pickle.loads(self._connection.recv_bytes())

    def _ask(self, *request: Any) -> Any:
        try:
            self._connection.send(request)
            os.kill(self._pid, signal.SIGCONT)
            error, answer = pickle.loads(self._connection.recv_bytes())
            os.kill(self._pid, signal.SIGSTOP)
        except (EOFError, OSError):
            raise Problem("the baseline's process died") from None
        if error:
            raise Problem(error)
        return answer

    def output(self) -> list[Any]:
        """Calls it once, and sets it up before the first call."""
        return list(self._ask("output"))

    def __call__(self, calls: int) -> float:
        return float(self._ask("time", calls))

    def read(self, calls: int) -> Reading:
        reading = Reading(*self._ask("read", calls))
        _wake_the_threads()  # for the case's own sample, which comes next
        return reading

    def close(self) -> None:
        """Returns when it is torn down."""
        self._connection.close()
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGCONT)
        os.waitpid(self._keeper, 0)


def _wake_the_threads() -> None:
    """After a stop, torch's threads take a millisecond or more to get their cores back. That is not the call's time."""
    if (threads := torch.get_num_threads()) > 1 and not torch.cuda.is_initialized():
        values = torch.zeros(threads * _ELEMENTS_PER_THREAD, dtype=torch.int8, device="cpu")
        deadline = time.perf_counter() + _WAKING_SECONDS
        while time.perf_counter() < deadline:
            values.add_(1)


def _keep(serve: Callable[[], None], case: int) -> None:
    """Runs the server as a child, and then wakes the case, which a crash of the server could leave stopped."""
    try:
        if server := os.fork():
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
            os.waitpid(server, 0)
            os.kill(case, signal.SIGCONT)
        else:
            serve()
    finally:
        os._exit(0)


class _Server:
    def __init__(self, set_up: SetUp, connection: Connection, case: int) -> None:
        self._set_up, self._connection, self._case, self._stack = set_up, connection, case, ExitStack()
        self._read: Callable[[int], Reading] | None = None
        self._benchmark: Benchmark | None = None
        self._timer: Timer

    def serve(self) -> None:
        self._connection.send(os.getpid())
        with self._stack, suppress(EOFError):
            while True:
                name, *arguments = self._connection.recv()
                os.kill(self._case, signal.SIGSTOP)
                try:  # not with `send`, which would put tensors into shared memory
                    reply = pickle.dumps((None, getattr(self, name)(*arguments)))
                except Exception as error:
                    traceback.print_exc()
                    reply = pickle.dumps((str(error) or type(error).__name__, None))
                os.kill(self._case, signal.SIGCONT)
                self._connection.send_bytes(reply)

    def output(self) -> list[Any]:
        self._benchmark = benchmark = self._benchmark or self._set_up(self._stack)
        leaves = copied_leaves(benchmark.call(keeps_all=True)[0])
        if not self._read:
            self._timer = benchmark.timer()
        return leaves

    def time(self, calls: int) -> float:
        return self._timer(calls)

    def read(self, calls: int) -> tuple[Any, ...]:
        if not self._read:
            sampling.calm_the_collector()
            self._read = self._stack.enter_context(reader_of(self._timer))
        _wake_the_threads()
        return tuple(self._read(calls))
