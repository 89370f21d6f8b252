"""What the words after --base, --head, --good, --bad and --resume mean."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nightbench.base.errors import BadInput, EnvironmentFailure
from nightbench.envs.package_commits import source_of
from nightbench.envs.package_history import PackageHistory
from nightbench.envs.swap import BASE, SWAPPED
from nightbench.guard.runtime import Runtime
from nightbench.history.access import fetch_records, open_history
from nightbench.history.store import find_run, read_run, run_folders
from nightbench.machine.host import cpu_model
from nightbench.measure.plan import requested_suites
from nightbench.measure.request import DEFAULT_ENV, Request, stored_request
from nightbench.measure.sides import Side
from nightbench.measure.source import commit_to_repeat, git, resolve_ref
from nightbench.measure.workbench import with_lock_of
from nightbench.model.run import JudgedBy, PackageAt, Run, RunStatus
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import SpecFile, read_spec_file


class OtherHardware(BadInput):
    """This machine cannot stand in for the one that made a run."""


def require_same_accelerator(run: Run, runtime: Runtime) -> None:
    """Two builds can be compared on any CPU. A card that no driver of ours sees is known only by its host's CPU."""
    wanted = run.machine.gpus[0].name if run.machine.gpus else run.accelerator
    cards = [gpu.name for gpu in runtime.driver.inventory().gpus]
    if wanted and wanted not in cards and (run.machine.gpus or run.machine.cpu != cpu_model()):
        raise OtherHardware(f"it ran on {wanted}, which this machine lacks")


def run_named(word: str | None, results: Path) -> Path | None:
    """None if the word may mean something else."""
    if not word or word.startswith(("date:", "git:")):
        return None
    try:
        return find_run(word, results)
    except BadInput:
        if word == "latest" or word[:8].isdecimal():
            raise
        return None


def two_sides(base: str | None, head: str | None, shared: Request, runtime: Runtime) -> tuple[Request, Request]:
    """`shared` holds the flags that were given for both."""
    if not base:
        if head or not shared.env or not read_spec_file(shared.env, runtime.settings.root)[1].swap:
            raise BadInput("give --base, or else --env alone with a spec that has a [swap]")
        return replace(shared, label=BASE, variant=BASE), replace(shared, label=SWAPPED, variant=SWAPPED)
    folders = [run_named(word, runtime.settings.results) for word in (base, head)]
    stored = [_repeating(folder, shared, runtime) if folder else None for folder in folders]
    if one := stored[0] or stored[1]:  # the other side must measure the same cases
        shared = replace(
            shared, suites=one.suites, assignments=one.assignments, only=one.only, shard=one.shard, flags=one.flags
        )
    old, new = stored[0] or parse_side(base, shared, runtime), stored[1] or parse_side(head, shared, runtime)
    if old.package and new.package and old.package.name == new.package.name and not one:
        old.package.rival, new.package.rival = new.package.commit, old.package.commit
    return old, new


def _repeating(folder: Path, given: Request, runtime: Runtime) -> Request:
    request = stored_request(folder)
    had = {case.suite for case in request.stored_run.cases}
    if not had.issuperset(Path(name).stem for name in given.suites):
        request = replace(request, assignments=(), only=(), shard=None)  # they were meant for other suites
    request = request.overridden_by(replace(given, env=None, python=None))
    return replace(request, suites=requested_suites(request, runtime.settings.root))


def parse_side(word: str | None, shared: Request, runtime: Runtime) -> Request:
    request = replace(shared, label=word or "the working tree", variant=BASE)
    if word is None:
        return request
    kind, _, name = word.partition(":")
    if kind == "date":
        return replace(request, date=name)
    if kind == "git":
        return replace(request, commit=resolve_ref(name, runtime))
    if package := package_named(word, shared, runtime):
        return replace(request, package=package)
    path = Path(word).expanduser()
    is_program = os.access(path, os.X_OK) and path.is_file() and path.suffix != ".toml" and path.name != "lock"
    if is_program or (path / "bin/python").exists():
        return replace(request, env=None, python=word)
    try:
        read_spec_file(word, runtime.settings.root)
    except BadInput:
        if git(runtime, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{word}^{{commit}}"):
            raise BadInput(f"there is no env spec '{word}'. For the commit of that name, write git:{word}") from None
        if is_path(word) or not (word.startswith("python") and shutil.which(word)):
            raise
        return replace(request, env=None, python=word)
    return replace(request, env=word, python=None)


def package_named(word: str, shared: Request, runtime: Runtime) -> PackageAt | None:
    """None unless the word is a PACKAGE:REF."""
    found = re.fullmatch(r"(?!git:|date:)([A-Za-z][\w.-]*):(.+)", word)
    if not found or os.path.exists(word):
        return None
    if not (package := source_of(found[1], specs_of(shared, runtime), runtime)):
        raise BadInput(f"{word}: where is the history of {found[1]}? Give --source {found[1]}=REPOSITORY")
    package.commit = PackageHistory(package, runtime).resolve_ref(found[2])
    return package


def specs_of(request: Request, runtime: Runtime) -> list[SpecFile]:
    return [] if request.python else [read_spec_file(request.env or DEFAULT_ENV, runtime.settings.root)[1]]


def require_one_torch(base: Side, head: Side) -> None:
    versions = [side.environment.inventory.packages.get("torch") for side in (base, head)]
    is_own = any(side.plan.spec and side.plan.spec.torch and side.plan.spec.torch.projects for side in (base, head))
    if versions[0] != versions[1] and not is_own:
        found = f"{versions[0]} and {versions[1]}"
        raise EnvironmentFailure(f"two commits need one torch, and got {found}. Pin it in the spec")


def runs_of_comparison(folder: Path, runtime: Runtime) -> list[Path]:
    """The base's folder and the head's, given either."""
    run, group = read_run(folder), dict[Path, Run]()
    if runtime.settings.remote_results:
        with open_history(runtime) as index:
            fetch_records([index.results / other.folder for other in index.runs() if other.group == run.group], runtime)
    began = run.group.partition("-")[0]  # the base's id names the group, and the head's begins with no earlier time
    for place in run_folders(folder.parent):
        with suppress(BadInput):
            if len(group) < 2 and place.name >= began and (other := read_run(place)).group == run.group:
                group[place] = other
    if len(group) != 2 or (run.purpose or "compare") != "compare" or run.is_ingested:
        raise BadInput(f"the run {run.id} is not one of the two sides of a `compare` or of a swap")
    if any(other.status is RunStatus.RUNNING for other in group.values()):
        raise BadInput(f"the run {run.id} is still going on. Wait for it to end")
    return sorted(group, key=lambda place: group[place].id != run.group)


def as_judged_before(head: Path, runtime: Runtime) -> Runtime:
    """What the comparison was asked to decide stays, unless a flag says otherwise."""
    settings = runtime.settings
    then = read_run(head).request.judged or JudgedBy(min_change=settings.min_change, metrics=[])
    min_change = settings.min_change if "min_change" in settings.flags else then.min_change
    return runtime.with_settings(
        min_change=min_change,
        judged_metrics=settings.judged_metrics or then.metrics,
        results=settings.results if settings.remote_results else head.parent,
    )


def request_again(folder: Path, runtime: Runtime) -> Request:
    """For more pairs. A side that repeated a stored run has its own suites; any other ran the head's."""
    request = stored_request(folder)
    if (run := request.stored_run).request.repeats:
        return request
    request = replace(request, commit=run.request.commit or commit_to_repeat(run, runtime), repeats=None)
    return request if request.python else with_lock_of(folder, request, runtime)
