"""One lock per GPU, and a note of its standing tuning, in a folder that all users share."""

import fcntl
import getpass
import json
import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from nightbench.base import files
from nightbench.base.errors import GpuFailure, failing_as
from nightbench.guard.journal import boot_id

if TYPE_CHECKING:
    from nightbench.guard.runtime import Runtime
    from nightbench.machine.other_processes import Patience
    from nightbench.model.driver import Gpu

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


def _overwrite(descriptor: int, content: dict[str, Any] | None) -> None:
    os.ftruncate(descriptor, 0)
    if content:
        os.pwrite(descriptor, json.dumps(content).encode(), 0)


class GpuLock:
    def __init__(self, lock_dir: Path, uuid: str) -> None:
        self._path, self._is_owner = lock_dir / f"{uuid}.lock", False
        with failing_as(GpuFailure, "open the GPU's lock"):
            self.descriptor = open_shared(self._path)

    def try_acquire(self) -> bool:
        if self._path in _held_here:
            return True
        if not files.try_lock(self.descriptor):
            # A step of a chain may itself start nightbench, and the chain is waiting for that step.
            holder = (files.read_json_object(self._path) or {}).get("pid")
            return any(parent.pid == holder != 1 for parent in psutil.Process().parents())
        self._is_owner = True
        _held_here.add(self._path)
        with suppress(OSError):
            _overwrite(self.descriptor, {"user": user_name(), "pid": os.getpid(), "since": time.strftime("%F %T")})
        return True

    def holder(self) -> str:
        note = files.read_json_object(self._path)
        return f"{note.get('user')} (pid {note.get('pid')}, since {note.get('since')})" if note else "another run"

    def obstacle(self, gpu: "Gpu") -> str:
        return f"{gpu} is in use by {self.holder()}"

    def release(self) -> None:
        if self._is_owner:
            _held_here.remove(self._path)
        # Closing alone would not do: the guardian has the same file open.
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        os.close(self.descriptor)


def is_held_here(lock_dir: Path, uuid: str) -> bool:
    return lock_dir / f"{uuid}.lock" in _held_here


@contextmanager
def holding(gpus: Sequence["Gpu"], runtime: "Runtime", patience: "Patience") -> Iterator[None]:
    with ExitStack() as held:
        # Always in one order, so that two runs cannot each wait for the other.
        for gpu in sorted(gpus, key=lambda gpu: gpu.uuid):
            lock = GpuLock(runtime.settings.lock_dir, gpu.uuid)
            held.callback(lock.release)
            while not lock.try_acquire():
                patience.wait(lock.obstacle(gpu))
            runtime.guard.hold(lock.descriptor)
        yield


def standing_tuning(lock_dir: Path, uuid: str) -> dict[str, Any] | None:
    """What `tune-gpu` set on this GPU since the machine started, for whichever user."""
    note = files.read_json_object(lock_dir / f"{uuid}.tuned")
    return note if note and note.get("boot_id") == boot_id() and isinstance(note.get("settings"), dict) else None


def note_standing_tuning(lock_dir: Path, uuid: str, note: dict[str, Any] | None) -> None:
    descriptor = open_shared(lock_dir / f"{uuid}.tuned")
    try:
        _overwrite(descriptor, note)
    finally:
        os.close(descriptor)
