"""The machine as a run records it, and what else its CPUs did while a case ran."""

import fcntl
import os
import platform
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from nightbench.base.cpus import cpu_info, usable_cpus
from nightbench.base.errors import GpuFailure
from nightbench.guard.journal import boot_id
from nightbench.guard.runtime import Runtime
from nightbench.machine.locks import open_shared
from nightbench.model.driver import UNTUNED, Driver, Gpu
from nightbench.model.run import GpuRecord, MachineRecord

# The kernel counts in ticks of 10 ms, which say little about a shorter case.
_SHORTEST_JUDGED_SECONDS, _SHORTEST_LOOK_SECONDS = 0.5, 0.15
_BUSY_CORES, _BUSY_SHARE, _BUSY_STEAL_PERCENT = 0.5, 0.1, 5.0


def cpu_model() -> str:
    return cpu_info("model name") or platform.processor() or platform.machine()


def describe_machine(gpus: Sequence[Gpu], driver: Driver) -> MachineRecord:
    cards = {gpu.uuid: gpu for gpu in gpus}  # two MIG instances of a card are one card
    return MachineRecord(
        host=socket.gethostname(),
        platform=platform.platform(),
        cpu=cpu_model(),
        cpu_count=len(usable_cpus()),
        memory_bytes=psutil.virtual_memory().total,
        gpus=[GpuRecord.model_validate(gpu, from_attributes=True) for gpu in cards.values()],
        driver=driver.inventory().driver if gpus else None,
        clock_policy=UNTUNED,
    )


class CpuClaim:
    """Lets runs that measure on the same CPUs notice each other, however little load they make.

    A file that all users share has a byte for each CPU. A run holds a shared lock on those of its CPUs, and raises each
    by one as it starts. So a case learns of a run that is there, and also of one that came and went.
    """

    def __init__(self, descriptor: int, cpus: Collection[int]) -> None:
        self._descriptor, self._cpus = descriptor, sorted(cpus)
        for cpu, count in zip(self._cpus, self.arrivals(), strict=True):
            fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, cpu)
            os.pwrite(descriptor, bytes([(count + 1) % 256]), cpu)

    def arrivals(self) -> list[int]:
        """Changes whenever another run begins to measure on one of our CPUs."""
        counts = os.pread(self._descriptor, self._cpus[-1] + 1, 0).ljust(self._cpus[-1] + 1, b"\0")
        return [counts[cpu] for cpu in self._cpus]

    def is_shared(self) -> bool:
        for cpu in self._cpus:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, cpu)
            except (BlockingIOError, PermissionError):
                return True
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH, 1, cpu)
        return False


def claim_cpus(cpus: Collection[int], runtime: Runtime, held: ExitStack) -> CpuClaim | None:
    # The cells of `submit` were asked to run side by side, and are judged by the load alone.
    if "SUBMITIT_EXECUTOR" not in os.environ:
        try:
            descriptor = open_shared(runtime.settings.lock_dir / f"cpus-{boot_id()}.lock")
            held.callback(os.close, descriptor)
            return CpuClaim(descriptor, cpus)
        except (OSError, GpuFailure) as error:
            runtime.console.warn(f"another run on these CPUs may go unnoticed: {error}")
    return None


def _busy_and_stolen_seconds(cpus: list[int]) -> tuple[float, float]:
    every = psutil.cpu_times(percpu=True)
    times = [every[cpu] for cpu in cpus] if max(cpus) < len(every) else every
    return sum(t.user + t.nice + t.system for t in times), sum(getattr(t, "steal", 0.0) for t in times)


def our_cpu_seconds() -> float:
    """The CPU time of this process and all below it. One that has ended counts in its parent's figure."""
    total, this = 0.0, psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _governor(cpu: int) -> str | None:
    with suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_governor").read_text().strip()
    return None


class LoadWatch:
    def __init__(self, in_container: bool, claim: CpuClaim | None = None, cpus: Sequence[int] = ()) -> None:
        """Begin to watch the CPUs. In a container a case's CPU time is unknown, and so is the others' share."""
        self._cpus, self._claim = list(cpus) or usable_cpus(), claim
        self._arrivals = claim and claim.arrivals()
        self._began_shared = bool(claim and claim.is_shared())
        self._load_before = os.getloadavg()[0]
        self._ours = None if in_container else our_cpu_seconds()
        self._start = time.monotonic()
        self._busy, self._stolen = _busy_and_stolen_seconds(self._cpus)

    def _others(self, seconds: float, busy: float) -> float | None:
        """How many cores other processes have used."""
        if self._ours is None:
            return None
        return round(max(0.0, busy - self._busy - (our_cpu_seconds() - self._ours)) / seconds, 2)

    def _are_many(self, others: float | None) -> bool:
        return others is not None and others >= max(_BUSY_CORES, _BUSY_SHARE * len(self._cpus))

    def has_seen_others(self) -> bool:
        """Whether other processes have kept the CPUs busy so far."""
        time.sleep(max(0.0, self._start + _SHORTEST_LOOK_SECONDS - time.monotonic()))
        seconds = time.monotonic() - self._start
        return self._are_many(self._others(seconds, _busy_and_stolen_seconds(self._cpus)[0]))

    def finish(self) -> tuple[dict[str, object], str]:
        """Returns the telemetry and why the CPUs count as busy, if they do."""
        seconds = time.monotonic() - self._start
        busy, stolen = _busy_and_stolen_seconds(self._cpus)
        steal_percent = 100 * (stolen - self._stolen) / (seconds * len(self._cpus))
        others = self._others(seconds, busy) if seconds >= _SHORTEST_JUDGED_SECONDS else None
        reasons = []
        if self._claim and (self._began_shared or self._claim.arrivals() != self._arrivals):
            reasons.append("another run of nightbench measured on these CPUs at the same time")
        if self._are_many(others):
            reasons.append(f"other processes used {others:.1f} of {len(self._cpus)} cores")
        if seconds >= _SHORTEST_JUDGED_SECONDS and steal_percent >= _BUSY_STEAL_PERCENT:
            reasons.append(f"the hypervisor took {steal_percent:.0f}% of the CPU time")
        telemetry: dict[str, object] = {
            "governor": _governor(self._cpus[0]),
            "load_before": self._load_before,
            "load_after": os.getloadavg()[0],
            "steal_percent": round(steal_percent, 2),
            "cores_used_by_others": others,
        }
        return telemetry, ", and ".join(reasons)
