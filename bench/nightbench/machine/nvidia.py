"""NVIDIA's driver: NVML, and `sudo -n nvidia-smi` for changes without root."""

from collections.abc import Callable, Sequence
from typing import Any

from nightbench.base.errors import GpuFailure
from nightbench.machine import nvml
from nightbench.model.driver import (
    APP_CLOCKS,
    LOCKED_CLOCK,
    PERSISTENCE,
    POWER_CAP,
    POWER_LIMIT,
    Driver,
    Inventory,
    Limits,
    NotAvailable,
    Process,
    Refused,
    Sensors,
    Usage,
)

_SMI_NOT_AVAILABLE = 3
_NO_PERMISSION_CODES = (1, 4, 127)  # sudo's refusal, nvidia-smi's, and no sudo at all
_IDLE_BIT, _BRAKE_BITS = 0x01, 0x08 | 0x40 | 0x80
_SLOWDOWNS = {
    0x04: POWER_CAP,
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_IDLE_BYTES, _IDLE_BYTES_WITH_RESERVE = 256 << 20, 1 << 30
_READERS: dict[str, Callable[[str], Any]] = {
    PERSISTENCE: lambda uuid: nvml.call(uuid, "GetPersistenceMode"),
    POWER_LIMIT: lambda uuid: nvml.call(uuid, "GetPowerManagementLimit"),
    APP_CLOCKS: lambda uuid: [nvml.call(uuid, "GetApplicationsClock", kind) for kind in (nvml.MEMORY, nvml.GRAPHICS)],
}


class Nvidia(Driver):
    def inventory(self) -> Inventory:
        return nvml.inventory()

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        # CUDA counts the fastest card first, unless it is told to count as NVML does.
        order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if any(map(str.isdecimal, names)) else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), **order}

    def is_partitioned(self, uuid: str) -> bool:
        current, _pending = nvml.ask(uuid, "GetMigMode") or (0, 0)
        return bool(current)

    def card_of(self, partition: str) -> str | None:
        return nvml.parent_of_mig(partition)

    def limits(self, uuid: str) -> Limits:
        memory_clocks = nvml.ask(uuid, "GetSupportedMemoryClocks") or []
        power = nvml.ask(uuid, "GetPowerManagementLimitConstraints")
        return Limits(
            steps={memory: nvml.ask(uuid, "GetSupportedGraphicsClocks", memory) or [] for memory in memory_clocks},
            boost_mhz=nvml.ask(uuid, "GetMaxClockInfo", nvml.SM),
            default_mhz=nvml.ask(uuid, "GetDefaultApplicationsClock", nvml.GRAPHICS),
            milliwatts=(power[0], power[1]) if power else None,
        )

    def sensors(self, uuid: str) -> Sensors:
        try:
            sm_mhz, lost = nvml.call(uuid, "GetClockInfo", nvml.SM), False
        except nvml.NvmlError as error:
            sm_mhz, lost = None, error.code == nvml.GPU_IS_LOST
        reasons = nvml.ask(uuid, "GetCurrentClocksEventReasons")
        if reasons is None:
            reasons = nvml.ask(uuid, "GetCurrentClocksThrottleReasons")
        bits, milliwatts = reasons or 0, nvml.ask(uuid, "GetPowerUsage")
        return Sensors(
            sm_mhz=sm_mhz,
            memory_mhz=nvml.ask(uuid, "GetClockInfo", nvml.MEMORY),
            temperature_c=nvml.ask(uuid, "GetTemperature", 0),
            power_w=None if milliwatts is None else milliwatts / 1000,
            reasons=reasons,
            slowdowns=tuple(name for bit, name in _SLOWDOWNS.items() if bits & bit),
            braked=bool(bits & _BRAKE_BITS),
            idle=bool(bits & _IDLE_BIT),
            lost=lost,
        )

    def usage(self, uuid: str) -> Usage:
        used, without_reserve = nvml.memory_used(uuid)
        rates = nvml.ask(uuid, "GetUtilizationRates")
        computing, drawing = (nvml.ask(uuid, f"Get{kind}RunningProcesses") or [] for kind in ("Compute", "Graphics"))
        return Usage(
            # A process that computes always holds memory, so 0 means that the driver does not know how much.
            processes=[Process(process.pid, process.usedGpuMemory or None) for process in computing],
            percent=rates.gpu if rates else None,
            memory_bytes=used,
            idle_bytes=_IDLE_BYTES if without_reserve else _IDLE_BYTES_WITH_RESERVE,
            desktop_bytes=sum(process.usedGpuMemory or 0 for process in drawing),
        )

    def errors(self) -> dict[str, str]:
        return dict(nvml.unanswered)

    def read(self, uuid: str, setting: str) -> Any:
        try:
            return _READERS[setting](uuid)
        except nvml.NvmlError as error:
            raise (NotAvailable if error.code in nvml.NOT_AVAILABLE else GpuFailure)(str(error)) from error

    def change(self, uuid: str, setting: str, value: Any, run: Callable[[Sequence[str]], tuple[int, str]]) -> None:
        nvml_call, smi_arguments = _ways_to_set(uuid, setting, value)
        try:
            nvml.call(uuid, *nvml_call)
            return
        except nvml.NvmlError as error:
            if error.code != nvml.NO_PERMISSION:
                raise (NotAvailable if error.code in nvml.NOT_AVAILABLE else Refused)(str(error)) from error
        _raise_for_smi(*run(["sudo", "-n", "nvidia-smi", "-i", uuid, *smi_arguments]))


def _ways_to_set(uuid: str, setting: str, value: Any) -> tuple[tuple[Any, ...], list[str]]:
    """The NVML call, and the nvidia-smi arguments that do the same."""
    if setting == PERSISTENCE:
        return ("SetPersistenceMode", value), ["-pm", str(value)]
    if setting == POWER_LIMIT:
        return ("SetPowerManagementLimit", value), ["-pl", f"{value / 1000:g}"]
    if setting == LOCKED_CLOCK:
        if value is None:
            return ("ResetGpuLockedClocks",), ["-rgc"]
        return ("SetGpuLockedClocks", value, value), ["-lgc", f"{value},{value}"]
    # Setting the default values is not the default state: it switches auto boost off.
    if value == [nvml.ask(uuid, "GetDefaultApplicationsClock", clock) for clock in (nvml.MEMORY, nvml.GRAPHICS)]:
        return ("ResetApplicationsClocks",), ["-rac"]
    return ("SetApplicationsClocks", *value), ["-ac", f"{value[0]},{value[1]}"]


def _raise_for_smi(code: int, output: str) -> None:
    said = next(iter(output.strip().splitlines()), f"exit code {code}")
    # nvidia-smi exits 0 on some settings that the card lacks, with only a remark.
    if code == _SMI_NOT_AVAILABLE or "not supported" in output.lower() or "deprecated" in said.lower():
        raise NotAvailable(said)
    if code < 0:
        raise GpuFailure("`sudo -n nvidia-smi` did not finish")
    if code not in (0, *_NO_PERMISSION_CODES):
        raise Refused(f"nvidia-smi refused: {said}")
    if code:
        raise Refused(f"no permission: run as root, or allow `sudo -n nvidia-smi` ({said})")
