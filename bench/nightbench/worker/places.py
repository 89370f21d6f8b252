"""Whose a file of Python is: the work's own, a library's, the compiler's or our timers'."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sysconfig
from types import CodeType
from typing import Any

import torch

from .compiling import generated_files, name_of

OWN, PACKAGE, STANDARD, GENERATED, TIMERS = "own", "package", "standard", "generated", "timers"
_WORKER, _STANDARD_LIBRARY = os.path.dirname(__file__), sysconfig.get_path("stdlib")
_OUR_MODELS = ("decoder.py", "llama.py", "micro.py", "dynamo.py", "llm_perf.py")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")


@functools.cache
def origin_of(path: str) -> tuple[str, str]:
    """Whose the file is, and a name for it that is the same in every environment."""
    if path.startswith(_WORKER):
        return OWN if os.path.basename(path) in _OUR_MODELS else TIMERS, os.path.basename(path)
    if installed := _INSTALLED.fullmatch(path):
        return PACKAGE, installed[1]
    if path.startswith(os.path.join(home := os.path.dirname(torch.__file__), "")):  # as in a build from source
        return PACKAGE, os.path.relpath(path, os.path.dirname(home))
    if path.startswith(("<", _STANDARD_LIBRARY)):
        return STANDARD, re.sub(r"\d+", "", path) if path[0] == "<" else os.path.relpath(path, _STANDARD_LIBRARY)
    return (GENERATED, "") if path in generated_files() else (OWN, os.path.basename(path))


@functools.cache
def is_of_the_work(path: str) -> bool:
    """The user's code, or a model's that a package holds."""
    origin, name = origin_of(path)
    return origin == OWN or (origin == PACKAGE and not name.startswith(("torch/", "numpy/")))


def place_of(code: CodeType, line: int) -> dict[str, Any]:
    source = linecache.getline(code.co_filename, line).strip()[:160]
    return {"file": os.path.basename(code.co_filename), "line": line, "function": name_of(code), "source": source}
