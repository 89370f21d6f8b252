"""Variants of a built environment: a copy with a swapped package, or for bisect with another's packages or defaults."""

import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, IndexUnreachable, UnfitMachine, failing_as
from nightbench.envs.build import Surroundings, build_environment, linked_copy
from nightbench.envs.container import ROOT
from nightbench.envs.environment import Environment, Inventory, setup_log
from nightbench.envs.index import nightly_date
from nightbench.envs.installer import Installer, installer_for
from nightbench.envs.jobs import WORKER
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
            copy = replace(copy, interpreter=copy.interpreter.with_caches_in(copy.folder))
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
    """Install `lines` in the place of their rivals. Returns the new inventory, and the versions installed."""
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
    """Refuse a Triton swap on the CPU, where only the user's own code uses it. `no_gpu` says why there is no GPU."""
    if not (spec and (wanted := spec.swap_install) and no_gpu and workloads <= _COMPILED_BY_TORCH):
        return
    names = [*wanted.named(), *(path.name for path in wanted.archives), *(p.folder.name for p in wanted.projects)]
    names += [line.rpartition("/")[2] for line in wanted.lines]
    if any(re.match(r"(pytorch[-_])?triton\b", name) for name in names):
        raise UnfitMachine(
            f"{spec.name} swaps Triton, which needs a GPU, and {no_gpu}. Both sides would time the same C++ code. "
            "`--suite kernels` compares what the two compile, and needs no GPU"
        )


def prove_swap(environment: Environment, device: str | None, variables: dict[str, str], runtime: Runtime) -> None:
    """Import the swapped package beside torch. `device` is None where no case computes with torch."""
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


def why_not_mixable(one: Environment, other: Environment) -> str | None:
    if one.interpreter.container or other.interpreter.container:
        return "they are in containers"
    if one.inventory.python.split(".")[:2] != other.inventory.python.split(".")[:2]:
        return "they have different versions of Python"
    prefix = Path(one.inventory.prefix)
    if not ((prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists()):
        return f"{prefix} is neither a venv nor a conda environment"
    return None


def with_packages_of(base: Environment, donor: Environment, names: Collection[str], runtime: Runtime) -> Environment:
    """Copy `base`, with the donor's files of these packages: no index is needed. One that it lacks is removed."""
    with failing_as(EnvironmentFailure, f"swap {', '.join(names)}"):
        copy, source = linked_copy(base, runtime), Path(donor.inventory.site_packages)
        target = copy.folder / "venv" / Path(base.inventory.site_packages).relative_to(base.inventory.prefix)
        _remove(list(_files_of(names, target)), target)
        for path in _files_of(names, source):
            if (source / path).is_file() and path.suffix != ".pyc":
                (target / path).parent.mkdir(parents=True, exist_ok=True)
                files.link_or_copy(source / path, target / path)
    inventory = Inventory.of(copy.interpreter, runtime.guard)
    for name in names:
        if inventory.packages.get(name) != donor.inventory.packages.get(name):
            raise EnvironmentFailure(f"cannot swap {name}: it is not installed in the environment's own folder")
    return replace(copy, inventory=inventory)


def _files_of(names: Collection[str], site_packages: Path) -> Iterator[Path]:
    for package in metadata.distributions(path=[str(site_packages)]):
        if canonicalize_name(package.name or "") in names:
            yield from (Path(file) for file in package.files or () if not file.is_absolute() and ".." not in file.parts)


def _remove(paths: list[Path], site_packages: Path) -> None:
    for path in paths:
        (site_packages / path).unlink(missing_ok=True)
    # Bytecode is trusted by size and whole seconds, and an empty folder can still be imported.
    for folder in sorted({site_packages / parent for path in paths for parent in path.parents}, reverse=True):
        files.remove(folder / "__pycache__")
        with suppress(OSError):
            folder.rmdir()


def config_defaults(environment: Environment, runtime: Runtime) -> dict[str, object]:
    """The default settings of inductor and dynamo, by full name."""
    return dict(environment.interpreter.ask(runtime.guard, "configs", {}, "cannot read torch's config"))


def with_defaults(environment: Environment, values: Mapping[str, object], runtime: Runtime) -> Environment:
    with failing_as(EnvironmentFailure, "write the changed defaults"):
        folder = runtime.guard.scratch_folder("preset")
        shutil.copyfile(WORKER / "preset.py", folder / "sitecustomize.py")
        files.write_json(folder / "preset.json", values)
    # Not every setting is in the keys of torch's caches.
    interpreter = environment.interpreter.starting_with(folder).with_caches_in(folder)
    return replace(environment, interpreter=interpreter)
