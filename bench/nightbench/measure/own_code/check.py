"""Decides where each side takes the project from, and refuses a comparison that would prove nothing."""

from collections.abc import Iterator, Sequence

from nightbench.base.errors import BadInput
from nightbench.measure.own_code import builds, imports
from nightbench.measure.own_code.differences import Differences, modules_of, packages_built_by
from nightbench.measure.own_code.loaded import Witness
from nightbench.measure.own_code.servers import SharedServers
from nightbench.measure.sides import Side
from nightbench.model.verdict import differing_packages
from nightbench.workloads.placeholders import UsersWorkload, build_commands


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
        self._differences, self._servers, self._is_done = Differences(both), SharedServers(both[1].side), False
        for witness in self._differences.copies:
            builds.mark_sources_unread(witness.side)

    def verify(self) -> None:
        """After a round of all cases. Only the first that has run any counts."""
        if not self._is_done and any(witness.loaded for witness in self._differences.both):
            self._is_done = True
            if problem := next(self._problems(), None):
                raise ProvesNothing(f"the comparison would prove nothing: {problem}")

    def _problems(self) -> Iterator[str]:
        rules = [imports.hidden_packages]
        if self._differences.copies:
            rules = [builds.lacking_products, builds.uses_of_the_working_tree, imports.installed_modules]
            rules += [builds.one_build_for_both, builds.built_elsewhere, imports.installed_projects, builds.unbuilt]
        for rule in (*rules, imports.unused_overlays):
            yield from rule(self._differences)
        yield from self._servers.shared()
