"""Below the nightly: which of the packages that changed, and which default of torch's config, is to blame."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure
from nightbench.envs import mixing
from nightbench.envs.environment import Environment
from nightbench.envs.lock import lock_text
from nightbench.guard.runtime import Runtime
from nightbench.investigate.bisection import trials as faults
from nightbench.investigate.bisection.progress import Marked, Progress
from nightbench.investigate.bisection.trials import Tracer
from nightbench.measure.placement import place
from nightbench.measure.sides import Side
from nightbench.model.verdict import differing_packages
from nightbench.stats.search import smallest_set

_MOST_NAMED = 4


@dataclass(frozen=True)
class CulpritSearch:
    last_good: Side
    first_bad: Side
    tracer: Tracer
    progress: Progress
    save: Callable[[], None]
    runtime: Runtime

    def packages(self, is_same_commit: bool) -> list[str]:
        """The smallest set that brings the change to the last good build."""
        good, bad = self.last_good.environment, self.first_bad.environment
        names = list(differing_packages(good.inventory.packages, bad.inventory.packages))
        only_they_differ = is_same_commit and _apart_from_packages(good) == _apart_from_packages(bad)
        if not names or (len(names) == 1 and only_they_differ):
            return names
        if why := mixing.why_not_mixable(good, bad):
            self.runtime.console.warn(f"the packages of the two builds cannot be swapped one by one: {why}")
            return names

        def mark(chosen: Sequence[str]) -> str:
            return self._mark("the good build with the bad one's", chosen, lambda: self._mixed(chosen))

        found = list(smallest_set(names, lambda chosen: mark(chosen) == "bad"))
        return [] if found == names and not only_they_differ and mark(names) == "good" else found

    def workaround(self) -> dict[str, Any]:
        """The fewest values of the config that mend the first bad build."""
        try:
            old, new = (mixing.config_defaults(s.environment, self.runtime) for s in (self.last_good, self.first_bad))
        except EnvironmentFailure as failure:
            faults.raise_unless_candidates(failure, "torch's config", self.runtime.settings)
            self.runtime.console.warn(f"no changed default was looked for: {str(failure).splitlines()[0]}")
            return {}
        changed = {key: old[key] for key in new if key in old and old[key] != new[key]}
        # A new feature comes with a new switch that is on.
        added = {key: False for key, value in new.items() if old and key not in old and value is True}
        return self._mending(changed) or self._mending(added)

    def _mending(self, values: Mapping[str, Any]) -> dict[str, Any]:
        def mark(keys: Sequence[str]) -> str:
            chosen = {key: values[key] for key in keys}
            said = [f"{key} = {value!r}" for key, value in chosen.items()]
            return self._mark("the bad build with", said, lambda: self._preset(chosen))

        if not values or mark(list(values)) == "bad":
            return {}
        keys = smallest_set(list(values), lambda keys: mark(keys) == "good")
        return {key: values[key] for key in keys} if mark(keys) == "good" else {}

    def _mixed(self, names: Sequence[str]) -> Side:
        side, plan = self.last_good, self.last_good.plan
        mixed = mixing.with_packages_of(side.environment, self.first_bad.environment, names, self.runtime)
        placement = place(mixed, plan.cases, plan.selection, plan.runtime)
        lock = lock_text(mixed, None, plan.runtime.settings.root)
        return dataclasses.replace(side, environment=mixed, placement=placement, lock=lock)

    def _preset(self, values: Mapping[str, Any]) -> Side:
        environment = mixing.with_defaults(self.first_bad.environment, values, self.runtime)
        return dataclasses.replace(self.first_bad, environment=environment)

    def _mark(self, kind: str, changes: Sequence[str], build: Callable[[], Side]) -> str:
        name = f"{kind} {', '.join(changes[:_MOST_NAMED])}"
        if more := changes[_MOST_NAMED:]:
            name += f" and {len(more)} more ({files.short_digest(more)[:6]})"
        if name not in self.progress.trials:
            outcome = self._try(name, build)
            self.progress.trials[name] = {"mark": outcome.mark, "reason": outcome.reason}
            self.save()
            self.runtime.console.line(f"{name} is {outcome.mark}: {outcome.reason}")
        return self.progress.trials[name]["mark"]

    def _try(self, name: str, build: Callable[[], Side]) -> Marked:
        self.tracer.clock.left()
        try:
            side = build()
        except EnvironmentFailure as failure:
            faults.raise_unless_candidates(failure, name, self.runtime.settings)
            return Marked("skipped", str(failure).partition("\n")[0])
        plan = dataclasses.replace(side.plan, request=dataclasses.replace(side.plan.request, label=name))
        # Packages that do not fit each other fail too, and are not to blame for that.
        outcome = self.tracer.try_side(dataclasses.replace(side, plan=plan), must_fail_alike=True)
        if side.environment.folder not in (self.last_good.environment.folder, self.first_bad.environment.folder):
            files.remove(side.environment.folder)
        return outcome


def _apart_from_packages(environment: Environment) -> object:
    spec = environment.spec
    return environment.inventory.python, spec and (spec.file.env, spec.file.activate, spec.file.base)
