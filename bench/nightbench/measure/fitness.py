"""Refuses an env spec that this machine cannot run, before gigabytes are downloaded."""

import os
import re
import sys

from nightbench.base.errors import GpuFailure, UnfitMachine
from nightbench.envs.pipconfig import PipConfig
from nightbench.guard.runtime import Runtime
from nightbench.machine.drivers import driver
from nightbench.machine.selection import Selection
from nightbench.specs.envspec import EnvSpec

_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_FIRST_CAPABILITY = {13: (7, 5)}
# The torch releases whose builds on PyPI are for each CUDA, the newest first.
_ON_PYPI = {13: range(11, 100), 12: range(1, 11)}
_OTHER_SOURCES = ("--index-url", "--extra-index-url", "--find-links", "--no-index")


def may_have_gpu(selection: Selection, runtime: Runtime) -> bool:
    """NVML does not see an AMD card, which torch also calls `cuda`."""
    return bool(selection.gpus) or (runtime.settings.device != "cpu" and os.path.exists("/dev/kfd"))


def check_machine_fits(spec: EnvSpec | None, selection: Selection, runtime: Runtime) -> None:
    settings = runtime.settings
    if spec and spec.torch and settings.device != "cpu":
        if channel := re.search(r"/(cu(\d\d)\d+)/?$", spec.torch.index_url or ""):
            if not selection.gpus:
                raise UnfitMachine(
                    f"{spec.name} needs an NVIDIA GPU, and {selection.why_none}. Use a CPU spec, or `--device cpu`"
                )
            _require_cuda(int(channel[2]), f"the {channel[1]} channel", selection)
        elif selection.gpus and (major := _cuda_on_pypi(spec)):
            _require_cuda(major, f"PyPI's build of {spec.torch.named()['torch']}, made for CUDA {major},", selection)
    if settings.device.startswith("cuda") and not may_have_gpu(selection, runtime):
        raise GpuFailure(f"--device {settings.device}: {selection.why_none}")
    if not selection.gpus and settings.tune == "require":
        raise GpuFailure(f"--tune require, but there is no GPU to tune: {selection.why_none}")


def _cuda_on_pypi(spec: EnvSpec) -> int | None:
    """None if the spec's torch may come from anywhere else. A mirror of PyPI counts as PyPI."""
    assert spec.torch
    torch = spec.torch.named().get("torch")
    if not torch or torch.url or "+" in str(torch.specifier) or any(map(spec.torch.has, _OTHER_SOURCES)):
        return None
    if sys.platform != "linux" or spec.torch.constraints or (spec.file.python or "").startswith("3.9"):
        return None  # the version that it gets is not the newest that it allows
    config = PipConfig.read({**os.environ, **spec.file.env})
    sources = " ".join([*config.options.values(), *config.uv_variables.values()])
    if config.options.get("find-links") or re.search(r"/(cu\d+|cpu|xpu|rocm[\d.]+)/?(\s|$)", sources):
        return None
    for major, minors in _ON_PYPI.items():
        if any(f"2.{minor}.{patch}" in torch.specifier for minor in minors for patch in range(4)):
            return major
    return None


def _require_cuda(major: int, build: str, selection: Selection) -> None:
    inventory = driver.inventory()
    if inventory.cuda_major is not None and inventory.cuda_major < major:
        needed = f"driver {_FIRST_DRIVER[major]} or later" if major in _FIRST_DRIVER else f"a CUDA {major} driver"
        raise UnfitMachine(
            f"{build} needs {needed}, and this machine has {inventory.driver}. "
            f"Update the driver, or give the spec's torch the --index-url of a cu{inventory.cuda_major}x channel"
        )
    lowest = _FIRST_CAPABILITY.get(major, (0, 0))
    for gpu in selection.gpus:
        if gpu.capability and gpu.capability < lowest:
            raise UnfitMachine(
                f"{build} needs compute capability {lowest[0]}.{lowest[1]} or later, and {gpu} has "
                f"{gpu.capability[0]}.{gpu.capability[1]}. Give the spec's torch the --index-url of the cu126 channel"
            )
