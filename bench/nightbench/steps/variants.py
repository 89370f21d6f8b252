"""Builds the environment and its swapped variant, and proves each on the device."""

import dataclasses
from dataclasses import dataclass

from nightbench.checkpoints.source import Source
from nightbench.envs.build import Surroundings, build_environment, existing_environment
from nightbench.envs.environment import Environment
from nightbench.envs.lock import lock_text
from nightbench.envs.swap import BASE, SWAPPED, prove_swap, swapped_environment
from nightbench.errors import EnvironmentFailure, failing_as
from nightbench.gpu.tuning import exclusive
from nightbench.plan import Plan, surroundings
from nightbench.runner.placement import Placement, place
from nightbench.runtime import Runtime
from nightbench.workloads.base import ModelRef


@dataclass(frozen=True)
class Variant:
    environment: Environment
    placement: Placement
    lock: str


def build_variants(
    plan: Plan, sources: dict[ModelRef, Source], only: str | None, runtime: Runtime
) -> tuple[list[Variant], EnvironmentFailure | None]:
    """A swap that fails is returned, not raised: the first variant is still worth measuring."""
    runtime.console.step(f"Environment {plan.name}")
    around = surroundings(plan, sources, runtime)
    if plan.spec is None:
        base = existing_environment(str(plan.request.python), plan.needs, runtime)
    else:
        if plan.spec.base[0] == "image":
            with failing_as(EnvironmentFailure, "make a folder to share with the container"):
                for folder in around.folders:
                    folder.mkdir(parents=True, exist_ok=True)
        base = build_environment(plan.spec, plan.needs, around, runtime)
    placement = place(base, plan.cases, plan.selection, runtime)
    if not (plan.spec and plan.spec.swap_install):
        return [Variant(base, placement, lock_text(base, None, runtime.settings.root))], None
    base = dataclasses.replace(base, variant=BASE)
    swap, failure = None, None
    if only != BASE:
        try:
            swap = _swap(plan, base, placement, around, runtime)
        except EnvironmentFailure as error:
            if only == SWAPPED:
                raise
            failure = error
            runtime.console.warn(f"only the first variant will run: {str(error).splitlines()[0]}")
    lock = lock_text(base, swap[0] if swap else None, runtime.settings.root)
    variants = [Variant(base, placement, lock), *([Variant(*swap, lock)] if swap else [])]
    return [variant for variant in variants if only in (None, variant.environment.variant)], failure


def _swap(
    plan: Plan, base: Environment, placement: Placement, around: Surroundings, runtime: Runtime
) -> tuple[Environment, Placement]:
    runtime.console.step("Swap")
    swapped = swapped_environment(base, plan.needs, around, runtime)
    device = placement.torch["device"] if placement.torch else None
    with exclusive(placement.selection, runtime):
        prove_swap(swapped, device, placement.selection.variables(), runtime)
    if "torch" in swapped.swapped:
        placement = place(swapped, plan.cases, placement.selection, runtime)
    return swapped, placement
