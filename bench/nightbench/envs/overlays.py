"""An environment in which some files of a package are others. The environment itself is only read.

The copy is made of links, and a folder becomes a real one only on the way to a changed file. So it takes milliseconds,
whatever the package's size. It mirrors the whole prefix, as compiled code finds its libraries by relative paths.
An import hook would miss data files, and change the paths by which dynamo knows torch's code.
"""

import filecmp
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.envs.build import temporary_folder
from nightbench.envs.environment import Environment, Overlay
from nightbench.envs.trees import NATIVE_SOURCES, is_compiled
from nightbench.guard.runtime import Runtime
from nightbench.model.run import PackageAt

Places = Mapping[str, Path]  # by top-level name, as in `torch` or `six.py`: that folder or file
_LEVELS_IN_A_PREFIX = 3  # lib/python3.x/site-packages


@dataclass(frozen=True)
class Installed:
    """A package, as an environment has it. It has no places if it is not installed."""

    places: Places
    is_compiled: bool
    version: str
    commit: str | None  # if its build names one, perhaps abbreviated

    @classmethod
    def of(cls, name: str, environment: Environment, runtime: Runtime) -> Self:
        if environment.interpreter.container:
            raise EnvironmentFailure(f"{name} lies in a container, where its files cannot be replaced")
        found = environment.interpreter.ask(runtime.guard, "installed", {"package": name}, f"cannot find {name}")
        places, version = _places(found["places"].values()), environment.inventory.packages.get(name, "")
        named = re.search(r"[+.]g(?:it)?([0-9a-f]{7,40})\b", version)
        if name == "torch" and (path := places.get(name, Path()) / "version.py").is_file():
            named = re.search(r"git_version = .([0-9a-f]{40})", path.read_text("utf-8")) or named
        installed_from = environment.inventory.origins.get(name, {}).get("vcs_info", {}).get("commit_id")
        return cls(places, found["is_compiled"], version, named[1] if named else installed_from)


def _places(module_files: Iterable[str]) -> Places:
    paths = (path.parent if path.name == "__init__.py" else path for path in map(Path, module_files))
    return {path.name: path.resolve() for path in paths}


def locate(tops: Iterable[str], environment: Environment, runtime: Runtime) -> Places:
    arguments = {"modules": [top.removesuffix(".py") for top in tops if not top.startswith("__")]}
    return _places(environment.interpreter.ask(runtime.guard, "locate", arguments, "cannot find its modules").values())


def files_in(places: Places) -> dict[str, Path]:
    """All files of these modules but bytecode, by their names relative to site-packages."""
    found = {top: place for top, place in places.items() if place.is_file()}
    for top, place in places.items():
        for parent, folders, names in os.walk(place, followlinks=True):
            folders[:] = [name for name in folders if name != "__pycache__"]
            inner = top + parent.removeprefix(str(place))
            found |= {f"{inner}/{name}": Path(parent, name) for name in names}
    return found


def can_be_laid_over(name: str) -> bool:
    """Whether a file of a package with compiled code may be replaced. Headers must stay those of that code."""
    return not name.lower().endswith((*NATIVE_SOURCES, ".pyi", ".cmake", ".in", "cmakelists.txt"))


def differing_files(old: Mapping[str, Path], new: Mapping[str, Path], names: Iterable[str]) -> Iterator[str]:
    """Those of `names` whose file differs between the two sides. Compiled files are left out."""
    for name in names:
        paths = [side[name] for side in (old, new) if name in side and side[name].is_file()]
        is_built = not name.endswith(".py") and any(map(is_compiled, paths))
        is_same = len(paths) == 2 and filecmp.cmp(paths[0], paths[1], shallow=False)
        if paths and not (is_built or is_same):
            yield name


def overlaid(
    environment: Environment,
    places: Places,
    changes: Mapping[str, Path | None],
    runtime: Runtime,
    package: PackageAt | None = None,
) -> Environment:
    """The environment with the modules at `places`, in which `changes` replaces files, or with None removes them."""
    with failing_as(EnvironmentFailure, "lay files over the environment"):
        folder = temporary_folder(runtime)
        (first := folder / "site-packages").mkdir()
        for number, (top, place) in enumerate(places.items()):
            prefix = place.parents[min(_LEVELS_IN_A_PREFIX, len(place.parents) - 1)]
            (mirror := folder / f"mirror-{number}").symlink_to(prefix)
            _make_real(copy := mirror / place.relative_to(prefix), folder)
            (first / top).symlink_to(copy)
        for name, source in changes.items():
            top, *inner = name.split("/")
            target = (first / top).readlink().joinpath(*inner) if top in places else first / name
            _make_real(target.parent, folder)
            for stale in (target, *target.parent.glob(f"__pycache__/{target.stem}.*.pyc")):
                files.remove(stale)
            if source:
                files.link_or_copy(source.resolve(), target)
            elif not set(os.listdir(target.parent)) - {"__pycache__"}:  # an empty folder can still be imported
                files.remove(target.parent)
    modules = sorted({path.name.partition(".")[0] for path in first.iterdir()})
    interpreter = environment.interpreter.starting_with(first).with_caches_in(folder)
    below = environment.overlay  # it stays on the path
    overlay = Overlay(folder, modules, package or (below.package if below else None))
    return replace(environment, interpreter=interpreter, overlay=overlay, reused=False)


def _make_real(path: Path, ours: Path) -> None:
    """Turns each link to a folder on the way into a folder of links, so that nothing is written through one."""
    if path == ours:
        return
    _make_real(path.parent, ours)
    if path.is_symlink() and path.is_dir():
        original = path.resolve()
        path.unlink()
        path.mkdir()
        for entry in os.scandir(original):
            if entry.name.endswith(".py") and entry.is_file():  # some modules resolve their own path
                files.link_or_copy(os.path.realpath(entry), path / entry.name)
            else:
                (path / entry.name).symlink_to(entry.path)
        if (path / "__pycache__").is_dir():
            _make_real(path / "__pycache__", ours)
    elif not path.exists():
        path.mkdir()
