"""The one way to get an environment (built, cloned, in a container or as it is), to plan it and to prove its torch."""

import json
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from nightbench.base import files
from nightbench.base.cpus import usable_cpus
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.base.masking import declare_secret, declare_secrets_in
from nightbench.envs import cache, clones, container
from nightbench.envs.cache import MANIFEST
from nightbench.envs.checkouts import Repository
from nightbench.envs.environment import CheckedOut, Environment, Interpreter, Inventory, setup_log
from nightbench.envs.installer import installer_for
from nightbench.envs.jobs import Imports
from nightbench.envs.lock import require_locked_archives
from nightbench.envs.nightlies import check_age
from nightbench.envs.populate import Populator
from nightbench.envs.recipe import Needs, find_python, resolve_recipe, satisfies, swap_lines
from nightbench.guard.journal import boot_id
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import applicable, is_pinned


@dataclass(frozen=True)
class Surroundings:
    """What a container must be given of this machine."""

    gpus: Sequence[str] = ()
    folders: Sequence[Path] = ()


def base_interpreter(spec: EnvSpec) -> Interpreter:
    """The spec's variables and secrets, with no Python chosen yet."""
    for name in spec.file.secrets:
        declare_secret(os.environ.get(name) or spec.file.env.get(name))
    declare_secrets_in(spec.file.env)
    return Interpreter("python3", spec.file.env, spec.file.secrets)


def temporary_folder(runtime: Runtime) -> Path:
    """A folder for this task. It lies in the cache, as TMPDIR is often small and cannot share files with that."""
    folder = runtime.settings.cache_dir / "temporary" / files.unique_id()
    runtime.guard.remove_at_end(folder)
    folder.mkdir(parents=True)
    return folder


def with_own_caches(environment: Environment, runtime: Runtime) -> Environment:
    """The same environment with other compile caches, for another side."""
    folder = cache.folder_for_caches(files.short_digest(str(environment.folder)), runtime)
    return replace(environment, interpreter=environment.interpreter.with_caches_in(folder), folder=folder, reused=False)


def linked_copy(environment: Environment, runtime: Runtime) -> Environment:
    """A temporary copy with its own compile caches. It shares its files, so they may be replaced but not edited."""
    folder = temporary_folder(runtime)
    clones.copy_prefix(Path(environment.inventory.prefix), folder / "venv", link=True)
    interpreter = environment.interpreter.in_prefix(folder / "venv").with_caches_in(folder)
    return replace(environment, interpreter=interpreter, folder=folder, reused=False)


def build_environment(spec: EnvSpec, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Environment:
    needs = replace(needs, uses_gpu=bool(surroundings.gpus))
    with failing_as(EnvironmentFailure, f"build the environment {spec.name}"):
        require_locked_archives(spec)
        if spec.file.base:
            environment = _temporary_environment(spec, needs, surroundings, runtime)
        else:
            base = _activated(base_interpreter(spec), spec, runtime)
            python = find_python(spec.file.python, base, runtime, fetch=True)
            assert python
            installer = installer_for(replace(base, python=python.path), runtime, runtime.guard.scratch / "resolve.log")
            environment = cache.cached_environment(spec, needs, python.version, installer)
    # A torch that an index chose today has had its age checked, and one that was asked for exactly needs no check.
    torch, online = spec.for_python(environment.inventory.python).torch, not runtime.settings.offline
    wanted = torch and torch.named().get("torch")
    if not (needs.day or spec.file.lock or (wanted and not wanted.url and (online or is_pinned(wanted)))):
        refuse = online and "stale" in spec.file.model_fields_set and spec.file.stale == "fail"
        check_age("torch", environment.inventory.packages.get("torch", ""), spec, refuse, runtime.console)
    return environment


def _activated(interpreter: Interpreter, spec: EnvSpec, runtime: Runtime) -> Interpreter:
    if not spec.file.activate:
        return interpreter
    script = str(spec.activate_script(runtime.settings.root))
    return interpreter.activated(runtime, script, script).with_variables(spec.file.env)


def _temporary_environment(spec: EnvSpec, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Environment:
    """Build a spec that has `from`, in a clone or a container. It is not cached."""
    folder, guard, base = temporary_folder(runtime), runtime.guard, base_interpreter(spec)
    runtime.console.say(f"starting from {spec.file.base}")
    kind, name = spec.base
    if kind == "image":
        ours, projects = [folder, guard.scratch], [runtime.settings.root, *spec.folders]
        argv = container.start_command(spec, surroundings.gpus, [*ours, *surroundings.folders], runtime)
        started = container.start_container(argv, ours, projects, guard, setup_log(folder))
        interpreter = _activated(replace(base, container=started), spec, runtime)
    elif kind == "conda":
        interpreter = clones.clone_conda(name, _activated(base, spec, runtime), folder / "venv", runtime)
    else:
        interpreter = clones.clone_venv(name, _activated(base, spec, runtime), folder / "venv", runtime)
    inventory = Inventory.of(interpreter, guard)
    if interpreter.container and inventory.search_path:  # so that adding to it does not replace it
        interpreter = interpreter.with_variables({"PYTHONPATH": inventory.search_path})
    if not satisfies(python := inventory.python, spec.file.python):
        raise EnvironmentFailure(f"{spec.file.base} has Python {python}, and the spec asks for {spec.file.python}")
    recipe = resolve_recipe(spec, needs, python, installer_for(interpreter, runtime, setup_log(folder)))
    populator = Populator(recipe, interpreter, folder)
    populator.populate()
    if interpreter.container:
        (folder / "home").mkdir()  # the image has no account for this user
        as_user = replace(populator.interpreter, container=interpreter.container.as_owner_of(folder, guard.run_briefly))
        populator.interpreter = as_user.with_variables({"USER": "nightbench", "HOME": f"{folder}/home"} | spec.file.env)
    return populator.environment()


def find_interpreter(python: str) -> Interpreter:
    path = Path(python).expanduser()
    if not (found := shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(python))):
        raise EnvironmentFailure(f"--python {python}: there is no such interpreter")
    found = os.path.abspath(found)  # not resolved: a venv's python is a link, and is that venv only under its own name
    search_path = os.pathsep.join([os.path.dirname(found), os.environ.get("PATH", "")])
    return Interpreter(found, {"PATH": search_path}, isolated=False)


def existing_environment(python: str, needs: Needs, runtime: Runtime) -> Environment:
    """The environment of `--python`, which is used as it is: nothing is installed into it."""
    interpreter, checkouts = find_interpreter(python), []
    with failing_as(EnvironmentFailure, f"use {python}"):
        inventory = Inventory.of(interpreter, runtime.guard)
        require_packages(needs.packages, inventory, python)
        check_age("torch", inventory.packages.get("torch", ""), None, False, runtime.console)
        caches = cache.folder_for_caches(files.short_digest([interpreter.python, inventory.packages]), runtime)
        for checkout in needs.checkouts:
            if checkout.setup:
                runtime.console.warn(f"--python installs nothing, so the set-up of {checkout.label} was not run")
            repository, folder = Repository(checkout, runtime), temporary_folder(runtime) / "checkout"
            checkouts.append(CheckedOut(checkout, repository.check_out(repository.resolve(), folder), folder))
    return Environment("python", interpreter.with_caches_in(caches), inventory, caches, None, checkouts)


def require_packages(packages: list[str], inventory: Inventory, python: str) -> None:
    needed = map(Requirement, applicable(packages, inventory.python))
    there = {*inventory.packages, *(name.removeprefix("pytorch-") for name in inventory.packages if "triton" in name)}
    if missing := ", ".join(str(found) for found in needed if canonicalize_name(found.name) not in there):
        raise EnvironmentFailure(f"the suite needs {missing}, which {python} lacks. Install it there, or use --env")


def check_torch(
    environment: Environment, device: str, variables: Mapping[str, str], runtime: Runtime, imports: Imports | None
) -> dict[str, Any]:
    """Prove that torch imports and works on the device. Returns the answer of the worker's `probe` job."""
    with failing_as(EnvironmentFailure, "check torch"):
        memo, circumstances = environment.folder / "checked.json", _circumstances(environment, device)
        earlier = files.read_json_object(memo) if environment.reused and not variables else None
        torch: dict[str, Any] = (earlier or {}).get(circumstances, {})
        if torch.get("device") != "cpu":
            torch = _probe(environment, device, variables, runtime, imports)
            memo.write_text(json.dumps({circumstances: torch}), "utf-8")  # in place: a kill leaves no temporary file
    runtime.console.say(f"torch {torch['version']} works on {torch['device_name'] or torch['device']}")
    return torch


def _circumstances(environment: Environment, device: str) -> str:
    """A digest of what could break torch. While it stays the same, a reused environment is not checked on a CPU."""
    variables = environment.interpreter.all_variables()
    relevant = {k: v for k, v in variables.items() if k.startswith(("LD_", "OMP_", "MKL_", "PYTHON", "CUDA_", "TORCH"))}
    top_level = Path(environment.inventory.site_packages, "torch").glob("*")
    sizes = {path.name: path.stat().st_size for path in top_level if path.is_file()}
    return files.short_digest([boot_id(), usable_cpus(), device, relevant, sizes])


def _probe(
    environment: Environment, device: str, variables: Mapping[str, str], runtime: Runtime, imports: Imports | None
) -> dict[str, Any]:
    inventory, interpreter = environment.inventory, environment.interpreter.with_variables(variables)
    installed, where = inventory.packages.get("torch"), environment.name if environment.spec else interpreter.python
    failure = f"the suite needs torch, and {where} has none"
    if installed:
        failure = f"torch {installed} does not work in {where}"
    torch: dict[str, Any] = interpreter.ask(runtime.guard, "probe", {"device": device}, failure, imports=imports)
    if not (environment.installs_torch and installed):
        return torch
    is_editable = inventory.origins.get("torch", {}).get("dir_info", {}).get("editable")
    in_place = is_editable or interpreter.container or Path(torch["file"]).is_relative_to(inventory.prefix)
    is_laid_over = environment.overlay and Path(torch["file"]).is_relative_to(environment.overlay.folder)
    if not (is_laid_over or (in_place and _same_build(torch["version"], installed))):
        (environment.folder / MANIFEST).unlink(missing_ok=True)  # so that it is not reused
        raise EnvironmentFailure(
            f"{where} has torch {installed}, but `import torch` gives {torch['version']} from {torch['file']}. "
            "Something shadows it: look at PYTHONPATH in the spec, and at what `install` adds"
        )
    return torch


def _same_build(imported: str, installed: str) -> bool:
    """Compare two versions. PyPI's wheels report a local part, such as +cu130, that their metadata lacks."""
    try:
        found, wanted = Version(imported), Version(installed)
    except InvalidVersion:
        return imported == installed
    return found.public == wanted.public and (None in (found.local, wanted.local) or found.local == wanted.local)


def preview_environment(spec: EnvSpec, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Iterator[str]:
    base, (kind, name) = base_interpreter(spec), spec.base
    if kind == "image":
        yield f"start {shlex.join(container.start_command(spec, surroundings.gpus, surroundings.folders, runtime))}"
    if spec.file.activate:
        yield f"source {spec.file.activate} for its variables"
    if kind in ("venv", "conda"):
        yield f"copy {clones.find_venv(name, runtime.settings.root) if kind == 'venv' else spec.file.base}"
    if not (python := find_python(spec.file.python, base, runtime, fetch=False)):
        yield f"fetch Python {spec.file.python} with uv"
    elif not kind:
        tools = f"Python {python.version} ({python.path}) and {runtime.settings.installer}"
        yield f"use {tools}, or reuse an equal environment"
    if not python or runtime.settings.offline:
        yield f"install {spec.file.torch} (not resolved: {'offline' if python else 'its Python is missing'})"
        return
    installer = installer_for(replace(base, python=python.path), runtime, None)
    recipe = resolve_recipe(spec, replace(needs, uses_gpu=bool(surroundings.gpus)), python.version, installer)
    if spec.torch:
        guess = f" (resolved for Python {python.version})" if kind and not spec.file.python else ""
        yield f"install {' '.join(recipe.family.pins.values()) or spec.torch.text}{guess}"
    yield from (f"install {entry.text}, with torch held" for entry in spec.install)
    for checkout, commit in recipe.commits:
        yield f"check out {checkout.label} ({commit})"
        yield from (f"run {shlex.join(command)} there" for command in checkout.setup)
    if needs.packages:
        yield f"install {', '.join(needs.packages)} for the suite, unless present"
    if spec.swap_install:
        lines = swap_lines(spec.swap_install, python.version, needs.day, installer)
        yield f"make a second variant with {' '.join(lines)}"
