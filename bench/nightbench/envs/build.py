"""The one way to get an environment: built, cloned, in a container, or taken as it is."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.base.masking import declare_secret, declare_secrets_in
from nightbench.envs import cache, clones, container
from nightbench.envs.checkouts import Repository
from nightbench.envs.environment import CheckedOut, Environment, Interpreter, Inventory, compile_caches, setup_log
from nightbench.envs.installer import installer_for
from nightbench.envs.nightlies import check_age
from nightbench.envs.populate import Populator
from nightbench.envs.recipe import Needs, find_python, resolve_recipe, satisfies
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import applicable, is_pinned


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


def temporary_folder(runtime: Runtime) -> Path:
    """In the cache, not in TMPDIR, which is often small and cannot share files with the cache."""
    folder = runtime.settings.cache_dir / "temporary" / files.unique_id()
    runtime.guard.remove_at_end(folder)
    folder.mkdir(parents=True)
    return folder


def linked_copy(environment: Environment, runtime: Runtime) -> Environment:
    """A temporary copy with its own compile caches. It shares its files, so they may be replaced but not edited."""
    folder = temporary_folder(runtime)
    clones.copy_prefix(Path(environment.inventory.prefix), folder / "venv", link=True)
    interpreter = environment.interpreter.in_prefix(folder / "venv").with_variables(compile_caches(folder))
    return replace(environment, interpreter=interpreter, folder=folder, reused=False)


def build_environment(spec: EnvSpec, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Environment:
    needs = replace(needs, uses_gpu=bool(surroundings.gpus))
    with failing_as(EnvironmentFailure, f"build the environment {spec.name}"):
        if spec.file.base:
            environment = _temporary_environment(spec, needs, surroundings, runtime)
        else:
            base = _activated(base_interpreter(spec, runtime), spec, runtime)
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
    """For a spec with `from`."""
    folder, guard, base = temporary_folder(runtime), runtime.guard, base_interpreter(spec, runtime)
    runtime.console.say(f"starting from {spec.file.base}")
    if spec.base[0] == "image":
        ours, projects = [folder, guard.scratch], [runtime.settings.root, *spec.folders]
        argv = container.start_command(spec, surroundings.gpus, [*ours, *surroundings.folders], runtime)
        started = container.start_container(argv, ours, projects, guard, setup_log(folder))
        interpreter = _activated(replace(base, container=started), spec, runtime)
    else:
        interpreter = clones.clone(*spec.base, _activated(base, spec, runtime), folder, runtime)
    if not satisfies(python := Inventory.of(interpreter, guard).python, spec.file.python):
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
    """For `--python`, which is used as it is: nothing is installed into it."""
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
    return Environment("python", interpreter.with_variables(compile_caches(caches)), inventory, caches, None, checkouts)


def require_packages(packages: list[str], inventory: Inventory, python: str) -> None:
    needed = map(Requirement, applicable(packages, inventory.python))
    if missing := ", ".join(str(found) for found in needed if canonicalize_name(found.name) not in inventory.packages):
        raise EnvironmentFailure(f"the suite needs {missing}, which {python} lacks. Install it there, or use --env")
