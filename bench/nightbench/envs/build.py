"""The one way to get an environment: built, cloned, in a container, or taken as it is."""

import dataclasses
import os
import shutil
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.base.masking import declare_secret, declare_secrets_in
from nightbench.envs import activate, ages, clones, container
from nightbench.envs import cache as slots
from nightbench.envs.cache import cached_environment
from nightbench.envs.checkouts import Repository
from nightbench.envs.environment import CheckedOut, Environment, Inventory, compile_caches, setup_log
from nightbench.envs.installer import installer_for
from nightbench.envs.interpreter import Interpreter
from nightbench.envs.jobs import WORKER
from nightbench.envs.populate import Populator
from nightbench.envs.pythons import find_python, satisfies
from nightbench.envs.recipe import Needs, resolve_recipe
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import ContainerOptions, EnvSpec
from nightbench.specs.requirements import applicable


@dataclass(frozen=True)
class Surroundings:
    """What a container must be given of this machine."""

    gpus: Sequence[str] = ()
    folders: Sequence[Path] = ()


def base_interpreter(spec: EnvSpec, runtime: Runtime) -> Interpreter:
    """The spec's variables and secrets, with no Python chosen yet."""
    for name in spec.file.secrets:
        declare_secret(os.environ.get(name) or spec.file.env.get(name))
    declare_secrets_in(spec.file.env)
    return Interpreter("python3", spec.file.env, spec.file.secrets)


def _activated(interpreter: Interpreter, spec: EnvSpec, runtime: Runtime) -> Interpreter:
    if not spec.file.activate:
        return interpreter
    script = str(spec.activate_script(runtime.settings.root))
    return activate.activated(interpreter, activate.sourcing(script), script, runtime).with_variables(spec.file.env)


def build_environment(spec: EnvSpec, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Environment:
    needs = dataclasses.replace(needs, uses_gpu=bool(surroundings.gpus))
    with failing_as(EnvironmentFailure, f"build the environment {spec.name}"):
        base = base_interpreter(spec, runtime)
        if spec.file.base:
            environment = _temporary_environment(spec, needs, base, surroundings, runtime)
        else:
            base = _activated(base, spec, runtime)
            found = find_python(spec.file.python, base, runtime, fetch=True)
            assert found
            environment = cached_environment(spec, needs, dataclasses.replace(base, python=found[0]), found[1], runtime)
    if not needs.day:
        inventory, resolved = environment.inventory, not runtime.settings.offline
        torch = inventory.packages.get("torch", "")
        ages.check_given_torch(torch, spec.for_python(inventory.python), resolved, runtime.console)
    return environment


def temporary_folder(runtime: Runtime) -> Path:
    """In the cache, not in TMPDIR, which is often small and cannot share files with the cache."""
    folder = runtime.settings.cache_dir / "temporary" / uuid.uuid4().hex[:12]
    folder.parent.mkdir(parents=True, exist_ok=True)
    runtime.guard.remove_at_end(folder)
    folder.mkdir()
    return folder


def _temporary_environment(
    spec: EnvSpec, needs: Needs, base: Interpreter, surroundings: Surroundings, runtime: Runtime
) -> Environment:
    folder = temporary_folder(runtime)
    interpreter = _starting_point(spec, base, folder, surroundings, runtime)
    interpreter = interpreter.with_variables(compile_caches(folder) | spec.file.env)
    python = Inventory.of(interpreter, runtime.guard).python
    if not satisfies(python, spec.file.python):
        raise EnvironmentFailure(f"{spec.file.base} has Python {python}, and the spec asks for {spec.file.python}")
    installer = installer_for(interpreter, runtime, setup_log(folder))
    populator = Populator(resolve_recipe(spec, needs, python, installer), installer, folder)
    checkouts = populator.populate()
    inventory = populator.take_inventory()
    if interpreter.container:
        (folder / "home").mkdir()  # the image has no account for this user
        interpreter = dataclasses.replace(
            interpreter, container=interpreter.container.as_owner_of(folder, runtime.guard)
        )
        interpreter = interpreter.with_variables({"USER": "nightbench", "HOME": str(folder / "home")} | spec.file.env)
    return Environment(spec.name, interpreter, inventory, folder, spec, checkouts)


def _starting_point(
    spec: EnvSpec, base: Interpreter, folder: Path, surroundings: Surroundings, runtime: Runtime
) -> Interpreter:
    kind, name = spec.base
    runtime.console.say(f"starting from {spec.file.base}")
    if kind == "image":
        options = spec.file.container or ContainerOptions()
        engine = container.find_engine(options)
        arguments = container_arguments(spec, engine, surroundings, [folder, runtime.guard.scratch], runtime)
        projects = [runtime.settings.root, *(project.folder for e in spec.entries for project in e.projects)]
        started = container.start_container(
            engine, arguments, [folder, runtime.guard.scratch], projects, runtime.guard, setup_log(folder)
        )
        return _activated(dataclasses.replace(base, container=started), spec, runtime)
    base = _activated(base, spec, runtime)
    if kind == "conda":
        conda = clones.Conda(base, runtime)
        return conda.clone(conda.find(name), folder / "venv", setup_log(folder))
    clones.copy_prefix(clones.find_venv(name, runtime.settings.root), folder / "venv", link=False)
    return base.in_prefix(folder / "venv")


def container_arguments(
    spec: EnvSpec, engine: str, surroundings: Surroundings, ours: list[Path], runtime: Runtime
) -> list[str]:
    root = runtime.settings.root
    entries = spec.entries
    sources = [path for e in entries for path in (*(a.parent for a in e.archives), *(p.folder for p in e.projects))]
    shared = [root, WORKER, *ours, *sources, *surroundings.folders]
    options = spec.file.container or ContainerOptions()
    podman = container.is_podman(engine, runtime.guard)
    return container.start_arguments(podman, spec.base[1], options, surroundings.gpus, shared, root)


def find_interpreter(python: str) -> Interpreter:
    path = Path(python).expanduser()
    # Not resolved: a venv's python is a link, and is that venv only under its own name.
    found = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(python))
    if not found:
        raise EnvironmentFailure(f"--python {python}: there is no such interpreter")
    search_path = os.pathsep.join([os.path.dirname(os.path.abspath(found)), os.environ.get("PATH", "")])
    return Interpreter(os.path.abspath(found), {"PATH": search_path}, isolated=False)


def existing_environment(python: str, needs: Needs, runtime: Runtime) -> Environment:
    """Used as it is: nothing is installed into it."""
    interpreter = find_interpreter(python)
    with failing_as(EnvironmentFailure, f"use {python}"):
        inventory = Inventory.of(interpreter, runtime.guard)
        require_packages(needs.packages, inventory, python)
        ages.check_given_torch(inventory.packages.get("torch", ""), None, False, runtime.console)
        slot = slots.take_slot("python", files.short_digest([interpreter.python, inventory.packages]), runtime)
        slot.folder.mkdir(exist_ok=True)
        if slot.manifest():
            slot.mark_used()
        else:
            slot.finish({})
            slots.prune(runtime)
        checkouts = []
        for checkout in needs.checkouts:
            if checkout.setup:
                runtime.console.warn(f"--python installs nothing, so the set-up of {checkout.label} was not run")
            repository, folder = Repository(checkout, runtime), temporary_folder(runtime) / "checkout"
            checkouts.append(CheckedOut(checkout, repository.check_out(repository.resolve(), folder), folder))
    return Environment(
        "python", interpreter.with_variables(compile_caches(slot.folder)), inventory, slot.folder, None, checkouts
    )


def require_packages(packages: list[str], inventory: Inventory, python: str) -> None:
    needed = map(Requirement, applicable(packages, inventory.python))
    if missing := [str(found) for found in needed if canonicalize_name(found.name) not in inventory.packages]:
        raise EnvironmentFailure(
            f"the suite needs {', '.join(missing)}, which {python} lacks. Install it there, or use --env"
        )
