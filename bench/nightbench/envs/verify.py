"""Proves that the torch imported is the one asked for, and that it computes on the device."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from nightbench.base import files
from nightbench.base.cpus import usable_cpus
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.envs.cache import MANIFEST
from nightbench.envs.environment import Environment
from nightbench.guard.journal import boot_id
from nightbench.guard.runtime import Runtime


def check_torch(
    environment: Environment, device: str, variables: Mapping[str, str], runtime: Runtime
) -> dict[str, Any]:
    """Returns the answer of the worker's `probe` job."""
    with failing_as(EnvironmentFailure, "check torch"):
        memo, circumstances = environment.folder / "checked.json", _circumstances(environment, device)
        earlier = files.read_json_object(memo) if environment.reused and not variables else None
        torch: dict[str, Any] = (earlier or {}).get(circumstances, {})
        if torch.get("device") != "cpu":
            torch = _probe(environment, device, variables, runtime)
            memo.write_text(json.dumps({circumstances: torch}), "utf-8")  # in place: a kill leaves no temporary file
    runtime.console.say(f"torch {torch['version']} works on {torch['device_name'] or torch['device']}")
    return torch


def _circumstances(environment: Environment, device: str) -> str:
    """While these stay the same, an unchanged environment is not checked again on a CPU."""
    variables = environment.interpreter.all_variables()
    relevant = {k: v for k, v in variables.items() if k.startswith(("LD_", "OMP_", "MKL_", "PYTHON", "CUDA_", "TORCH"))}
    top_level = Path(environment.inventory.site_packages, "torch").glob("*")
    sizes = {path.name: path.stat().st_size for path in top_level if path.is_file()}
    return files.short_digest([boot_id(), usable_cpus(), device, relevant, sizes])


def _probe(environment: Environment, device: str, variables: Mapping[str, str], runtime: Runtime) -> dict[str, Any]:
    inventory, interpreter = environment.inventory, environment.interpreter.with_variables(variables)
    installed, where = inventory.packages.get("torch"), environment.name if environment.spec else interpreter.python
    failure = f"the suite needs torch, and {where} has none"
    if installed:
        failure = f"torch {installed} does not work in {where}"
    torch: dict[str, Any] = interpreter.ask(runtime.guard, "probe", {"device": device}, failure)
    is_editable = inventory.origins.get("torch", {}).get("dir_info", {}).get("editable")
    in_place = is_editable or interpreter.container or Path(torch["file"]).is_relative_to(inventory.prefix)
    if environment.installs_torch and installed and not (in_place and _same_build(torch["version"], installed)):
        (environment.folder / MANIFEST).unlink(missing_ok=True)  # so that it is not reused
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
