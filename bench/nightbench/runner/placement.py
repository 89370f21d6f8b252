"""Decides where cases run, and proves that the environment's torch works there."""

import os
import re
from dataclasses import dataclass
from typing import Any

from nightbench.envs.environment import Environment
from nightbench.envs.verify import check_torch
from nightbench.errors import GpuFailure, UnfitMachine
from nightbench.gpu import nvml
from nightbench.gpu.selection import Selection, select_gpus
from nightbench.gpu.tuning import exclusive
from nightbench.runtime import Runtime
from nightbench.specs.envspec import EnvSpec
from nightbench.workloads.base import Case

_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}


@dataclass(frozen=True)
class Placement:
    selection: Selection
    torch: dict[str, Any] | None  # what the probe saw; None where no case needs torch

    def device_for(self, case: Case) -> str:
        if case.workload.stays_on_cpu(case):
            return "cpu"
        if case.workload.needs_torch and self.torch:
            return str(self.torch["device"])
        return "cuda" if self.selection.gpus else "cpu"

    def variables(self, device: str) -> dict[str, str]:
        if device == "cuda":
            return self.selection.variables()
        # A CPU case must not wander onto a GPU that it has not locked.
        return {"CUDA_VISIBLE_DEVICES": ""} if nvml.inventory().gpus else {}


def choose_gpus(cases: list[Case], runtime: Runtime) -> Selection:
    # A command may use several GPUs, if the user has said which are theirs. Our workloads use one.
    several = "CUDA_VISIBLE_DEVICES" in os.environ and not all(case.workload.needs_torch for case in cases)
    return select_gpus(runtime.settings, runtime.console, all_visible=several)


def may_have_gpu(selection: Selection, runtime: Runtime) -> bool:
    """NVML does not see an AMD card, which torch also calls `cuda`."""
    return bool(selection.gpus) or (runtime.settings.device != "cpu" and os.path.exists("/dev/kfd"))


def check_machine_fits(spec: EnvSpec | None, selection: Selection, runtime: Runtime) -> None:
    """Refuse before gigabytes are downloaded."""
    settings = runtime.settings
    index = spec.torch.index_url if spec and spec.torch else None
    channel = re.search(r"/(cu(\d\d)\d+)/?$", index or "")
    if spec and channel and settings.device != "cpu":
        if not selection.gpus:
            raise UnfitMachine(
                f"{spec.name} needs an NVIDIA GPU, and {selection.why_none}. Use a CPU spec, or `--device cpu`"
            )
        inventory, major = nvml.inventory(), int(channel[2])
        if inventory.cuda_major is not None and inventory.cuda_major < major:
            needed = f"driver {_FIRST_DRIVER[major]} or later" if major in _FIRST_DRIVER else f"a CUDA {major} driver"
            raise UnfitMachine(
                f"the {channel[1]} channel needs {needed}, and this machine has {inventory.driver}. "
                f"Update the driver, or use a cu{inventory.cuda_major}x channel"
            )
    if settings.device.startswith("cuda") and not may_have_gpu(selection, runtime):
        raise GpuFailure(f"--device {settings.device}: {selection.why_none}")
    if not selection.gpus and settings.tune == "require":
        raise GpuFailure(f"--tune require, but there is no GPU to tune: {selection.why_none}")


def place(environment: Environment, cases: list[Case], selection: Selection, runtime: Runtime) -> Placement:
    only_torch = all(case.workload.needs_torch for case in cases)
    any_torch = any(case.workload.needs_torch for case in cases)
    if not any_torch and not environment.installs_torch:
        return Placement(selection, None)
    device = runtime.settings.device.partition(":")[0]
    cpu_build = environment.inventory.packages.get("torch", "").endswith("cpu")
    if not any_torch and cpu_build:
        device = "cpu"
    elif device == "auto" and selection.gpus:
        device = "cpu" if cpu_build else "cuda-if-built"
    # Even one small operation would flag another run's case as having shared its GPU.
    with exclusive(Selection() if device == "cpu" else selection, runtime):
        torch = check_torch(environment, device, selection.variables(), runtime)
    if only_torch and torch["device"] == "cpu" and selection.gpus:
        runtime.console.say(f"torch {torch['version']} has no CUDA, so the GPU is left alone")
        selection = Selection(why_none=f"torch {torch['version']} was built without CUDA")
    return Placement(selection, torch)
