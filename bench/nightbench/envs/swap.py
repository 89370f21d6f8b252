"""The second variant of an environment: a copy in which one package is replaced."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from packaging.utils import canonicalize_name

from nightbench.base.errors import EnvironmentFailure, IndexUnreachable, UnfitMachine, failing_as
from nightbench.envs.build import Surroundings, build_environment, linked_copy
from nightbench.envs.container import ROOT
from nightbench.envs.environment import Environment, Inventory, compile_caches, setup_log
from nightbench.envs.index import nightly_date
from nightbench.envs.installer import Installer, installer_for
from nightbench.envs.nightlies import describe_age, is_stale
from nightbench.envs.recipe import Needs, swap_lines
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import Requirements, is_pinned

BASE, SWAPPED = "base", "swap"
_COMPILED_BY_TORCH = {"llama", "micro", "dynamo", "llm-perf", "torchbench", "torchbench-dynamo"}
# Folders that unrelated distributions share, by design or by accident.
_SHARED_FOLDERS = {"nvidia", "cuda", "google", "tests", "test", "docs", "examples", "benchmarks", "scripts"}


def swapped_environment(base: Environment, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Environment:
    spec, before = base.spec, base.inventory
    assert spec and spec.file.swap and spec.swap_install
    wanted = spec.swap_install
    with failing_as(EnvironmentFailure, "build the swapped environment"):
        if base.interpreter.container:
            copy = build_environment(spec, needs, surroundings, runtime)
            if copy.inventory.packages != before.packages:
                raise EnvironmentFailure("an index changed while the two containers were built. Run again")
            copy = replace(copy, interpreter=copy.interpreter.with_variables(compile_caches(copy.folder)))
        else:
            copy = linked_copy(base, runtime)
        container = copy.interpreter.container
        as_root = replace(copy.interpreter, container=container and replace(container, user=ROOT))
        installer = installer_for(as_root, runtime, setup_log(copy.folder))
        lines = swap_lines(wanted, before.python, needs.day, installer)
        after, added = _replace(wanted, lines, spec.file.swap.remove, copy.inventory, installer)
    if "torch" not in added and after.packages.get("torch") != before.packages.get("torch"):
        raise EnvironmentFailure("the swap removed torch. Take it out of `remove` in [swap]")
    if after.packages == before.packages:
        runtime.console.warn(f"the swap installed the same version of {', '.join(added)} that was already there")
    for name, version in added.items():
        if day := nightly_date(version) or _upload_day(name, version, wanted.index_url, installer):
            chosen = needs.day or spec.file.lock or (name in wanted.named() and is_pinned(wanted.named()[name]))
            # Only a warning: PyTorch's index gets a new Triton when PyTorch moves its pin, which can take weeks.
            if is_stale(day, spec) and not chosen:
                runtime.console.warn(f"the swap is stale: {describe_age(name, version, day)}")
            else:
                runtime.console.say(describe_age(name, version, day))
    return replace(copy, inventory=after, variant=SWAPPED, swapped=added)


def _upload_day(name: str, version: str, url: str | None, installer: Installer) -> date | None:
    with suppress(IndexUnreachable):
        if index := url and installer.index(url):
            moments = (index.built_at(wheel) for wheel in index.wheels(name) if str(wheel.version) == version)
            return next((moment.date() for moment in moments if moment), None)
    return None


def _replace(
    wanted: Requirements, lines: list[str], to_remove: list[str], before: Inventory, installer: Installer
) -> tuple[Inventory, dict[str, str]]:
    """Returns the new inventory, and the versions that were installed."""
    say, named = installer.runtime.console.say, {canonicalize_name(name) for name in (*to_remove, *wanted.named())}
    remove = [name for name in before.packages if name in named]
    while True:
        if remove:
            say(f"removing {', '.join(remove)}")
            installer.uninstall(remove)
        # Without dependencies, or the installer would put torch's own Triton back.
        request = replace(wanted.only(lines), constraints=[]).with_options("--no-deps")
        installer.install(request, afresh=bool(wanted.projects or wanted.archives))
        after = Inventory.of(installer.interpreter, installer.runtime.guard, with_modules=True)
        moved = {name for name, _ in after.packages.items() - before.packages.items()}
        moved |= {name for name, origin in after.origins.items() if origin != before.origins.get(name)}
        added = {name: version for name, version in after.packages.items() if name in moved | named}
        # Only now is it known which folders the new wheel fills, and so who else owns files in them.
        modules = _modules_of(added, after)
        rivals = [name for name, own in after.modules.items() if name not in (*added, "torch") and modules & set(own)]
        if set(rivals) <= set(remove):
            break
        remove = [*rivals, *added]
    if rivals or not added:
        problem = f"cannot remove {rivals[0]}" if rivals else "changed nothing"
        raise EnvironmentFailure(f"the swap to {wanted.text!r} {problem}")
    say(f"installed {', '.join(f'{name} {version}' for name, version in added.items())}")
    return after, added


def _modules_of(names: Iterable[str], inventory: Inventory) -> set[str]:
    return {module for name in names for module in inventory.modules[name]} - _SHARED_FOLDERS


def check_swap_fits(spec: EnvSpec | None, workloads: set[str], no_gpu: str | None) -> None:
    """`no_gpu` says why the cases would run on the CPU. Only the user's own code can use Triton there."""
    if not (spec and (wanted := spec.swap_install) and no_gpu and workloads <= _COMPILED_BY_TORCH):
        return
    names = [*wanted.named(), *(path.name for path in wanted.archives), *(p.folder.name for p in wanted.projects)]
    names += [line.rpartition("/")[2] for line in wanted.lines]
    if any(re.match(r"(pytorch[-_])?triton\b", name) for name in names):
        raise UnfitMachine(
            f"{spec.name} swaps Triton, which needs a GPU, and {no_gpu}. Both sides would time the same C++ code"
        )


def prove_swap(environment: Environment, device: str | None, variables: dict[str, str], runtime: Runtime) -> None:
    """Import the swapped package beside torch. `device` is None where no case needs torch."""
    inventory, interpreter = environment.inventory, environment.interpreter.with_variables(variables)
    modules = sorted(_modules_of(environment.swapped, inventory))
    if device == "cpu" and "triton" in modules:
        runtime.console.warn("the cases run on the CPU, where torch does not use Triton")
    names = (name for name in ("torch", *environment.swapped) if name in inventory.packages)
    pair = " and ".join(f"{name} {inventory.packages[name]}" for name in names)
    arguments = {"modules": modules, "device": device}
    imported = interpreter.ask(runtime.guard, "prove_swap", arguments, f"{pair} do not work together")
    for module, (version, file) in imported.items():
        if file and not interpreter.container and not Path(file).is_relative_to(inventory.prefix):
            raise EnvironmentFailure(f"`import {module}` gives {file}, not the one that was swapped in ({pair})")
        runtime.console.say(f"`import {module}` gives {version or 'the swapped package'}, from {file}")
