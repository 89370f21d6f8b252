"""Proves that each side of a comparison ran its own code, or refuses the comparison."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nightbench.base.errors import BadInput
from nightbench.envs.environment import Inventory
from nightbench.envs.trees import NATIVE_SOURCES, is_compiled, is_part_of, is_program
from nightbench.measure.loaded import Loaded, Witness, is_version_file
from nightbench.measure.sides import Side
from nightbench.measure.source import git, ignored_paths
from nightbench.model.verdict import differing_packages
from nightbench.workloads.base import Case
from nightbench.workloads.placeholders import UsersWorkload, build_commands

HOW_TO_BUILD = (
    'Let each side build its own: write `build = ["make"]` or the like in the suite, '
    'or use --env with `install = ["."]` in the spec'
)
_PROSE = (".md", ".rst")
_LONGEST_SCRIPT_BYTES = 1 << 20


def witnesses(sides: Sequence[Side]) -> list[Witness]:
    cases = [case for case in sides[-1].plan.cases if isinstance(case.workload, UsersWorkload)]
    if not any(side.plan.tree.is_copy or build_commands(case.suite) for side in sides for case in cases):
        return list(map(Witness, sides))
    differing = differing_packages(sides[0].environment.inventory.packages, sides[-1].environment.inventory.packages)
    # A package that the side built is its own. One that differs between the sides is what is compared.
    return [Witness(side, True, _modules_of({*_built_by(side), *differing}, side)) for side in sides]


def _built_by(side: Side) -> list[str]:
    """The packages that its env spec has built from its own tree."""
    spec, folders = side.environment.spec, side.environment.inventory.source_folders
    built = {project.folder.resolve() for entry in (spec.entries if spec else ()) for project in entry.projects}
    top = side.plan.tree.top.resolve()
    return [name for name, folder in folders.items() if folder.resolve() in built and is_part_of(folder.resolve(), top)]


def _modules_of(packages: set[str], side: Side) -> frozenset[str]:
    if not packages:
        return frozenset()
    modules = Inventory.of(side.environment.interpreter, side.plan.runtime.guard, with_modules=True).modules
    return frozenset(module for name in packages for module in modules.get(name, ()))


class OwnCodeCheck:
    """Make it before the first case runs."""

    def __init__(self, both: Sequence[Witness]) -> None:
        self._both, self._runtime = both, both[1].side.plan.runtime
        self._working = both[0].tree.working.resolve()
        self._copies = [witness for witness in both if witness.takes_own_code and witness.tree.is_copy]
        for witness in self._copies:
            _sources_read(witness.side, since_marked=False)

    def verify(self) -> None:
        """Once each case has run on both sides."""
        if problem := next(self._problems(), None):
            raise BadInput(f"the comparison would prove nothing: {problem}")

    def _problems(self) -> Iterator[str]:
        cases = [case for case in self._both[1].side.plan.cases if all(case.title in w.loaded for w in self._both)]
        for witness, other in (self._both, self._both[::-1]):
            if witness in self._copies and not other.tree.is_copy:
                yield from self._lacking(witness, other)
        for case in cases:
            for witness in self._both:
                if witness in self._copies:
                    yield from self._from_the_working_tree(witness, witness.loaded[case.title])
                if self._copies:
                    yield from self._from_an_installed_copy(witness, case)
                    yield from self._from_one_build(witness, case)
            if not self._copies:
                yield from self._hidden_packages(case)
        if self._copies and cases:
            yield from self._unbuilt(cases)

    @cached_property
    def _changed(self) -> list[str]:
        """The files that differ between the sides, from the repository's top."""
        commits = [commit for witness in self._both if (commit := witness.side.plan.request.commit)]
        if not commits:
            return []
        listed = git(self._runtime, "-C", str(self._working), "diff", "--name-only", "--no-renames", "-z", *commits)
        return [name for name in (listed or "").split("\0") if name]

    def _is_of_the_working_tree(self, path: Path) -> bool:
        settings = self._runtime.settings
        ours = (settings.cache_dir, settings.results, self._runtime.guard.scratch)
        return is_part_of(path, self._working) and not any(path.is_relative_to(folder.resolve()) for folder in ours)

    def _from_the_working_tree(self, witness: Witness, loaded: Loaded) -> Iterator[str]:
        """A script may start a program of which no Python process knows, so its text is read too."""
        scripts = [path for path in loaded.named if is_program(path) and not is_compiled(path)]
        texts = (os.fsdecode(path.read_bytes()) for path in scripts if path.stat().st_size < _LONGEST_SCRIPT_BYTES)
        in_scripts = [path.resolve() for text in texts for path in witness.tree.working_paths(text)]
        for path in [*filter(is_program, [*loaded.named, *in_scripts]), *sorted(loaded.files - loaded.borrowed)]:
            if self._is_of_the_working_tree(path):
                way_out = f"Name it by a relative path or with {{project}}. Is it built? {HOW_TO_BUILD}"
                yield f"{witness.side.label} runs {path}, of the working tree. {way_out}"

    def _lacking(self, witness: Witness, of_working_tree: Witness) -> Iterator[str]:
        """What the working tree has built in place, a checkout lacks. It may then take a slower way, in silence."""
        ignored = ignored_paths(self._working, self._runtime)
        for title, theirs in of_working_tree.loaded.items():
            own = witness.loaded[title].files if title in witness.loaded else set()
            ran = {*theirs.files, *filter(is_program, theirs.named)} - own
            for path in sorted(filter(self._is_of_the_working_tree, ran)):
                is_product = (is_compiled(path) or any(map(path.is_relative_to, ignored))) and not is_version_file(path)
                if is_product and not (witness.tree.top / path.relative_to(self._working)).exists():
                    yield f"the working tree runs {path}, which {witness.side.label} lacks. {HOW_TO_BUILD}"

    def _from_one_build(self, witness: Witness, case: Case) -> Iterator[str]:
        """Both sides may use one build of an extension, as long as nothing that differs can bear on it."""
        borrowed = sorted(path for path in witness.loaded[case.title].borrowed if not is_version_file(path))
        for name in self._changed if borrowed and not _built_by(witness.side) else ():
            path = witness.tree.top / name
            is_module = path.suffix == ".py" and (path.parent / "__init__.py").exists()
            is_suites = path.suffix in (".py", ".toml") and path.parent == case.suite.folder != witness.tree.root
            if not (is_module or is_suites or path.suffix in _PROSE or self._is_script(name)):
                fault = f"{witness.side.label} runs {borrowed[0]}, which it did not build"
                yield f"{name} differs, and {fault}. {HOW_TO_BUILD}"

    def _is_script(self, name: str) -> bool:
        """Whether it is Python that a case ran, and so no part of the build."""
        ran = (path for w in self._both for one in w.loaded.values() for path in (*one.files, *one.named))
        return name.endswith(".py") and not {(w.tree.top / name).resolve() for w in self._both}.isdisjoint(ran)

    def _from_an_installed_copy(self, witness: Witness, case: Case) -> Iterator[str]:
        """Of a package that lies where imports are not pointed to, or in a process that could not be watched."""
        loaded, top = witness.loaded[case.title], witness.tree.top.resolve()
        changed = {
            module: name
            for name in self._changed
            for module in _module_names(top / name, witness)
            if module.partition(".")[0] not in witness.left_alone and top / name not in loaded.files
        }
        found, way_out = loaded.modules, "Put its folder on PYTHONPATH in the suite's [env], or uninstall the other"
        if changed and not loaded.was_watched and not any(is_compiled(p) and is_part_of(p, top) for p in loaded.named):
            tops = sorted({module.partition(".")[0] for module in changed})
            interpreter, failure = witness.side.environment.interpreter, "cannot look for the project's modules"
            places = interpreter.ask(self._runtime.guard, "locate", {"modules": tops}, failure)
            found = {places[first]: module for module in changed if places.get(first := module.partition(".")[0])}
            way_out = "Its Python cannot be watched: drop -I and -E, and add to PYTHONPATH instead of replacing it"
        for path, module in found.items():
            if module in changed and not is_part_of(Path(path).resolve(), top) and not is_version_file(Path(path)):
                yield f"{changed[module]} differs, and {witness.side.label} takes {module} from {path}. {way_out}"

    def _unbuilt(self, cases: list[Case]) -> Iterator[str]:
        """A case may compile a source as it runs. But if nothing has even read it, its change cannot have run."""
        if any(build_commands(case.suite) is not None for case in cases):
            return
        for witness in self._both:
            own = _modules_of(set(built := _built_by(witness.side)), witness.side)
            modules = (item for loaded in witness.loaded.values() for item in loaded.modules.items())
            if built and not any(name in own and "-packages/" not in path for path, name in modules):
                return  # the env spec has built it, and the sources do not hide that build
        sources = [name for name in self._changed if name.lower().endswith(NATIVE_SOURCES)]
        if sources and not any(_sources_read(witness.side).intersection(sources) for witness in self._copies):
            yield (
                f"{sources[0]} differs, and nothing builds it. {HOW_TO_BUILD}. "
                "If the suite runs no code that must be built, say so with `build = []`"
            )

    def _hidden_packages(self, case: Case) -> Iterator[str]:
        """Between two environments, the project's folder may hide the very package that differs."""
        inventories = [witness.side.environment.inventory for witness in self._both]
        differing = differing_packages(*(inventory.packages for inventory in inventories))
        loaded, top = self._both[1].loaded[case.title], self._both[1].tree.top.resolve()
        own = {name: path for path, name in loaded.modules.items() if "." not in name and is_part_of(Path(path), top)}
        packages = {name for name, versions in differing.items() if all(versions)} - set(inventories[1].source_folders)
        if own and "torch" not in differing and (hidden := own.keys() & _modules_of(packages, self._both[1].side)):
            yield (
                f"the sides differ in the installed {min(hidden)}, and both import {own[min(hidden)]} instead. "
                "Compare two commits with git:REF, or move the benchmarks out of the project"
            )


def _module_names(path: Path, witness: Witness) -> Iterator[str]:
    """What a file of the project is imported as: within its outermost package, and from the import folders."""
    if path.suffix != ".py":
        return
    start = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
    starts = {folder.resolve() for folder in witness.tree.import_folders} | ({start} - {path.parent})
    for folder in filter(path.is_relative_to, starts):
        yield ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")


def _sources_read(side: Side, since_marked: bool = True) -> set[str]:
    """The native sources of a checkout that its cases have read, by their access times. Git reads them too."""
    top = side.plan.tree.top
    for name in (git(side.plan.runtime, "-C", str(top), "ls-files", "-z") or "").split("\0"):
        with suppress(OSError):
            if name.lower().endswith(NATIVE_SOURCES):
                about = (top / name).stat()
                if since_marked and about.st_atime_ns:
                    side.sources_read.add(name)
                os.utime(top / name, ns=(0, about.st_mtime_ns))
    return side.sources_read
