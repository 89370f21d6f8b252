"""The host's side of the guard: the one way to start a child process or to promise an undo."""

import math
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from nightbench.base import files, signals
from nightbench.base.errors import GuardianLost
from nightbench.base.launch import LIFELINE_VARIABLE
from nightbench.base.masking import mask
from nightbench.guard.child import BackgroundChild, Child, GuardedChild, Link, Ticker
from nightbench.guard.command import Command, Finished, Output
from nightbench.guard.forks import Forks
from nightbench.guard.guardian import Order
from nightbench.guard.journal import UNDO_COMMAND_SECONDS, Entry, Journal, Outcome, UndoTable


def _opened(log: Path, command: Command) -> BinaryIO:
    file = log.open("ab")
    file.write(os.fsencode(mask(f"$ {shlex.join(command.argv)}\n")))
    return file


class Guard:
    def __init__(self, state_dir: Path | None, table: UndoTable) -> None:
        """With no `state_dir` nothing is journalled: that is for tasks which change nothing."""
        self.table = table
        self.journal = Journal.create(state_dir) if state_dir else None
        self._owner = self.journal.folder.name if self.journal else files.unique_id()
        self.until_closed = ExitStack()  # unwound after the cleanup
        self.beside: list[BackgroundChild] = []
        self._spare_links: list[Link] = []  # to guardians that have no child just now
        self.forks = Forks(self._template)
        self._kept = 0  # the journal's entries up to this number outlast the task that made them
        self._scratch: Path | None = None
        lifeline = os.environ.pop(LIFELINE_VARIABLE, None)
        self._lifeline = int(lifeline) if lifeline else None
        self._link: Link | None = None
        if self.journal or lifeline:  # otherwise a guardian has nothing to do until a child starts
            self._guardian()
        if self.journal:
            self.record("processes", owner=self._owner)

    def record(self, kind: str, **data: Any) -> Entry:
        assert self.journal, "a task that only plans must change nothing"
        return self.journal.record(kind, **data)

    def hold(self, lock: int) -> None:
        """Share a lock with the guardian, so that it lasts until the task has been cleaned up after."""
        self._guardian().send(Order.HOLD, [lock])

    def remove_at_end(self, path: Path) -> Entry:
        """Have the cleanup delete `path`. It must not exist yet, so that only what we created is deleted."""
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
            self.undo([entry])

    @property
    def scratch(self) -> Path:
        """A private temporary folder for this task."""
        if self._scratch is None:
            folder = Path(tempfile.gettempdir(), f"nightbench-{files.unique_id()}")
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
        tick: Callable[[], None] = lambda: None,
        is_timed: bool = False,
        **output: Any,
    ) -> Finished:
        """Run a child to its end. When this returns or raises, its whole process tree is gone.

        `output` takes the options of `Output`: `capture_stdout`, `log_captured` and `echo`.
        """
        with self.child(replace(command, is_timed=is_timed), log, beside_others=False, **output) as child:
            child.wait(timeout or math.inf, Ticker(tick))
            child.stop()
            return child.finished()

    @contextmanager
    def child(self, command: Command, log: Path | None, beside_others: bool = True, **options: Any) -> Iterator[Child]:
        """Start a child that is gone after the block. One that lives `beside_others` gets a guardian of its own."""
        with ExitStack() as stack:
            log_file = stack.enter_context(_opened(log, command)) if log else None
            output = stack.enter_context(closing(Output(log_file, **options)))
            if child := self.forks.start(command, output):
                stack.callback(child.stop)
            else:
                link = self._borrow_guardian(stack) if beside_others else self._guardian()
                child = GuardedChild(link, command, self._owner, output)
                stack.callback(child.stop)
                child.start()
            yield child

    def _borrow_guardian(self, stack: ExitStack) -> Link:
        with signals.deferred():
            link = self._spare_links.pop() if self._spare_links else self._extra_guardian()
            stack.callback(self._spare_links.append, link)
        return link

    @contextmanager
    def _template(self, command: Command, stdin: int) -> Iterator[GuardedChild]:
        command = replace(command, cwd=self.scratch)
        with ExitStack() as stack:
            link = self._borrow_guardian(stack)
            child = GuardedChild(link, command, self._owner, stack.enter_context(closing(Output())))
            stack.callback(child.stop)
            child.start(stdin=stdin)
            yield child

    def start(self, command: Command, echo: Callable[[str], None]) -> BackgroundChild:
        """Start a child that runs until `close`."""
        with signals.deferred():
            child = BackgroundChild(self._extra_guardian(), command, self._owner, Output(echo=echo))
            child.start()
            self.beside.append(child)
        return child

    @contextmanager
    def server(self, command: Command, log: Path) -> Iterator[BackgroundChild]:
        """A child whose output is logged while we wait for others. Its tree ends with it, or after the block."""
        with ExitStack() as stack:
            with signals.deferred():
                output = Output(stack.enter_context(_opened(log, command)))
                child = BackgroundChild(self._extra_guardian(), command, self._owner, output)
                child.start(lingers=False)
                stack.callback(child.end)
            yield child

    def run_briefly(self, argv: Sequence[str], cwd: str | None = None) -> tuple[int, str]:
        finished = self.run(Command(argv, cwd=Path(cwd) if cwd else None), timeout=UNDO_COMMAND_SECONDS)
        return finished.code, finished.output

    def _guardian(self) -> Link:
        with signals.deferred():
            self._link = self._link or Link(self.table.guardian_module, self._on_loss, self.journal, self._lifeline)
        return self._link

    def _extra_guardian(self) -> Link:
        """Start a guardian. It ends all below it after a child, so children that live at once need one each."""
        return Link(self.table.guardian_module, self._on_loss)

    def _on_loss(self) -> None:
        """Ends what the dead guardian had started. The cleanup gets a new guardian."""
        self._dismiss_guardian()
        self._guardian()
        if self.journal:
            self.undo([entry for entry in self.journal.entries() if entry.kind == "processes"])
            with suppress(OSError):
                self.record("processes", owner=self._owner)

    def undo(self, entries: Sequence[Entry]) -> Outcome:
        with signals.deferred():
            return self.table.undo(entries, self.run_briefly)

    def keep(self) -> None:
        """What has been journalled and locked so far lasts until `close`, not only until `end_task`."""
        self._kept = self.journal.written if self.journal else 0
        self._guardian().send(Order.KEEP)

    def entries_of_task(self) -> list[Entry]:
        return self.journal.due(after=self._kept) if self.journal else []

    def end_task(self) -> None:
        """Frees what one task of a chain used, so that the next can use it. What fails is tried again by `close`."""
        self.forks.close()
        self.undo([entry for entry in self.entries_of_task() if entry.kind != "processes"])
        self._scratch = None
        self._dismiss_spare_guardians()
        self._guardian().release()
        self.keep()

    def _dismiss_spare_guardians(self) -> None:
        while self._spare_links:
            self._spare_links.pop().leave()

    def _dismiss_guardian(self) -> None:
        if self._link:
            self._link.leave()
            self._link = None

    def close(self) -> Outcome:
        """Undo all that the journal still holds, and let the guardian go."""
        outcome = Outcome()
        with self.until_closed:
            with suppress(GuardianLost):  # the journal ends what that leaves
                self.forks.close()
            self._dismiss_spare_guardians()
            for process in reversed(self.beside):
                process.end()
            if self.journal:
                outcome = self.undo(self.journal.due())
                self.journal.close()
        self._dismiss_guardian()
        return outcome
