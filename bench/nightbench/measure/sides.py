"""A side is one request made ready: its environment built and proven, and its checkpoints in place."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, CheckpointFailure, EnvironmentFailure, RunFailure, failing_as
from nightbench.checkpoints.convert import Unpickle, make_pth
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source, fetch
from nightbench.envs.build import Surroundings, build_environment, existing_environment, with_own_caches
from nightbench.envs.environment import Environment, Interpreter
from nightbench.envs.lock import lock_text
from nightbench.envs.overlays import Installed, overlaid
from nightbench.envs.package_commits import with_package_at
from nightbench.envs.swap import BASE, SWAPPED, check_swap_fits, prove_swap, swapped_environment
from nightbench.guard.command import Command
from nightbench.guard.runtime import Runtime
from nightbench.machine.host import LoadWatch
from nightbench.machine.leftovers import finish_earlier_cleanups
from nightbench.machine.selection import Selection, exclusive
from nightbench.measure.placement import Placement, place, shared_imports
from nightbench.measure.plan import Plan, check_plan_fits, locate_models, surroundings
from nightbench.measure.request import Request
from nightbench.measure.workbench import Workbench
from nightbench.workloads.base import Case
from nightbench.workloads.harness import Harness, ListedCase, is_unlisted
from nightbench.workloads.placeholders import Places, build_commands, fill_in, filled_variables
from nightbench.workloads.suite import choose_listed

_BUILD_SECONDS = 4 * 3600
_BUSY = "the machine is busy, so on both sides threads sleep while they wait for each other"
_Built = list[tuple[Plan, Environment]]


def unpickler(environment: Environment, runtime: Runtime) -> Unpickle:
    def unpickle(shards: Sequence[Path], folder: Path) -> list[Path]:
        targets = [folder / f"{shard.name}.safetensors" for shard in shards]
        arguments = {"shards": list(map(str, shards)), "targets": list(map(str, targets))}
        failure = "cannot read the .bin weights"
        environment.interpreter.ask(runtime.guard, "unpickle", arguments, failure, CheckpointFailure, timeout=None)
        return targets

    return unpickle


@dataclass(frozen=True)
class Side:
    plan: Plan
    environment: Environment
    placement: Placement
    sources: dict[ModelRef, Source]
    lock: str = ""
    failed_swap: EnvironmentFailure | None = None  # this variant is still worth measuring
    sources_read: set[str] = field(default_factory=set)  # by its cases so far, of those that are compiled
    imported: set[str] = field(default_factory=set)  # likewise, as in `torch/nn/init.py`, where it is watched

    @property
    def label(self) -> str:
        return self.plan.request.label

    @property
    def runtime(self) -> Runtime:
        return self.plan.runtime

    def placed(self, **changes: Any) -> "Side":
        return replace(self, placement=replace(self.placement, **changes))

    def interpreter_for(self, case: Case, variables: dict[str, str]) -> Interpreter:
        interpreter = self.environment.interpreter.with_secrets(case.suite.file.secrets).with_variables(variables)
        return replace(interpreter, pinning=case.suite.pinning)

    def places_for(self, case: Case, out: Path) -> Places:
        python, checkout = self.environment.interpreter.python, self.environment.checkout_for(case.suite.checkout)
        return Places(python, out, self.placement.device_for(case), self.runtime.settings.root, checkout, self.sources)


def prepare(plan: Plan) -> list[Side]:
    """One side, or the two variants of a swap."""
    return _in_environment(*_with_environment(plan, []))


class Rivals:
    """Prepares sides that will be measured against each other. Those with the same packages share an installation."""

    def __init__(self, head: Request, runtime: Runtime) -> None:
        self._workbench, self._load, self._built = Workbench(runtime, head), LoadWatch(in_container=False), _Built()
        self._is_busy: bool | None = None  # decided once, as all sides must get the same

    def prepare(self, *requests: Request) -> list[Side]:
        plans = list(map(self._workbench.plan, requests))
        begun, runtime = [_with_environment(plan, self._built) for plan in plans], plans[-1].runtime
        for package in (plan.package for plan in plans if plan.package):
            begun = [(plan, _laid_out_alike(built, plan, package.name), sources) for plan, built, sources in begun]
        if self._is_busy is None:
            self._is_busy = not any(plan.selection.gpus for plan in plans) and self._load.has_seen_others()
            if self._is_busy:
                runtime.console.say(_BUSY)
        if self._is_busy:
            begun = [(plan, _without_spinning(environment), sources) for plan, environment, sources in begun]
        if len(plans) > 1:
            _start_imports(begun, runtime)
        return [_in_environment(*each)[0] for each in begun]


def _laid_out_alike(environment: Environment, plan: Plan, package: str) -> Environment:
    """Code that looks at its own files is a little slower through an overlay's links, so both sides get one."""
    if plan.package or environment.interpreter.container or plan.request.variant == SWAPPED:
        return environment
    return overlaid(environment, Installed.of(package, environment, plan.runtime).places, {}, plan.runtime)


def _start_imports(begun: Sequence[tuple[Plan, Environment, object]], runtime: Runtime) -> None:
    """The environments import torch at the same time, for the probe and for the first pairs."""
    interpreters = [(e.interpreter.with_variables(p.selection.variables(runtime.driver)), p) for p, e, _ in begun]
    commands = (each.forking(Command([]), shared_imports(plan.cases, runtime)) for each, plan in interpreters)
    runtime.guard.forks.prepare(commands, ahead=runtime.settings.budget > 0)


def _without_spinning(environment: Environment) -> Environment:
    """A thread that spins for one that has lost its core makes a call up to a hundred times as long, at random."""
    policy = environment.interpreter.all_variables().get("OMP_WAIT_POLICY", "passive")
    return replace(environment, interpreter=environment.interpreter.with_variables({"OMP_WAIT_POLICY": policy}))


def _with_environment(plan: Plan, built: _Built) -> tuple[Plan, Environment, dict[ModelRef, Source]]:
    runtime, request = plan.runtime, plan.request
    finish_earlier_cleanups(runtime.guard, runtime.settings.state_dir, runtime.console)
    if request.label:
        runtime.console.step(f"Side {request.label}")
    check_plan_fits(plan)
    sources = locate_models(plan)
    if not (environment := next((environment for other, environment in built if _may_share(plan, other)), None)):
        built.append((plan, environment := _environment(plan, surroundings(plan, sources))))
    elif not plan.package:
        environment = with_own_caches(environment, runtime)
    if plan.package and request.variant != SWAPPED:
        environment = with_package_at(environment, plan.package, runtime)
    return plan, environment, sources


def _may_share(plan: Plan, other: Plan) -> bool:
    """Whether both ask for the same packages, and neither may install anything of its own."""
    if plan.package or other.package:  # it leaves the environment below it as it is
        first, second = ((p.python, p.spec, p.needs, p.selection, p.request.commit) for p in (plan, other))
        return first == second
    if not (plan.spec and other.spec) or replace(plan.spec, path=other.spec.path) != other.spec:
        return False
    spec, builds = plan.spec, any(build_commands(case.suite) for case in (*plan.cases, *other.cases))
    if builds or spec.folders or spec.file.base or spec.file.activate or spec.swap_install:
        return False
    return not plan.needs.checkouts_with(spec) and (plan.needs, plan.selection) == (other.needs, other.selection)


def _in_environment(plan: Plan, environment: Environment, sources: dict[ModelRef, Source]) -> list[Side]:
    runtime, around = plan.runtime, surroundings(plan, sources)
    _require_versions_of_run(environment, plan)
    placement = place(environment, plan.cases, plan.selection, runtime)
    if placement.torch and placement.device == "cpu":
        check_swap_fits(plan.spec, plan.workloads, f"torch {placement.torch.version} runs on the CPU")
    plan = replace(plan, cases=_fitted(plan.cases, placement), runnable=_fitted(plan.runnable, placement))
    _build(plan, _on_own_tree(environment, plan))
    sides = _variants(Side(plan, environment, placement, sources), around)
    sides = [replace(side, environment=_on_own_tree(side.environment, plan)) for side in sides]
    for source in sources.values():
        runtime.console.step(f"Checkpoint {source.ref.model}")
        fetch(source, runtime)
        make_pth(source, runtime, unpickler(sides[0].environment, runtime))
    for case in plan.runnable:
        case.workload.prepare(case, runtime)
    return list(map(_with_listed_cases, sides))


def _require_versions_of_run(environment: Environment, plan: Plan) -> None:
    """A lock names a source folder by its path. Only for the project's own does a commit say what it held."""
    then = plan.request.repeats.run.environment.packages if plan.request.repeats else {}
    for name, folder in environment.inventory.source_folders.items():
        now = environment.inventory.packages[name]
        if then.get(name, now) != now and not folder.resolve().is_relative_to(plan.tree.top.resolve()):
            raise EnvironmentFailure(f"{plan.request.label} had {name} {then[name]}, and {folder} now gives {now}")


def _on_own_tree(environment: Environment, plan: Plan) -> Environment:
    """With PYTHONPATH and its like pointed at the side's copy of the project."""
    if not plan.tree.is_copy:
        return environment
    paths = {name: value for name, value in environment.interpreter.all_variables().items() if name.endswith("PATH")}
    if environment.interpreter.container:
        paths = {name: value for name, value in paths.items() if name in environment.interpreter.variables}
    variables = {name: os.pathsep.join(map(plan.tree.moved, text.split(os.pathsep))) for name, text in paths.items()}
    # torch keeps an extension that it builds on the fly under its name alone, which both sides share.
    variables["TORCH_EXTENSIONS_DIR"] = str(plan.runtime.guard.scratch_folder("extensions"))
    return replace(environment, interpreter=environment.interpreter.with_variables(variables))


def _build(plan: Plan, environment: Environment) -> None:
    """Runs the suites' `build` commands in the project's root."""
    runtime, root, interpreter = plan.runtime, plan.tree.root, environment.interpreter
    values = {"python": interpreter.python, "project": str(root)}
    suites = {case.suite.name: case.suite for case in plan.runnable}.values()
    commands = {tuple(words): suite for suite in suites for words in build_commands(suite) or ()}
    for words, suite in commands.items():
        argv = [fill_in(plan.tree.moved(word), values) for word in words]
        runtime.guard.forks.close()  # the build may replace what a template has imported
        runtime.console.say(f"building with {shlex.join(argv)}")
        with_secrets = interpreter.with_secrets(suite.file.secrets)
        if not (finished := with_secrets.run(runtime.guard, argv, {}, root, timeout=_BUILD_SECONDS)).ok:
            raise EnvironmentFailure(f"the build `{shlex.join(words)}` {finished.ending}:\n{finished.last_lines(25)}")


def _fitted(cases: list[Case], placement: Placement) -> list[Case]:
    """Cases that get the same name are one case."""
    fitted = (case.workload.fit(case, placement.device_for(case), placement.torch) for case in cases)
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
        return [replace(base, lock=lock_text(base.environment, None, root))]
    only, swap = plan.request.variant, None
    base = replace(base, environment=replace(base.environment, variant=BASE))
    try:
        swap = None if only == BASE else _swapped(base, around)
    except EnvironmentFailure as error:
        if only == SWAPPED:
            raise
        base = replace(base, failed_swap=error)
        plan.runtime.console.warn(f"only the first variant will run: {str(error).splitlines()[0]}")
    lock = lock_text(base.environment, swap.environment if swap else None, root)
    sides = [replace(side, lock=lock) for side in (base, swap) if side]
    return [side for side in sides if only in (None, side.environment.variant)]


def _swapped(base: Side, around: Surroundings) -> Side:
    plan, runtime, placement = base.plan, base.plan.runtime, base.placement
    runtime.console.step("Swap")
    swapped = swapped_environment(base.environment, plan.needs, around, runtime)
    computes = placement.torch and not all(case.workload.only_compiles for case in plan.runnable)
    with exclusive(placement.selection, runtime) as taken:
        prove_swap(swapped, placement.device if computes else None, taken.variables(runtime.driver), runtime)
    if plan.package and plan.request.variant == SWAPPED:
        swapped = with_package_at(swapped, plan.package, runtime)
    if "torch" in swapped.swapped:
        placement = place(swapped, plan.cases, placement.selection, runtime)
    return replace(base, environment=swapped, placement=placement)


def _with_listed_cases(side: Side) -> Side:
    """Asks the environment which benchmarks a pytest-benchmark or asv suite holds, and makes them the plan's cases."""
    plan = side.plan
    if not any(map(is_unlisted, plan.cases)):
        return side
    cases = [listed for case in plan.cases for listed in (_listed(case, side) if is_unlisted(case) else [case])]
    cases = choose_listed(cases, plan.request.only, plan.request.shard)
    could_run = {case.title for case in plan.runnable}
    runnable = [case for case in cases if isinstance(case, ListedCase) or case.title in could_run]
    return replace(side, plan=replace(plan, cases=cases, runnable=runnable))


def _listed(cell: Case, side: Side) -> Iterator[Case]:
    harness, runtime, selection = cell.workload, side.runtime, side.placement.selection
    assert isinstance(harness, Harness)
    places = side.places_for(cell, runtime.guard.scratch_folder("listing"))
    fill = harness.filler_at(cell, places, cell.params)
    imports = _own_code([harness.cwd(cell, fill), runtime.settings.root], side.environment)
    whole = ListedCase(**vars(cell), imports=imports, scratch=places.out)
    arguments, failure = harness.arguments(whole, fill), "cannot list the benchmarks"
    # Importing them may touch the GPU, and what it finds there may decide their parameters.
    with exclusive(selection if places.device == "cuda" else Selection(), runtime) as taken:
        placed = replace(side.placement, selection=selection.within(taken.gpus))
        variables = filled_variables(cell, fill, runtime.driver) | placed.variables(cell)
        interpreter = side.environment.interpreter.with_secrets(cell.suite.file.secrets).with_variables(variables)
        try:
            entries = interpreter.ask(runtime.guard, harness.job, arguments, failure, _Unlisted, cell.timeout)
        except _Unlisted as error:
            entries = [{"name": "", "error": str(error)}]
    for entry in entries:
        if entry.get("is_mistake") and not side.plan.request.commit:  # another commit may just lack the files
            raise BadInput(f"{cell.suite.path}: {entry['error']}")
        name = "/".join(filter(None, (cell.name if cell.name != cell.suite.name else "", entry["name"]))) or cell.name
        yield replace(whole, name=name, params=whole.params | {"benchmark": entry["name"]}, entry=entry)


class _Unlisted(RunFailure):
    """Code that does not import is a failed case, not a fault of the environment."""


def _own_code(folders: list[Path], environment: Environment) -> tuple[Path, ...]:
    """A project is imported from its folder, unless it was installed from there: that would hide what was built."""
    installed = {folder.resolve() for folder in environment.inventory.source_folders.values()}
    wanted = (folder for folder in dict.fromkeys(folder.resolve() for folder in folders) if folder not in installed)
    paths = (path for folder in wanted for path in (folder, folder / "src"))
    return tuple(p for p in paths if p.is_dir() and not (p.name == "src" and (p / "__init__.py").exists()))
