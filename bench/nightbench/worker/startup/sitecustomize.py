"""Runs as each Python process of a case starts: it reports which files the process loaded, and from where.

In a comparison of commits it also has the project's modules come from the side's own checkout. The host puts this
folder on PYTHONPATH. A command's wall time includes this file, so it imports only what Python has already loaded.
It uses a finder, as an order on sys.path would lose to an editable install.
"""

import atexit
import os
import sys
from _frozen_importlib_external import EXTENSION_SUFFIXES, PathFinder

_FOLDER = os.path.dirname(__file__)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_VERSION_MODULES = ("_version", "version", "__version__")  # a build writes one, and many a package fails without it


def _setting(name: str) -> list[str]:
    return [line for line in os.environ.get(f"NIGHTBENCH_CODE_{name}", "").split("\n") if line]


def _is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and "-packages" not in path


def _lies_in(path: str, folders: list[str]) -> bool:
    """An environment inside a folder is no part of it."""
    return any(f"{path}/".startswith(f"{folder}/") and "-packages/" not in path[len(folder) :] for folder in folders)


def _report(lines: list[str]) -> None:
    try:
        with open(_setting("REPORT")[0], "ab", buffering=0) as file:
            file.write(os.fsencode("".join(f"{line}\n" for line in lines)))
    except (OSError, IndexError):
        pass  # the process runs as another user, or has outlived its case


class Accesses:
    """An audit hook for the files that are read and the programs that are started. Only the first pair pays for it."""

    def __init__(self) -> None:
        self._tree, self._seen = _setting("TREE"), {""}

    def __call__(self, event: str, arguments: "tuple[object, ...]") -> None:
        if event == "open" and isinstance(path := arguments[0], (str, os.PathLike)) and arguments[1] in ("r", "rb"):
            if (path := os.path.abspath(path)) not in self._seen and _lies_in(str(path), self._tree):
                self._seen.add(path)
                _report([f"read\t\t{path}"])
        elif event == "subprocess.Popen":
            program, words, folder, variables = arguments
            name = os.fsdecode(program) if isinstance(program, (str, bytes, os.PathLike)) else ""
            if "/" in name:
                _report([f"program\t\t{os.path.abspath(os.path.join(str(folder or ''), name))}"])
            is_cut_off = isinstance(variables, dict) and _FOLDER not in variables.get("PYTHONPATH", "")
            if "python" in name and (is_cut_off or (isinstance(words, list) and {"-I", "-E"}.intersection(words))):
                _report(["unwatched\t\t"])


def _file_of(module: object) -> str:
    # Asking a lazy module for an attribute would load it.
    path = isinstance(module, type(sys)) and object.__getattribute__(module, "__dict__").get("__file__")
    return path if isinstance(path, str) and os.path.isabs(path) else ""


def _lines_of(names: "list[str]") -> list[str]:
    paths = ((name, _file_of(sys.modules.get(name))) for name in names)
    return [f"module\t{name}\t{path}" for name, path in paths if path and not _is_standard(path)]


class Imports:
    """An audit hook that reports modules as they come. A server is killed, and so reports nothing at its end."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, event: str, arguments: "tuple[object, ...]") -> None:
        if len(sys.modules) != len(self._seen):
            earlier, self._seen = self._seen, set(sys.modules)
            if lines := _lines_of(list(self._seen - earlier)):
                _report(lines)


def _report_all() -> None:
    lines = _lines_of(list(sys.modules))
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps", "rb") as maps:
            libraries = {line[line.index(b"/") : -1] for line in maps if b" r-x" in line and b"/" in line}
        lines += [f"library\t\t{os.fsdecode(path)}" for path in libraries]
    _report(lines)


class OwnCode:
    """An import finder. The specs that it passes on have no type here, as importing one would take time."""

    def __init__(self) -> None:
        [self._top], [self._tree] = _setting("TOP"), _setting("TREE")  # of the side, and of the user's working tree
        self._folders, self._left_alone = _setting("FOLDERS"), _setting("LEFT_ALONE")
        self._own = [self._top, *_setting("SUITE")]
        self._installed: dict[str, list[str]] = {}  # by top-level name of ours, the folders of its installed copy
        sys.path += [folder for folder in self._folders if folder not in sys.path]

    def find_spec(self, name: str, path: "list[str] | None" = None, target: object = None) -> object:
        first, *inner = name.split(".")
        if first in self._left_alone or (inner and first not in self._installed):
            return None
        others = (finder for finder in sys.meta_path if id(finder) != id(self) and hasattr(finder, "find_spec"))
        usual = next(filter(None, (finder.find_spec(name, path, None) for finder in others)), None)
        origin = str(usual.origin) if usual and usual.has_location else None
        if usual and usual.origin and (not origin or _is_standard(origin)):
            return usual
        place = os.path.realpath(origin) if origin else ""
        if usual and not origin:  # a namespace, of which the project may have a part
            self._installed.setdefault(first, [])
        if place and _lies_in(place, self._own):
            self._installed.setdefault(first, [folder for folder in sys.path if "-packages" in folder])
            return self._noted(name, usual, "module")
        parents = [first, *inner][:-1]
        # A project that imports `src.datasets` does not mean that file by `datasets`.
        roots = [self._folders[0], *(f for f in self._folders[1:] if os.path.basename(f) not in self._installed)]
        folders = [os.path.join(folder, *parents) for folder in roots]
        if is_of_the_tree := _lies_in(place, [self._tree]):
            folder = os.path.dirname(place.removesuffix("/__init__.py"))
            folders.insert(0, self._top + folder[len(self._tree) :])
        if (own := PathFinder.find_spec(name, folders)) and own.origin:
            self._installed.setdefault(first, [folder for folder in sys.path if "-packages" in folder])
            return self._noted(name, own, "replaced" if "-packages/" in place else "module")
        if inner and not origin:  # a folder of type stubs may stand where the extension would
            in_tree = [self._tree + folder[len(self._top) :] for folder in path or () if _lies_in(folder, [self._top])]
            lenders = [*in_tree, *(os.path.join(folder, *parents) for folder in self._installed[first])]
            lent = PathFinder.find_spec(name, lenders) if in_tree else None
            return self._noted(name, lent, "borrowed") if lent and _is_built(name, str(lent.origin)) else usual
        if is_of_the_tree and _is_in_another_clone(place, self._tree):
            return usual
        if is_of_the_tree and not _is_built(name, place):
            raise ModuleNotFoundError(f"No module named {name!r}: only the working tree has it", name=name)
        is_in_own_package = any(_lies_in(folder, [self._top]) for folder in path or ()) and _is_built(name, place)
        return self._noted(name, usual, "borrowed") if is_of_the_tree or is_in_own_package else usual

    def _noted(self, name: str, spec: object, kind: str) -> object:
        """Reported at once, since a process that is killed reports nothing at its end."""
        if "." not in name or kind == "borrowed":
            _report([f"{kind}\t{name}\t{vars(spec)['origin']}"])
        return spec


def _is_in_another_clone(path: str, tree: str) -> bool:
    folder = os.path.dirname(path)
    return len(folder) > len(tree) and (os.path.isdir(f"{folder}/.git") or _is_in_another_clone(folder, tree))


def _is_built(name: str, path: str) -> bool:
    return path.endswith(tuple(EXTENSION_SUFFIXES)) or (name.rpartition(".")[2] in _VERSION_MODULES and path != "None")


def _run_the_next() -> None:
    """The sitecustomize.py that this one hides must still run."""
    later = sys.path[sys.path.index(_FOLDER) + 1 :] if _FOLDER in sys.path else []
    hidden = PathFinder.find_spec("sitecustomize", [folder for folder in later if folder != _FOLDER])
    if hidden and hidden.loader:
        module = type(sys)("sitecustomize")
        module.__file__ = hidden.origin
        hidden.loader.exec_module(module)
        sys.modules["nightbench_hidden_sitecustomize"] = module


def _watch() -> "OwnCode | None":
    sys.nightbench_watches = True  # type: ignore[attr-defined]
    script = sys.argv[0] if getattr(sys, "argv", None) and os.path.isfile(sys.argv[0]) else ""
    _report([f"program\t\t{script and os.path.abspath(script)}"])
    if _setting("MODULES") == ["server"]:
        sys.addaudithook(Imports())
    elif _setting("MODULES"):
        atexit.register(_report_all)
    if _setting("ACCESSES"):
        sys.addaudithook(Accesses())
    if not _setting("TOP"):
        return None
    sys.meta_path.insert(0, finder := OwnCode())  # type: ignore[arg-type]
    return finder


def top_level_modules() -> dict[str, str]:
    """The file of each that is imported, unless it is Python's own."""
    paths = {name: _file_of(module) for name, module in sys.modules.items() if "." not in name}
    own = {name: path for name, path in paths.items() if name not in ("__main__", "sitecustomize")}
    return {name: os.path.realpath(path) for name, path in own.items() if path and not _is_standard(path)}


def watch_a_fork(imported: dict[str, str], first_folders: list[str]) -> "str | None":
    """Returns a module, if there is one, that the template has imported and a new process would take from elsewhere."""
    finder = None
    if _setting("REPORT"):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_FOLDER, os.environ.get("PYTHONPATH")]))
        finder = _watch()
    # Looking each one up would take longer than the fork. Only a name in the project's folders can be hidden.
    folders = [*first_folders, *_setting("FOLDERS")]
    names = {name.partition(".")[0] for folder in folders if os.path.isdir(folder) for name in os.listdir(folder)}
    for name, path in imported.items():
        if name in names or _lies_in(path, _setting("TREE")):
            try:
                specs = [PathFinder.find_spec(name, first_folders), finder and finder.find_spec(name)]
            except ImportError:
                return name
            if any(os.path.realpath(getattr(spec, "origin", None) or path) != path for spec in specs):
                return name
    return None


if __name__ == "sitecustomize":
    _run_the_next()
if _setting("REPORT") and not hasattr(sys, "nightbench_watches"):
    _watch()
