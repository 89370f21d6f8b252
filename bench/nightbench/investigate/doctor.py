"""What would go wrong tonight. Every examination only reads."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import ParamSpec

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, Failure, GpuFailure
from nightbench.envs.build import base_interpreter, find_interpreter, preview_environment, require_packages
from nightbench.envs.environment import Inventory
from nightbench.envs.index import Index
from nightbench.envs.installer import installer_for, real_url
from nightbench.envs.recipe import find_python
from nightbench.guard.command import Command
from nightbench.guard.runtime import Runtime
from nightbench.machine.leftovers import leftover_entries
from nightbench.machine.other_processes import Neighbours
from nightbench.machine.selection import Selection, select_gpus
from nightbench.measure.plan import Plan, check_machine_fits, locate_models, make_plan, surroundings
from nightbench.measure.request import Request
from nightbench.measure.upload import checked_destinations
from nightbench.measure.workbench import tree_at
from nightbench.model.driver import POWER_CAP, Driver, Gpu

# A CPU torch takes 1 GB. A CUDA one takes 7, and as much again in the download cache.
_CACHE_BYTES = {False: 3e9, True: 15e9}
_RESULTS_BYTES = 2e8
Given = ParamSpec("Given")
_PRINT_INCLUDE = "import sysconfig; print(sysconfig.get_path('include', 'posix_prefix'))"


class Caution(Exception):
    """The run would go on, with worse numbers or fewer."""


class Health(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Health
    text: str
    exit_code: int = 0


def _examine(topic: str, examination: Callable[Given, str], *given: Given.args, **named: Given.kwargs) -> Finding:
    try:
        return Finding(topic, Health.OK, examination(*given, **named))
    except Caution as caution:
        return Finding(topic, Health.WARNING, str(caution))
    except Failure as failure:
        return Finding(topic, Health.PROBLEM, str(failure), failure.exit_code)


def examine(requests: list[Request], runtime: Runtime) -> Iterator[Finding]:
    settings, selection = runtime.settings, select_gpus(runtime)
    yield _examine("tuning", _tuning, selection, runtime)
    for gpu in selection.gpus:
        yield _examine(f"GPU {gpu.index}", _other_users, gpu, runtime.driver)
    yield _examine("journal", _journal, runtime)
    yield _examine("disk", _space, settings.cache_dir, _CACHE_BYTES[bool(selection.gpus)], "NIGHTBENCH_CACHE_DIR")
    yield _examine("disk", _space, settings.results, _RESULTS_BYTES, "--results")
    yield _examine("compiler", _compiler, bool(selection.gpus))
    for request in requests:
        yield from _environment(request, runtime)
    for url in filter(None, (*settings.upload, settings.remote_results)):
        is_cut_off = settings.offline and "://" in url
        yield _offline("destination") if is_cut_off else _examine("destination", _destination, url, runtime)


def _offline(topic: str) -> Finding:
    return Finding(topic, Health.SKIPPED, "offline")


def _environment(request: Request, runtime: Runtime) -> Iterator[Finding]:
    try:
        plan = make_plan(request, tree_at(runtime.settings.root, runtime), runtime)
    except Failure as failure:
        yield Finding(f"{request.env or request.python}: files", Health.PROBLEM, str(failure), failure.exit_code)
        return
    yield _examine(f"{plan.name}: driver", _driver, plan)
    # An image or a copied environment brings its own Python, which is not here to be asked.
    if not (plan.spec and plan.spec.file.base):
        yield _examine(f"{plan.name}: headers", _headers, plan, runtime)
    if not plan.spec:
        yield _examine(f"{plan.name}: packages", _packages, plan)
    online = {f"{plan.name}: index": _index} if plan.spec else {}
    if any(case.workload.model(case) for case in plan.cases):
        online[f"{plan.name}: token"] = _models
    for topic, examination in online.items():
        yield _offline(topic) if runtime.settings.offline else _examine(topic, examination, plan)


def _tuning(selection: Selection, runtime: Runtime) -> str:
    mode = runtime.settings.tune
    if mode == "off":
        return "off"
    trouble = GpuFailure if mode == "require" else Caution
    if not selection.gpus:
        raise trouble(f"there is no GPU to tune ({selection.why_none}). For CPU runs, set `--tune off`")
    if os.geteuid() == 0:
        return "allowed, as root"
    if runtime.guard.run_briefly(["sudo", "-n", "-l", "nvidia-smi"])[0]:
        raise trouble("clocks cannot be locked. Allow `sudo -n nvidia-smi` for this user, or run as root")
    return "allowed, through sudo"


def _journal(runtime: Runtime) -> str:
    entries = list(leftover_entries(runtime.settings.state_dir))
    if entries:
        steps = "; ".join(map(runtime.guard.table.describe, entries[:3]))
        raise Caution(f"{len(entries)} steps of `tune-gpu` or a killed run are not undone ({steps}). Run `cleanup`")
    return "nothing is left to undo"


def _driver(plan: Plan) -> str:
    check_machine_fits(plan.spec, plan.selection, plan.runtime)
    return f"{plan.runtime.driver.inventory().driver} fits" if plan.selection.gpus else "none is needed"


def _headers(plan: Plan, runtime: Runtime) -> str:
    """Triton and inductor compile against Python.h, which Debian and others package apart."""
    if not plan.spec:
        python = find_interpreter(str(plan.python)).python
    elif found := find_python(plan.spec.file.python, base_interpreter(plan.spec), runtime, False):
        python = found[0]
    else:
        return "they come with the Python that uv will fetch"
    asked = runtime.guard.run(Command([python, "-c", _PRINT_INCLUDE]), capture_stdout=True, timeout=60)
    if not asked.ok:
        raise Caution(f"{python} cannot say where its headers are: it {asked.ending}")
    if not (header := Path(asked.stdout.strip(), "Python.h")).is_file():
        raise Caution(f"there is no {header}, which torch.compile needs. Install python3-dev or its equivalent")
    return str(header)


def _index(plan: Plan) -> str:
    spec, runtime = plan.spec, plan.runtime
    assert spec
    config = installer_for(base_interpreter(spec), runtime, None).config
    # Asked once first, as the installer would spend half a minute on retries.
    for entry in (spec.torch, spec.swap_install):
        if entry and entry.index_url:
            Index(real_url(entry.index_url, runtime.settings), config, retry=False).folders()
    warned = len(runtime.console.warnings)
    steps = list(preview_environment(spec, plan.needs, surroundings(plan, {}), runtime))
    if stale := runtime.console.warnings[warned:]:
        raise Caution(stale[0])
    return next((word for step in steps for word in step.split() if word.startswith("torch==")), "the spec resolves")


def _packages(plan: Plan) -> str:
    python = str(plan.python)
    inventory = Inventory.of(find_interpreter(python), plan.runtime.guard)
    torch = ["torch"] if any(case.workload.needs_torch for case in plan.runnable) else []
    require_packages([*torch, *plan.needs.packages], inventory, python)
    return f"Python {inventory.python} has what the suite needs"


def _models(plan: Plan) -> str:
    return f"{', '.join(ref.model for ref in locate_models(plan))} can be read"


def _destination(url: str, runtime: Runtime) -> str:
    [destination] = checked_destinations([url], {}, runtime)
    return f"{destination} takes the credentials" if destination.store.is_bucket else f"{destination} can be written"


def _other_users(gpu: Gpu, driver: Driver) -> str:
    sensors = driver.sensors(gpu.uuid)
    if sensors.lost:
        raise Caution(f"{gpu} fell off the bus")
    if other := Neighbours(gpu, driver).settled():
        outcome = "would wait for it" if other.computes else "on it would be flagged `shared`"
        raise Caution(f"{gpu}: {other.evidence}, so a run {outcome}. Choose an idle one with --gpus")
    if slowdowns := [name for name in sensors.slowdowns if name != POWER_CAP]:
        raise Caution(f"{gpu} is idle, and yet reports a {' and a '.join(slowdowns)}. Check its cooling and power")
    return f"{gpu.name} is idle"


def _space(folder: Path, needed: float, knob: str) -> str:
    free, existing = files.free_bytes(folder), files.nearest_existing(folder)
    if not os.access(existing, os.W_OK):
        raise EnvironmentFailure(f"you may not write to {existing}. Choose another folder with {knob}")
    if free < needed:
        sizes = f"{files.human_size(free)} free, and a run may need {files.human_size(needed)}"
        raise EnvironmentFailure(f"{folder} has {sizes}. Free some, or move it with {knob}")
    return f"{files.human_size(free)} free for {folder}"


def _compiler(for_gpu: bool) -> str:
    variable, usual = ("CC", "gcc") if for_gpu else ("CXX", "g++")
    if not (found := shutil.which(os.environ.get(variable) or usual)):
        raise Caution(f"compiled cases would be skipped. Install {usual}, or set {variable}")
    return found
