"""An environment that is ready for cases."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from nightbench.base.cpus import instruction_sets
from nightbench.base.files import short_digest
from nightbench.envs.interpreter import Interpreter
from nightbench.guard.client import Guard
from nightbench.specs.checkout import Checkout
from nightbench.specs.envspec import EnvSpec


@dataclass(frozen=True)
class Inventory:
    python: str
    prefix: str
    site_packages: str
    packages: dict[str, str]
    origins: dict[str, dict[str, Any]]  # direct_url.json, of packages that came from no index
    modules: dict[str, list[str]]

    @classmethod
    def of(cls, interpreter: Interpreter, guard: Guard, with_modules: bool = False) -> Self:
        failure = f"{interpreter.python} is not a working Python 3.9 or later"
        return cls(**interpreter.ask(guard, "inventory", {"with_modules": with_modules}, failure))

    @property
    def source_folders(self) -> dict[str, Path]:
        """By package, for those that were installed from a folder."""
        urls = {name: origin["url"] for name, origin in self.origins.items() if "dir_info" in origin}
        return {name: Path(unquote(urlsplit(url).path)) for name, url in urls.items()}


@dataclass(frozen=True)
class CheckedOut:
    spec: Checkout
    commit: str
    folder: Path


@dataclass(frozen=True)
class Environment:
    name: str
    interpreter: Interpreter
    inventory: Inventory
    folder: Path  # ours, for as long as the task lasts: caches, checkouts and the set-up log
    spec: EnvSpec | None = None
    checkouts: list[CheckedOut] = field(default_factory=list)
    reused: bool = False
    variant: str | None = None
    swapped: dict[str, str] = field(default_factory=dict)  # the versions that the swap installed

    @property
    def installs_torch(self) -> bool:
        return bool(self.spec and self.spec.torch)

    def checkout_for(self, of_suite: Checkout | None) -> Path | None:
        wanted = of_suite or (self.spec.checkout if self.spec else None)
        return next((checkout.folder for checkout in self.checkouts if checkout.spec == wanted), None)


def setup_log(folder: Path) -> Path:
    return folder / "setup.log"


def compile_caches(folder: Path) -> dict[str, str]:
    """Each build gets its own, and the user's are never touched."""
    # torch would run code that it compiled for another CPU, and a cache can lie on a shared disk.
    caches = folder / "compile-cache" / short_digest([instruction_sets(), os.environ.get("ATEN_CPU_CAPABILITY")])
    return {"TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"), "TRITON_CACHE_DIR": str(caches / "triton")}
