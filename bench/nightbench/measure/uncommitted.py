"""The project's files that no commit vouches for."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nightbench.base import files
from nightbench.guard.runtime import Runtime
from nightbench.history.store import RECORD
from nightbench.measure.git import git

MOST_RECORDED, MOST_SEEN = 200, 20_000
_CODE = (".py", ".pyx", ".toml", ".yml", ".yaml", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_BUILT = re.compile(r"_?build|dist|site-packages|.*\.egg-info|_?version\.py")  # these follow from the commit
_LARGEST_READ_BYTES = 4_000_000


def is_code(path: Path) -> bool:
    return path.suffix.lower() in _CODE


def fingerprint(path: Path) -> str | None:
    try:
        found = path.stat()
        if found.st_size > _LARGEST_READ_BYTES or not path.is_file():
            return files.short_digest([found.st_size, found.st_mtime_ns])
        return files.sha256_of(path)[:16]
    except OSError:
        return None


def files_under(paths: Iterable[Path], runtime: Runtime) -> Iterator[Path]:
    """Without what is hidden, and without environments, caches and stored runs, whose content a run records anyway."""
    ours = {runtime.settings.results, runtime.settings.cache_dir, runtime.settings.state_dir}
    waiting = list(paths)
    while waiting:
        path = waiting.pop()
        if path.name.startswith(".") or path.name in ("__pycache__", "node_modules") or path in ours:
            continue
        if not path.is_dir():
            yield path
        elif not any(os.path.exists(path / sign) for sign in ("pyvenv.cfg", "conda-meta", RECORD)):
            with suppress(OSError):
                waiting += [inner for inner in path.iterdir() if not (inner.is_symlink() and inner.is_dir())]


def untracked(runtime: Runtime, with_ignored: bool) -> Iterator[Path]:
    """Outside git, that is every file of the project."""
    root = runtime.settings.root
    listed = git(runtime, "ls-files", "-z", "--others", "--directory", *["--exclude-standard"] * (not with_ignored))
    if listed is None or listed == "./\0":
        return files_under(root.iterdir(), runtime)
    return files_under((root / name for name in listed.split("\0") if name), runtime)


def untracked_code(runtime: Runtime) -> dict[str, str | None] | None:
    """Fingerprints by path, of ignored code too unless there is too much of it. None where even the rest is."""
    root = runtime.settings.root
    for with_ignored in (True, False):
        paths = (path.relative_to(root) for path in islice(untracked(runtime, with_ignored), MOST_SEEN))
        found = [path for path in paths if is_code(path) and not any(map(_BUILT.fullmatch, path.parts))]
        if len(found) <= MOST_RECORDED:
            return {str(path): fingerprint(root / path) for path in found}
    return None
