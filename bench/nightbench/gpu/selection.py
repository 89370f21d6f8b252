"""Which GPUs a task uses. Cases are then given their UUIDs, so the tuned card is the measured card."""

import os
from dataclasses import dataclass, field

from nightbench.console import Console
from nightbench.errors import BadInput, GpuFailure
from nightbench.gpu import nvml
from nightbench.gpu.nvml import Gpu
from nightbench.specs.settings import Settings


@dataclass(frozen=True)
class Selection:
    gpus: list[Gpu] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # for CUDA: a GPU's UUID, or a MIG instance's
    why_none: str = ""

    @property
    def has_mig(self) -> bool:
        return any(name.startswith("MIG-") for name in self.names)

    def instance_of(self, gpu: Gpu) -> str | None:
        return next(
            (name for name in self.names if name.startswith("MIG-") and nvml.parent_of_mig(name) == gpu.uuid), None
        )

    def variables(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.names)} if self.names else {}


def _find(name: str, gpus: list[Gpu]) -> tuple[Gpu, str] | None:
    if name.startswith("MIG-"):
        parent = nvml.parent_of_mig(name)
        return next(((gpu, name) for gpu in gpus if gpu.uuid == parent), None)
    if name.isdecimal():
        found = [gpu for gpu in gpus if gpu.index == int(name)]
    else:
        found = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid.startswith(name)]
    return (found[0], found[0].uuid) if len(found) == 1 else None


def _visible(gpus: list[Gpu], console: Console) -> list[tuple[Gpu, str]]:
    variable = os.environ.get("CUDA_VISIBLE_DEVICES")
    if variable is None:
        return [(gpu, gpu.uuid) for gpu in gpus]
    visible: list[tuple[Gpu, str]] = []
    names = [name.strip() for name in variable.split(",")]
    for name in names:
        # CUDA stops at the first entry that names no device.
        if (found := _find(name, gpus)) is None:
            break
        visible.append(found)
    mixed_models = len({gpu.name for gpu in gpus}) > 1
    if mixed_models and any(map(str.isdecimal, names)) and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        console.warn("the indexes in CUDA_VISIBLE_DEVICES were read in nvidia-smi's order; UUIDs leave no doubt")
    return visible


def select_gpus(settings: Settings, console: Console, all_visible: bool) -> Selection:
    """`--gpus`, else the Nth visible one for `--device cuda:N`, else all visible ones or the first."""
    if settings.device == "cpu":
        return Selection(why_none="the device is cpu")
    inventory = nvml.inventory()
    if not inventory.gpus:
        if settings.gpus:
            raise GpuFailure(f"--gpus {','.join(settings.gpus)}: {inventory.why_none}")
        return Selection(why_none=inventory.why_none)
    chosen = _visible(inventory.gpus, console)
    if settings.gpus and settings.gpus != ["all"]:
        chosen = [_named(name, inventory.gpus) for name in settings.gpus]
    if index := settings.device.partition(":")[2]:
        if int(index) >= len(chosen):
            raise GpuFailure(f"--device {settings.device}: only {len(chosen)} GPUs are visible")
        chosen = [chosen[int(index)]]
    elif not (all_visible or settings.gpus):
        chosen = chosen[:1]
    hidden = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r} hides every GPU"
    gpus, names = dict.fromkeys(gpu for gpu, _ in chosen), dict.fromkeys(name for _, name in chosen)
    return Selection(list(gpus), list(names), "" if chosen else hidden)


def _named(name: str, gpus: list[Gpu]) -> tuple[Gpu, str]:
    if found := _find(name, gpus):
        return found
    kind = GpuFailure if name.isdecimal() or name.startswith(("GPU-", "MIG-")) else BadInput
    choices = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus)
    raise kind(f"--gpus: there is no GPU '{name}'. Give `all`, or indexes or UUIDs from: {choices}")
