"""Job: the defaults of inductor's and dynamo's config. `current` gives their values in a case's process."""

from __future__ import annotations

import functools
import importlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

MODULES = ("torch._inductor.config", "torch._dynamo.config")
# These differ between folders or machines, and say nothing about the code that is generated.
_INCIDENTAL = re.compile(r"(_dir|_dir_root|_path|_file|_file_name|compile_threads)$|(^|\.)_")


def run() -> dict[str, Any]:
    for name in MODULES:
        with suppress(ImportError):
            importlib.import_module(name)
    return current()


def current() -> dict[str, Any]:
    """By full name, those that are plain values."""
    found = {}
    for module in (name for name in MODULES if name in sys.modules):
        config = sys.modules[module]
        for key in list(getattr(config, "_config", None) or _attributes(config)):
            with suppress(Exception):  # a value may be computed when it is read
                value = functools.reduce(getattr, key.split("."), config)
                if not _INCIDENTAL.search(key) and len(text := json.dumps(value, allow_nan=False)) < 200:
                    found[f"{module}.{key}"] = json.loads(text)
    return found


def _attributes(holder: Any) -> Iterator[str]:
    """Of a config that is an ordinary module, with classes as its sections."""
    for key, value in vars(holder).items():
        if not key.startswith("_"):
            is_section = isinstance(value, type) and value.__module__ in MODULES
            yield from (f"{key}.{inner}" for inner in _attributes(value)) if is_section else [key]
