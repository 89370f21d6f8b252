"""NVIDIA's driver: NVML through pynvml, and `sudo -n nvidia-smi` for changes without root."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from nightbench.base.errors import GpuFailure
from nightbench.model import driver
from nightbench.model.driver import Gpu, Inventory, Limits, NotAvailable, Process, Refused, Sensors, Usage, Value

# NVML's constants. pynvml is imported only when it is needed: every task has a driver, and most never ask it.
_GRAPHICS, _SM, _MEMORY = 0, 1, 2
_MEMORY_INFO_V2 = 0x02000028
_NO_PERMISSION, _LIBRARY_NOT_FOUND, _GPU_IS_LOST = 4, 12, 15
_NOT_AVAILABLE = (3, 13, 26)  # not supported, function not found, deprecated
_IDLE_BIT, _BRAKE_BITS = 0x01, 0x08 | 0x40 | 0x80
_SLOWDOWNS = {
    0x04: driver.POWER_CAP,
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}
_SMI_NOT_AVAILABLE = 3
_SMI_NO_PERMISSION = (1, 4, 127)  # sudo's refusal, nvidia-smi's, and no sudo at all
_IDLE_BYTES, _IDLE_BYTES_WITH_RESERVE = 256 << 20, 1 << 30

_unanswered: dict[str, str] = {}  # the last error of each query that gave None


def _code_of(error: Refused) -> int | None:
    """NVML's error code, if NVML was what refused."""
    return getattr(error.__cause__, "value", None)


def _invoke(function: str, *arguments: object, **options: object) -> Any:
    import pynvml

    try:
        return getattr(pynvml, f"nvml{function}")(*arguments, **options)
    except (AttributeError, pynvml.NVMLLibraryMismatchError) as error:  # an old pynvml, or an old driver
        raise NotAvailable("Function Not Found") from error
    except pynvml.NVMLError as error:
        kind = NotAvailable if error.value in _NOT_AVAILABLE else Refused
        raise kind(str(error)) from error


@cache
def _handle(uuid: str) -> Any:
    _invoke("Init")
    return _invoke("DeviceGetHandleByUUID", uuid)


def _call(uuid: str, function: str, *arguments: object, **options: object) -> Any:
    return _invoke(f"Device{function}", _handle(uuid), *arguments, **options)


def _ask(uuid: str, function: str, *arguments: object, **options: object) -> Any:
    """Query a card. None where this card or driver does not answer."""
    try:
        return _call(uuid, function, *arguments, **options)
    except Refused as error:
        _unanswered[function] = str(error)
        return None


@cache
def inventory() -> Inventory:
    try:
        _invoke("Init")
        count, version = _invoke("DeviceGetCount"), _invoke("SystemGetDriverVersion")
    except Refused as error:
        is_missing = _code_of(error) == _LIBRARY_NOT_FOUND
        return Inventory(why_none="no NVIDIA driver is installed" if is_missing else f"NVML does not start: {error}")
    gpus, cuda_major, why_none = [], None, Inventory.why_none
    for index in range(count):
        try:
            uuid = _invoke("DeviceGetUUID", _invoke("DeviceGetHandleByIndex", index))
            memory, capability = _ask(uuid, "GetMemoryInfo"), _ask(uuid, "GetCudaComputeCapability")
            mig_mode, _pending = _ask(uuid, "GetMigMode") or (0, 0)
            gpus.append(Gpu(index, uuid, _call(uuid, "GetName"), memory and memory.total, capability, bool(mig_mode)))
        except Refused as error:
            why_none = f"GPU {index}: {error}"
    with suppress(Refused):
        cuda_major = _invoke("SystemGetCudaDriverVersion") // 1000 or None
    return Inventory(gpus, version, cuda_major, why_none)


class Nvidia(driver.Driver):
    def inventory(self) -> Inventory:
        return inventory()

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        # CUDA counts the fastest card first, unless it is told to count as NVML does.
        order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if any(map(str.isdecimal, names)) else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), **order}

    def card_of(self, partition: str) -> str | None:
        card = _ask(partition, "GetDeviceHandleFromMigDeviceHandle")
        return _invoke("DeviceGetUUID", card) if card else None

    def limits(self, uuid: str) -> Limits:
        memory_clocks = _ask(uuid, "GetSupportedMemoryClocks") or []
        return Limits(
            steps={memory: _ask(uuid, "GetSupportedGraphicsClocks", memory) or [] for memory in memory_clocks},
            boost_mhz=_ask(uuid, "GetMaxClockInfo", _SM),
            default_mhz=_ask(uuid, "GetDefaultApplicationsClock", _GRAPHICS),
            milliwatts=_ask(uuid, "GetPowerManagementLimitConstraints"),
        )

    def sensors(self, uuid: str) -> Sensors:
        try:
            sm_mhz, lost = _call(uuid, "GetClockInfo", _SM), False
        except Refused as error:
            sm_mhz, lost = None, _code_of(error) == _GPU_IS_LOST
        if (reasons := _ask(uuid, "GetCurrentClocksEventReasons")) is None:
            reasons = _ask(uuid, "GetCurrentClocksThrottleReasons")
        bits, milliwatts = reasons or 0, _ask(uuid, "GetPowerUsage")
        return Sensors(
            sm_mhz=sm_mhz,
            memory_mhz=_ask(uuid, "GetClockInfo", _MEMORY),
            temperature_c=_ask(uuid, "GetTemperature", 0),
            power_w=None if milliwatts is None else milliwatts / 1000,
            reasons=reasons,
            slowdowns=tuple(name for bit, name in _SLOWDOWNS.items() if bits & bit),
            braked=bool(bits & _BRAKE_BITS),
            idle=bool(bits & _IDLE_BIT),
            lost=lost,
        )

    def usage(self, uuid: str) -> Usage:
        # Only the newer call leaves out what the driver reserves for itself.
        without_reserve = _ask(uuid, "GetMemoryInfo", version=_MEMORY_INFO_V2)
        memory, rates = without_reserve or _ask(uuid, "GetMemoryInfo"), _ask(uuid, "GetUtilizationRates")
        computing, drawing = (_ask(uuid, f"Get{kind}RunningProcesses") or [] for kind in ("Compute", "Graphics"))
        return Usage(
            # A process that computes always holds memory, so 0 means that the driver does not know how much.
            processes=[Process(process.pid, process.usedGpuMemory or None) for process in computing],
            percent=rates.gpu if rates else None,
            memory_bytes=memory.used if memory else None,
            idle_bytes=_IDLE_BYTES if without_reserve else _IDLE_BYTES_WITH_RESERVE,
            desktop_bytes=sum(process.usedGpuMemory or 0 for process in drawing),
        )

    def errors(self) -> dict[str, str]:
        return dict(_unanswered)

    def read(self, uuid: str, setting: str) -> Value:
        if setting == driver.APP_CLOCKS:
            return [_call(uuid, "GetApplicationsClock", kind) for kind in (_MEMORY, _GRAPHICS)]
        return int(_call(uuid, "GetPersistenceMode" if setting == driver.PERSISTENCE else "GetPowerManagementLimit"))

    def change(self, uuid: str, setting: str, value: Value | None, run: driver.RunSudo) -> None:
        function, arguments, smi_arguments = _ways_to_set(uuid, setting, value)
        try:
            _call(uuid, function, *arguments)
        except Refused as error:
            if _code_of(error) != _NO_PERMISSION:
                raise
            _raise_for_smi(*run(["sudo", "-n", "nvidia-smi", "-i", uuid, *smi_arguments]))


def _ways_to_set(uuid: str, setting: str, value: Value | None) -> tuple[str, list[int], list[str]]:
    """NVML's function, its arguments, and the arguments of nvidia-smi that do the same."""
    if value is None:
        return "ResetGpuLockedClocks", [], ["-rgc"]
    if isinstance(value, list):
        # Setting the default values is not the default state: it switches auto boost off.
        if value == [_ask(uuid, "GetDefaultApplicationsClock", kind) for kind in (_MEMORY, _GRAPHICS)]:
            return "ResetApplicationsClocks", [], ["-rac"]
        return "SetApplicationsClocks", value, ["-ac", f"{value[0]},{value[1]}"]
    if setting == driver.PERSISTENCE:
        return "SetPersistenceMode", [value], ["-pm", str(value)]
    if setting == driver.POWER_LIMIT:
        return "SetPowerManagementLimit", [value], ["-pl", f"{value / 1000:g}"]
    return "SetGpuLockedClocks", [value, value], ["-lgc", f"{value},{value}"]


def _raise_for_smi(code: int, output: str) -> None:
    said = next(iter(output.strip().splitlines()), f"exit code {code}")
    # nvidia-smi exits 0 on some settings that the card lacks, with only a remark.
    if code == _SMI_NOT_AVAILABLE or "not supported" in output.lower() or "deprecated" in said.lower():
        raise NotAvailable(said)
    if code < 0:
        raise GpuFailure("`sudo -n nvidia-smi` did not finish")
    if code in _SMI_NO_PERMISSION:
        raise Refused(f"no permission: run as root, or allow `sudo -n nvidia-smi` ({said})")
    if code:
        raise Refused(f"nvidia-smi refused: {said}")
