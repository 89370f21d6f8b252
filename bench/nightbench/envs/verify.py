"""Proves that the torch imported is the one asked for, and that it computes on the device."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from nightbench.base import files
from nightbench.base.cpus import usable_cpus
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.envs.cache import Slot
from nightbench.envs.environment import Environment
from nightbench.guard.journal import boot_id
from nightbench.guard.runtime import Runtime


def check_torch(
    environment: Environment, device: str, variables: Mapping[str, str], runtime: Runtime
) -> dict[str, Any]:
    with failing_as(EnvironmentFailure, "check torch"):
        memo = environment.folder / "checked.json"
        circumstances = _circumstances(environment, device)
        earlier = files.read_json_object(memo) if environment.reused and not variables else None
        if earlier and earlier.get("circumstances") == circumstances and earlier["torch"]["device"] == "cpu":
            torch: dict[str, Any] = earlier["torch"]
        else:
            torch = _probe(environment, device, variables, runtime)
            Slot(environment.folder).write(memo.name, {"circumstances": circumstances, "torch": torch})
    runtime.console.say(f"torch {torch['version']} works on {torch['device_name'] or torch['device']}")
    return torch


def _circumstances(environment: Environment, device: str) -> str:
    """While these stay the same, an unchanged environment is not checked again on a CPU."""
    variables = environment.interpreter.all_variables()
    relevant = {k: v for k, v in variables.items() if k.startswith(("LD_", "OMP_", "MKL_", "PYTHON", "CUDA_", "TORCH"))}
    package = Path(environment.inventory.site_packages, "torch")
    top_level = (
        sorted((entry.name, entry.stat().st_size) for entry in os.scandir(package) if entry.is_file())
        if package.is_dir()
        else None
    )
    return files.short_digest([boot_id(), usable_cpus(), device, relevant, top_level])


def _probe(environment: Environment, device: str, variables: Mapping[str, str], runtime: Runtime) -> dict[str, Any]:
    installed = environment.inventory.packages.get("torch")
    where = environment.name if environment.spec else environment.interpreter.python
    failure = (
        f"torch {installed} does not work in {where}" if installed else f"the suite needs torch, and {where} has none"
    )
    interpreter = environment.interpreter.with_variables(variables)
    torch: dict[str, Any] = interpreter.ask(runtime.guard, "probe", {"device": device}, failure)
    if environment.installs_torch and installed:
        is_editable = environment.inventory.origins.get("torch", {}).get("dir_info", {}).get("editable")
        in_place = (
            is_editable or interpreter.container or Path(torch["file"]).is_relative_to(environment.inventory.prefix)
        )
        if not in_place or not _same_build(torch["version"], installed):
            Slot(environment.folder).unfinish()
            raise EnvironmentFailure(
                f"{where} has torch {installed}, but `import torch` gives {torch['version']} from {torch['file']}. "
                "Something shadows it: look at PYTHONPATH in the spec, and at what `install` adds"
            )
    return torch


def _same_build(imported: str, installed: str) -> bool:
    """PyPI's wheels report a local part, such as +cu130, that their metadata lacks."""
    try:
        found, wanted = Version(imported), Version(installed)
    except InvalidVersion:
        return imported == installed
    return found.public == wanted.public and (None in (found.local, wanted.local) or found.local == wanted.local)
