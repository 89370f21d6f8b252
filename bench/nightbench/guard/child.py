"""The host's hold on one child process, which a guardian runs for it."""

import math
import os
import select
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

from nightbench.base import signals
from nightbench.base.errors import GuardianLost
from nightbench.base.masking import mask
from nightbench.guard import channel, processes
from nightbench.guard.command import Command, Finished
from nightbench.guard.link import Link
from nightbench.guard.output import Output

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
