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

from nightbench import files
from nightbench.errors import GpuFailure, failing_as
from nightbench.guard.journal import boot_id

if TYPE_CHECKING:
    from nightbench.gpu.nvml import Gpu
    from nightbench.runtime import Runtime

_POLL_SECONDS = 0.1


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid {os.getuid()}"


def _open_shared(path: Path) -> int:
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
        self._path = lock_dir / f"{uuid}.lock"
        with failing_as(GpuFailure, "open the GPU's lock"):
            self.descriptor = _open_shared(self._path)

    def try_acquire(self) -> bool:
        if not files.try_lock(self.descriptor):
            return False
        with suppress(OSError):
            _overwrite(self.descriptor, {"user": user_name(), "pid": os.getpid(), "since": time.strftime("%F %T")})
        return True

    def holder(self) -> str:
        note = files.read_json_object(self._path)
        return f"{note.get('user')} (pid {note.get('pid')}, since {note.get('since')})" if note else "another run"

    def release(self) -> None:
        # Closing alone would not do: the guardian has the same file open.
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        os.close(self.descriptor)


@contextmanager
def holding(gpus: Sequence["Gpu"], runtime: "Runtime") -> Iterator[None]:
    deadline = time.monotonic() + runtime.settings.gpu_wait
    with ExitStack() as held:
        # Always in one order, so that two runs cannot each wait for the other.
        for gpu in sorted(gpus, key=lambda gpu: gpu.uuid):
            lock = GpuLock(runtime.settings.lock_dir, gpu.uuid)
            held.callback(lock.release)
            _wait_for(lock, gpu, deadline, runtime)
            runtime.guard.hold(lock.descriptor)
        yield


def _wait_for(lock: GpuLock, gpu: "Gpu", deadline: float, runtime: "Runtime") -> None:
    announced = None
    while not lock.try_acquire():
        holder = lock.holder()
        if time.monotonic() >= deadline:
            raise GpuFailure(
                f"{gpu} is in use by {holder}; gave up after {runtime.settings.gpu_wait:g} s. "
                "Raise --gpu-wait, or choose another with --gpus"
            )
        if holder != announced:
            runtime.console.say(f"waiting up to {deadline - time.monotonic():.0f} s for {gpu}, in use by {holder}")
            announced = holder
        time.sleep(_POLL_SECONDS)


def standing_tuning(lock_dir: Path, uuid: str) -> dict[str, Any] | None:
    """What `tune-gpu` set on this GPU since the machine started, for whichever user."""
    note = files.read_json_object(lock_dir / f"{uuid}.tuned")
    return note if note and note.get("boot_id") == boot_id() and isinstance(note.get("settings"), dict) else None


def note_standing_tuning(lock_dir: Path, uuid: str, note: dict[str, Any] | None) -> None:
    descriptor = _open_shared(lock_dir / f"{uuid}.tuned")
    try:
        _overwrite(descriptor, note)
    finally:
        os.close(descriptor)
