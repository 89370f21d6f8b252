"""Variants of a built environment for `bisect`: with some packages of another one, or with other defaults."""

import dataclasses
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.envs.build import linked_copy
from nightbench.envs.environment import Environment, Inventory, compile_caches
from nightbench.envs.jobs import WORKER
from nightbench.guard.runtime import Runtime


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
    """The files are taken from the donor, so no index need still have them. A package that it lacks is removed."""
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
    return dataclasses.replace(copy, inventory=inventory)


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
    """Of inductor and dynamo, by full name."""
    return dict(environment.interpreter.ask(runtime.guard, "configs", {}, "cannot read torch's config"))


def with_defaults(environment: Environment, values: Mapping[str, object], runtime: Runtime) -> Environment:
    with failing_as(EnvironmentFailure, "write the changed defaults"):
        folder = runtime.guard.scratch_folder("preset")
        shutil.copyfile(WORKER / "preset.py", folder / "sitecustomize.py")
        files.write_json(folder / "preset.json", values)
    interpreter = environment.interpreter
    usual = interpreter.all_variables().get("PYTHONPATH")
    # Not every setting is in the keys of torch's caches.
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), usual))), **compile_caches(folder)}
    return dataclasses.replace(environment, interpreter=interpreter.with_variables(variables))
