"""The host's side of the worker protocol: a request file in, a reply file out."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.launch import PACKAGE
from nightbench.guard.child import Child, Ticker
from nightbench.guard.client import Guard

FORMAT = 1
WORKER = PACKAGE / "worker"
STARTUP = WORKER / "startup"


@dataclass(frozen=True)
class Imports:
    """What a job's process may find imported, so that it can be forked from a template."""

    modules: tuple[str, ...] = ("torch", ".function")  # the worker's own begin with a dot
    folders: Sequence[Path] = ()  # that the job puts first on sys.path. They must hide none of those


@dataclass(frozen=True)
class Job:
    folder: Path
    imports: Imports | None = None

    @classmethod
    def create(cls, guard: Guard, name: str, arguments: Mapping[str, object], imports: Imports | None = None) -> "Job":
        job = cls(guard.scratch_folder(name), imports)
        request = {"format": FORMAT, "job": name, "arguments": arguments, "reply": str(job.folder / "reply.json")}
        (job.folder / "request.json").write_text(json.dumps(request), encoding="utf-8")
        return job

    def argv(self, python: str) -> list[str]:
        return [python, str(WORKER / "main.py"), str(self.folder / "request.json")]

    def take_reply(self) -> dict[str, Any] | None:
        """Read the reply, and delete the job's folder. None if the worker died before it could answer."""
        reply = files.read_json_object(self.folder / "reply.json")
        files.remove(self.folder)
        return reply if reply and reply.get("format") == FORMAT else None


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
    """A worker that takes turns with another, and is stopped in between."""

    def __init__(self, child: Child, pipes: list[int], timeout: float, ticker: Ticker) -> None:
        """Only the time in which it may run counts against its `timeout`."""
        self.child, (self._reports, self._words) = child, pipes
        self._timeout, self._ticker = timeout, ticker
        self.report: dict[str, Any] = {}
        self._is_told = False

    def listen(self) -> bool:
        """Waits for its next report, and stops it there. Returns False if it has ended instead."""
        self.child.wait(self._timeout, self._ticker, self._reports)
        if self.child.timed_out:
            self.child.stop()
        if self.child.running:
            self.report = json.loads(os.read(self._reports, 4096))
            self.child.suspend(recount="seconds" not in self.report)  # a set-up may have started processes
        return self.child.running

    def tell(self, word: str) -> bool:
        """`go` asks for the set-up or one turn, `long` for a long one, `stop` for the result, `alone` for the rest."""
        self.send(word)
        self._is_told = False
        return self.child.running and self.listen()

    def send(self, word: str) -> None:
        """Lets it run. The next `tell` waits for the answer."""
        if self.child.running and not self._is_told:
            os.write(self._words, f"{word}\n".encode())
            self.child.resume()
            self._is_told = True
