"""The GPU's energy counter, read from NVML directly: the worker has no pynvml."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable


def joules_counter() -> Callable[[], float] | None:
    """None where the card or driver has no such counter. The host names the card by UUID."""
    uuid = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
    handle, millijoules = ctypes.c_void_p(), ctypes.c_ulonglong()
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        query = nvml.nvmlDeviceGetTotalEnergyConsumption
        if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)):
            return None
    except (OSError, AttributeError):
        return None

    def read() -> float:
        if code := query(handle, ctypes.byref(millijoules)):
            raise OSError(f"NVML's energy counter gave the error {code}")
        return millijoules.value / 1e3

    try:
        read()
    except OSError:
        return None
    return read
