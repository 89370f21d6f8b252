"""Carries out journal entries. The host, its guardian and a later `cleanup` all come here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from nightbench.base import files
from nightbench.base.errors import CleanupIncomplete, Failure, explain_os_error
from nightbench.guard.journal import Entry
from nightbench.guard.processes import end_marked

UNDO_COMMAND_SECONDS = 60.0


class RunCommand(Protocol):
    def __call__(self, argv: Sequence[str], cwd: str | None = None) -> tuple[int, str]:
        """Runs a short command, and returns its exit code and output."""


class Outcome:
    """The descriptions of the steps that a cleanup came to."""

    def __init__(self) -> None:
        self.undone: list[str] = []
        self.failed: list[str] = []
        self.postponed: list[str] = []

    def extend(self, other: "Outcome") -> None:
        self.undone += other.undone
        self.failed += other.failed
        self.postponed += other.postponed

    def raise_if_incomplete(self) -> None:
        if left := self.failed + self.postponed:
            steps = "".join(f"\n  {step}" for step in left)
            raise CleanupIncomplete(
                f"the cleanup is incomplete. These steps stay in the journal; run `cleanup` to try again:{steps}"
            )


class Step(NamedTuple):
    """How to undo one kind of journal entry."""

    description: str  # filled in from the entry's data
    carry_out: Callable[[dict[str, Any], RunCommand], None]


class UndoTable(NamedTuple):
    steps: Mapping[str, Step]  # by the entry's kind, in the order of undoing
    guardian_module: str  # its main() starts a guardian with this table

    def describe(self, entry: Entry) -> str:
        try:
            return self.steps[entry.kind].description.format(**entry.data)
        except KeyError:
            return "read a journal entry"

    def undo(self, entries: Iterable[Entry], run: RunCommand) -> Outcome:
        """A step that fails stays in the journal, and does not stop the others."""
        outcome = Outcome()
        rank = {kind: position for position, kind in enumerate(self.steps)}
        for entry in sorted(entries, key=lambda entry: rank.get(entry.kind, len(rank))):
            try:
                if entry.kind not in self.steps:
                    raise CleanupIncomplete("it is damaged, or from a newer nightbench")
                self.steps[entry.kind].carry_out(entry.data, run)
                entry.finish()
            except Exception as error:
                outcome.failed.append(f"{self.describe(entry)}: {_reason(error)} [{entry.file}]")
            else:
                outcome.undone.append(self.describe(entry))
        return outcome


def end_processes(data: dict[str, Any], _: RunCommand) -> None:
    if survivors := end_marked(data["owner"]):
        raise CleanupIncomplete(f"still running: {', '.join(map(str, survivors))}")


def run_command(data: dict[str, Any], run: RunCommand) -> None:
    code, output = run(data["argv"], data.get("cwd"))
    if code:
        raise CleanupIncomplete(output.strip()[-500:] or f"it exited with code {code}")


def remove_path(data: dict[str, Any], _: RunCommand) -> None:
    files.remove(Path(data["path"]))


def _reason(error: Exception) -> str:
    if isinstance(error, OSError):
        return explain_os_error(error)
    return str(error) if isinstance(error, Failure) else repr(error)
