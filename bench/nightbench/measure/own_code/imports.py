"""Finds the project's modules that a side took from elsewhere. Each rule yields its faults, with their ways out."""

import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from packaging.utils import canonicalize_name

from nightbench.envs.trees import is_compiled, is_part_of, is_version_file
from nightbench.measure.own_code.differences import Differences, modules_of
from nightbench.measure.own_code.loaded import Witness
from nightbench.model.verdict import differing_packages

_HOW_TO_IMPORT = 'Put its folder on PYTHONPATH in the suite\'s [env], or use --env with `install = ["."]` in the spec'
_HOW_TO_WATCH = "Its Python cannot be watched: drop -I and -E, and add to its PYTHONPATH instead of replacing that"
_HOW_TO_LAY_OVER = "For the project's own commits, use git:REF. Else install the package without -e"
_DECLARED_NAME = re.compile(r"""\bname\s*=\s*["']?([\w.-]+)""")


def installed_modules(differences: Differences) -> Iterator[str]:
    """A file differs, and its installed copy ran: it lies in an unusual folder, or its process was not watched."""
    for witness in differences.both:
        top = witness.tree.top.resolve()
        names = {module: name for name in differences.files for module in _module_names(top / name, witness)}
        names = {module: name for module, name in names.items() if module.partition(".")[0] not in witness.left_alone}
        unwatched = False
        for loaded in (witness.loaded[case.title] for case in differences.cases):
            is_own_program = any(is_compiled(path) and is_part_of(path, top) for path in loaded.named)
            unwatched |= not (loaded.was_watched or is_own_program)
            for path, module in loaded.modules.items():
                if module in names and top / names[module] not in loaded.files and _is_foreign(path, top):
                    fault = f"{witness.side.label} takes {module} from {path}"
                    yield f"{names[module]} differs, and {fault}. {_HOW_TO_IMPORT}"
        if names and unwatched:
            firsts = {module.partition(".")[0]: name for module, name in names.items()}
            interpreter, failure = witness.side.environment.interpreter, "cannot look for the project's modules"
            places = interpreter.ask(differences.runtime.guard, "locate", {"modules": list(firsts)}, failure)
            for first, path in places.items():
                if _is_foreign(path, top):
                    yield f"{firsts[first]} differs, and {witness.side.label} may take it from {path}. {_HOW_TO_WATCH}"


def _is_foreign(path: str, top: Path) -> bool:
    return not (is_part_of(Path(path).resolve(), top) or is_version_file(Path(path)))


def _module_names(path: Path, witness: Witness) -> Iterator[str]:
    """What a file of the project may be imported as. A package's data goes by the package."""
    if path.suffix != ".py":
        path = next((file for folder in path.parents[:2] if (file := folder / "__init__.py").exists()), path)
    if path.suffix == ".py":
        outside = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
        namespaces = [] if outside == path.parent else [outside, *outside.parents[:2]]
        for folder in filter(path.is_relative_to, {*map(Path.resolve, witness.tree.import_folders), *namespaces}):
            yield ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")


def installed_projects(differences: Differences) -> Iterator[str]:
    """However its files are laid out, a project's own metadata says under which name it is installed."""
    for witness in differences.both:
        top, installed = witness.tree.top.resolve(), witness.side.environment.inventory.packages
        folders = {top / folder for name in differences.files for folder in Path(name).parents}
        ours = set(_declared_names(folders)).intersection(installed)
        modules = witness.modules
        for first in sorted(modules_of(ours, witness.side) - witness.left_alone):
            paths = [path for path, name in modules.items() if name.partition(".")[0] == first and path.endswith(".py")]
            if paths and all(_is_foreign(path, top) for path in paths):
                yield f"{witness.side.label} takes {first} from {min(paths)}, an installed copy. {_HOW_TO_IMPORT}"


def _declared_names(folders: set[Path]) -> Iterator[str]:
    for path in (folder / name for folder, name in product(folders, ("pyproject.toml", "setup.cfg", "setup.py"))):
        if path.is_file() and (found := _DECLARED_NAME.search(os.fsdecode(path.read_bytes()))):
            yield canonicalize_name(found[1])


def hidden_packages(differences: Differences) -> Iterator[str]:
    """Between two environments, the project's folder may hide the very package that differs."""
    head = differences.both[1]
    top, inventories = head.tree.top.resolve(), [witness.side.environment.inventory for witness in differences.both]
    differing = differing_packages(*(inventory.packages for inventory in inventories))
    own = {name: path for path, name in head.modules.items() if "." not in name and is_part_of(Path(path), top)}
    packages = {name for name, versions in differing.items() if all(versions)} - set(inventories[1].source_folders)
    for name in sorted(own.keys() & modules_of(packages, head.side)) if own and "torch" not in differing else ():
        yield (
            f"the sides differ in the installed {name}, and both import {own[name]} instead. "
            "Compare two commits with git:REF, or move the benchmarks out of the project"
        )


def unused_overlays(differences: Differences) -> Iterator[str]:
    """Files that are laid over a package reach a case only through PYTHONPATH."""
    for witness in differences.both:
        if not ((overlay := witness.side.environment.overlay) and overlay.modules and witness.loaded):
            continue
        label, folders = witness.side.label, (overlay.folder, overlay.folder.resolve())
        for path, name in witness.modules.items():
            if name.partition(".")[0] not in overlay.modules:
                continue
            is_at_home = path.removesuffix(".py").removesuffix("/__init__").endswith(f"/{name.replace('.', '/')}")
            if is_at_home and not any(map(Path(path).is_relative_to, folders)):
                yield f"{label} takes {name} from {path}. {_HOW_TO_LAY_OVER}"
        if not all(loaded.was_watched for loaded in witness.loaded.values()):
            yield f"{label} may take {overlay.modules[0]} from the environment as it is. {_HOW_TO_WATCH}"
        is_imported = any(set(overlay.modules).intersection(each.modules.values()) for each in differences.both)
        if overlay.package and not is_imported and len(differences.cases) == len(witness.side.plan.runnable):
            yield f"no case imports {overlay.package.name}"
