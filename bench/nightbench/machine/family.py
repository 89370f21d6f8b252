"""The chain's own processes: this one and all below it. They are never company."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_GPU_DEVICES = ("/dev/nvidia", "/dev/dxg")


def is_ours(pid: int) -> bool | None:
    """None for a number that says nothing here: a sandbox lists every process as 1, a container by the host's ids."""
    if pid <= 1:
        return None
    try:
        return os.getpid() in (pid, *(parent.pid for parent in psutil.Process(pid).parents()))
    except psutil.Error:
        return None


def may_be_on_a_gpu(in_container: bool) -> bool:
    """For when the driver's process ids do not tell. Of a container we see only the client that a guardian started."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if in_container and process.ppid() != os.getpid():
                return True
            if any(map(_is_gpu_device, Path(f"/proc/{process.pid}/fd").iterdir())):
                return True
    return False


def _is_gpu_device(descriptor: Path) -> bool:
    with suppress(OSError):
        return os.readlink(descriptor).startswith(_GPU_DEVICES)
    return False


def cpu_seconds() -> float:
    """A process that has ended counts in its parent's figure."""
    total, this = 0.0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total
