"""Copied to a folder on PYTHONPATH as sitecustomize.py: sets values of torch's config as each module is imported.

So they act as defaults would, in any process and before any code reads them, and a benchmark's own choice still wins.
"""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any


class Presets(importlib.abc.MetaPathFinder):
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values  # by full name

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        own = {key[len(name) + 1 :]: value for key, value in self._values.items() if key.startswith(f"{name}.")}
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if own and name.endswith(".config") else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_set(module: Any) -> None:
                execute(module)
                for key, value in own.items():
                    *sections, last = key.split(".")
                    setattr(functools.reduce(getattr, sections, sys.modules[name]), last, value)

            spec.loader.exec_module = execute_and_set
        return spec


def _install() -> None:
    folder = os.path.dirname(__file__)
    with open(os.path.join(folder, "preset.json"), encoding="utf-8") as file:
        sys.meta_path.insert(0, Presets(json.load(file)))
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != folder])
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    _install()
