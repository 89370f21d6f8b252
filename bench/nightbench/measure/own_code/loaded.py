"""Learns which files a case's processes really ran, through worker/startup/sitecustomize.py."""

import filecmp
import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import psutil
from packaging.requirements import Requirement

from nightbench.base.launch import PACKAGE
from nightbench.envs.environment import Interpreter
from nightbench.envs.jobs import STARTUP
from nightbench.envs.trees import Tree, is_compiled, is_part_of, is_version_file
from nightbench.measure.sides import Side
from nightbench.measure.source import fingerprint
from nightbench.model.run import CodeRecord
from nightbench.workloads.base import Case, CaseContext
from nightbench.workloads.placeholders import UsersWorkload
from nightbench.workloads.server import Server

_BENCHMARK_FOLDERS = ("bench", "perf", "test", "suite")  # parts of their names
Role = Literal["case", "server"]


@dataclass
class Loaded:
    """By all the processes of one attempt at a case."""

    named: list[Path]  # by the suite: the program, scripts and other files
    was_watched: bool = False  # a Python process reported, and started none that could not
    modules: dict[str, str] = field(default_factory=dict)  # the name, by the file. There are thousands
    borrowed: set[Path] = field(default_factory=set)  # built modules of the project's, which its checkout lacks
    files: set[Path] = field(default_factory=set)  # modules and libraries that belong to no installed package
    programs: set[Path] = field(default_factory=set)  # and libraries, wherever they lie
    data: set[Path] = field(default_factory=set)  # files of the working tree that were read
    replaced: set[str] = field(default_factory=set)  # modules of the project's that won over an installed one

    def files_by_module(self) -> set[str]:
        """Its Python files, relative to the folder on the path that holds them."""
        modules = ((path, name.replace(".", "/")) for path, name in self.modules.items() if path.endswith(".py"))
        return {f"{name}/__init__.py" if path.endswith("/__init__.py") else f"{name}.py" for path, name in modules}

    def read(self, report: str) -> None:
        lines = [[*line.split("\t", 2), "", ""][:3] for line in report.splitlines()]
        self.was_watched = bool(lines) and all(kind != "unwatched" for kind, _, _ in lines)
        for kind, name, path in lines:
            if not path or path.startswith(str(PACKAGE)) or name == "sitecustomize":
                continue
            if "." not in name or kind == "borrowed":
                path = os.path.realpath(path)  # a package may be installed as a link
            if name:
                self.modules[path] = name
            if kind == "replaced":
                self.replaced.add(name)
            if kind in ("borrowed", "read", "library", "program"):
                {"borrowed": self.borrowed, "read": self.data}.get(kind, self.programs).add(Path(path))
            if kind != "read" and "-packages/" not in path:
                self.files.add(Path(path).resolve())


@dataclass(frozen=True, eq=False)
class Witness:
    """Of one side. With `takes_own_code`, its cases import the project from the side's tree, whatever is installed."""

    side: Side
    takes_own_code: bool = False
    left_alone: frozenset[str] = frozenset()  # top-level modules that still come from where they are installed
    loaded: dict[str, Loaded] = field(default_factory=dict)  # by the case's title, of its first attempt that ran
    _records: dict[str, CodeRecord] = field(default_factory=dict)

    @property
    def tree(self) -> Tree:
        return self.side.plan.tree

    @cached_property
    def top(self) -> Path:
        """Of its repository, without links."""
        return self.tree.top.resolve()

    @property
    def modules(self) -> dict[str, str]:
        """Of all its cases: the name, by the file."""
        return {path: name for loaded in self.loaded.values() for path, name in loaded.modules.items()}

    def watching(self, case: Case, interpreter: Interpreter, role: Role, is_repeat: bool) -> Interpreter:
        """The interpreter, with processes that report what they load."""
        if not isinstance(case.workload, UsersWorkload):
            return interpreter
        (report := self._report(role)).write_bytes(b"")
        settings: dict[str, list[object]] = {
            "REPORT": [report],
            "MODULES": [] if self._knows(case, is_repeat) else [role],
        }
        if self.takes_own_code:
            asked_for = (Requirement(line).name.replace("-", "_") for line in case.suite.file.packages)
            settings |= {"TOP": [self.top], "TREE": [self.tree.working.resolve()]}
            settings |= {"FOLDERS": [folder.resolve() for folder in self.tree.import_folders]}
            settings |= {"SUITE": [case.suite.folder.resolve()], "LEFT_ALONE": [*self.left_alone, *asked_for]}
            settings["ACCESSES"] = [] if is_repeat else ["yes"]
        variables = {f"NIGHTBENCH_CODE_{name}": "\n".join(map(str, values)) for name, values in settings.items()}
        return interpreter.with_variables(variables).starting_with(STARTUP)

    def _knows(self, case: Case, is_repeat: bool) -> bool:
        """Later pairs load what the first did, and listing that would be a good part of their time."""
        return is_repeat and case.title in self._records

    def _report(self, role: Role) -> Path:
        return self.side.runtime.guard.scratch / f"loaded-{id(self)}-{role}"

    def _reported(self, role: Role) -> str:
        return os.fsdecode(self._report(role).read_bytes())

    def _reported_of(self, server: Server) -> str:
        """A server lives on, so its libraries are read from outside."""
        report = self._reported("server")
        is_silent = not report
        for process in server.processes():
            with suppress(psutil.Error, OSError, AttributeError):  # macOS does not list them
                report += "unwatched\n" if is_silent and "python" in os.path.basename(process.exe()) else ""
                maps = process.memory_maps(grouped=False)
                report += "".join(f"library\t\t{m.path}\n" for m in maps if "x" in m.perms and m.path[:1] == "/")
        return report

    def record(self, case: Case, context: CaseContext) -> CodeRecord | None:
        """After the case has run."""
        if not isinstance(case.workload, UsersWorkload):
            return None
        if self._knows(case, context.is_repeat):
            return self._records[case.title]
        self.loaded[case.title] = loaded = Loaded(case.workload.named_paths(case, context))
        loaded.read(report := self._reported("case"))
        benchmark = {self.name_of(path): fingerprint(path) for path in sorted(self._benchmark_files(loaded))}
        if context.server:  # it is what is measured, and no part of the benchmark
            loaded.named += context.server.named
            loaded.read(report + self._reported_of(context.server))
        self.side.imported.update(loaded.files_by_module())
        own, borrowed = self._own_files(loaded), set(map(str, loaded.borrowed))
        origins = {
            name: self.name_of(Path(path))
            for path, name in loaded.modules.items()
            if path in borrowed or ("." not in name and (Path(path) in own or self._source_of(name)))
        }
        origins |= {path.name: self.name_of(path) for path in loaded.named if is_compiled(path)}
        if not self.takes_own_code and self.side.plan.python:
            self._warn_of_other_copies(loaded, set(origins))
        self._records[case.title] = CodeRecord(benchmark=benchmark, origins=origins)
        return self._records[case.title]

    def explain_failure(self, case: Case) -> None:
        if self.takes_own_code and isinstance(case.workload, UsersWorkload):
            (loaded := Loaded([])).read(self._reported("case"))
            for name in sorted(loaded.replaced):
                self.side.runtime.console.warn(
                    f"{name} came from the project. If you mean the installed one, list it in the suite's `packages`"
                )

    def name_of(self, path: Path) -> str:
        """From the project's root, if it is the side's own."""
        return os.path.relpath(path, self.tree.root.resolve()) if is_part_of(path, self.top) else str(path)

    def _source_of(self, module: str) -> Path | None:
        paths = (Path(folder, *module.split(".")) for folder in self.tree.import_folders)
        return next((file for p in paths for file in (p / "__init__.py", p.with_suffix(".py")) if file.is_file()), None)

    def _own_files(self, loaded: Loaded) -> set[Path]:
        return {path for path in loaded.files if is_part_of(path, self.top)}

    def _benchmark_files(self, loaded: Loaded) -> set[Path]:
        """What the suite names, and the helpers that it loaded from beside those files."""
        top, root, own = self.top, self.tree.root.resolve(), self._own_files(loaded)
        named = {path for path in loaded.named if path.is_absolute() and is_part_of(path, top)}
        found = {path for path in own if path.name == "conftest.py" or loaded.modules.get(str(path)) == "__main__"}
        found |= own & loaded.programs
        found |= {path for path in own for name in loaded.named if not name.is_absolute() and path.match(str(name))}
        found |= {path for path in named if path.is_file()}
        folders = {path for path in named if path.is_dir()} | {path.parent for path in found}
        folders -= {top, root, *(folder.resolve() for folder in self.tree.import_folders)}
        of_helpers = [folder for folder in folders if _is_for_benchmarks(folder)]
        found |= {path for path in own if any(map(path.is_relative_to, of_helpers))}
        return {path for path in found if not is_compiled(path)}

    def _warn_of_other_copies(self, loaded: Loaded, ours: set[str]) -> None:
        """One side alone may be meant to measure a release. But its run is filed under the project's commit."""
        for path, name in loaded.modules.items():
            source = self._source_of(name) if name.partition(".")[0] in ours and "-packages/" in path else None
            if source and path.endswith(".py") and not is_version_file(source) and not filecmp.cmp(source, path, False):
                self.side.runtime.console.warn(
                    f"the installed {name.partition('.')[0]} is measured, which is not the project's: {path} differs "
                    f"from {self.name_of(source.resolve())}. Install the project again, or with `pip install -e`"
                )
                return


def _is_for_benchmarks(folder: Path) -> bool:
    """A benchmark may also lie inside the package that it measures."""
    return not (folder / "__init__.py").exists() or any(word in folder.name.lower() for word in _BENCHMARK_FOLDERS)
