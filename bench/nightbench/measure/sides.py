"""A side is one request made ready: its environment built and proven, and its checkpoints in place."""

import dataclasses
from dataclasses import dataclass

from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source
from nightbench.envs.build import Surroundings, build_environment, existing_environment
from nightbench.envs.environment import Environment
from nightbench.envs.lock import lock_text
from nightbench.envs.swap import BASE, SWAPPED, check_swap_fits, prove_swap, swapped_environment
from nightbench.machine.claiming import exclusive
from nightbench.machine.leftovers import finish_earlier_cleanups
from nightbench.measure.checkpoints import prepare_checkpoints
from nightbench.measure.fitness import check_machine_fits, may_have_gpu
from nightbench.measure.listing import with_listed_cases
from nightbench.measure.placement import Placement, place
from nightbench.measure.plan import Plan, locate_models, surroundings
from nightbench.measure.worktrees import on_own_code
from nightbench.specs.settings import Settings
from nightbench.workloads.base import Case


@dataclass(frozen=True)
class Side:
    plan: Plan
    environment: Environment
    placement: Placement
    sources: dict[ModelRef, Source]
    lock: str = ""
    failed_swap: EnvironmentFailure | None = None  # this variant is still worth measuring

    @property
    def label(self) -> str:
        return self.plan.request.label


def prepare(plan: Plan, project: Settings) -> list[Side]:
    """One side, or the two variants of a swap. `project` has the settings of the user's working tree."""
    runtime, request = plan.runtime, plan.request
    finish_earlier_cleanups(runtime.guard, runtime.settings.state_dir, runtime.console)
    if request.label:
        runtime.console.step(f"Side {request.label}")
    check_machine_fits(plan.spec, plan.selection, runtime)
    workloads = {case.suite.file.workload for case in plan.cases}
    check_swap_fits(plan.spec, workloads, None if may_have_gpu(plan.selection, runtime) else plan.selection.why_none)
    sources = locate_models(plan)
    around = surroundings(plan, sources)
    environment = _environment(plan, around)
    placement = place(environment, plan.cases, plan.selection, runtime)
    if placement.torch and placement.torch["device"] == "cpu":
        check_swap_fits(plan.spec, workloads, f"torch {placement.torch['version']} runs on the CPU")
    plan = dataclasses.replace(plan, cases=_fitted(plan.cases, placement), runnable=_fitted(plan.runnable, placement))
    sides = _variants(Side(plan, environment, placement, sources), around)
    if commit := request.commit:
        root = runtime.settings.root
        sides = [dataclasses.replace(s, environment=on_own_code(s.environment, commit, root, project)) for s in sides]
    prepare_checkpoints(sources, sides[0].environment, runtime)
    for case in plan.runnable:
        case.workload.prepare(case, runtime)
    return [dataclasses.replace(s, plan=with_listed_cases(s.plan, s.environment, s.placement, sources)) for s in sides]


def _fitted(cases: list[Case], placement: Placement) -> list[Case]:
    """Cases that get the same name are one case."""
    fitted = (case.workload.fit(case, placement.device_for(case), placement.torch or {}) for case in cases)
    return list({(case.suite.name, case.name): case for case in fitted}.values())


def _environment(plan: Plan, around: Surroundings) -> Environment:
    plan.runtime.console.step(f"Environment {plan.name}")
    if plan.spec is None:
        return existing_environment(str(plan.python), plan.needs, plan.runtime)
    if plan.spec.base[0] == "image":
        with failing_as(EnvironmentFailure, "make a folder to share with the container"):
            for folder in around.folders:
                folder.mkdir(parents=True, exist_ok=True)
    return build_environment(plan.spec, plan.needs, around, plan.runtime)


def _variants(base: Side, around: Surroundings) -> list[Side]:
    plan, root = base.plan, base.plan.runtime.settings.root
    if not (plan.spec and plan.spec.swap_install):
        return [dataclasses.replace(base, lock=lock_text(base.environment, None, root))]
    only, swap = plan.request.variant, None
    base = dataclasses.replace(base, environment=dataclasses.replace(base.environment, variant=BASE))
    try:
        swap = None if only == BASE else _swapped(base, around)
    except EnvironmentFailure as error:
        if only == SWAPPED:
            raise
        base = dataclasses.replace(base, failed_swap=error)
        plan.runtime.console.warn(f"only the first variant will run: {str(error).splitlines()[0]}")
    lock = lock_text(base.environment, swap.environment if swap else None, root)
    sides = [dataclasses.replace(side, lock=lock) for side in (base, swap) if side]
    return [side for side in sides if only in (None, side.environment.variant)]


def _swapped(base: Side, around: Surroundings) -> Side:
    plan, runtime, placement = base.plan, base.plan.runtime, base.placement
    runtime.console.step("Swap")
    swapped = swapped_environment(base.environment, plan.needs, around, runtime)
    device = placement.torch["device"] if placement.torch else None
    with exclusive(placement.selection, runtime) as taken:
        prove_swap(swapped, device, taken.variables(), runtime)
    if "torch" in swapped.swapped:
        placement = place(swapped, plan.cases, placement.selection, runtime)
    return dataclasses.replace(base, environment=swapped, placement=placement)
