"""Finds what is to blame among the packages that differ between two builds, and the defaults of torch's config."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure
from nightbench.base.words import listed
from nightbench.envs import swap
from nightbench.envs.environment import Environment, Inventory
from nightbench.envs.lock import lock_text
from nightbench.investigate.bisection.trials import Tracer, raise_for_machine
from nightbench.measure.placement import place
from nightbench.measure.sides import Side
from nightbench.model.bisection import Mark, Trial
from nightbench.model.verdict import differing_packages

_CONFIGS = ("torch/_inductor/config.py", "torch/_dynamo/config.py")
_MOST_NAMED = 4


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
                return placed_in(self.last_good, mixed)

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
            self.tracer.note(f"{name} is {mark}: {step.reason}")
        return trials[name]


def placed_in(side: Side, mixed: Environment) -> Side:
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
