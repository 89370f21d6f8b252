"""Decides what goes into an environment: the Python, the torch family and the commits."""

import platform
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

from uv import find_uv_bin

from nightbench.base.errors import EnvironmentFailure
from nightbench.envs.checkouts import Repository
from nightbench.envs.environment import Interpreter
from nightbench.envs.family import Family, resolve_family, with_cpu_builds
from nightbench.envs.installer import Installer, InstallerError, Uv
from nightbench.envs.nightlies import Channel
from nightbench.guard.command import Finished
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import OLDEST_PYTHON, Checkout, EnvSpec
from nightbench.specs.requirements import Requirements, applicable, is_pinned

_FETCH_SECONDS = 300
_NEWER_PYTHONS_TRIED = 2


@dataclass(frozen=True)
class Needs:
    """What a task asks of an environment, beyond its spec."""

    packages: list[str]
    checkouts: list[Checkout]
    day: date | None = None
    uses_gpu: bool = False

    def checkouts_with(self, spec: EnvSpec) -> list[Checkout]:
        every = [spec.checkout, *self.checkouts] if spec.checkout else self.checkouts
        return [checkout for position, checkout in enumerate(every) if checkout not in every[:position]]


@dataclass(frozen=True)
class Recipe:
    """Everything that goes into an environment, resolved. Equal recipes give equal environments."""

    spec: EnvSpec
    packages: list[str]  # of the suites
    family: Family
    commits: list[tuple[Checkout, str]]
    installer: Installer  # with the Python and the indexes that were chosen


def resolve_recipe(spec: EnvSpec, needs: Needs, python: str, installer: Installer) -> Recipe:
    """Resolve for the installer's Python version, `python`. A spec that names none gets another if torch needs it."""
    try:
        return _resolve(spec, needs, python, installer)
    except InstallerError as error:
        may_choose = error.unsolvable and not (spec.file.python or spec.file.base)
        if not (may_choose and (supported := _other_pythons(spec, python, installer))):
            raise
    base, runtime = installer.interpreter, installer.runtime
    version = next((version for version in supported if find_python(version, base, runtime, False)), supported[0])
    runtime.console.say(f"{spec.file.torch} has no wheel for Python {python}, so Python {version} is used")
    if not (found := find_python(version, base, runtime, fetch=installer.log is not None)):
        raise EnvironmentFailure(f"the plan needs Python {version}, which is not installed. A run would fetch it")
    return _resolve(spec, needs, found.version, replace(installer, interpreter=replace(base, python=found.path)))


def _resolve(spec: EnvSpec, needs: Needs, python: str, installer: Installer) -> Recipe:
    packages = applicable(needs.packages, python)
    spec, installer = with_cpu_builds(spec.for_python(python), needs.uses_gpu, python, installer)
    spec, family = resolve_family(spec, packages, needs.day, python, installer)
    locked = spec.file.lock.commits if spec.file.lock else {}
    commits = [
        (checkout, locked.get(checkout.label) or Repository(checkout, installer.runtime).resolve())
        for checkout in needs.checkouts_with(spec)
    ]
    return Recipe(spec, packages, family, commits, installer)


def _other_pythons(spec: EnvSpec, python: str, installer: Installer) -> list[str]:
    """The Pythons that torch has a wheel for, nearest first. Empty if `python` is one: the fault is then elsewhere."""
    uv = Uv(installer.interpreter, installer.runtime, installer.config, installer.log)

    def has_wheel(version: str) -> bool:
        with suppress(InstallerError):
            torch = spec.for_python(version).torch
            return bool(torch and "torch" in uv.resolve(torch.with_options("--no-deps", f"--python-version={version}")))
        return False

    ours = int(python.split(".")[1])
    minors = (*range(ours - 1, OLDEST_PYTHON - 1, -1), *range(ours + 1, ours + 1 + _NEWER_PYTHONS_TRIED))
    return [] if has_wheel(f"3.{ours}") else [f"3.{minor}" for minor in minors if has_wheel(f"3.{minor}")]


def swap_lines(wanted: Requirements, python: str, day: date | None, installer: Installer) -> list[str]:
    """What a swap installs, with the version chosen where an index offers several."""
    wanted = wanted.for_python(python)
    lines = [path.as_uri() for path in (*wanted.archives, *(project.folder for project in wanted.projects))]
    if not wanted.index_url:
        return [*wanted.lines, *lines]
    channel = Channel(installer.index(wanted.index_url), python)
    for name, requirement in wanted.named().items():
        if requirement.url or is_pinned(requirement):
            lines.append(str(requirement))
        else:
            lines.append(f"{name}=={channel.newest(name, requirement, day)}")
    return lines


class Python(NamedTuple):
    path: str
    version: str  # in full, and with a `t` if it is free-threaded


def satisfies(version: str, wanted: str | None) -> bool:
    return wanted is None or f"{version}.".startswith(f"{wanted.removesuffix('t')}.")


def find_python(wanted: str | None, base: Interpreter, runtime: Runtime, fetch: bool) -> Python | None:
    """The host's if that will do, else one that uv finds or fetches. None if it is missing and may not be fetched."""
    if wanted is None or (satisfies(platform.python_version(), wanted) and not wanted.endswith("t")):
        return Python(str(Path(sys.executable).resolve()), platform.python_version())
    ours = {"UV_PYTHON_INSTALL_DIR": str(runtime.settings.cache_dir / "pythons")}

    def uv_python(variables: dict[str, str], *arguments: str) -> Finished:
        argv = [find_uv_bin(), "python", *arguments, wanted, "--no-cache", "--color", "never"]
        return base.run(runtime.guard, argv, variables, capture_stdout=True, timeout=_FETCH_SECONDS)

    def find(variables: dict[str, str]) -> Python | None:
        if not (found := uv_python(variables, "find", "--no-project", "--system", "--resolve-links")).ok:
            return None
        version = uv_python(variables, "find", "--no-project", "--system", "--show-version").stdout.strip()
        return Python(found.stdout.strip(), f"{version}t" if wanted.endswith("t") else version)

    if (found := find({}) or find(ours)) or not fetch:
        return found
    runtime.console.say(f"Python {wanted} is not installed; fetching it with uv")
    fetched = uv_python(ours, "install", "--no-bin", *(["--offline"] if runtime.settings.offline else []))
    if found := find(ours):
        return found
    advice = f"Install it, or change `python` in the spec:\n{fetched.last_lines(4)}"
    raise EnvironmentFailure(f"Python {wanted} is not installed, and uv could not fetch it. {advice}")
