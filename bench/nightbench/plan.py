"""What `bench` is asked to do, checked in full before anything is changed."""

import dataclasses
import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nightbench.checkpoints.source import Source, locate
from nightbench.envs.build import Surroundings
from nightbench.envs.family import check_date_applies
from nightbench.envs.nightlies import parse_day
from nightbench.envs.recipe import Needs
from nightbench.errors import BadInput, RunFailure
from nightbench.files import nearest_existing
from nightbench.gpu.selection import Selection
from nightbench.publish.destination import Destination
from nightbench.runner.placement import choose_gpus, may_have_gpu
from nightbench.runtime import Runtime
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import EnvSpec, load_envspec, read_spec_file
from nightbench.specs.suite import load_cases
from nightbench.workloads.base import Case, ModelRef

DEFAULT_ENV = "pinned"


@dataclass(frozen=True)
class BenchRequest:
    """The flags that decide what is measured. A run stores them, for `--resume`."""

    env: str | None = None
    python: str | None = None
    suites: list[str] = dataclasses.field(default_factory=list)
    assignments: list[str] = dataclasses.field(default_factory=list)
    only: list[str] = dataclasses.field(default_factory=list)
    date: str | None = None
    skip_finished: bool = False
    shard: str | None = None
    machine: str | None = None

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        renamed = {**flags, "suites": flags.get("suite", []), "assignments": flags.get("set", [])}
        return cls(**{field.name: renamed[field.name] for field in dataclasses.fields(cls) if field.name in renamed})


@dataclass(frozen=True)
class Plan:
    request: BenchRequest
    spec: EnvSpec | None
    cases: list[Case]
    runnable: list[Case]  # without those that need a GPU which this machine lacks
    needs: Needs
    selection: Selection
    destinations: list[Destination] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.spec.name if self.spec else str(self.request.python)

    def stored_request(self, flags: dict[str, Any]) -> dict[str, Any]:
        day = self.needs.day and str(self.needs.day)
        return dataclasses.asdict(self.request) | {"date": day, "cwd": os.getcwd(), "flags": flags}


def make_plan(request: BenchRequest, runtime: Runtime) -> Plan:
    settings = runtime.settings
    if request.env and request.python:
        raise BadInput("give --env, which builds an environment, or --python, which uses one as it is; not both")
    spec = None if request.python else load_envspec(request.env or DEFAULT_ENV, settings.root)
    day = parse_day(request.date) if request.date else None
    check_date_applies(spec, day)
    suites = requested_suites(request, settings.root)
    cases = load_cases(suites, request.assignments, request.only, settings.root, request.shard)
    for case in cases:
        case.workload.check_case(case, has_checkout=bool(case.suite.checkout or (spec and spec.checkout)))
    _warn_of_near_misses(cases, runtime)
    _check_results_folder(settings.results)
    selection = choose_gpus(cases, runtime)
    runnable = [case for case in cases if may_have_gpu(selection, runtime) or not case.workload.needs_gpu(case)]
    return Plan(request, spec, cases, runnable, Needs.of(runnable, day), selection)


def requested_suites(request: BenchRequest, root: Path) -> list[str]:
    if request.suites or request.python:
        return request.suites or ["llama"]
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
        if key not in own and (near := difflib.get_close_matches(key, own, n=1, cutoff=0.7)):
            yield f"--set {key} adds a new parameter to {name}. Did you mean '{near[0]}'?"
        elif near := difflib.get_close_matches(key, unused, n=1, cutoff=0.9):
            yield f"{name}: '{key}' is only passed on to your code. Did you mean '{near[0]}'?"
        held_text = any(isinstance(usual, str) for usual in file.matrix.get(key, [""]))
        if isinstance(value, str) and "," in value and not held_text:
            yield f"--set {key}={value} is one string. For several values, write --set '{key}=[{value}]'"


def _check_results_folder(results: Path) -> None:
    existing = nearest_existing(results)
    if not existing.is_dir():
        raise BadInput(f"cannot store results in {results}: {existing} is not a folder. Give another with --results")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise RunFailure(f"cannot store results in {results}: you may not write to {existing}. Use --results")


def locate_models(plan: Plan, runtime: Runtime) -> dict[ModelRef, Source]:
    """Reads only each model's config, so that a bad one is refused before any large download."""
    sources: dict[ModelRef, Source] = {}
    for case in plan.cases:
        if ref := case.workload.model(case):
            if ref not in sources:
                if any(other.model == ref.model for other in sources):
                    raise BadInput(f"one run cannot use two revisions of {ref.model}: they share a folder. Run twice")
                sources[ref] = locate(ref, runtime.settings)
            case.workload.check_model(case, sources[ref])
    return sources


def surroundings(plan: Plan, sources: dict[ModelRef, Source], runtime: Runtime) -> Surroundings:
    models = [folder for source in sources.values() for folder in (source.folder, source.pth.parent)]
    folders = {runtime.settings.results, *models, *(case.suite.folder for case in plan.cases)}
    folders.update(folder for case in plan.runnable for folder in case.workload.folders(case, runtime.settings))
    return Surroundings(plan.selection.names, sorted(folders))
