"""Tells whether other programs are on a GPU, and waits for them. Containers hide processes, but not memory or load."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from nightbench.base.errors import GpuFailure
from nightbench.base.files import human_size
from nightbench.guard.runtime import Runtime
from nightbench.model.driver import Driver, Gpu, Usage

IDLE_PERCENT = 10
# Utilisation is an average over up to a second, and freeing memory takes time. Both outlast the previous case.
SETTLE_SECONDS = 1.5
_POLL_SECONDS = 0.1
_STEADY_SAMPLES = 3
_GPU_DEVICES = ("/dev/nvidia", "/dev/dxg")
BUSY = "is busy with another program's work"


class Patience:
    """Waits for a GPU or a core, for as long as --gpu-wait allows."""

    def __init__(self, runtime: Runtime, way_out: str = "choose another with --gpus") -> None:
        self._console, self._seconds, self._way_out = runtime.console, runtime.settings.gpu_wait, way_out
        self._start = time.monotonic()
        self._announced: set[str] = set()

    def wait(self, obstacle: str, may_be_settling: bool) -> None:
        """Pauses for a moment, or gives up. While the card may be settling it is silent, and never gives up."""
        waited = time.monotonic() - self._start
        if not (may_be_settling and waited < SETTLE_SECONDS):
            if waited >= self._seconds:
                raise GpuFailure(f"{obstacle}; gave up after {self._seconds:g} s. Raise --gpu-wait, or {self._way_out}")
            if obstacle not in self._announced:
                self._console.say(f"waiting up to {self._seconds - waited:.0f} s: {obstacle}")
                self._announced.add(obstacle)
        time.sleep(_POLL_SECONDS)


@dataclass(frozen=True)
class Neighbour:
    evidence: str
    computes: bool  # else it only holds memory, or draws a desktop


class Neighbours:
    """Looks for other programs on one card. This process and all below it are ours, and never neighbours."""

    def __init__(self, gpu: Gpu, driver: Driver, in_container: bool = False) -> None:
        self.gpu, self.driver, self._in_container = gpu, driver, in_container
        self._ownership: dict[int, bool | None] = {}
        self._unaccounted_streak = 0

    def usage(self) -> Usage:
        return self.driver.usage(self.gpu.instance or self.gpu.uuid)

    def _is_ours(self, pid: int) -> bool | None:
        """None where the id says nothing: a sandbox lists every process as 1, a container by the host's ids."""
        if pid > 1 and pid not in self._ownership:
            self._ownership[pid] = None
            with suppress(psutil.Error):
                is_below = os.getpid() in (pid, *(parent.pid for parent in psutil.Process(pid).parents()))
                if is_below or not self._in_container:  # what runs in our container is not below us
                    self._ownership[pid] = is_below
        return self._ownership.get(pid)

    def _unknown_may_be_ours(self) -> bool:
        """Whether a process of ours has a GPU open. Of a container we see only the client that a guardian started."""
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError):
                if self._in_container and process.ppid() != os.getpid():
                    return True
                opened = map(os.path.realpath, Path(f"/proc/{process.pid}/fd").iterdir())
                if any(path.startswith(_GPU_DEVICES) for path in opened):
                    return True
        return False

    def has_ours(self) -> bool:
        return any(self._is_ours(process.pid) for process in self.usage().processes)

    def between_cases(self) -> Neighbour | None:
        """Look for a neighbour while no case runs. A server or a waiting worker of ours may be on the card then."""
        usage = self.usage()
        owners = {process.pid: self._is_ours(process.pid) for process in usage.processes}
        is_busy = (usage.percent or 0) > IDLE_PERCENT
        if not (owners or is_busy or _beyond_idle(usage)):
            return None
        ids_tell = bool(owners) and None not in owners.values()
        unknown_are_ours = not ids_tell and self._unknown_may_be_ours()
        others = [pid for pid, ours in owners.items() if ours is False or not (ours or unknown_are_ours or pid <= 1)]
        if others:
            return Neighbour(f"process {min(others)} was on it", is_busy)
        if unknown_are_ours or any(owners.values()):
            return Neighbour(evidence, False) if (evidence := _unaccounted(usage)) else None
        computes = is_busy and bool(owners or not usage.desktop_bytes)
        if used := _beyond_idle(usage):
            return Neighbour(f"{human_size(used)} of its memory was in use", computes)
        return Neighbour(f"it was {usage.percent}% busy", computes) if is_busy else None

    def settled(self, patience: Patience | None = None) -> Neighbour | None:
        """The neighbour that remains once the card has settled. With `patience`, wait until its work has ended."""
        quiet_since = time.monotonic()
        while neighbour := self.between_cases():
            if neighbour.computes and patience:
                patience.wait(f"{self.gpu} {BUSY}", may_be_settling=True)
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since < SETTLE_SECONDS:
                time.sleep(_POLL_SECONDS)
            else:
                break
        return neighbour

    def during_a_case(self, usage: Usage) -> str | None:
        if others := [process.pid for process in usage.processes if self._is_ours(process.pid) is False]:
            return f"process {others[0]} used it during the case"
        # The readings are not simultaneous, so one allocation can make them differ for a moment.
        evidence = _unaccounted(usage)
        self._unaccounted_streak = self._unaccounted_streak + 1 if evidence else 0
        return evidence if self._unaccounted_streak >= _STEADY_SAMPLES else None


def _beyond_idle(usage: Usage, accounted: int = 0) -> int:
    # A desktop keeps memory on the card, and competes only when it makes it busy.
    rest = (usage.memory_bytes or 0) - accounted - usage.desktop_bytes
    return rest if rest > usage.idle_bytes else 0


def _unaccounted(usage: Usage) -> str | None:
    """Describe memory that no listed process holds, if all shares are known. A sandbox's pid 1 may stand for many."""
    sizes = [(process.memory_bytes or 0) if process.pid > 1 else 0 for process in usage.processes]
    if sizes and all(sizes) and (rest := _beyond_idle(usage, sum(sizes))):
        return f"{human_size(rest)} of its memory belonged to no visible process"
    return None
