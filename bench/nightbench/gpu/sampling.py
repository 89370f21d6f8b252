"""Samples a GPU while a case runs, and judges whether the case had the card to itself at full speed."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from nightbench.files import human_size
from nightbench.gpu import nvml
from nightbench.gpu.nvml import Gpu

# The other bits (idle, and the clocks that we set ourselves) are no loss of speed.
_POWER_CAP = "power cap"
_SLOWDOWNS = {
    0x04: _POWER_CAP,
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
# A healthy card touches its power cap now and then. Flagging that would leave a series with no baseline.
_CAPPED_SHARE = 0.2
_ABOVE_THE_LOCK = 1.02
_MOST_STORED = 512
_IDLE_BYTES, _IDLE_BYTES_WITH_RESERVE = 256 << 20, 1 << 30
_IDLE_PERCENT = 10
# Utilisation is an average over up to a second, and freeing memory takes time. Both outlast the previous case.
_SETTLE_SECONDS = 1.5
_STEADY_SAMPLES = 3
_GPU_IS_LOST = 15

# Says of a process id whether it is the case's (True), someone else's (False), or unknown here (None).
IsOurs = Callable[[int], bool | None]


class GpuSampler:
    def __init__(self, gpu: Gpu, is_ours: IsOurs, instance: str | None = None, locked_clock: int | None = None) -> None:
        """A MIG `instance` has its own memory and processes, and the card's clocks."""
        self._gpu, self._uuid, self._is_ours = gpu, gpu.uuid, is_ours
        self._used_part, self._locked_clock = instance or gpu.uuid, locked_clock
        self._busy_count = self._highest_clock = 0
        self._samples: list[dict[str, Any]] = []
        self._count, self._stride = 0, 1
        self._slowdowns: Counter[str] = Counter()
        self._ownership: dict[int, bool | None] = {}
        self._unaccounted_streak = 0
        self._shared = self._use_by_others("before the case")
        self._lost = False
        self._start = time.monotonic()

    def _processes(self, kind: str = "Compute") -> dict[int, int | None]:
        return {p.pid: p.usedGpuMemory for p in nvml.ask(self._used_part, f"Get{kind}RunningProcesses") or []}

    def _utilisation(self) -> int | None:
        rates = nvml.ask(self._used_part, "GetUtilizationRates")
        return rates.gpu if rates else None

    def _beyond_idle(self, accounted: int = 0) -> int:
        used, without_reserve = nvml.memory_used(self._used_part)
        # A desktop keeps memory on the card, and competes only when it makes it busy.
        rest = (used or 0) - accounted - sum(filter(None, self._processes("Graphics").values()))
        return rest if rest > (_IDLE_BYTES if without_reserve else _IDLE_BYTES_WITH_RESERVE) else 0

    def _use_by_others(self, when: str) -> str | None:
        """For moments when nothing of ours runs. Containers hide processes, but not memory or load."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (sign := self._sign_of_use()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return sign and f"{sign} {when}"

    def _sign_of_use(self) -> str | None:
        if processes := self._processes():
            return f"process {min(processes)} was on it"
        if used := self._beyond_idle():
            return f"{human_size(used)} of its memory was in use"
        percent = self._utilisation() or 0
        return f"it was {percent}% busy" if percent > _IDLE_PERCENT else None

    def sample(self) -> None:
        try:
            sm_clock = nvml.call(self._uuid, "GetClockInfo", nvml.SM)
        except nvml.NvmlError as error:
            sm_clock, self._lost = None, self._lost or error.code == _GPU_IS_LOST
        reasons = nvml.ask(self._uuid, "GetCurrentClocksEventReasons")
        if reasons is None:
            reasons = nvml.ask(self._uuid, "GetCurrentClocksThrottleReasons")
        slowdowns = [name for bit, name in _SLOWDOWNS.items() if (reasons or 0) & bit]
        self._slowdowns.update(slowdowns)
        self._busy_count += bool(slowdowns) or (self._utilisation() or 0) > _IDLE_PERCENT
        self._highest_clock = max(self._highest_clock, sm_clock or 0)
        self._shared = self._shared or self._company()
        if self._count % self._stride == 0:
            self._store(sm_clock, reasons)
        self._count += 1

    def _store(self, sm_clock: int | None, reasons: int | None) -> None:
        milliwatts = nvml.ask(self._uuid, "GetPowerUsage")
        self._samples.append(
            {
                "seconds": round(time.monotonic() - self._start, 2),
                "sm_mhz": sm_clock,
                "memory_mhz": nvml.ask(self._uuid, "GetClockInfo", nvml.MEMORY),
                "temperature_c": nvml.ask(self._uuid, "GetTemperature", 0),
                "power_w": None if milliwatts is None else milliwatts / 1000,
                "memory_used_bytes": nvml.memory_used(self._used_part)[0],
                "utilisation_percent": self._utilisation(),
                "clock_event_reasons": reasons,
            }
        )
        if len(self._samples) > _MOST_STORED:
            self._samples, self._stride = self._samples[::2], self._stride * 2

    def _company(self) -> str | None:
        processes = self._processes()
        for pid in processes.keys() - self._ownership.keys():
            self._ownership[pid] = self._is_ours(pid)
        if others := [pid for pid in processes if self._ownership[pid] is False]:
            return f"process {others[0]} used it during the case"
        sizes = [size for size in processes.values() if size is not None]
        rest = self._beyond_idle(sum(sizes)) if sizes and len(sizes) == len(processes) else 0
        # The two readings are not simultaneous, so one allocation can make them differ for a moment.
        self._unaccounted_streak = self._unaccounted_streak + 1 if rest else 0
        if self._unaccounted_streak >= _STEADY_SAMPLES:
            return f"{human_size(rest)} of its memory belonged to no visible process"
        return None

    def finish(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Returns the telemetry and the flags."""
        if not self._count:
            self.sample()
        flags = {}
        for name, count in reversed(self._slowdowns.most_common()):
            if name != _POWER_CAP or count >= _CAPPED_SHARE * self._busy_count:
                flags["throttled"] = f"{self._gpu}: {name} in {count} of {self._count} samples. Try a lower --clock"
        if self._locked_clock and self._highest_clock > _ABOVE_THE_LOCK * self._locked_clock:
            clocks = f"{self._highest_clock} MHz, above its lock of {self._locked_clock}"
            flags["unlocked"] = f"{self._gpu} ran at {clocks}: someone reset it, or the driver was reloaded"
        if shared := self._shared or self._use_by_others("after the case"):
            flags["shared"] = f"{self._gpu}: {shared}"
        if self._lost:
            flags["gpu-lost"] = f"{self._gpu} fell off the bus"
        columns = {key: [sample[key] for sample in self._samples] for key in self._samples[0]}
        return {"uuid": self._uuid, **columns}, flags
