"""Tells whether others are on a GPU. Containers hide processes, but not memory or load."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from nightbench.base.errors import GpuFailure
from nightbench.base.files import human_size
from nightbench.guard.runtime import Runtime
from nightbench.machine.drivers import driver
from nightbench.model.driver import Gpu, Usage

POLL_SECONDS = 0.1


class Patience:
    def __init__(self, runtime: Runtime) -> None:
        self._console, self._seconds = runtime.console, runtime.settings.gpu_wait
        self._start = time.monotonic()
        self._announced: set[str] = set()

    def wait(self, obstacle: str, grace_seconds: float = 0) -> None:
        """Pauses for a moment, or gives up. Within `grace_seconds` it does so in silence, and never gives up."""
        waited = time.monotonic() - self._start
        if waited >= max(self._seconds, grace_seconds):
            raise GpuFailure(
                f"{obstacle}; gave up after {self._seconds:g} s. Raise --gpu-wait, or choose another with --gpus"
            )
        if waited >= grace_seconds and obstacle not in self._announced:
            self._console.say(f"waiting up to {self._seconds - waited:.0f} s: {obstacle}")
            self._announced.add(obstacle)
        time.sleep(POLL_SECONDS)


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


IDLE_PERCENT = 10
# Utilisation is an average over up to a second, and freeing memory takes time. Both outlast the previous case.
SETTLE_SECONDS = 1.5
_STEADY_SAMPLES = 3


@dataclass(frozen=True)
class Sign:
    text: str
    computes: bool  # else they only hold memory, or draw a desktop


class Company:
    def __init__(self, gpu: Gpu, instance: str | None = None, in_container: bool = False) -> None:
        """A MIG `instance` has its own memory and processes."""
        self.gpu, self._part, self._in_container = gpu, instance or gpu.uuid, in_container
        self._ownership: dict[int, bool | None] = {}
        self._unaccounted_streak = 0

    def usage(self) -> Usage:
        return driver.usage(self._part)

    def _is_ours(self, pid: int) -> bool | None:
        if pid not in self._ownership:
            ours = is_ours(pid)
            # What runs in our container is no descendant of ours.
            self._ownership[pid] = None if self._in_container and not ours else ours
        return self._ownership[pid]

    def _unknown_may_be_ours(self) -> bool:
        return may_be_on_a_gpu(self._in_container)

    def has_ours(self) -> bool:
        return any(self._is_ours(process.pid) for process in self.usage().processes)

    def between_cases(self) -> Sign | None:
        """A server or a waiting worker of ours may be on the card even then."""
        usage = self.usage()
        owners = {process.pid: self._is_ours(process.pid) for process in usage.processes}
        is_busy = (usage.percent or 0) > IDLE_PERCENT
        if not (owners or is_busy or _beyond_idle(usage)):
            return None
        ids_tell = bool(owners) and None not in owners.values()
        unknown_are_ours = not ids_tell and self._unknown_may_be_ours()
        others = [pid for pid, ours in owners.items() if ours is False or not (ours or unknown_are_ours or pid <= 1)]
        if others:
            return Sign(f"process {min(others)} was on it", is_busy)
        if unknown_are_ours or any(owners.values()):
            return Sign(_of_no_process(rest), False) if (rest := _unaccounted(usage)) else None
        computes = is_busy and bool(owners or not usage.desktop_bytes)
        if used := _beyond_idle(usage):
            return Sign(f"{human_size(used)} of its memory was in use", computes)
        return Sign(f"it was {usage.percent}% busy", computes) if is_busy else None

    def settled(self, patience: Patience | None = None) -> Sign | None:
        """The sign that remains once the card has had time to settle. With `patience`, others' work is waited out."""
        quiet_since = time.monotonic()
        while sign := self.between_cases():
            if sign.computes and patience:
                patience.wait(busy_text(self.gpu), SETTLE_SECONDS)
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since < SETTLE_SECONDS:
                time.sleep(POLL_SECONDS)
            else:
                break
        return sign

    def during_a_case(self, usage: Usage) -> str | None:
        if others := [process.pid for process in usage.processes if self._is_ours(process.pid) is False]:
            return f"process {others[0]} used it during the case"
        # The readings are not simultaneous, so one allocation can make them differ for a moment.
        rest = _unaccounted(usage)
        self._unaccounted_streak = self._unaccounted_streak + 1 if rest else 0
        return _of_no_process(rest) if self._unaccounted_streak >= _STEADY_SAMPLES else None


def busy_text(gpu: Gpu) -> str:
    return f"{gpu} is busy with another program's work"


def _of_no_process(size: int) -> str:
    return f"{human_size(size)} of its memory belonged to no visible process"


def _beyond_idle(usage: Usage, accounted: int = 0) -> int:
    # A desktop keeps memory on the card, and competes only when it makes it busy.
    rest = (usage.memory_bytes or 0) - accounted - usage.desktop_bytes
    return rest if rest > usage.idle_bytes else 0


def _unaccounted(usage: Usage) -> int:
    """Known only if every process's share is. A sandbox's process 1 may stand for any number of ours."""
    sizes = [process.memory_bytes or 0 if process.pid > 1 else 0 for process in usage.processes]
    return _beyond_idle(usage, sum(sizes)) if sizes and all(sizes) else 0
