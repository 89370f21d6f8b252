"""NVML through pynvml. A query that this card or driver lacks gives None, never zero."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from nightbench.base.errors import GpuFailure
from nightbench.model.driver import (
    APP_CLOCKS,
    LOCKED_CLOCK,
    PERSISTENCE,
    POWER_CAP,
    POWER_LIMIT,
    Driver,
    Gpu,
    Inventory,
    Limits,
    NotAvailable,
    Process,
    Refused,
    Sensors,
    Usage,
)

# Not supported, function not found, deprecated.
NOT_AVAILABLE = (3, 13, 26)
NO_PERMISSION, GPU_IS_LOST = 4, 15
_FUNCTION_NOT_FOUND, _LIBRARY_NOT_FOUND = 13, 12
SM, MEMORY, GRAPHICS = 1, 2, 0
unanswered: dict[str, str] = {}  # the last error of each query that gave None


class NvmlError(Exception):
    def __init__(self, code: int, text: str) -> None:
        super().__init__(text)
        self.code = code


def _invoke(function: str, *arguments: Any, **options: Any) -> Any:
    import pynvml  # every task has a driver, and most never ask it

    try:
        if not hasattr(pynvml, function):
            raise NvmlError(_FUNCTION_NOT_FOUND, "Function Not Found")
        return getattr(pynvml, function)(*arguments, **options)
    except pynvml.NVMLError as error:
        raise NvmlError(error.value, str(error)) from error
    except pynvml.NVMLLibraryMismatchError as error:  # how it reports a missing symbol that has versions
        raise NvmlError(_FUNCTION_NOT_FOUND, "Function Not Found") from error


@cache
def _start() -> None:
    _invoke("nvmlInit")


@cache
def _handle(uuid: str) -> Any:
    _start()
    return _invoke("nvmlDeviceGetHandleByUUID", uuid)


def call(uuid: str, function: str, *arguments: Any, **options: Any) -> Any:
    return _invoke(f"nvmlDevice{function}", _handle(uuid), *arguments, **options)


def ask(uuid: str, function: str, *arguments: Any, **options: Any) -> Any:
    try:
        return call(uuid, function, *arguments, **options)
    except NvmlError as error:
        unanswered[function] = str(error)
        return None


def memory_used(uuid: str) -> tuple[int | None, bool]:
    """Bytes in use, and whether they leave out what the driver reserves for itself."""
    import pynvml

    if info := ask(uuid, "GetMemoryInfo", version=pynvml.nvmlMemory_v2):
        return info.used, True
    info = ask(uuid, "GetMemoryInfo")
    return (info.used if info else None), False


def parent_of_mig(uuid: str) -> str | None:
    try:
        return str(_invoke("nvmlDeviceGetUUID", call(uuid, "GetDeviceHandleFromMigDeviceHandle")))
    except NvmlError:
        return None


def _optional(function: str) -> Any:
    try:
        return _invoke(function)
    except NvmlError:
        return None


@cache
def inventory() -> Inventory:
    try:
        _start()
        count = _invoke("nvmlDeviceGetCount")
    except NvmlError as error:
        missing = error.code == _LIBRARY_NOT_FOUND
        return Inventory(why_none="no NVIDIA driver is installed" if missing else f"NVML does not start: {error}")
    gpus, why_none = [], Inventory.why_none
    for index in range(count):
        try:
            uuid = _invoke("nvmlDeviceGetUUID", _invoke("nvmlDeviceGetHandleByIndex", index))
            memory = ask(uuid, "GetMemoryInfo")
            capability = ask(uuid, "GetCudaComputeCapability")
            gpus.append(Gpu(index, uuid, call(uuid, "GetName"), memory.total if memory else None, capability))
        except NvmlError as error:
            why_none = f"GPU {index}: {error}"
    cuda = _optional("nvmlSystemGetCudaDriverVersion")
    return Inventory(gpus, _optional("nvmlSystemGetDriverVersion"), cuda // 1000 if cuda else None, why_none)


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
    PERSISTENCE: lambda uuid: call(uuid, "GetPersistenceMode"),
    POWER_LIMIT: lambda uuid: call(uuid, "GetPowerManagementLimit"),
    APP_CLOCKS: lambda uuid: [call(uuid, "GetApplicationsClock", kind) for kind in (MEMORY, GRAPHICS)],
}


class Nvidia(Driver):
    def inventory(self) -> Inventory:
        return inventory()

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        # CUDA counts the fastest card first, unless it is told to count as NVML does.
        order = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if any(map(str.isdecimal, names)) else {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), **order}

    def is_partitioned(self, uuid: str) -> bool:
        current, _pending = ask(uuid, "GetMigMode") or (0, 0)
        return bool(current)

    def card_of(self, partition: str) -> str | None:
        return parent_of_mig(partition)

    def limits(self, uuid: str) -> Limits:
        memory_clocks = ask(uuid, "GetSupportedMemoryClocks") or []
        power = ask(uuid, "GetPowerManagementLimitConstraints")
        return Limits(
            steps={memory: ask(uuid, "GetSupportedGraphicsClocks", memory) or [] for memory in memory_clocks},
            boost_mhz=ask(uuid, "GetMaxClockInfo", SM),
            default_mhz=ask(uuid, "GetDefaultApplicationsClock", GRAPHICS),
            milliwatts=(power[0], power[1]) if power else None,
        )

    def sensors(self, uuid: str) -> Sensors:
        try:
            sm_mhz, lost = call(uuid, "GetClockInfo", SM), False
        except NvmlError as error:
            sm_mhz, lost = None, error.code == GPU_IS_LOST
        reasons = ask(uuid, "GetCurrentClocksEventReasons")
        if reasons is None:
            reasons = ask(uuid, "GetCurrentClocksThrottleReasons")
        bits, milliwatts = reasons or 0, ask(uuid, "GetPowerUsage")
        return Sensors(
            sm_mhz=sm_mhz,
            memory_mhz=ask(uuid, "GetClockInfo", MEMORY),
            temperature_c=ask(uuid, "GetTemperature", 0),
            power_w=None if milliwatts is None else milliwatts / 1000,
            reasons=reasons,
            slowdowns=tuple(name for bit, name in _SLOWDOWNS.items() if bits & bit),
            braked=bool(bits & _BRAKE_BITS),
            idle=bool(bits & _IDLE_BIT),
            lost=lost,
        )

    def usage(self, uuid: str) -> Usage:
        used, without_reserve = memory_used(uuid)
        rates = ask(uuid, "GetUtilizationRates")
        computing, drawing = (ask(uuid, f"Get{kind}RunningProcesses") or [] for kind in ("Compute", "Graphics"))
        return Usage(
            # A process that computes always holds memory, so 0 means that the driver does not know how much.
            processes=[Process(process.pid, process.usedGpuMemory or None) for process in computing],
            percent=rates.gpu if rates else None,
            memory_bytes=used,
            idle_bytes=_IDLE_BYTES if without_reserve else _IDLE_BYTES_WITH_RESERVE,
            desktop_bytes=sum(process.usedGpuMemory or 0 for process in drawing),
        )

    def errors(self) -> dict[str, str]:
        return dict(unanswered)

    def read(self, uuid: str, setting: str) -> Any:
        try:
            return _READERS[setting](uuid)
        except NvmlError as error:
            raise (NotAvailable if error.code in NOT_AVAILABLE else GpuFailure)(str(error)) from error

    def change(self, uuid: str, setting: str, value: Any, run: Callable[[Sequence[str]], tuple[int, str]]) -> None:
        nvml_call, smi_arguments = _ways_to_set(uuid, setting, value)
        try:
            call(uuid, *nvml_call)
            return
        except NvmlError as error:
            if error.code != NO_PERMISSION:
                raise (NotAvailable if error.code in NOT_AVAILABLE else Refused)(str(error)) from error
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
    if value == [ask(uuid, "GetDefaultApplicationsClock", clock) for clock in (MEMORY, GRAPHICS)]:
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
