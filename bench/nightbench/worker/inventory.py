"""Job: list the interpreter's packages, without importing any."""

from __future__ import annotations

import json
import platform
import re
import sys
import sysconfig
from importlib import metadata
from typing import Any


def run(with_modules: bool = False) -> dict[str, Any]:
    """`with_modules` adds the top-level modules in which each distribution has files."""
    packages: dict[str, str] = {}
    origins: dict[str, Any] = {}
    modules: dict[str, list[str]] = {}
    for distribution in metadata.distributions():
        fields = distribution.metadata
        name = re.sub(r"[-_.]+", "-", fields["Name"] if fields and "Name" in fields else "").lower()
        if not name or name in packages:
            continue
        packages[name] = fields["Version"]
        if origin := distribution.read_text("direct_url.json"):
            origins[name] = json.loads(origin)
        if with_modules:
            modules[name] = _top_level_modules(distribution)
    return {
        "python": platform.python_version(),
        "prefix": sys.prefix,
        "site_packages": sysconfig.get_path("purelib"),
        "packages": dict(sorted(packages.items())),
        "origins": origins,
        "modules": modules,
    }


def _top_level_modules(distribution: metadata.Distribution) -> list[str]:
    paths = (line.split(",")[0] for line in (distribution.read_text("RECORD") or "").splitlines())
    tops = {path.split("/")[0].removesuffix(".py") for path in paths if path.endswith(".py")}
    return sorted(top for top in tops if top.isidentifier())
