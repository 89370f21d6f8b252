"""Finds the fewest files of a package that bring a change, by laying the bad build's over the good one."""

import filecmp
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from nightbench.envs import overlays
from nightbench.investigate.bisection.culprit import CulpritSearch, placed_in, smallest_set
from nightbench.measure.sides import Side
from nightbench.model.bisection import Mark, Trial

_MOST_TRIED_SINGLY, _MOST_ADDED = 30, 5
_NAMED_MODULE = re.compile(r"(?:from|named|module) '([\w.]+)'")


class Files(NamedTuple):
    guilty: list[str]
    are_ruled_out: bool  # all that differ were tried together, and change nothing
    are_proven: bool = False  # they do not owe their effect to a mix with other native code


def guilty_files(search: CulpritSearch, packages: Sequence[str], blamed: Sequence[str], ran: Sequence[str]) -> Files:
    """The fewest that bring the change to the last good build. The likeliest sets are tried first.

    They are those that the causes blame, that the call ran, that the case imported, and all that differ. With no
    `packages`, two builds of one version may still differ in what the case imports.
    """
    runtime, (good, bad) = search.tracer.runtime, (search.last_good.environment, search.first_bad.environment)
    imported = sorted(search.last_good.imported | search.first_bad.imported)
    if good.interpreter.container or bad.interpreter.container:
        return Files([], False)
    installed = [overlays.Installed.of(name, side, runtime) for name in packages for side in (good, bad)]
    tops = {top for each in installed for top in each.places} or {name.split("/")[0] for name in (*ran, *imported)}
    places = [overlays.locate(tops, side, runtime) for side in (good, bad)]
    old, new = map(overlays.files_in, places)
    names = sorted(filter(overlays.can_be_laid_over, old.keys() | new.keys())) if packages else [*ran, *imported]
    changed = dict.fromkeys(overlays.differing_files(old, new, names))

    def trial(chosen: Sequence[str], backwards: bool = False) -> Trial:
        side, own, other = (search.first_bad, places[1], old) if backwards else (search.last_good, places[0], new)

        def build() -> Side:
            touched = {top: own[top] for top in {name.split("/")[0] for name in chosen} if top in own}
            changes = {name: other.get(name) for name in chosen}
            return placed_in(side, overlays.overlaid(side.environment, touched, changes, runtime))

        kind = "the bad build with the good one's" if backwards else "the good build with the bad one's"
        return search.trial(kind, sorted(chosen), build)

    likely: list[str] = []
    for more in (blamed, ran, imported, changed):
        likely += [name for name in dict.fromkeys(more) if name in changed and name not in likely]
        if likely and (found := _bringing_the_change(likely, changed, trial)):
            guilty = sorted(smallest_set(found, lambda chosen: trial(chosen).mark is Mark.BAD))
            # New Python may be slow only on the older native code. Then the old Python does not mend the bad build.
            is_doubtful = _differ_in_compiled_code(old, new)
            mark = trial(guilty, backwards=True).mark if is_doubtful else Mark.GOOD
            return Files([] if mark is Mark.BAD else guilty, False, mark is Mark.GOOD)
    return Files([], not likely or trial(likely).mark is Mark.GOOD)


def _differ_in_compiled_code(old: Mapping[str, Path], new: Mapping[str, Path]) -> bool:
    pairs = [(old[name], new[name]) for name in old.keys() & new.keys() if name.endswith(".so")]
    return not all(filecmp.cmp(*pair, shallow=False) for pair in pairs if all(map(Path.is_file, pair)))


def _bringing_the_change(
    names: Sequence[str], changed: Collection[str], trial: Callable[[Sequence[str]], Trial]
) -> Sequence[str]:
    """All the files, or where those do not run together, as many as do. Empty if they do not bring the change."""

    def completed(chosen: list[str]) -> tuple[list[str], Mark]:
        """A mix that fails gets the changed modules that its error names."""
        for _ in range(_MOST_ADDED):
            if (found := trial(chosen)).mark is not Mark.SKIPPED:
                return chosen, found.mark
            modules = [module.replace(".", "/") for module in _NAMED_MODULE.findall(found.reason)]
            named = {name for module in modules for name in (f"{module}.py", f"{module}/__init__.py")}
            others = [name for name in changed if name not in chosen]
            # If the mix has that package already, one of its own modules still expects the older one.
            inside = [name for name in others if "/" in (folder := name.rpartition("/")[0]) and folder in modules]
            if not (more := [name for name in others if name in named] or inside):
                break
            chosen = [*chosen, *more]
        return chosen, Mark.SKIPPED

    together, mark = completed(list(names))
    if mark is not Mark.SKIPPED or len(names) > _MOST_TRIED_SINGLY:
        return together if mark is Mark.BAD else []
    running: list[str] = []
    for name in [*names, *names]:  # one may need another that comes after it
        if name not in running and (tried := completed([*running, name]))[1] is not Mark.SKIPPED:
            running, mark = tried
            if mark is Mark.BAD:
                return running
    return []
