"""What lies between a good and a bad end."""

import platform
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path

from packaging.version import InvalidVersion, Version

from nightbench.base.errors import BadInput
from nightbench.envs.build import base_interpreter
from nightbench.envs.family import check_date_applies
from nightbench.envs.index import Index, nightly_date
from nightbench.envs.installer import installer_for, real_url
from nightbench.envs.nightlies import Channel, parse_day
from nightbench.envs.package_history import PackageHistory
from nightbench.envs.swap import BASE
from nightbench.guard.runtime import Runtime
from nightbench.history.access import complete_run
from nightbench.investigate.sides import package_named, parse_side, run_named
from nightbench.measure.request import DEFAULT_ENV, Request, stored_request
from nightbench.measure.source import commit_to_repeat, git, resolve_ref
from nightbench.model.run import Run
from nightbench.specs.envspec import load_envspec


def list_candidates(good: str, bad: str, request: Request, runtime: Runtime) -> list[Request]:
    """Oldest first, with the two ends. Each is known by its label."""
    if good.startswith("git:") and bad.startswith("git:"):
        first, last = (resolve_ref(word.removeprefix("git:"), runtime) for word in (good, bad))
        if not (commits := _commits_after(first, last, runtime)):
            raise BadInput(f"{good} is not an ancestor of {bad}")
        return [replace(request, label=f"git:{c}", commit=c, variant=BASE) for c in (first, *commits)]
    old, new = (package_named(word, request, runtime) for word in (good, bad))
    if one := old or new:
        if not (old and new and old.name == new.name):
            raise BadInput(f"--good and --bad must both be commits of one package, as in {one.name}:REF")
        history = PackageHistory(old, runtime)
        if not (commits := [commit.sha for commit in history.log(f"{old.commit}..{new.commit}")]):
            raise BadInput(f"{bad} has no commit that {good} lacks")
        packages = (old.model_copy(update={"commit": commit}) for commit in (old.commit, *reversed(commits)))
        return [replace(request, label=package.label, package=package, variant=BASE) for package in packages]
    start, end = map(_day, (good, bad))
    if start and end:
        if start >= end:
            raise BadInput(f"--good must be a day before --bad, and {start} is not before {end}")
        days = (start, *_days_between(start, end, request, runtime), end)
        return [parse_side(f"date:{day}", request, runtime) for day in days]
    if not (start or end or good.startswith("git:") or bad.startswith("git:")):
        older, newer = (run_named(word, runtime.settings.results) for word in (good, bad))
        if older and newer:
            return between_runs(older, newer, request, runtime)
        with suppress(BadInput):
            if not (older or newer) and good != bad:
                return [parse_side(word, request, runtime) for word in (good, bad)]
    raise BadInput(
        "--good and --bad must be two days, or two git:REF, two runs, or two env specs or interpreters. "
        f"They take days such as 2026-12-01, or commits as git:{good.removeprefix('git:')}"
    )


def between_runs(good: Path, bad: Path, given: Request, runtime: Runtime) -> list[Request]:
    """First the project's commits on the good run's packages, then the nightlies on the bad run's commit.

    So one thing changes at a time, although both usually moved in one night.
    """
    if good == bad:
        raise BadInput(f"the good and the bad end are the same run, {good.name}")
    for folder in (good, bad):
        complete_run(folder, runtime, ["lock"])
    given = replace(given, env=None, python=None)
    old, new = (stored_request(folder).overridden_by(given) for folder in (good, bad))
    before, after = old.stored_run, new.stored_run
    new = replace(new, commit=commit_to_repeat(after, runtime))
    first, last = (None if run.source.dirty else run.source.sha for run in (before, after))
    commits = _commits_after(first, last, runtime) if first and last else []
    if before.environment.packages == after.environment.packages:
        commits = commits[:-1]  # the last is the bad run itself
    as_before = replace(new, python=old.python, env=None if old.python else str(good / "lock"), date=None)
    between = [replace(as_before, label=f"git:{commit}", commit=commit, repeats=None) for commit in commits]
    if (start := _torch_day(before)) and (end := _torch_day(after)) and start < end:
        try:
            days = _days_between(start, end, new, runtime)
            between += [replace(new, label=f"date:{day}", date=str(day), repeats=None) for day in days]
        except BadInput as error:
            runtime.console.warn(f"the nightlies between the two runs are left out: {error}")
    return [old, *between, new]


def _day(word: str) -> date | None:
    with suppress(BadInput):
        return parse_day(word.removeprefix("date:"))
    return None


def _torch_day(run: Run) -> date | None:
    with suppress(InvalidVersion):
        return nightly_date(Version(run.environment.packages.get("torch", "")))
    return None


def _commits_after(first: str, last: str, runtime: Runtime) -> list[str]:
    """Up to `last`, by first parents. None unless `first` is its ancestor."""
    if git(runtime, "merge-base", "--is-ancestor", "--end-of-options", first, last) is None:
        return []
    return (git(runtime, "rev-list", "--reverse", "--first-parent", f"{first}..{last}") or "").split()


def _days_between(start: date, end: date, request: Request, runtime: Runtime) -> list[date]:
    """Those that the index has."""
    spec = None if request.python else load_envspec(request.env or DEFAULT_ENV, runtime.settings.root)
    check_date_applies(spec, start)
    assert spec and spec.torch and spec.torch.index_url
    config = installer_for(base_interpreter(spec), runtime, None).config
    index = Index(real_url(spec.torch.index_url, runtime.settings), config)
    builds = Channel(index, spec.file.python or platform.python_version()).builds("torch")
    return sorted({day for day in map(nightly_date, builds) if day and start < day < end})
