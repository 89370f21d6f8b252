"""The host's half of a worker that takes turns. It runs only between the host's word and its next report."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from nightbench.guard.child import Child, Ticker

_PIPES = ("reports", "words")


@contextmanager
def pipes_in(folder: Path) -> Iterator[list[int]]:
    with ExitStack() as stack:
        pipes = []
        for name in _PIPES:
            os.mkfifo(folder / name)
            pipes.append(os.open(folder / name, os.O_RDWR))  # both ends, so that neither side's open waits
            stack.callback(os.close, pipes[-1])
        yield pipes


class Player:
    def __init__(self, child: Child, pipes: list[int], timeout: float, ticker: Ticker) -> None:
        """Only the time in which it may run counts against its `timeout`."""
        self.child, (self._reports, self._words) = child, pipes
        self._seconds_left, self._ticker = timeout, ticker
        self.report: dict[str, Any] = {}

    def listen(self) -> bool:
        """Waits for its next report, and stops it there. Returns False if it has ended instead."""
        start = time.monotonic()
        self.child.wait(self._seconds_left, self._ticker, self._reports)
        self._seconds_left -= time.monotonic() - start
        if self.child.timed_out:
            self.child.stop()
        if self.child.running:
            self.report = json.loads(os.read(self._reports, 4096))
            self.child.suspend(recount="seconds" not in self.report)  # a set-up may have started processes
        return self.child.running

    def tell(self, word: str) -> bool:
        """`go` asks for the set-up or one turn, `stop` for the result, and `alone` for all the rest without turns."""
        if not self.child.running:
            return False
        os.write(self._words, f"{word}\n".encode())
        self.child.resume()
        return self.listen()
