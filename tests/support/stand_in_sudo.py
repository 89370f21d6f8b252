"""Stands in for `sudo -n nvidia-smi`: the same setters, with the simulator's permission."""

import ctypes
import os
import sys
from pathlib import Path

import pynvml

state = Path(os.environ["NVML_SIMULATOR"])
with (state / "sudo.log").open("a") as log:
    print(*sys.argv[1:], file=log)
if sys.argv[1:4] != ["-n", "nvidia-smi", "-i"] or not (state / "sudo_allowed").exists():
    sys.exit("sudo: a password is required")

assert ctypes.CDLL("libnvidia-ml.so.1").nvmlSimulatorIsLoaded() == 5151
os.environ["NVML_SIMULATOR_ROOT"] = "1"
pynvml.nvmlInit()
uuid, flag, *value = sys.argv[4:]
numbers = [float(number) for number in value[0].split(",")] if value else []
setter = {
    "-pm": pynvml.nvmlDeviceSetPersistenceMode,
    "-pl": pynvml.nvmlDeviceSetPowerManagementLimit,
    "-lgc": pynvml.nvmlDeviceSetGpuLockedClocks,
    "-rgc": pynvml.nvmlDeviceResetGpuLockedClocks,
    "-ac": pynvml.nvmlDeviceSetApplicationsClocks,
    "-rac": pynvml.nvmlDeviceResetApplicationsClocks,
}[flag]
try:
    setter(pynvml.nvmlDeviceGetHandleByUUID(uuid), *(int(n * (1000 if flag == "-pl" else 1)) for n in numbers))
except pynvml.NVMLError as error:
    print(f"Setting {flag} for {uuid}: {error}")
    sys.exit(error.value)
print("All done.")
