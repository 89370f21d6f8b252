"""Finds the programs and libraries that are not a side's own. Each rule yields its faults, with their ways out."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path

from nightbench.envs.trees import build_inputs, holds_programs, is_compiled, is_part_of, is_program, is_version_file
from nightbench.measure.own_code.differences import Differences, modules_of, packages_built_by, tracked_files
from nightbench.measure.own_code.loaded import Witness
from nightbench.measure.sides import Side
from nightbench.measure.source import ignored_paths
from nightbench.workloads.placeholders import build_commands

_HOW_TO_BUILD = (
    'Let each side build its own: write `build = ["make"]` or the like in the suite, '
    'or use --env with `install = ["."]` in the spec'
)
_OF_TOOLS = re.compile(r"\.pyc$|\.(egg|dist)-info/|/\.(git|hypothesis|benchmarks|\w+_cache)/")
_PROSE = (".md", ".rst")
_LONGEST_SCRIPT_BYTES = 1 << 20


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
                if (
                    is_product
                    and path.is_file()
                    and not (copy.tree.top / path.relative_to(differences.working)).exists()
                ):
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
    cache, top = differences.runtime.settings.cache_dir.resolve(), copy.tree.top.resolve()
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


def mark_sources_unread(side: Side) -> None:
    """Through their access times, in a checkout of ours. Git has read them all."""
    for name in build_inputs(tracked_files(side)):
        with suppress(OSError):
            os.utime(path := side.plan.tree.top / name, ns=(0, path.stat().st_mtime_ns))


def _sources_read(side: Side) -> set[str]:
    """A side that a bisection measures again has its compiled code by then, so it remembers them."""
    for name in build_inputs(tracked_files(side)):
        with suppress(OSError):
            if (side.plan.tree.top / name).stat().st_atime_ns:
                side.sources_read.add(name)
    return side.sources_read
