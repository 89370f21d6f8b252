"""NVML through pynvml. A query that this card or driver lacks gives None, never zero."""

from functools import cache
from typing import Any

from nightbench.model.driver import Gpu, Inventory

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
