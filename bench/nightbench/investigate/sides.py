"""What the words after --base, --head, --good and --bad mean."""

import dataclasses
import os
import shutil
from contextlib import suppress
from pathlib import Path

from nightbench.base.errors import BadInput, EnvironmentFailure
from nightbench.envs.swap import BASE, SWAPPED
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.measure.plan import requested_suites
from nightbench.measure.request import Request, stored_request
from nightbench.measure.sides import Side
from nightbench.measure.source import git, resolve_ref
from nightbench.specs.documents import is_path
from nightbench.specs.envspec import read_spec_file


def run_named(word: str | None, results: Path) -> Path | None:
    if word and not word.startswith(("date:", "git:")):
        if word == "latest" or word[:8].isdecimal():
            return store.find_run(word, results)
        with suppress(BadInput):
            return store.find_run(word, results)
    return None


def two_sides(base: str | None, head: str | None, shared: Request, runtime: Runtime) -> tuple[Request, Request]:
    """`shared` holds the flags that were given for both."""
    if not base:
        if head or not shared.env or not read_spec_file(shared.env, runtime.settings.root)[1].swap:
            raise BadInput("give --base, or else --env alone with a spec that has a [swap]")
        return dataclasses.replace(shared, label=BASE, variant=BASE), dataclasses.replace(
            shared, label=SWAPPED, variant=SWAPPED
        )
    folders = [run_named(word, runtime.settings.results) for word in (base, head)]
    stored = [_repeating(folder, shared, runtime) if folder else None for folder in folders]
    if one := stored[0] or stored[1]:  # the other side must measure the same cases
        shared = dataclasses.replace(
            shared, suites=one.suites, assignments=one.assignments, only=one.only, shard=one.shard, flags=one.flags
        )
    return stored[0] or parse_side(base, shared, runtime), stored[1] or parse_side(head, shared, runtime)


def _repeating(folder: Path, given: Request, runtime: Runtime) -> Request:
    request = stored_request(folder)
    assert request.repeats
    had = {case.suite for case in request.repeats.run.cases}
    if not had.issuperset(Path(name).stem for name in given.suites):
        request = dataclasses.replace(request, assignments=(), only=(), shard=None)  # they were meant for other suites
    request = request.overridden_by(dataclasses.replace(given, env=None, python=None))
    return dataclasses.replace(request, suites=requested_suites(request, runtime.settings.root), skip_finished=False)


def parse_side(word: str | None, shared: Request, runtime: Runtime) -> Request:
    request = dataclasses.replace(shared, label=word or "the working tree", variant=BASE)
    if word is None:
        return request
    kind, _, name = word.partition(":")
    if kind == "date":
        return dataclasses.replace(request, date=name)
    if kind == "git":
        return dataclasses.replace(request, commit=resolve_ref(name, runtime))
    path = Path(word).expanduser()
    if (os.access(path, os.X_OK) and path.is_file() and path.suffix != ".toml" and path.name != "lock") or (
        path / "bin/python"
    ).exists():
        return dataclasses.replace(request, env=None, python=word)
    try:
        read_spec_file(word, runtime.settings.root)
    except BadInput:
        if git(runtime, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{word}^{{commit}}"):
            raise BadInput(f"there is no env spec '{word}'. For the commit of that name, write git:{word}") from None
        if is_path(word) or not (word.startswith("python") and shutil.which(word)):
            raise
        return dataclasses.replace(request, env=None, python=word)
    return dataclasses.replace(request, env=word, python=None)


def require_one_torch(base: Side, head: Side) -> None:
    versions = [side.environment.inventory.packages.get("torch") for side in (base, head)]
    is_own = any(side.plan.spec and side.plan.spec.torch and side.plan.spec.torch.projects for side in (base, head))
    if versions[0] != versions[1] and not is_own:
        raise EnvironmentFailure(
            f"two commits need one torch, and got {versions[0]} and {versions[1]}. Pin it in the spec"
        )
