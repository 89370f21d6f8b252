"""Which lines of Python are the work's own, as against torch's, the standard library's and our timers'."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sysconfig
from types import CodeType
from typing import Any

from .compiling import generated_files, name_of

_WORKER = os.path.dirname(__file__)
_OUR_MODELS = ("decoder.py", "llama.py", "micro.py", "dynamo.py", "llm_perf.py")
_OF_A_LIBRARY = re.compile(r"/torch/|/numpy/|^<")


@functools.cache
def is_of_the_work(path: str) -> bool:
    if path.startswith(_WORKER):
        return os.path.basename(path) in _OUR_MODELS
    is_standard = path.startswith(sysconfig.get_path("stdlib")) and "-packages" not in path
    return not (is_standard or _OF_A_LIBRARY.search(path) or path in generated_files())


def place_of(code: CodeType, line: int) -> dict[str, Any]:
    source = linecache.getline(code.co_filename, line).strip()[:160]
    return {"file": os.path.basename(code.co_filename), "line": line, "function": name_of(code), "source": source}
