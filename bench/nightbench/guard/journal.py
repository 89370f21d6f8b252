"""The undo journal: every change to the machine is written here before it is made.

A journal is a folder with one file per entry. Finishing an entry deletes its file, which works on a full
disk. The owner and its guardian share a lock on the folder, so a journal that can be locked is a dead one.
"""

import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import psutil

from nightbench.base import files
from nightbench.base.errors import CleanupIncomplete, Failure, explain_os_error
from nightbench.guard.processes import end_marked

FORMAT = 1
_OWNER, _LOCK, _STANDING = "owner.json", "lock", "standing"
_ABANDONED_AFTER_SECONDS = 60


@cache
def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return str(round(psutil.boot_time()))


class Entry(NamedTuple):  # no dataclass: importing those would delay every guardian
    kind: str
    data: dict[str, Any]
    file: Path

    def finish(self) -> None:
        self.file.unlink(missing_ok=True)


class Journal:
    def __init__(self, folder: Path, lock: int) -> None:
        self.folder, self.lock, self.written = folder, lock, 0

    @classmethod
    def create(cls, state_dir: Path) -> Self:
        root = _root(state_dir)
        root.mkdir(parents=True, exist_ok=True, mode=0o700)
        folder = root / f"{time.time_ns():020}-{files.unique_id()}"
        folder.mkdir(mode=0o700)
        try:
            lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
            files.try_lock(lock)
            owner = {"format": FORMAT, "host": socket.gethostname(), "boot_id": boot_id(), "pid": os.getpid()}
            files.write_json(folder / _OWNER, owner)
        except OSError:
            files.remove(folder)
            raise
        return cls(folder, lock)

    def make_standing(self) -> None:
        """Let its GPU settings outlive their owner, as those of `tune-gpu` do."""
        (self.folder / _STANDING).touch()

    def record(self, kind: str, **data: Any) -> Entry:
        self.written += 1
        entry = Entry(kind, data, self.folder / f"{self.written:08}.entry")
        files.write_json(entry.file, {"format": FORMAT, "kind": kind, "data": data})
        return entry

    def entries(self, after: int = 0) -> list[Entry]:
        """Newest first, so that of two records of one setting the first is applied last, and wins."""
        entries = []
        for file in sorted(self.folder.glob("*.entry"), reverse=True):
            if after and int(file.stem) <= after:
                break
            content = files.read_json_object(file) or {}
            if content.get("format") == FORMAT and isinstance(content.get("data"), dict):
                entries.append(Entry(str(content.get("kind")), content["data"], file))
            else:
                entries.append(Entry("unreadable", {}, file))
        return entries

    def due(self, after: int = 0) -> list[Entry]:
        """The entries to undo when the owner ends."""
        is_standing = (self.folder / _STANDING).exists()
        return [entry for entry in self.entries(after) if not (entry.kind == "gpu" and is_standing)]

    def close(self) -> None:
        if not self.entries():
            with suppress(OSError):
                files.remove(self.folder)
        os.close(self.lock)


def _root(state_dir: Path) -> Path:
    return state_dir / f"journal-{os.getuid()}"


def dead_journals(state_dir: Path, tidy: bool = True) -> Iterator[Journal]:
    """This machine's journals that have no live owner, newest first. Each is locked while it is yielded."""
    for folder in sorted(_root(state_dir).glob("*-*"), reverse=True):
        owner = files.read_json_object(folder / _OWNER)
        try:
            if owner is None and time.time() - folder.stat().st_mtime < _ABANDONED_AFTER_SECONDS:
                continue  # being created just now
            # A home folder may be shared between hosts. Containers change the name, but share the boot.
            if owner and owner.get("host") != socket.gethostname() and owner.get("boot_id") != boot_id():
                continue
            if (lock := files.lock_if_free(folder / _LOCK, 0o600)) is None:
                continue
        except (FileNotFoundError, NotADirectoryError):
            continue
        journal = Journal(folder, lock)
        try:
            yield journal
        finally:
            if tidy:
                journal.close()
            else:
                os.close(lock)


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
