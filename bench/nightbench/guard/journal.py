"""The undo journal: every change to the machine is written here before it is made.

A journal is a folder with one file per entry. Finishing an entry deletes its file, which works on a full
disk. The owner and its guardian share a lock on the folder, so a journal that can be locked is a dead one.
"""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import psutil

from nightbench.base import files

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
