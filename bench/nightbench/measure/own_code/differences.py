"""The two sides of a comparison, and the files and packages in which they differ."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from nightbench.envs.environment import Inventory
from nightbench.envs.trees import build_inputs, is_part_of
from nightbench.measure.own_code.loaded import Witness
from nightbench.measure.sides import Side
from nightbench.measure.source import git_files
from nightbench.workloads.base import Case


class Differences:
    def __init__(self, both: Sequence[Witness]) -> None:
        self.both, self.runtime = both, both[1].side.plan.runtime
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
    return git_files(side.plan.runtime, side.plan.tree.top, "ls-files")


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
    modules = Inventory.of(side.environment.interpreter, side.plan.runtime.guard, with_modules=True).modules
    return frozenset(module for name in packages for module in modules.get(name, ()))
