"""The second variant of an environment: a copy in which one package is replaced."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightbench.base.errors import EnvironmentFailure, IndexUnreachable, UnfitMachine, failing_as
from nightbench.envs import ages
from nightbench.envs.build import Surroundings, build_environment, temporary_folder
from nightbench.envs.clones import copy_prefix
from nightbench.envs.environment import Environment, Inventory, compile_caches, setup_log
from nightbench.envs.index import Index
from nightbench.envs.installer import Installer, Request, installer_for, real_url
from nightbench.envs.nightlies import is_pinned
from nightbench.envs.recipe import Needs
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import Requirements

BASE, SWAPPED = "base", "swap"
_COMPILED_BY_TORCH = {"llama", "micro", "dynamo", "llm-perf", "torchbench", "torchbench-dynamo"}
# Folders that unrelated distributions share, by design or by accident.
_SHARED_FOLDERS = {"nvidia", "cuda", "google", "tests", "test", "docs", "examples", "benchmarks", "scripts"}


def swap_lines(wanted: Requirements, python: str, day: date | None, installer: Installer) -> list[str]:
    """What to install. From an index that is the newest by date, which `+git<hash>` versions do not sort by."""
    wanted = wanted.for_python(python)
    lines = [*(archive.as_uri() for archive in wanted.archives), *(p.folder.as_uri() for p in wanted.projects)]
    if not wanted.index_url:
        return [*wanted.lines, *lines]
    index = Index(real_url(wanted.index_url, installer.runtime.settings), installer.config)
    for name, requirement in wanted.named().items():
        exact = requirement.url or is_pinned(requirement)
        lines.append(str(requirement) if exact else f"{name}=={_newest(index, name, requirement, python, day)}")
    return lines


def _newest(index: Index, name: str, requirement: Requirement, python: str, day: date | None) -> str:
    fitting = (wheel for wheel in index.wheels(name) if wheel.fits(python))
    wheels = {
        wheel.version: wheel for wheel in fitting if requirement.specifier.contains(wheel.version, prereleases=True)
    }
    if not wheels:
        raise EnvironmentFailure(f"{index.url} has no {requirement} for Python {python} on this platform")
    with ThreadPoolExecutor(8) as pool:
        built = dict(zip(wheels, pool.map(index.built_at, wheels.values()), strict=True))
    if dated := [
        (moment, version) for version, moment in built.items() if moment and (not day or moment.date() <= day)
    ]:
        return str(max(dated)[1])
    if days := sorted({str(moment.date()) for moment in built.values() if moment}):
        raise EnvironmentFailure(
            f"{index.url} has no {name} of {day} or before. The nearest dates: {', '.join(days[:4])}"
        )
    highest = [str(version) for version in wheels if version.public == max(wheels).public]
    if len(highest) > 1:
        raise EnvironmentFailure(
            f"{index.url} gives no dates to tell the newest of {', '.join(highest)}. Pin one in [swap]"
        )
    return highest[0]


def swapped_environment(base: Environment, needs: Needs, surroundings: Surroundings, runtime: Runtime) -> Environment:
    spec = base.spec
    assert spec and spec.swap_install
    with failing_as(EnvironmentFailure, "build the swapped environment"):
        copy = _copy_of(base, spec, needs, surroundings, runtime)
        interpreter = copy.interpreter
        if interpreter.container:
            interpreter = dataclasses.replace(interpreter, container=interpreter.container.as_root())
        installer = installer_for(interpreter, runtime, setup_log(copy.folder))
        lines = swap_lines(spec.swap_install, base.inventory.python, needs.day, installer)
        inventory, added = _replace(spec, lines, installer)
    if "torch" not in added and inventory.packages.get("torch") != base.inventory.packages.get("torch"):
        raise EnvironmentFailure("the swap removed torch. Take it out of `remove` in [swap]")
    if inventory.packages == base.inventory.packages:
        runtime.console.warn(f"the swap installed the same version of {', '.join(added)} that was already there")
    swapped = {name: inventory.packages[name] for name in added}
    for name, version in swapped.items():
        _report_age(name, version, spec, needs.day, installer)
    return dataclasses.replace(copy, inventory=inventory, variant=SWAPPED, swapped=swapped, reused=False)


def _report_age(name: str, version: str, spec: EnvSpec, asked: date | None, installer: Installer) -> None:
    """Only a warning: PyTorch's index gets a new Triton when PyTorch moves its pin, which can take weeks."""
    wanted, console = spec.swap_install, installer.runtime.console
    assert wanted
    day = ages.day_of(version)
    if not day and wanted.index_url:
        index = Index(real_url(wanted.index_url, installer.runtime.settings), installer.config, retry=False)
        with suppress(IndexUnreachable):
            moments = (index.built_at(wheel) for wheel in index.wheels(name) if str(wheel.version) == version)
            day = next((moment.date() for moment in moments if moment), None)
    chosen = asked or spec.file.lock or (name in wanted.named() and is_pinned(wanted.named()[name]))
    if day and ages.is_old(day, spec) and not chosen:
        console.warn(f"the swap is stale: {ages.describe_age(name, version, day)}")
    elif day:
        console.say(ages.describe_age(name, version, day))


def _copy_of(
    base: Environment, spec: EnvSpec, needs: Needs, surroundings: Surroundings, runtime: Runtime
) -> Environment:
    if base.interpreter.container:
        copy = build_environment(spec, needs, surroundings, runtime)
        if copy.inventory.packages != base.inventory.packages:
            raise EnvironmentFailure("an index changed while the two containers were built. Run again")
    else:
        folder = temporary_folder(runtime)
        copy_prefix(base.folder / "venv", folder / "venv", link=True)
        copy = dataclasses.replace(base, interpreter=base.interpreter.in_prefix(folder / "venv"), folder=folder)
    return dataclasses.replace(copy, interpreter=copy.interpreter.with_variables(compile_caches(copy.folder)))


def _replace(spec: EnvSpec, lines: list[str], installer: Installer) -> tuple[Inventory, list[str]]:
    """Without dependencies, or the installer would put torch's own Triton back."""
    wanted, guard, say = spec.swap_install, installer.runtime.guard, installer.runtime.console.say
    assert wanted and spec.file.swap
    request = Request(repr(wanted.text), lines, wanted.options, only_named_sources=bool(wanted.index_url))
    before = Inventory.of(installer.interpreter, guard)
    named: set[str] = {canonicalize_name(name) for name in (*spec.file.swap.remove, *wanted.named())}
    remove = sorted(named.intersection(before.packages))
    while True:
        if remove:
            say(f"removing {', '.join(remove)}")
            installer.uninstall(remove)
        installer.install(request.without_dependencies(), rebuild=bool(wanted.projects or wanted.archives))
        after = Inventory.of(installer.interpreter, guard, with_modules=True)
        added = [name for name in after.packages if name in named or _identity(after, name) != _identity(before, name)]
        modules = swapped_modules(after, added)
        # Only now is it known which folders the new wheel fills, and so who else owns files in them.
        rivals = [
            name for name, own in after.modules.items() if name not in (*added, "torch") and modules.intersection(own)
        ]
        if not rivals or set(rivals) <= set(remove):
            break
        remove = [*rivals, *added]
    if rivals or not added:
        raise EnvironmentFailure(
            f"the swap to {wanted.text!r} " + (f"cannot remove {rivals[0]}" if rivals else "changed nothing")
        )
    say(f"installed {', '.join(f'{name} {after.packages[name]}' for name in added)}")
    return after, added


def _identity(inventory: Inventory, name: str) -> tuple[object, object]:
    return inventory.packages.get(name), inventory.origins.get(name)


def swapped_modules(inventory: Inventory, names: list[str]) -> set[str]:
    return {module for name in names for module in inventory.modules[name]} - _SHARED_FOLDERS


def check_swap_fits(spec: EnvSpec | None, workloads: set[str], no_gpu: str | None) -> None:
    """`no_gpu` says why the cases would run on the CPU. Only the user's own code can use Triton there."""
    if not (spec and spec.swap_install and no_gpu and workloads <= _COMPILED_BY_TORCH):
        return
    wanted = spec.swap_install
    names = [*wanted.named(), *(path.name for path in wanted.archives), *(p.folder.name for p in wanted.projects)]
    names += [line.rpartition("/")[2] for line in wanted.lines]
    if any(re.match(r"(pytorch[-_])?triton\b", name) for name in names):
        raise UnfitMachine(
            f"{spec.name} swaps Triton, which needs a GPU, and {no_gpu}. Both sides would time the same C++ code"
        )


def prove_swap(environment: Environment, device: str | None, variables: dict[str, str], runtime: Runtime) -> None:
    """`device` is None where no case needs torch."""
    inventory = environment.inventory
    if device == "cpu" and "triton" in swapped_modules(inventory, list(environment.swapped)):
        runtime.console.warn("the cases run on the CPU, where torch does not use Triton")
    pair = " and ".join(
        f"{name} {inventory.packages[name]}" for name in ("torch", *environment.swapped) if name in inventory.packages
    )
    arguments = {"modules": sorted(swapped_modules(inventory, list(environment.swapped))), "device": device}
    interpreter = environment.interpreter.with_variables(variables)
    imported = interpreter.ask(runtime.guard, "prove_swap", arguments, f"{pair} do not work together")
    for module, (version, file) in imported.items():
        if file and not interpreter.container and not Path(file).is_relative_to(inventory.prefix):
            raise EnvironmentFailure(f"`import {module}` gives {file}, not the one that was swapped in ({pair})")
        runtime.console.say(f"`import {module}` gives {version or 'the swapped package'}, from {file}")
