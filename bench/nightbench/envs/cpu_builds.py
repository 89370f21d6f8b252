"""On Linux, PyPI's torch brings 2 GB of CUDA libraries. A machine with no GPU takes PyTorch's CPU builds instead."""

import dataclasses
import os
import sys

from nightbench.base.errors import IndexUnreachable
from nightbench.envs.index import Index
from nightbench.envs.installer import SOURCE_OPTIONS, Installer, real_url
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.settings import OFFICIAL_TORCH_INDEX

CPU_INDEX = f"{OFFICIAL_TORCH_INDEX}/cpu"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")  # NVIDIA, WSL, AMD


def with_cpu_builds(spec: EnvSpec, uses_gpu: bool, python: str, installer: Installer) -> EnvSpec | None:
    """The spec with the CPU index beside PyPI, where a `+cpu` version outranks the plain one. None if it has no use."""
    torch = spec.torch
    wanted = torch.named().get("torch") if torch else None
    if not (torch and wanted) or wanted.url or sys.platform != "linux" or installer.interpreter.container:
        return None
    if installer.config.names_sources or any(map(torch.has, SOURCE_OPTIONS)):
        return None
    may_choose = not (spec.file.lock or uses_gpu or any(map(os.path.exists, _GPU_DEVICES)))
    if not (may_choose or "+cpu" in str(wanted.specifier)):
        return None
    say, index = installer.runtime.console.say, Index(real_url(CPU_INDEX, installer.runtime.settings), installer.config)
    try:
        offered = list(wanted.specifier.filter(wheel.version for wheel in index.wheels("torch") if wheel.fits(python)))
    except IndexUnreachable:
        say(f"{index.url} is unreachable, so torch comes from PyPI, with its CUDA libraries")
        return None
    if not offered:
        return None
    # The bound keeps out a release that PyPI has and the CPU index has not yet.
    constraints = [*torch.constraints, f"torch<={max(offered).public}"]
    options = [*torch.options, ("--extra-index-url", CPU_INDEX)]
    return dataclasses.replace(spec, torch=dataclasses.replace(torch, options=options, constraints=constraints))
