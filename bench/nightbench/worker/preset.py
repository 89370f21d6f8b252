"""Changes the defaults of torch's config. The host copies this file to a folder on PYTHONPATH, as sitecustomize.py.

Each value is set as its module is imported: in any process, before any code reads it. A benchmark's own choice wins.
"""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import json
import sys
from pathlib import Path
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


if __name__ == "sitecustomize":
    folder = Path(__file__).parent
    sys.meta_path.insert(0, Presets(json.loads((folder / "preset.json").read_bytes())))
    # The environment's own sitecustomize.py, which this one hides, must still run.
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path[sys.path.index(str(folder)) + 1 :])
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
