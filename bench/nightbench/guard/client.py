"""The host's side of the guard: the one way to start a child process or to promise an undo."""

import math
import os
import shlex
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from nightbench.base import files, signals
from nightbench.base.errors import GuardianLost
from nightbench.base.launch import LIFELINE_VARIABLE
from nightbench.base.masking import mask
from nightbench.guard import channel
from nightbench.guard.child import Beside, Child, Link, Ticker, talking
from nightbench.guard.command import Command, Finished
from nightbench.guard.journal import Entry, Journal
from nightbench.guard.output import Output
from nightbench.guard.undo import UNDO_COMMAND_SECONDS, Outcome, UndoTable


class Guard:
    def __init__(self, state_dir: Path | None, table: UndoTable) -> None:
        """With no `state_dir` nothing is journalled: that is for tasks which change nothing."""
        self.table = table
        self.journal = Journal.create(state_dir) if state_dir else None
        self._owner = self.journal.name if self.journal else uuid.uuid4().hex
        self.until_closed = ExitStack()  # unwound after the cleanup
        self.beside: list[Beside] = []
        self._spare_links: list[Link] = []  # to guardians that have no child just now
        self._kept = 0  # the journal's entries up to this number outlast the task that made them
        self._scratch: Path | None = None
        lifeline = os.environ.pop(LIFELINE_VARIABLE, None)
        self._lifeline = int(lifeline) if lifeline else None
        self._link = Link(table.guardian_module, self._owner, self.journal, self._lifeline)
        if self.journal:
            self.record("processes", owner=self._owner)

    def record(self, kind: str, **data: Any) -> Entry:
        assert self.journal, "a task that only plans must change nothing"
        return self.journal.record(kind, **data)

    def hold(self, lock: int) -> None:
        """Share a lock with the guardian, so that it lasts until the task has been cleaned up after."""
        self._send({"do": "hold"}, [lock])

    def remove_at_end(self, path: Path) -> Entry:
        """`path` must not exist yet: the cleanup deletes only what we created."""
        if os.path.lexists(path):
            raise FileExistsError(f"{path} is in the way")
        return self.record("path", path=str(path.absolute()))

    @contextmanager
    def temporary(self, path: Path) -> Iterator[Path]:
        """A name to create something under. Whatever is there after the block, or after a kill, is deleted."""
        entry = self.remove_at_end(path)
        try:
            yield path
        finally:
            with signals.deferred():
                self.undo([entry])

    @property
    def scratch(self) -> Path:
        """A private temporary folder for this task."""
        if self._scratch is None:
            folder = Path(tempfile.gettempdir(), f"nightbench-{uuid.uuid4().hex[:12]}")
            if self.journal:
                self.remove_at_end(folder)
            else:
                self.until_closed.callback(files.remove, folder)
            folder.mkdir(mode=0o700)
            self._scratch = folder
        return self._scratch

    def scratch_folder(self, purpose: str) -> Path:
        return Path(tempfile.mkdtemp(prefix=f"{purpose}-", dir=self.scratch))

    def run(
        self,
        command: Command,
        *,
        log: Path | None = None,
        timeout: float | None = None,
        capture_stdout: bool = False,
        log_captured: bool = False,
        tick: Callable[[], None] = lambda: None,
        echo: Callable[[str], None] | None = None,
    ) -> Finished:
        """Run a child to its end. When this returns or raises, its whole process tree is gone."""
        with self._child(
            self._link, command, log, capture_stdout=capture_stdout, echo=echo, log_captured=log_captured
        ) as child:
            child.wait(timeout or math.inf, Ticker(tick))
            with signals.deferred():
                child.stop()
            return child.finished()

    @contextmanager
    def child(self, command: Command, log: Path) -> Iterator[Child]:
        """A child that lives beside others, and is gone after the block. Each needs a guardian of its own."""
        with ExitStack() as stack:
            with signals.deferred():
                link = self._spare_links.pop() if self._spare_links else Link(self.table.guardian_module, self._owner)
                stack.callback(self._spare_links.append, link)
            yield stack.enter_context(self._child(link, command, log))

    @contextmanager
    def _child(self, link: Link, command: Command, log: Path | None, **output: Any) -> Iterator[Child]:
        with ExitStack() as stack:
            log_file = stack.enter_context(log.open("ab")) if log else None
            if log_file:
                log_file.write(os.fsencode(mask(f"$ {shlex.join(command.argv)}\n")))
            child = Child(link, stack.enter_context(closing(Output(log_file, **output))), self._lost_guardian)
            try:
                child.start(command)
                yield child
            finally:
                with signals.deferred():
                    child.stop()

    def start(self, command: Command, echo: Callable[[str], None]) -> None:
        """Start a child that runs until `close`."""
        with signals.deferred():
            self.beside.append(Beside(Link(self.table.guardian_module, self._owner), command, echo))

    def run_briefly(self, argv: Sequence[str], cwd: str | None = None) -> tuple[int, str]:
        finished = self.run(Command(argv, cwd=Path(cwd) if cwd else None), timeout=UNDO_COMMAND_SECONDS)
        return finished.code, finished.output

    def _send(self, message: channel.Message, descriptors: Sequence[int] = ()) -> None:
        with talking(self._lost_guardian):
            channel.send(self._link.connection, message, descriptors)

    def _lost_guardian(self) -> GuardianLost:
        """The task cannot go on, as its child's fate is unknown. The cleanup gets a new guardian."""
        self._link.leave()
        self._link.connection.close()
        self._link = Link(self.table.guardian_module, self._owner, self.journal, self._lifeline)
        if self.journal:
            self.undo([entry for entry in self.journal.entries() if entry.kind == "processes"])
            with suppress(OSError):
                self.record("processes", owner=self._owner)
        return GuardianLost("the guardian process was killed, so the task was stopped. Run it again")

    def undo(self, entries: Sequence[Entry]) -> Outcome:
        with signals.deferred():
            return self.table.undo(entries, self.run_briefly)

    def keep(self) -> None:
        """What has been journalled and locked so far lasts until `close`, not only until `end_task`."""
        self._kept = self.journal.written if self.journal else 0
        self._send({"do": "keep"})

    def entries_of_task(self) -> list[Entry]:
        return self.journal.due(after=self._kept) if self.journal else []

    def end_task(self) -> None:
        """Frees what one task of a chain used, so that the next can use it. What fails is tried again by `close`."""
        self.undo([entry for entry in self.entries_of_task() if entry.kind != "processes"])
        self._scratch = None
        self._dismiss_spare_guardians()
        with talking(self._lost_guardian):
            channel.send(self._link.connection, {"do": "let go"})
            channel.receive(self._link.connection)
        self.keep()

    def _dismiss_spare_guardians(self) -> None:
        while self._spare_links:
            link = self._spare_links.pop()
            link.leave()
            link.connection.close()

    def close(self) -> Outcome:
        """Undo all that the journal still holds, and let the guardian go."""
        outcome = Outcome()
        with self.until_closed:
            self._dismiss_spare_guardians()
            for process in reversed(self.beside):
                process.end()
            if self.journal:
                outcome = self.undo(self.journal.due())
                self.journal.close()
        self._link.leave()
        self._link.connection.close()
        return outcome
