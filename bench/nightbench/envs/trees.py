"""Where a side's copy of the project lies, and what kinds of file a project has."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

_C_SOURCES = (".c", ".cc", ".cpp", ".cxx", ".cu", ".hip", ".h", ".hh", ".hpp", ".cuh", ".m", ".mm", ".metal", ".s")
NATIVE_SOURCES = (*_C_SOURCES, ".pyx", ".pxd", ".rs", ".go", ".zig", ".f", ".f90", ".java")
_SCRIPTS = (".py", ".sh", ".jl", ".js", ".pl", ".rb", ".r")
_COMPILED = (".so", ".dylib", ".o", ".a", ".jar", ".pyc", ".pyz", ".cubin", ".ptx", ".pt2")
_MAGIC_OF_PROGRAMS = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_NOT_THE_PROJECT = ("pyvenv.cfg", "conda-meta", ".git/HEAD")
_BUILD_FILES = ("Makefile", "CMakeLists.txt", "meson.build", "Cargo.toml", "setup.py")
_MOST_COMPARED = 1000
_IMPORT_FOLDERS = (".", "src", "python", "lib")


def is_compiled(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return path.suffix in _COMPILED or file.read(4) in _MAGIC_OF_PROGRAMS
    return False


def is_version_file(path: Path) -> bool:
    """Whether a build writes this file to state its version, which has no bearing on speed."""
    return path.name in ("_version.py", "version.py", "__version__.py")


def is_program(path: Path) -> bool:
    """Whether a file is run or compiled, as opposed to data."""
    is_code = path.suffix.lower() in (*_SCRIPTS, *_COMPILED, *NATIVE_SOURCES)
    return os.path.isfile(path) and (is_code or os.access(path, os.X_OK))


def holds_programs(folder: Path) -> bool:
    return folder.is_dir() and any(map(is_program, folder.rglob("*")))


def build_inputs(names: Sequence[str]) -> set[str]:
    """Of a project's files, the sources that are compiled, and the recipes for them if there are any."""
    sources = {name for name in names if name.lower().endswith(NATIVE_SOURCES)}
    recipes = {name for name in names if os.path.basename(name) in _BUILD_FILES or name.endswith(".cmake")}
    return sources | {name for name in recipes if sources and not name.startswith("doc")}


def is_part_of(path: Path, folder: Path) -> bool:
    """Whether `path` lies in `folder`, and not in an environment or another clone inside it."""
    if not path.is_relative_to(folder):
        return False
    between = [folder / parent for parent in path.relative_to(folder).parents[:-1]]
    return not any(os.path.exists(parent / sign) for parent in between for sign in _NOT_THE_PROJECT)


@dataclass(frozen=True)
class Tree:
    root: Path  # of the project, on this side
    top: Path  # of its repository, on this side
    working: Path  # the top of the user's working tree

    @property
    def is_copy(self) -> bool:
        return self.top != self.working

    @property
    def import_folders(self) -> list[Path]:
        folders = [self.root / name for name in _IMPORT_FOLDERS]
        return [folder for folder in folders if folder == self.root or _holds_modules(folder)]

    def working_paths(self, text: str) -> list[Path]:
        """The places in the working tree that a text names in full."""
        return [Path(found[0]) for found in self._named(text)]

    def _named(self, text: str) -> list[re.Match[str]]:
        start = rf"(?<![\w/.-]){re.escape(str(self.working))}(?![\w.-])"
        whole = re.fullmatch(rf"{start}.*", text) if os.path.exists(text) else None  # it may have spaces
        return [whole] if whole else list(re.finditer(rf"{start}[^\s'\"`;:,)]*", text))

    def moved(self, text: str) -> str:
        """Point the working tree's paths in `text` at this side's copy. Paths of data that the copy lacks stay."""
        for found in reversed(self._named(text)) if self.is_copy else ():
            path = Path(found[0])
            own = self.top / path.relative_to(self.working)
            is_own = own.is_file() or own == self.top or holds_programs(own) or (own.is_dir() and _has_all(own, path))
            if is_own and is_part_of(path, self.working) and not own.is_symlink():
                text = f"{text[: found.start()]}{self.top}{text[found.start() + len(str(self.working)) :]}"
        return text


def _has_all(own: Path, folder: Path) -> bool:
    return all((own / path.relative_to(folder)).exists() for path in islice(folder.rglob("*"), _MOST_COMPARED))


def _holds_modules(folder: Path) -> bool:
    return folder.is_dir() and not (folder / "__init__.py").exists()
