"""A request, checked in full before anything is changed."""

import dataclasses
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nightbench.base.errors import BadInput, GpuFailure, RunFailure, UnfitMachine, nearest
from nightbench.base.files import nearest_existing, short_digest
from nightbench.base.masking import MASK
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source, locate
from nightbench.envs.build import Surroundings
from nightbench.envs.family import check_date_applies
from nightbench.envs.nightlies import parse_day
from nightbench.envs.pipconfig import PipConfig
from nightbench.envs.recipe import Needs
from nightbench.envs.swap import check_swap_fits
from nightbench.envs.trees import Tree
from nightbench.guard.runtime import Runtime
from nightbench.machine.selection import Selection
from nightbench.measure.placement import choose_gpus
from nightbench.measure.request import DEFAULT_ENV, Request
from nightbench.model.driver import Inventory
from nightbench.model.run import PackageAt
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import EnvSpec, load_envspec, read_spec_file
from nightbench.workloads.base import Case, Suite
from nightbench.workloads.placeholders import build_commands, server_of
from nightbench.workloads.suite import load_cases

_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_FIRST_CAPABILITY = {13: (7, 5)}
# The torch releases whose builds on PyPI are for each CUDA, the newest first.
_ON_PYPI = {13: range(11, 100), 12: range(1, 11)}
_OTHER_SOURCES = ("--index-url", "--extra-index-url", "--find-links", "--no-index")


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
    tree: Tree
    made: float = dataclasses.field(default_factory=time.time)  # before anything was built for it

    @property
    def name(self) -> str:
        return self.spec.name if self.spec else str(self.python)

    @property
    def package(self) -> PackageAt | None:
        return self.request.package or (self.spec.file.lock.package if self.spec and self.spec.file.lock else None)

    @property
    def workloads(self) -> set[str]:
        return {case.suite.file.workload for case in self.cases}

    @property
    def definitions(self) -> dict[str, str]:
        """By suite: a digest of what its file and the env spec say of how a case runs, beyond its parameters."""
        spec = self.spec and self.spec.file.model_dump(include={"env", "activate", "container"})
        suites = {case.suite.name: case.suite for case in self.cases}
        return {name: short_digest([spec, _definition(suite)]) for name, suite in suites.items()}


def _definition(suite: Suite) -> dict[str, object]:
    beside_cases = {"params", "matrix", "timeout", "secrets", "shared_server"}
    beside_cases |= {key for key in ("cpus", "numa_node", "server") if getattr(suite.file, key, None) is None}
    return suite.file.model_dump(exclude=beside_cases if build_commands(suite) else {*beside_cases, "build"})


def load_request(request: Request, root: Path) -> tuple[EnvSpec | None, list[Case]]:
    """All that can be checked without a look at the machine."""
    if request.env and request.python:
        raise BadInput("give --env, which builds an environment, or --python, which uses one as it is; not both")
    if any(MASK in assignment for assignment in request.assignments):
        raise BadInput("a --set of that run held a secret, which was not stored. Give its --set flags again")
    spec = None if request.python else load_envspec(request.env or DEFAULT_ENV, root)
    check_date_applies(spec, parse_day(request.date) if request.date else None)
    cases = load_cases(requested_suites(request, root), request.assignments, request.only, root, request.shard)
    return spec, [dataclasses.replace(case, revisions=request.revisions) for case in cases]


def make_plan(request: Request, tree: Tree, runtime: Runtime) -> Plan:
    """For a request whose files are in place. `Workbench.plan` puts them there."""
    spec, cases = load_request(request, runtime.settings.root)
    cases = [dataclasses.replace(case, tree=tree) for case in cases]
    for case in cases:
        case.workload.check_case(case, has_checkout=bool(case.suite.checkout or (spec and spec.checkout)))
        if case.suite.pinning.cpus and spec and spec.base[0] == "image":
            raise BadInput(f"{case.suite.path}: 'cpus' and 'numa_node' do not reach into the container of {spec.name}")
        if server_of(case.suite) and spec and spec.base[0] == "image":
            raise BadInput(
                f"{case.suite.path}: a [server] cannot be watched inside the container of {spec.name}. "
                "Run nightbench in that image, with --python"
            )
    for case in {case.suite.name: case for case in cases if case.workload.parameter_names() is None}.values():
        for text in _near_misses(case):
            runtime.console.warn(text)
    _check_results_folder(runtime.settings.results)
    if all(case.workload.only_compiles for case in cases):  # they neither need a card nor should hold one
        runtime = runtime.with_settings(device="cpu", tune="off", gpus=[])
    selection = choose_gpus(cases, spec, runtime)
    runnable = [case for case in cases if _may_have_gpu(selection, runtime) or not case.workload.needs_gpu(case)]
    packages = {name for case in runnable for name in (*case.suite.file.packages, *case.workload.packages(case))}
    checkouts = {case.suite.name: case.suite.checkout for case in runnable if case.suite.checkout}
    needs = Needs(sorted(packages), list(checkouts.values()), parse_day(request.date) if request.date else None)
    python = request.python and absolute_if_found(request.python)
    return Plan(request, runtime, python, spec, cases, runnable, needs, selection, tree)


def absolute_if_found(name: str) -> str:
    """A name that is no path, such as `pinned` or `python3`, stays as it is."""
    return os.path.abspath(name) if is_path(name) and os.path.exists(name) else name


def requested_suites(request: Request, root: Path) -> list[str]:
    if request.suites or request.python:
        return list(request.suites) or ["llama"]
    return suites_of(read_spec_file(request.env or DEFAULT_ENV, root)[1].suites, root)


def suites_of(names: list[str], root: Path) -> list[str]:
    return [str(root / name) if is_path(name) and (root / name).is_file() else name for name in names]


def _near_misses(case: Case) -> Iterator[str]:
    """The user's own workloads take any parameter, so a typo cannot be refused."""
    name, file = case.suite.name, case.suite.file
    own = [*file.params, *file.matrix]
    unused = [key for key in case.workload.reserved_parameters if key not in case.params]
    for key, value in case.params.items():
        if key in case.overridden and key not in own and (near := nearest(key, own, 0.7)):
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
    folders.add(plan.tree.top)
    folders.update(folder for case in plan.runnable for folder in case.workload.folders(case, runtime.settings))
    return Surroundings([*plan.selection.names, *(gpu.uuid for gpu in plan.selection.spares)], sorted(folders))


def _may_have_gpu(selection: Selection, runtime: Runtime) -> bool:
    """NVML does not see an AMD card, which torch also calls `cuda`."""
    return bool(selection.gpus) or (runtime.settings.device != "cpu" and os.path.exists("/dev/kfd"))


def check_plan_fits(plan: Plan) -> None:
    check_machine_fits(plan.spec, plan.selection, plan.runtime)
    if not _may_have_gpu(plan.selection, plan.runtime):
        check_swap_fits(plan.spec, plan.workloads, plan.selection.why_none)


def check_machine_fits(spec: EnvSpec | None, selection: Selection, runtime: Runtime) -> None:
    """Refuses what this machine cannot run, before gigabytes are downloaded."""
    settings = runtime.settings
    if spec and spec.torch and settings.device != "cpu":
        if channel := re.search(r"/(cu(\d\d)\d+)/?$", spec.torch.index_url or ""):
            if not selection.gpus:
                raise UnfitMachine(
                    f"{spec.name} needs an NVIDIA GPU, and {selection.why_none}. Use a CPU spec, or `--device cpu`"
                )
            _require_cuda(int(channel[2]), f"the {channel[1]} channel", selection, runtime.driver.inventory())
        elif selection.gpus and (major := _cuda_on_pypi(spec)):
            build = f"PyPI's build of {spec.torch.named()['torch']}, made for CUDA {major},"
            _require_cuda(major, build, selection, runtime.driver.inventory())
    if settings.device.startswith("cuda") and not _may_have_gpu(selection, runtime):
        raise GpuFailure(f"--device {settings.device}: {selection.why_none}")
    if not selection.gpus and settings.tune == "require":
        raise GpuFailure(f"--tune require, but there is no GPU to tune: {selection.why_none}")


def _cuda_on_pypi(spec: EnvSpec) -> int | None:
    """None if the spec's torch may come from anywhere else. A mirror of PyPI counts as PyPI."""
    assert spec.torch
    torch = spec.torch.named().get("torch")
    if not torch or torch.url or "+" in str(torch.specifier) or any(map(spec.torch.has, _OTHER_SOURCES)):
        return None
    if sys.platform != "linux" or spec.torch.constraints or (spec.file.python or "").startswith("3.9"):
        return None  # the version that it gets is not the newest that it allows
    config = PipConfig.read({**os.environ, **spec.file.env})
    sources = " ".join([*config.options.values(), *config.uv_variables.values()])
    if config.options.get("find-links") or re.search(r"/(cu\d+|cpu|xpu|rocm[\d.]+)/?(\s|$)", sources):
        return None
    for major, minors in _ON_PYPI.items():
        if any(f"2.{minor}.{patch}" in torch.specifier for minor in minors for patch in range(4)):
            return major
    return None


def _require_cuda(major: int, build: str, selection: Selection, inventory: Inventory) -> None:
    if inventory.cuda_major is not None and inventory.cuda_major < major:
        needed = f"driver {_FIRST_DRIVER[major]} or later" if major in _FIRST_DRIVER else f"a CUDA {major} driver"
        raise UnfitMachine(
            f"{build} needs {needed}, and this machine has {inventory.driver}. "
            f"Update the driver, or give the spec's torch the --index-url of a cu{inventory.cuda_major}x channel"
        )
    lowest = _FIRST_CAPABILITY.get(major, (0, 0))
    for gpu in selection.gpus:
        if gpu.capability and gpu.capability < lowest:
            raise UnfitMachine(
                f"{build} needs compute capability {lowest[0]}.{lowest[1]} or later, and {gpu} has "
                f"{gpu.capability[0]}.{gpu.capability[1]}. Give the spec's torch the --index-url of the cu126 channel"
            )
