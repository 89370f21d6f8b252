"""Everything that goes into an environment, resolved. Equal recipes give equal environments."""

import dataclasses
import os
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.masking import without_url_credentials
from nightbench.envs.checkouts import Repository, content_digest
from nightbench.envs.family import CPU_INDEX, Family, resolve_family, with_cpu_builds
from nightbench.envs.installer import Installer
from nightbench.envs.pipconfig import SOURCE_KEYS
from nightbench.specs.checkout import Checkout
from nightbench.specs.envspec import EnvSpec
from nightbench.specs.requirements import LocalProject, Requirements, applicable

_PROJECT_METADATA = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")


@dataclass(frozen=True)
class Needs:
    """What a task asks of an environment, beyond its spec."""

    packages: list[str]
    checkouts: list[Checkout]
    day: date | None = None
    uses_gpu: bool = False


@dataclass(frozen=True)
class Recipe:
    spec: EnvSpec
    packages: list[str]
    family: Family
    commits: list[tuple[Checkout, str]]
    # For every later install too: PyPI's torchvision does not load beside a CPU build of torch.
    extra_index: str | None = None

    @property
    def locked(self) -> list[str]:
        return locked_pins(self.spec)


def locked_pins(spec: EnvSpec) -> list[str]:
    return [f"{name}=={version}" for name, version in spec.file.lock.packages.items()] if spec.file.lock else []


def checkouts_of(spec: EnvSpec | None, needs: Needs) -> list[Checkout]:
    every = [*([spec.checkout] if spec and spec.checkout else []), *needs.checkouts]
    return [checkout for position, checkout in enumerate(every) if checkout not in every[:position]]


def resolve_recipe(spec: EnvSpec, needs: Needs, python: str, installer: Installer) -> Recipe:
    spec, packages = spec.for_python(python), applicable(needs.packages, python)
    on_cpu = with_cpu_builds(spec, needs.uses_gpu, python, installer)
    spec, family = resolve_family(on_cpu or spec, packages, needs.day, python, installer, locked_pins(spec))
    locked = spec.file.lock.commits if spec.file.lock else {}
    commits = [
        (checkout, locked.get(checkout.label) or Repository(checkout, installer.runtime).resolve())
        for checkout in checkouts_of(spec, needs)
    ]
    return Recipe(spec, packages, family, commits, CPU_INDEX if on_cpu else None)


def written_key(spec: EnvSpec, needs: Needs, python: str, installer: Installer) -> str:
    """The inputs that are known without asking any index."""
    runtime, torch = installer.runtime, spec.torch
    sources = {key: installer.config.options.get(key) for key in (*SOURCE_KEYS, "constraint", "pre")}
    inputs = {
        "python": (installer.interpreter.python, python),
        "installer": runtime.settings.installer,
        "sources": without_url_credentials(f"{sources} {runtime.settings.torch_index}"),
        "torch": torch and (_described(torch), [content_digest(project.folder, runtime) for project in torch.projects]),
        "install": [_described(entry) | _wherever(entry, runtime.settings.root) for entry in spec.install],
        "packages": needs.packages,
        "checkouts": [checkout.model_dump() for checkout in checkouts_of(spec, needs)],
        "variables": (
            spec.file.env,
            spec.file.activate and files.sha256_of(spec.activate_script(runtime.settings.root)),
        ),
        "lock": locked_pins(spec),
    }
    return files.short_digest(inputs)


def resolved_key(written: str, recipe: Recipe) -> str:
    return files.short_digest([written, recipe.family.pins, [commit for _, commit in recipe.commits]])


def _described(entry: Requirements) -> dict[str, Any]:
    return dataclasses.asdict(entry) | {
        "archives": [files.sha256_of(archive) for archive in entry.archives],
        "metadata": [_metadata_digests(project) for project in entry.projects],
    }


def _wherever(entry: Requirements, root: Path) -> dict[str, Any]:
    """The project at another commit lies in a new folder each time. It is rebuilt, so one environment serves all."""
    return {"projects": [(os.path.relpath(p.folder, root), p.extras, p.editable) for p in entry.projects]}


def _metadata_digests(project: LocalProject) -> list[str]:
    """Its code is rebuilt when it changes, but a dependency that it drops must leave the environment too."""
    return [files.sha256_of(path) for name in _PROJECT_METADATA if (path := project.folder / name).is_file()]
