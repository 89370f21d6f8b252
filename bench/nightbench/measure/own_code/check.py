"""Decides where each side takes the project from, and refuses a comparison that would prove nothing.

Each rule is a function of the `Differences` between the sides, and yields its faults with their ways out.
"""

import os
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import psutil
from packaging.utils import canonicalize_name

from nightbench.base.errors import BadInput
from nightbench.envs.environment import Inventory
from nightbench.envs.trees import (
    Tree,
    build_inputs,
    holds_programs,
    is_compiled,
    is_part_of,
    is_program,
    is_version_file,
)
from nightbench.measure.own_code.loaded import Witness
from nightbench.measure.sides import Side
from nightbench.measure.source import git_files, ignored_paths
from nightbench.model.verdict import differing_packages
from nightbench.workloads.base import Case
from nightbench.workloads.placeholders import UsersFile, UsersWorkload, build_commands

_HOW_TO_BUILD = (
    'Let each side build its own: write `build = ["make"]` or the like in the suite, '
    'or use --env with `install = ["."]` in the spec'
)
_OF_TOOLS = re.compile(r"\.pyc$|\.(egg|dist)-info/|/\.(git|hypothesis|benchmarks|\w+_cache)/")
_PROSE = (".md", ".rst")
_LONGEST_SCRIPT_BYTES = 1 << 20
_HOW_TO_IMPORT = 'Put its folder on PYTHONPATH in the suite\'s [env], or use --env with `install = ["."]` in the spec'
_HOW_TO_WATCH = "Its Python cannot be watched: drop -I and -E, and add to its PYTHONPATH instead of replacing that"
_HOW_TO_LAY_OVER = "For the project's own commits, use git:REF. Else install the package without -e"
_DECLARED_NAME = re.compile(r"""\bname\s*=\s*["']?([\w.-]+)""")


class ProvesNothing(BadInput):
    """The two sides did not run the code in which they differ."""


def witnesses(sides: Sequence[Side]) -> list[Witness]:
    cases = [case for case in sides[-1].plan.cases if isinstance(case.workload, UsersWorkload)]
    if not any(side.plan.tree.is_copy or build_commands(case.suite) for side in sides for case in cases):
        return list(map(Witness, sides))
    differing = differing_packages(sides[0].environment.inventory.packages, sides[-1].environment.inventory.packages)
    # A package that the side built is its own. One that differs between the sides is what is compared.
    laid = {name for side in sides if side.environment.overlay for name in side.environment.overlay.modules}
    return [Witness(side, True, modules_of({*packages_built_by(side), *differing}, side) | laid) for side in sides]


class OwnCodeCheck:
    """Make it before the first case runs."""

    def __init__(self, both: Sequence[Witness]) -> None:
        self._differences, self._head, self._is_done = Differences(both), both[1].side, False
        files = (case.suite.file for case in self._head.plan.cases)
        self._minds_servers = any(isinstance(file, UsersFile) and not file.shared_server for file in files)
        self._connections = {(each.laddr, each.raddr) for each in _sockets("tcp")} if self._minds_servers else set()
        # Access times show which sources of a checkout the cases read. So far git has read them all.
        for witness in self._differences.copies:
            for name in build_inputs(tracked_files(witness.side)):
                with suppress(OSError):
                    os.utime(path := witness.top / name, ns=(0, path.stat().st_mtime_ns))

    def verify(self) -> None:
        """After a round of all cases. Only the first that has run any counts."""
        if not self._is_done and any(witness.loaded for witness in self._differences.both):
            self._is_done = True
            if problem := next(self._problems(), None):
                raise ProvesNothing(f"the comparison would prove nothing: {problem}")

    def _problems(self) -> Iterator[str]:
        rules = [hidden_packages]
        if self._differences.copies:
            rules = [lacking_products, uses_of_the_working_tree, installed_modules, one_build_for_both]
            rules += [built_elsewhere, installed_projects, unbuilt]
        for rule in (*rules, unused_overlays):
            yield from rule(self._differences)
        if self._minds_servers:
            yield from _shared_servers(self._head, self._connections)


class Differences:
    def __init__(self, both: Sequence[Witness]) -> None:
        self.both, self.runtime = both, both[1].side.runtime
        self.working = both[0].tree.working.resolve()
        self.copies = [witness for witness in both if witness.takes_own_code and witness.tree.is_copy]

    @property
    def cases(self) -> list[Case]:
        """Those that have run on both sides."""
        return [case for case in self.both[1].side.plan.cases if all(case.title in w.loaded for w in self.both)]

    @cached_property
    def files(self) -> list[str]:
        """From the repository's top."""
        commits = [commit for witness in self.both if (commit := witness.side.plan.request.commit)]
        return git_files(self.runtime, self.working, "diff", "--name-only", "--no-renames", *commits) if commits else []

    @cached_property
    def build_inputs(self) -> list[str]:
        return sorted(build_inputs([*tracked_files(self.copies[0].side), *self.files]).intersection(self.files))

    def is_of_the_working_tree(self, path: Path) -> bool:
        ours = (self.runtime.settings.cache_dir, self.runtime.settings.results, self.runtime.guard.scratch)
        return is_part_of(path, self.working) and not any(path.is_relative_to(folder.resolve()) for folder in ours)


def tracked_files(side: Side) -> list[str]:
    return git_files(side.runtime, side.plan.tree.top, "ls-files")


def packages_built_by(side: Side) -> set[str]:
    """Those that its env spec has built from its own tree."""
    spec, folders = side.environment.spec, side.environment.inventory.source_folders
    built = {project.folder.resolve() for entry in (spec.entries if spec else ()) for project in entry.projects}
    own = {folder for folder in built if is_part_of(folder, side.plan.tree.top.resolve())}
    return {name for name, folder in folders.items() if folder.resolve() in own}


def modules_of(packages: set[str], side: Side) -> frozenset[str]:
    """The top-level names under which these installed packages are imported."""
    if not packages:
        return frozenset()
    modules = Inventory.of(side.environment.interpreter, side.runtime.guard, with_modules=True).modules
    return frozenset(module for name in packages for module in modules.get(name, ()))


def lacking_products(differences: Differences) -> Iterator[str]:
    """What the working tree has built in place, a checkout lacks. It may then take a slower way, in silence."""
    in_working_tree = [witness for witness in differences.both if not witness.tree.is_copy]
    for copy, other in product(differences.copies, in_working_tree):
        ignored = ignored_paths(differences.working, differences.runtime)
        for title, theirs in other.loaded.items():
            used = {*theirs.files, *filter(is_program, theirs.named)}
            if own := copy.loaded.get(title):  # else the case has failed there, and its error names the data
                used |= {path for path in theirs.data if not _OF_TOOLS.search(str(path))}
                used -= own.files | own.data
            for path in sorted(filter(differences.is_of_the_working_tree, used)):
                is_product = (is_compiled(path) or any(map(path.is_relative_to, ignored))) and not is_version_file(path)
                counterpart = copy.top / path.relative_to(differences.working)
                if is_product and path.is_file() and not counterpart.exists():
                    way_out = _HOW_TO_BUILD if is_program(path) else "Name it by its full path, or make it in a `build`"
                    yield f"the working tree uses {path}, which {copy.side.label} lacks. {way_out}"


def uses_of_the_working_tree(differences: Differences) -> Iterator[str]:
    changed = {differences.working / name for name in differences.files}
    for case, copy in product(differences.cases, differences.copies):
        loaded = copy.loaded[case.title]
        named = list(filter(is_program, loaded.named))
        in_scripts = [path for script in named for path in _named_in(script, copy)]
        for path in [*named, *in_scripts, *sorted(loaded.files - loaded.borrowed), *sorted(loaded.data & changed)]:
            if differences.is_of_the_working_tree(path):
                way_out = f"Name it by a relative path or with {{project}}. Is it built? {_HOW_TO_BUILD}"
                yield f"{copy.side.label} uses {path}, of the working tree. {way_out}"


def _named_in(script: Path, witness: Witness) -> list[Path]:
    """The working tree's code that a script names in full. It may start that where no Python process sees it."""
    if is_compiled(script) or script.stat().st_size > _LONGEST_SCRIPT_BYTES:
        return []
    text = os.path.expandvars(os.fsdecode(script.read_bytes())).replace("~/", f"{Path.home()}/")
    paths = [path.resolve() for path in witness.tree.working_paths(text)]
    # In Python a folder is named for its imports, which are put right. A shell goes there.
    return [path for path in paths if is_program(path) or (script.suffix != ".py" and holds_programs(path))]


def one_build_for_both(differences: Differences) -> Iterator[str]:
    """Both sides may use one build of an extension, as long as nothing that differs can bear on it."""
    loaded = [one for witness in differences.both for one in witness.loaded.values()]
    ran = {path for one in loaded for path in (*one.files, *one.named)}
    for case, witness in product(differences.cases, differences.both):
        borrowed = sorted(path for path in witness.loaded[case.title].borrowed if not is_version_file(path))
        for name in differences.files if borrowed and not packages_built_by(witness.side) else ():
            path, places = witness.tree.top / name, {(each.tree.top / name).resolve() for each in differences.both}
            is_module = path.suffix == ".py" and ((path.parent / "__init__.py").exists() or not ran.isdisjoint(places))
            is_suites = path.suffix in (".py", ".toml") and path.parent == case.suite.folder != witness.tree.root
            if not (is_module or is_suites or path.suffix in _PROSE):
                fault = f"{witness.side.label} runs {borrowed[0]}, which it did not build"
                yield f"{name} differs, and {fault}. {_HOW_TO_BUILD}"


def built_elsewhere(differences: Differences) -> Iterator[str]:
    """A program outside both trees serves both sides, if it was made just now or stands in for a side's own."""
    copy, began = differences.copies[-1], min(witness.side.plan.made for witness in differences.both)
    cache, top = differences.runtime.settings.cache_dir.resolve(), copy.top
    cases = [case for case in differences.cases if build_commands(case.suite) != []]
    if not (cases and (differences.build_inputs or any(build_commands(case.suite) for case in cases))):
        return
    own = {path.name: path for path in top.rglob("*")}
    searched = copy.side.environment.interpreter.all_variables().get("LD_LIBRARY_PATH", "").split(os.pathsep)
    hiding = {path for folder in searched if os.path.isabs(folder) for path in Path(folder).glob("*.so*")}
    for case in cases:
        loaded = (witness.loaded[case.title] for witness in differences.both)
        one, other = ({*filter(is_program, each.named), *each.programs} for each in loaded)
        known = {path.name for path in one ^ other}  # of which each side has run its own
        for path in sorted(path for path in (one & other) | hiding if path.exists() and not is_part_of(path, top)):
            is_new = path.stat().st_ctime >= began and not path.is_relative_to(cache)
            if is_new or (path.name in own and path.name not in known and is_compiled(own[path.name])):
                yield (
                    f"both sides run {path}, and not a build of their own. Build inside the project's folder "
                    "and run that, as `build_ext --inplace` does for an extension"
                )


def unbuilt(differences: Differences) -> Iterator[str]:
    """A case may compile a source as it runs. But if nothing has even read it, its change cannot have run."""
    cases, sources = differences.cases, differences.build_inputs
    if not (cases and sources) or any(build_commands(case.suite) is not None for case in cases):
        return
    if any(map(_runs_its_specs_build, differences.both)):
        return
    if not any(_sources_read(copy.side).intersection(sources) for copy in differences.copies):
        yield (
            f"{sources[0]} differs, and nothing builds it. {_HOW_TO_BUILD}. "
            "If the suite runs no code that must be built, say so with `build = []`"
        )


def _runs_its_specs_build(witness: Witness) -> bool:
    """Not if the project's folder hides it."""
    own = modules_of(built := packages_built_by(witness.side), witness.side)
    return bool(built) and not any(name in own and "-packages/" not in path for path, name in witness.modules.items())


def _sources_read(side: Side) -> set[str]:
    """A side that a bisection measures again has its compiled code by then, so it remembers them."""
    for name in build_inputs(tracked_files(side)):
        with suppress(OSError):
            if (side.plan.tree.top / name).stat().st_atime_ns:
                side.sources_read.add(name)
    return side.sources_read


def installed_modules(differences: Differences) -> Iterator[str]:
    """A file differs, and its installed copy ran: it lies in an unusual folder, or its process was not watched."""
    for witness in differences.both:
        top = witness.top
        names = {module: name for name in differences.files for module in _module_names(top / name, witness)}
        names = {module: name for module, name in names.items() if module.partition(".")[0] not in witness.left_alone}
        unwatched = False
        for loaded in (witness.loaded[case.title] for case in differences.cases):
            is_own_program = any(is_compiled(path) and is_part_of(path, top) for path in loaded.named)
            unwatched |= not (loaded.was_watched or is_own_program)
            for path, module in loaded.modules.items():
                if module in names and top / names[module] not in loaded.files and _is_foreign(path, top):
                    fault = f"{witness.side.label} takes {module} from {path}"
                    yield f"{names[module]} differs, and {fault}. {_HOW_TO_IMPORT}"
        if names and unwatched:
            firsts = {module.partition(".")[0]: name for module, name in names.items()}
            interpreter, failure = witness.side.environment.interpreter, "cannot look for the project's modules"
            places = interpreter.ask(differences.runtime.guard, "locate", {"modules": list(firsts)}, failure)
            for first, path in places.items():
                if _is_foreign(path, top):
                    yield f"{firsts[first]} differs, and {witness.side.label} may take it from {path}. {_HOW_TO_WATCH}"


def _is_foreign(path: str, top: Path) -> bool:
    return not (is_part_of(Path(path).resolve(), top) or is_version_file(Path(path)))


def _module_names(path: Path, witness: Witness) -> Iterator[str]:
    """What a file of the project may be imported as. A package's data goes by the package."""
    if path.suffix != ".py":
        path = next((file for folder in path.parents[:2] if (file := folder / "__init__.py").exists()), path)
    if path.suffix == ".py":
        outside = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
        namespaces = [] if outside == path.parent else [outside, *outside.parents[:2]]
        for folder in filter(path.is_relative_to, {*map(Path.resolve, witness.tree.import_folders), *namespaces}):
            yield ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")


def installed_projects(differences: Differences) -> Iterator[str]:
    """However its files are laid out, a project's own metadata says under which name it is installed."""
    for witness in differences.both:
        top, installed = witness.top, witness.side.environment.inventory.packages
        folders = {top / folder for name in differences.files for folder in Path(name).parents}
        ours = set(_declared_names(folders)).intersection(installed)
        modules = witness.modules
        for first in sorted(modules_of(ours, witness.side) - witness.left_alone):
            paths = [path for path, name in modules.items() if name.partition(".")[0] == first and path.endswith(".py")]
            if paths and all(_is_foreign(path, top) for path in paths):
                yield f"{witness.side.label} takes {first} from {min(paths)}, an installed copy. {_HOW_TO_IMPORT}"


def _declared_names(folders: set[Path]) -> Iterator[str]:
    for path in (folder / name for folder, name in product(folders, ("pyproject.toml", "setup.cfg", "setup.py"))):
        if path.is_file() and (found := _DECLARED_NAME.search(os.fsdecode(path.read_bytes()))):
            yield canonicalize_name(found[1])


def hidden_packages(differences: Differences) -> Iterator[str]:
    """Between two environments, the project's folder may hide the very package that differs."""
    head = differences.both[1]
    top, inventories = head.top, [witness.side.environment.inventory for witness in differences.both]
    differing = differing_packages(*(inventory.packages for inventory in inventories))
    own = {name: path for path, name in head.modules.items() if "." not in name and is_part_of(Path(path), top)}
    packages = {name for name, versions in differing.items() if all(versions)} - set(inventories[1].source_folders)
    for name in sorted(own.keys() & modules_of(packages, head.side)) if own and "torch" not in differing else ():
        yield (
            f"the sides differ in the installed {name}, and both import {own[name]} instead. "
            "Compare two commits with git:REF, or move the benchmarks out of the project"
        )


def unused_overlays(differences: Differences) -> Iterator[str]:
    """Files that are laid over a package reach a case only through PYTHONPATH."""
    for witness in differences.both:
        if not ((overlay := witness.side.environment.overlay) and overlay.modules and witness.loaded):
            continue
        label, folders = witness.side.label, (overlay.folder, overlay.folder.resolve())
        for path, name in witness.modules.items():
            if name.partition(".")[0] not in overlay.modules:
                continue
            is_at_home = path.removesuffix(".py").removesuffix("/__init__").endswith(f"/{name.replace('.', '/')}")
            if is_at_home and not any(map(Path(path).is_relative_to, folders)):
                yield f"{label} takes {name} from {path}. {_HOW_TO_LAY_OVER}"
        if not all(loaded.was_watched for loaded in witness.loaded.values()):
            yield f"{label} may take {overlay.modules[0]} from the environment as it is. {_HOW_TO_WATCH}"
        is_imported = any(set(overlay.modules).intersection(each.modules.values()) for each in differences.both)
        if overlay.package and not is_imported and len(differences.cases) == len(witness.side.plan.runnable):
            yield f"no case imports {overlay.package.name}"


def _shared_servers(side: Side, earlier_connections: Container[object]) -> Iterator[str]:
    """A server of the project's that runs beside a comparison would answer both sides with the same code."""
    sockets = _sockets("tcp")  # a closed connection stays listed for a minute, though not whose it was
    new = [each for each in sockets if each.raddr and (each.laddr, each.raddr) not in earlier_connections]
    used = {address.port for each in new for address in (each.laddr, each.raddr)}
    started = {pid for child in side.runtime.guard.beside for pid in child.pids()}
    listening = (each for each in sockets if each.status == psutil.CONN_LISTEN)
    servers = {each.pid for each in listening if each.laddr.port in used or each.pid in started}
    # A Unix socket's connections leave no trace. An abstract or temporary one is a library's own.
    servers |= {each.pid for each in _sockets("unix") if each.laddr[:1] == "/" and "/pymp-" not in each.laddr}
    for pid in sorted(filter(None, servers)):
        if path := _project_file_of(pid, side.plan.tree):
            yield (
                f"one server (pid {pid}) runs {path} for both sides. Move it into a [server] table of the "
                "suite. If it is no part of what you compare, write `shared_server = true` in the suite"
            )


def _sockets(kind: Any) -> list[Any]:
    with suppress(psutil.AccessDenied):  # macOS lists them only to root
        return psutil.net_connections(kind)
    return []


def _project_file_of(pid: int, tree: Tree) -> Path | None:
    """One that its command names, as a file or as a module."""
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        cwd, words = Path(process.cwd()), [process.exe(), *process.cmdline()]
        modules = [word.partition(":")[0].replace(".", "/") for word in words if re.fullmatch(r"[\w.]+(:\S+)?", word)]
        paths = [cwd / word for word in words]
        for script in (path for path in paths[1:3] if path.parent.name == "bin" and is_program(path)):
            if not is_compiled(script):  # a console script only imports its module
                imported = re.findall(r"(?m)^\s*from ([\w.]+) import", os.fsdecode(script.read_bytes()))
                modules += [name.replace(".", "/") for name in imported]
        folders = (cwd, cwd / "src", tree.working, tree.working / "src")
        endings = (".py", "/__main__.py", "/__init__.py")
        paths += [folder / f"{module}{ending}" for folder, module, ending in product(folders, modules, endings)]
        programs = (path.resolve() for path in paths if is_program(path))
        return next((path for path in programs if is_part_of(path, tree.working.resolve())), None)
    return None
