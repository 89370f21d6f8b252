"""Asks the environment which benchmarks a pytest-benchmark or asv suite holds, and makes them the plan's cases."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, RunFailure
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source
from nightbench.envs.environment import Environment
from nightbench.machine.claiming import exclusive
from nightbench.machine.selection import Selection
from nightbench.measure.placement import Placement
from nightbench.measure.plan import Plan
from nightbench.workloads.base import Case
from nightbench.workloads.harness import Harness, ListedCase, is_unlisted
from nightbench.workloads.placeholders import Places, filled_variables
from nightbench.workloads.suite import choose_listed


def with_listed_cases(
    plan: Plan, environment: Environment, placement: Placement, sources: Mapping[ModelRef, Source]
) -> Plan:
    if not any(map(is_unlisted, plan.cases)):
        return plan
    cases: list[Case] = []
    for case in plan.cases:
        cases += _listed(case, plan, environment, placement, sources) if is_unlisted(case) else [case]
    cases = choose_listed(cases, plan.request.only, plan.request.shard)
    could_run = {case.title for case in plan.runnable}
    runnable = [case for case in cases if isinstance(case, ListedCase) or case.title in could_run]
    return dataclasses.replace(plan, cases=cases, runnable=runnable)


def _listed(
    cell: Case, plan: Plan, environment: Environment, placement: Placement, sources: Mapping[ModelRef, Source]
) -> Iterator[ListedCase]:
    harness, runtime, device = cell.workload, plan.runtime, placement.device_for(cell)
    assert isinstance(harness, Harness)
    root, scratch = runtime.settings.root, runtime.guard.scratch_folder("listing")
    places = Places(
        environment.interpreter.python, scratch, device, root, environment.checkout_for(cell.suite.checkout), sources
    )
    fill = harness.filler_at(cell, places, cell.params)
    whole = ListedCase(**vars(cell), imports=_own_code([harness.cwd(cell, fill), root], environment), scratch=scratch)
    arguments, failure = harness.arguments(whole, fill), "cannot list the benchmarks"
    try:
        # Importing them may touch the GPU, and what it finds there may decide their parameters.
        with exclusive(placement.selection if device == "cuda" else Selection(), runtime) as taken:
            on_taken = dataclasses.replace(placement, selection=placement.selection.within(taken.gpus))
            variables = filled_variables(cell, fill) | on_taken.variables(device, cell)
            interpreter = environment.interpreter.with_variables(variables)
            entries = interpreter.ask(runtime.guard, harness.job, arguments, failure, _Unlisted, cell.timeout)
    except _Unlisted as error:
        entries = [{"name": "", "error": str(error)}]
    for entry in entries:
        if entry.get("is_mistake") and not plan.request.commit:  # another commit may just lack the files
            raise BadInput(f"{cell.suite.path}: {entry['error']}")
        yield _case(whole, entry)


class _Unlisted(RunFailure):
    """Code that does not import is a failed case, not a fault of the environment."""


def _case(whole: ListedCase, entry: dict[str, Any]) -> ListedCase:
    cell = whole.name if whole.name != whole.suite.name else ""
    name = "/".join(filter(None, (cell, entry["name"]))) or whole.name
    return dataclasses.replace(whole, name=name, params=whole.params | {"benchmark": entry["name"]}, entry=entry)


def _own_code(folders: list[Path], environment: Environment) -> tuple[Path, ...]:
    """A project is imported from its folder, unless it was installed from there: that would hide what was built."""
    installed = {folder.resolve() for folder in environment.inventory.source_folders.values()}
    wanted = (folder for folder in dict.fromkeys(folder.resolve() for folder in folders) if folder not in installed)
    paths = (path for folder in wanted for path in (folder, folder / "src"))
    return tuple(
        path for path in paths if path.is_dir() and not (path.name == "src" and (path / "__init__.py").exists())
    )
