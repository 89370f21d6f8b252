"""A request, checked in full before anything is changed."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from nightbench.base.errors import BadInput, RunFailure, nearest
from nightbench.base.files import nearest_existing, short_digest
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source, locate
from nightbench.envs.build import Surroundings
from nightbench.envs.family import check_date_applies
from nightbench.envs.nightlies import parse_day
from nightbench.envs.recipe import Needs
from nightbench.guard.runtime import Runtime
from nightbench.machine.selection import Selection
from nightbench.measure.cards import choose_gpus
from nightbench.measure.fitness import may_have_gpu
from nightbench.measure.request import DEFAULT_ENV, Request
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import EnvSpec, load_envspec, read_spec_file
from nightbench.workloads.base import Case
from nightbench.workloads.suite import load_cases


@dataclass(frozen=True)
class Plan:
    request: Request
    runtime: Runtime  # with the request's own settings, and the project at its commit
    python: str | None  # an interpreter to use as it is, in the place of a spec
    spec: EnvSpec | None
    cases: list[Case]
    runnable: list[Case]  # without those that need a GPU which this machine lacks
    needs: Needs
    selection: Selection

    @property
    def name(self) -> str:
        return self.spec.name if self.spec else str(self.python)

    @property
    def definitions(self) -> dict[str, str]:
        """By suite: a digest of what its file and the env spec say of how a case runs, beyond its parameters."""
        spec = self.spec and self.spec.file.model_dump(include={"env", "activate", "container"})
        beside_cases = {"params", "matrix", "timeout"}
        suites = {case.suite.name: case.suite.file for case in self.cases}
        return {name: short_digest([spec, file.model_dump(exclude=beside_cases)]) for name, file in suites.items()}


def load_request(request: Request, root: Path) -> tuple[EnvSpec | None, list[Case]]:
    """All that can be checked without a look at the machine."""
    if request.env and request.python:
        raise BadInput("give --env, which builds an environment, or --python, which uses one as it is; not both")
    request.require_no_secret_was_lost()
    spec = None if request.python else load_envspec(request.env or DEFAULT_ENV, root)
    check_date_applies(spec, parse_day(request.date) if request.date else None)
    cases = load_cases(requested_suites(request, root), request.assignments, request.only, root, request.shard)
    return spec, [dataclasses.replace(case, revisions=request.revisions) for case in cases]


def make_plan(request: Request, runtime: Runtime) -> Plan:
    """For a request whose files are in place. `Workbench.plan` puts them there."""
    spec, cases = load_request(request, runtime.settings.root)
    for case in cases:
        case.workload.check_case(case, has_checkout=bool(case.suite.checkout or (spec and spec.checkout)))
    _warn_of_near_misses(cases, runtime)
    _check_results_folder(runtime.settings.results)
    selection = choose_gpus(cases, runtime, spec)
    runnable = [case for case in cases if may_have_gpu(selection, runtime) or not case.workload.needs_gpu(case)]
    needs = _needs(runnable, parse_day(request.date) if request.date else None)
    python = request.python and absolute_if_found(request.python)
    return Plan(request, runtime, python, spec, cases, runnable, needs, selection)


def absolute_if_found(name: str) -> str:
    """A name that is no path, such as `pinned` or `python3`, stays as it is."""
    return os.path.abspath(name) if is_path(name) and os.path.exists(name) else name


def _needs(cases: list[Case], day: date | None) -> Needs:
    packages = {name for case in cases for name in (*case.suite.file.packages, *case.workload.packages(case))}
    suites = {case.suite.name: case.suite for case in cases}
    return Needs(sorted(packages), [suite.checkout for suite in suites.values() if suite.checkout], day)


def requested_suites(request: Request, root: Path) -> list[str]:
    if request.suites or request.python:
        return list(request.suites) or ["llama"]
    return suites_of(read_spec_file(request.env or DEFAULT_ENV, root)[1].suites, root)


def suites_of(names: list[str], root: Path) -> list[str]:
    return [str(root / name) if is_path(name) and (root / name).is_file() else name for name in names]


def _warn_of_near_misses(cases: list[Case], runtime: Runtime) -> None:
    """The user's own workloads take any parameter, so a typo cannot be refused."""
    for case in {case.suite.name: case for case in cases if case.workload.parameter_names() is None}.values():
        for text in _near_misses(case):
            runtime.console.warn(text)


def _near_misses(case: Case) -> Iterator[str]:
    name, file = case.suite.name, case.suite.file
    own = [*file.params, *file.matrix]
    unused = [key for key in case.workload.reserved_parameters if key not in case.params]
    for key, value in case.params.items():
        if key not in own and (near := nearest(key, own, 0.7)):
            yield f"--set {key} adds a new parameter to {name}. Did you mean '{near}'?"
        elif near := nearest(key, unused, 0.9):
            yield f"{name}: '{key}' is only passed on to your code. Did you mean '{near}'?"
        held_text = any(isinstance(usual, str) for usual in file.matrix.get(key, [""]))
        if isinstance(value, str) and "," in value and not held_text:
            yield f"--set {key}={value} is one string. For several values, write --set '{key}=[{value}]'"


def _check_results_folder(results: Path) -> None:
    existing = nearest_existing(results)
    if not existing.is_dir():
        raise BadInput(f"cannot store results in {results}: {existing} is not a folder. Give another with --results")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise RunFailure(f"cannot store results in {results}: you may not write to {existing}. Use --results")


def locate_models(plan: Plan) -> dict[ModelRef, Source]:
    """Reads only each model's config, so that a bad one is refused before any large download."""
    sources: dict[ModelRef, Source] = {}
    for case in plan.cases:
        if ref := case.workload.model(case):
            if ref not in sources:
                if any(other.model == ref.model for other in sources):
                    raise BadInput(f"a run cannot use two revisions of {ref.model}. Run twice, or use `compare`")
                sources[ref] = locate(ref, plan.runtime.settings)
            case.workload.check_model(case, sources[ref])
    return sources


def surroundings(plan: Plan, sources: dict[ModelRef, Source]) -> Surroundings:
    runtime = plan.runtime
    models = [folder for source in sources.values() for folder in (source.folder, source.pth.parent)]
    folders = {runtime.settings.results, *models, *(case.suite.folder for case in plan.cases)}
    folders.update(folder for case in plan.runnable for folder in case.workload.folders(case, runtime.settings))
    return Surroundings(plan.selection.reachable, sorted(folders))
