"""One lock per GPU or pinned core, and a note of a GPU's standing tuning, in a folder that all users share.

They are plain flocks, and not filelock's, as their descriptors are passed to the guardian.
"""

import fcntl
import getpass
import json
import os
import stat
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from nightbench.base import files
from nightbench.base.errors import GpuFailure, failing_as
from nightbench.guard.journal import boot_id
from nightbench.model.driver import Tuning

# A chain holds the GPUs that it has tuned, and its later tasks must not wait for that.
_held_here: set[Path] = set()


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


def open_shared(path: Path) -> int:
    with suppress(FileExistsError):
        path.parent.parent.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir()
        path.parent.chmod(0o1777)
    if not path.exists():
        # Linked into place when it is already open to all, so another user never finds it closed.
        fresh = files.partial_name(path)
        try:
            fresh.touch(exist_ok=False)
            fresh.chmod(0o666)
            with suppress(FileExistsError):
                os.link(fresh, path)
        finally:
            fresh.unlink(missing_ok=True)
    # No O_CREAT: in a sticky folder Linux refuses it on another user's file. No links: we may be root.
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    mode = os.fstat(descriptor).st_mode
    if not stat.S_ISREG(mode) or not mode & stat.S_IWOTH:
        os.close(descriptor)
        raise GpuFailure(f"{path} is not a lock file of nightbench. Remove it")
    return descriptor


def _overwrite(descriptor: int, content: object) -> None:
    os.ftruncate(descriptor, 0)
    if content:
        os.pwrite(descriptor, json.dumps(content).encode(), 0)


class DeviceLock:
    """Takes the lock if it is free, until `held` is closed. Else `holder` says who has it."""

    def __init__(self, lock_dir: Path, name: str, held: ExitStack) -> None:
        self._path = lock_dir / f"{name}.lock"
        with failing_as(GpuFailure, "open a lock"):
            self.descriptor = open_shared(self._path)
        self._is_owner = files.try_lock(self.descriptor)
        held.callback(self._close)
        self.holder = None
        if self._is_owner:
            _held_here.add(self._path)
            with suppress(OSError):
                _overwrite(self.descriptor, {"user": user_name(), "pid": os.getpid(), "since": time.strftime("%F %T")})
        elif self._path not in _held_here:
            note = files.read_json_object(self._path)
            if not note:
                self.holder = "another run"
            # A step of a chain may itself start nightbench, and the chain is waiting for that step.
            elif not any(parent.pid == note.get("pid") != 1 for parent in psutil.Process().parents()):
                self.holder = f"{note.get('user')} (pid {note.get('pid')}, since {note.get('since')})"

    def release(self) -> None:
        if self._is_owner:
            _held_here.remove(self._path)
            self._is_owner = False
        # Closing alone would not do: the guardian has the same file open.
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)

    def _close(self) -> None:
        self.release()
        os.close(self.descriptor)


def is_held_here(lock_dir: Path, uuid: str) -> bool:
    return lock_dir / f"{uuid}.lock" in _held_here


def standing_tuning(lock_dir: Path, uuid: str) -> Tuning | None:
    """What `tune-gpu` set on this GPU since the machine started, for whichever user."""
    note = files.read_json_object(lock_dir / f"{uuid}.tuned") or {}
    if note.get("boot_id") != boot_id() or not isinstance(note.get("settings"), dict):
        return None
    return Tuning(**{name: note[name] for name in vars(Tuning()) if name in note})


def note_standing_tuning(lock_dir: Path, uuid: str, fields: Mapping[str, object] | None) -> None:
    """Write the note that `standing_tuning` reads, or with None clear it. `fields` are those of a `Tuning`."""
    with open(open_shared(lock_dir / f"{uuid}.tuned")) as file:
        _overwrite(file.fileno(), fields and {**fields, "boot_id": boot_id()})
