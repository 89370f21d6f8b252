"""Env specs: one TOML file per torch environment."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from nightbench.base.errors import BadInput
from nightbench.base.launch import shipped_envspecs
from nightbench.base.masking import without_url_credentials
from nightbench.model.run import PackageAt
from nightbench.specs.documents import (
    Model,
    VariableName,
    Variables,
    WrittenFloat,
    find_named,
    read_toml,
    repository_at,
    validate,
)
from nightbench.specs.requirements import Requirements, parse_arguments, pins

LOCK_FORMAT = 1
MAX_AGE_DAYS = 7
OLDEST_PYTHON = 9  # of 3.x
_GitArgument = Annotated[str, Field(pattern=r"^[^-]")]  # git must not take it for an option
_Command = Annotated[list[str], Field(min_length=1)]


def _python_version(value: object) -> object:
    text = value.text if isinstance(value, WrittenFloat) else value
    found = re.fullmatch(r"3\.(\d+)(\.\d+)?t?", text) if isinstance(text, str) else None
    if not found:
        raise ValueError(f'expected a version such as "3.11", not {value!r}')
    if int(found[1]) < OLDEST_PYTHON:
        raise ValueError(f"Python {text} is too old: cases need 3.{OLDEST_PYTHON} or later")
    return text


class Checkout(Model):
    """The [checkout] table, which may also stand in a suite."""

    repo: _GitArgument
    ref: _GitArgument = "HEAD"
    submodules: bool = False
    setup: list[_Command] = []

    @property
    def label(self) -> str:
        return f"{without_url_credentials(self.repo)} at {self.ref}"

    def relative_to(self, folder: Path) -> Self:
        return self.model_copy(update={"repo": repository_at(self.repo, folder)})


def _commands(value: object) -> object:
    """One command or several, each as a line or as its words."""
    if isinstance(value, str):
        return [shlex.split(value)]
    if not isinstance(value, list):
        return value
    is_one = value and all(isinstance(word, str) for word in value)
    return [value] if is_one else [shlex.split(each) if isinstance(each, str) else each for each in value]


class Source(Model):
    """A [source.PACKAGE] table: where the package's history is, and how a commit of it is built."""

    repo: _GitArgument | None = None
    build: Annotated[list[_Command], BeforeValidator(_commands)] = []
    submodules: bool | None = None

    @field_validator("build")
    @classmethod
    def _installs_nothing(cls, commands: list[list[str]]) -> list[list[str]]:
        for words in commands:
            if {"install", "develop"}.intersection(words) and not any("{out}" in word for word in words):
                raise ValueError("this would change the environment. Build a wheel into {out}, or build in place")
        return commands


class Swap(Model):
    remove: list[str] = []
    install: str


class ContainerOptions(Model):
    engine: Literal["docker", "podman"] | None = None
    gpus: bool = True
    shm_size: Annotated[str, Field(pattern=r"^\d+[bkmgBKMG]?$")] | None = None
    mounts: list[Annotated[str, Field(pattern=r"^[^:]+(:/[^:]*)?(:r[ow])?$")]] = []


class Lock(Model):
    """What a run's lock file holds beyond an ordinary spec."""

    format: int
    name: str
    packages: dict[str, str]
    commits: dict[str, str] = {}
    archives: dict[str, str] = {}  # by the name of a local wheel or sdist, its SHA-256
    package: PackageAt | None = None  # that the run had at a commit

    @field_validator("format")
    @classmethod
    def _known_format(cls, number: int) -> int:
        if number > LOCK_FORMAT:
            raise ValueError(f"format {number} is from a newer nightbench. Upgrade to use this lock")
        return number


class SpecFile(Model):
    python: Annotated[str | None, BeforeValidator(_python_version)] = None
    torch: str | None = None
    install: list[str] = []
    suites: Annotated[list[str], Field(min_length=1)] = ["llama"]
    stale: Literal["fail", "warn"] = "fail"
    max_age_days: PositiveInt = MAX_AGE_DAYS
    base: str | None = Field(default=None, alias="from")
    activate: str | None = None
    secrets: list[VariableName] = []
    env: Variables = {}
    swap: Swap | None = None
    checkout: Checkout | None = None
    source: dict[str, Source] = {}
    container: ContainerOptions | None = None
    lock: Lock | None = None

    @field_validator("base")
    @classmethod
    def _known_base(cls, base: str) -> str:
        if not re.fullmatch(r"(venv|conda|image):[^-].*", base):
            raise ValueError(f"expected venv:PATH, conda:NAME or image:REF, not {base!r}")
        return base

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.torch is None and self.base is None and self.lock is None:
            raise ValueError("a spec needs 'torch' or 'from'")
        if self.container and not (self.base or "").startswith("image:"):
            raise ValueError('[container] needs from = "image:REF"')
        return self


@dataclass(frozen=True)
class EnvSpec:
    name: str
    path: Path
    file: SpecFile
    torch: Requirements | None
    install: list[Requirements]
    swap_install: Requirements | None
    checkout: Checkout | None

    @property
    def base(self) -> tuple[str, str]:
        """The two halves of `from`; empty for an environment that is built from nothing."""
        kind, _, name = (self.file.base or "").partition(":")
        return kind, name

    @property
    def entries(self) -> list[Requirements]:
        """Every line that the spec installs, its swap's included."""
        return [entry for entry in (self.torch, *self.install, self.swap_install) if entry]

    @property
    def folders(self) -> list[Path]:
        return [project.folder for entry in self.entries for project in entry.projects]

    @property
    def locked(self) -> list[str]:
        return pins(self.file.lock.packages) if self.file.lock else []

    def for_python(self, python: str) -> Self:
        """The spec without the requirements whose markers rule them out for this Python."""
        install = [entry.for_python(python) for entry in self.install]
        return replace(self, torch=self.torch and self.torch.for_python(python), install=install)

    def activate_script(self, root: Path) -> Path:
        return root / Path(self.file.activate or "").expanduser()


def read_spec_file(name: str, root: Path) -> tuple[Path, SpecFile]:
    """Find and validate a spec. The files that it names are not read: they may lie on another machine."""
    path = find_named(name, "env spec", [root / "envspecs", shipped_envspecs()])
    return path, validate(SpecFile, read_toml(path, WrittenFloat), str(path))


def load_envspec(name: str, root: Path) -> EnvSpec:
    path, file = read_spec_file(name, root)
    in_image = (file.base or "").startswith("image:")
    if file.activate and not in_image and not (root / Path(file.activate).expanduser()).is_file():
        raise BadInput(f"{path}: 'activate': there is no file {root / file.activate}")
    torch = None if file.torch is None else parse_arguments(file.torch, root, f"{path}: 'torch'", own_index=True)
    install = [parse_arguments(text, root, f"{path}: 'install'") for text in file.install]
    swap = parse_arguments(file.swap.install, root, f"{path}: 'swap.install'", own_index=True) if file.swap else None
    checkout = file.checkout.relative_to(root) if file.checkout else None
    return EnvSpec(file.lock.name if file.lock else path.stem, path, file, torch, install, swap, checkout)
