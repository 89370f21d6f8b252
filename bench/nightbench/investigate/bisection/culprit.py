"""Finds what is to blame between two builds: the packages that differ, their files, or the defaults of torch's config.

Each is tried by giving one build a part of the other.
"""

import filecmp
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure
from nightbench.base.words import listed
from nightbench.envs import overlays, swap
from nightbench.envs.environment import Environment, Inventory
from nightbench.envs.lock import lock_text
from nightbench.investigate.bisection.trials import Tracer, raise_for_machine
from nightbench.measure.placement import place
from nightbench.measure.sides import Side
from nightbench.model.bisection import Mark, Trial
from nightbench.model.verdict import differing_packages

_CONFIGS = ("torch/_inductor/config.py", "torch/_dynamo/config.py")
_MOST_NAMED = 4
_MOST_TRIED_SINGLY, _MOST_ADDED = 30, 5
_NAMED_MODULE = re.compile(r"(?:from|named|module) '([\w.]+)'")


@dataclass(frozen=True)
class CulpritSearch:
    tracer: Tracer
    good_end: Side
    last_good: Side
    first_bad: Side

    def packages(self, is_same_commit: bool) -> list[str]:
        """The smallest set that brings the change to the last good build."""
        good, bad, runtime = self.last_good.environment, self.first_bad.environment, self.tracer.runtime
        names = list(differing_packages(good.inventory.packages, bad.inventory.packages))
        only_they_differ = is_same_commit and _apart_from_packages(good) == _apart_from_packages(bad)
        if not names or (len(names) == 1 and only_they_differ):
            return names
        if why := swap.why_not_mixable(good, bad):
            runtime.console.warn(f"the packages of the two builds cannot be swapped one by one: {why}")
            return names

        def mark(chosen: Sequence[str]) -> Mark:
            def build() -> Side:
                mixed = swap.with_packages_of(good, bad, chosen, runtime)
                afterwards.callback(files.remove, mixed.folder)
                return _placed_in(self.last_good, mixed)

            with ExitStack() as afterwards:
                return self.trial("the good build with the bad one's", chosen, build).mark

        # What the case does not import is ruled in only if the rest does not bring the change.
        if (used := self._imported_of(names)) and used != names and mark(used) is not Mark.GOOD:
            names, only_they_differ = used, True
        found = list(smallest_set(names, lambda chosen: mark(chosen) is Mark.BAD))
        return [] if found == names and not only_they_differ and mark(names) is Mark.GOOD else found

    def _imported_of(self, packages: Sequence[str]) -> list[str]:
        """With CUDA's libraries, which torch loads without an import. Empty where the imports are not known."""
        imported = self.last_good.imported | self.first_bad.imported
        used = self.owners_of(imported) if imported else []
        return [name for name in packages if used and (name in used or name.startswith("nvidia-"))]

    @cached_property
    def _modules(self) -> dict[str, list[str]]:
        guard, sides = self.tracer.runtime.guard, (self.last_good, self.first_bad)
        old, new = (Inventory.of(side.environment.interpreter, guard, with_modules=True).modules for side in sides)
        return old | new

    def owners_of(self, names: Iterable[str]) -> list[str]:
        """The packages that have these files."""
        tops = {name.split("/")[0].removesuffix(".py") for name in names}
        return [package for package, own in self._modules.items() if tops.intersection(own)]

    def workaround(self) -> dict[str, object]:
        """The fewest values of the config that mend the first bad build."""
        runtime, imported = self.tracer.runtime, self.first_bad.imported
        if imported and not imported.intersection(_CONFIGS):
            return {}
        try:
            old, new = (swap.config_defaults(side.environment, runtime) for side in (self.last_good, self.first_bad))
        except EnvironmentFailure as failure:
            raise_for_machine(failure, "torch's config", runtime.settings)
            runtime.console.warn(f"no changed default was looked for: {str(failure).splitlines()[0]}")
            return {}
        changed = {key: old[key] for key in new if key in old and old[key] != new[key]}
        # A new feature comes with a new switch that is on.
        added = {key: False for key, value in new.items() if old and key not in old and value is True}
        return self._mending(changed) or self._mending(added)

    def _mending(self, values: Mapping[str, object]) -> dict[str, object]:
        def mark(keys: Sequence[str]) -> Mark:
            def build() -> Side:
                chosen = {key: values[key] for key in keys}
                preset = swap.with_defaults(self.first_bad.environment, chosen, self.tracer.runtime)
                return replace(self.first_bad, environment=preset)

            return self.trial("the bad build with", [f"{key} = {values[key]!r}" for key in keys], build).mark

        if not values or mark(list(values)) is Mark.BAD:
            return {}
        keys = smallest_set(list(values), lambda keys: mark(keys) is Mark.GOOD)
        return {key: values[key] for key in keys} if mark(keys) is Mark.GOOD else {}

    def trial(self, kind: str, changes: Sequence[str], build: Callable[[], Side]) -> Trial:
        name, trials = f"{kind} {listed(changes, _MOST_NAMED)}", self.tracer.progress.trials
        if more := changes[_MOST_NAMED:]:
            name += f" ({files.short_digest(more)[:6]})"

        def build_named() -> Side:
            side = build()
            return replace(side, plan=replace(side.plan, request=replace(side.plan.request, label=name)))

        if name not in trials:
            # Packages that do not fit each other fail too, and are not to blame for that.
            mark, step = self.tracer.mark(self.good_end, name, build_named, must_fail_alike=True)
            trials[name] = step.as_trial(mark)
            outcome = "proves nothing, and the search goes on" if mark is Mark.SKIPPED else f"is {mark}"
            self.tracer.note(f"{name} {outcome}: {step.reason}")
        return trials[name]


def _placed_in(side: Side, mixed: Environment) -> Side:
    plan = side.plan
    placement = place(mixed, plan.cases, plan.selection, plan.runtime)
    lock = lock_text(mixed, None, plan.runtime.settings.root)
    return replace(side, environment=mixed, placement=placement, lock=lock, imported=set())


def _apart_from_packages(environment: Environment) -> object:
    spec = environment.spec
    return environment.inventory.python, spec and (spec.file.env, spec.file.activate, spec.file.base)


def smallest_set(changes: Sequence[str], suffices: Callable[[Sequence[str]], bool]) -> Sequence[str]:
    """Delta debugging: a set that suffices, from which no single change can be left out.

    All the changes together are taken to suffice. The same set may be asked about twice.
    """
    pieces = 2
    while len(changes) > 1:
        cuts = [len(changes) * piece // pieces for piece in range(pieces + 1)]
        alone = [changes[start:end] for start, end in itertools.pairwise(cuts)]
        without = [[change for change in changes if change not in piece] for piece in alone] if pieces > 2 else []
        if found := next(filter(suffices, alone), None):
            changes, pieces = found, 2
        elif found := next(filter(suffices, without), None):
            changes, pieces = found, pieces - 1
        elif pieces < len(changes):
            pieces = min(2 * pieces, len(changes))
        else:
            break
    return changes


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
            return _placed_in(side, overlays.overlaid(side.environment, touched, changes, runtime))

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
