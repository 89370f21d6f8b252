"""Tells whether a folder in `install` must be built again."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nightbench.base import files
from nightbench.envs.checkouts import content_digest, is_our_output
from nightbench.envs.interpreter import Interpreter
from nightbench.guard.runtime import Runtime

_BUILD_VARIABLES = (
    *("CC", "CXX", "CFLAGS", "CPPFLAGS", "LDFLAGS", "CMAKE_", "NVCC", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST"),
    *("USE_", "BUILD_", "DEBUG"),
)
_CODE = (".py", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip", ".rs", ".so")


def build_inputs(folder: Path, interpreter: Interpreter, runtime: Runtime) -> str:
    """Taken before a build, so that an edit made meanwhile is not missed."""
    variables = interpreter.all_variables()
    relevant = {name: value for name, value in variables.items() if name.startswith(_BUILD_VARIABLES)}
    return files.short_digest([folder, content_digest(folder, runtime), relevant])


def code_stamp(folder: Path, runtime: Runtime) -> str:
    """Taken after a build. It covers code that git ignores, such as an extension that another torch built in place."""
    return files.short_digest(sorted(_code_files(folder, runtime)))


def _code_files(top: Path, runtime: Runtime) -> Iterator[tuple[str, int, int]]:
    for parent, folders, names in os.walk(top):
        if "pyvenv.cfg" in names or "conda-meta" in folders or is_our_output(Path(parent), top, runtime):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (os.path.join(parent, name) for name in names if name.endswith(_CODE)):
            with suppress(OSError):
                found = os.stat(path)
                yield path, found.st_size, found.st_mtime_ns
