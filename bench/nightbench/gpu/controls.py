"""Reads, changes and restores one GPU setting: through NVML, or `sudo -n nvidia-smi` without root."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nightbench.errors import GpuFailure
from nightbench.gpu import nvml
from nightbench.gpu.locks import note_standing_tuning
from nightbench.guard.journal import boot_id
from nightbench.guard.undo import RunCommand

PERSISTENCE, POWER_LIMIT = "persistence mode", "power limit"
APP_CLOCKS, LOCKED_CLOCK, STANDING_NOTE = "application clocks", "locked clock", "tuning note"
_SMI_NOT_AVAILABLE = 3
_NO_PERMISSION_CODES = (1, 4, 127)  # sudo's refusal, nvidia-smi's, and no sudo at all


class Refused(GpuFailure):
    """The change was turned down, so nothing changed."""


class NotAvailable(Refused):
    """This card or driver has no such setting."""


def _clock_pair(uuid: str, getter: str) -> list[int]:
    return [nvml.call(uuid, getter, nvml.MEMORY), nvml.call(uuid, getter, nvml.GRAPHICS)]


_READERS: dict[str, Callable[[str], Any]] = {
    PERSISTENCE: lambda uuid: nvml.call(uuid, "GetPersistenceMode"),
    POWER_LIMIT: lambda uuid: nvml.call(uuid, "GetPowerManagementLimit"),
    APP_CLOCKS: lambda uuid: _clock_pair(uuid, "GetApplicationsClock"),
}


def read(uuid: str, setting: str) -> Any:
    """Not for the locked clock: NVML has no getter for it."""
    try:
        return _READERS[setting](uuid)
    except nvml.NvmlError as error:
        raise (NotAvailable if error.code in nvml.NOT_AVAILABLE else GpuFailure)(str(error)) from error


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


def change(uuid: str, setting: str, value: Any, run: RunCommand) -> None:
    nvml_call, smi_arguments = _ways_to_set(uuid, setting, value)
    try:
        nvml.call(uuid, *nvml_call)
        return
    except nvml.NvmlError as error:
        if error.code != nvml.NO_PERMISSION:
            raise (NotAvailable if error.code in nvml.NOT_AVAILABLE else Refused)(str(error)) from error
    code, output = run(["sudo", "-n", "nvidia-smi", "-i", uuid, *smi_arguments])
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


def restore(entry: dict[str, Any], run: RunCommand) -> None:
    uuid, setting, previous = entry["uuid"], entry["setting"], entry["previous"]
    if entry["boot_id"] != boot_id():
        return  # a reboot has reset the card, and what is set now is someone else's
    if setting == STANDING_NOTE:
        note_standing_tuning(Path(entry["lock_dir"]), uuid, previous)
    elif setting == LOCKED_CLOCK:
        try:
            change(uuid, setting, previous, run)
        except NotAvailable:
            return  # then it cannot have been locked either
    elif read(uuid, setting) != previous:
        change(uuid, setting, previous, run)
        if (now := read(uuid, setting)) != previous:
            raise GpuFailure(f"it is still {now}, not {previous}")
