"""An environment with one package at a commit: its Python laid over the installed build, or over a build of our own."""

import shlex
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from nightbench.base import files
from nightbench.base.errors import BadInput, EnvironmentFailure, failing_as
from nightbench.base.masking import without_url_credentials
from nightbench.base.words import counted, listed
from nightbench.envs import cache
from nightbench.envs.build import temporary_folder
from nightbench.envs.checkouts import Repository, build_variables
from nightbench.envs.environment import Environment, setup_log
from nightbench.envs.overlays import Installed, differing_files, files_in, overlaid
from nightbench.envs.package_history import Layout, PackageHistory
from nightbench.guard.runtime import Runtime
from nightbench.model.run import PackageAt, Way
from nightbench.specs.documents import repository_at
from nightbench.specs.envspec import Checkout, Source, SpecFile

_TORCH = Source(repo="https://github.com/pytorch/pytorch.git", submodules=True)
_TRITON = Source(repo="https://github.com/triton-lang/triton.git")
_KNOWN = {"torch": _TORCH, **dict.fromkeys(("triton", "pytorch-triton", "pytorch-triton-rocm"), _TRITON)}
_BUILD_SECONDS, _IN_USE_SECONDS = 12 * 3600, 86400
_UNPACK = ("pip", "install", "--no-deps", "--no-index", "--no-cache", "--no-config")


def source_of(name: str, specs: Iterable[SpecFile], runtime: Runtime) -> PackageAt | None:
    """A package's repository and build, with no commit yet. The setting `source` wins, then the specs, then ours."""
    name, settings = canonicalize_name(name), runtime.settings
    given = (text.split("=", 1) for text in reversed(settings.source))
    sources = [Source(repo=repo) for key, repo in given if canonicalize_name(key) == name]
    sources += [source for spec in specs for key, source in spec.source.items() if canonicalize_name(key) == name]
    sources.append(_KNOWN.get(name, Source()))
    if not (repo := next((source.repo for source in sources if source.repo), None)):
        return None
    build = next((source.build for source in sources if source.build), [])
    submodules = next((source.submodules for source in sources if source.submodules is not None), False)
    return PackageAt(name=name, repo=repository_at(repo, settings.root), build=build, submodules=submodules)


def without_credentials(package: PackageAt) -> PackageAt:
    return package.model_copy(update={"repo": without_url_credentials(package.repo)})


def with_package_at(environment: Environment, package: PackageAt, runtime: Runtime) -> Environment:
    history, installed = PackageHistory(package, runtime), Installed.of(package.name, environment, runtime)
    commit = history.resolve_ref(package.commit)
    layout, places = history.layout(commit, installed), installed.places
    below = f"the installed {installed.version}".strip() if places else "nothing"
    rivals = [history.resolve_ref(package.rival)] if package.rival else history.commits_of(installed)
    if (package.build and not places) or _must_be_built(package, rivals, layout, history):
        built, origin = _cached_build(package, layout, history, environment, runtime)
        places, rivals, below = {path.name: path for path in built.iterdir()}, [origin], f"the build of {origin[:10]}"
    with failing_as(EnvironmentFailure, f"lay {package.label} over {below}"):
        old, new = files_in(places), history.export(commit, layout)
        # An installed file that none of these commits has was made by the build, and stays.
        tracked = history.installed_names([*rivals[:1], *filter(None, [history.find("HEAD")])], layout)
        names = package.files or sorted(new.keys() | (tracked & old.keys()))
        changes = {name: new.get(name) for name in differing_files(old, new, names)}
    runtime.console.say(f"{package.name} at {commit[:10]}: {counted(len(changes), 'file')} laid over {below}")
    return overlaid(environment, places, changes, runtime, without_credentials(package))


def _must_be_built(package: PackageAt, rivals: list[str], layout: Layout, history: PackageHistory) -> bool:
    """Whether the commit needs a build. The installed one serves unless the sides differ in what a build reads."""
    if package.way is not Way.AS_NEEDED:
        return package.way is Way.BUILD
    paths = {path for rival in {*rivals[:1], *rivals[-1:]} for path in history.differing(rival, package.commit)}
    # Where no installed file differs, the sides would be the same without a build.
    is_built = layout.is_built or not any(map(layout.installed_name, paths))
    native = sorted(filter(layout.is_read_by_a_build, paths)) if is_built else []
    is_unknown = layout.is_built and not rivals
    if (native or is_unknown) and not package.build:
        why = f"differs from the other side in {listed(native, 3)}" if rivals else "may differ from the installed build"
        raise BadInput(
            f"{package.name} at {package.commit[:10]} {why}, which only a build can show. "
            f"Give an env spec with `build` in [source.{package.name}]"
        )
    return bool(native or is_unknown)


def _cached_build(
    package: PackageAt, layout: Layout, history: PackageHistory, environment: Environment, runtime: Runtime
) -> tuple[Path, str]:
    """The folder of a build, and its commit. It serves all commits that differ from that one only in Python."""
    sources = {path: blob for path, blob in history.files_at(package.commit).items() if layout.needs_a_build(path)}
    inventory, variables = environment.inventory, build_variables(environment.interpreter)
    torch = None if package.name == "torch" else inventory.packages.get("torch")
    key = files.short_digest([sources, package.build, inventory.python, torch, variables])
    folder = runtime.settings.cache_dir / "builds" / f"{package.name}-{key}"
    failure = runtime.guard.scratch / f"failed-{key}"  # so that this task does not try it again
    with failing_as(EnvironmentFailure, f"build {package.label}"):
        folder.mkdir(parents=True, exist_ok=True)
        with files.locked(folder / "lock", lambda: runtime.console.say(f"waiting for a build of {package.name}")):
            if failure.exists():
                raise EnvironmentFailure(failure.read_text("utf-8"))
            if not (folder / "commit").exists():
                try:
                    _build(package, layout, folder / "site-packages", environment, runtime)
                except EnvironmentFailure as error:
                    failure.write_text(str(error), "utf-8")
                    raise
                files.write_atomically(folder / "commit", package.commit)
                _prune(folder.parent, runtime)
            (folder / "lock").touch()
        return folder / "site-packages", (folder / "commit").read_text("utf-8")


def _build(package: PackageAt, layout: Layout, out: Path, environment: Environment, runtime: Runtime) -> None:
    """Build into `out`. The checkout is new, since what another commit's build has left may pass for this one's."""
    checkout = temporary_folder(runtime) / package.name
    interpreter, log = environment.interpreter, setup_log(out.parent)
    files.remove(out)
    out.mkdir()
    wanted = Checkout(repo=package.repo, ref=package.commit, submodules=package.submodules)
    Repository(wanted, runtime, log).check_out(package.commit, checkout)
    for words in package.build:
        argv = [word.replace("{python}", interpreter.python).replace("{out}", str(out)) for word in words]
        runtime.console.say(f"building {package.name} at {package.commit[:10]} with {shlex.join(words)}")
        if not (finished := interpreter.run(runtime.guard, argv, {}, checkout, log=log, timeout=_BUILD_SECONDS)).ok:
            problem = f"the build of {package.label} {finished.ending}; see {log}"
            raise EnvironmentFailure(f"{problem}\n{finished.last_lines(25)}")
    for wheel in list(out.glob("*.whl")):
        argv = [find_uv_bin(), *_UNPACK, f"--target={out}", f"--python={interpreter.python}", str(wheel)]
        if not (finished := interpreter.run(runtime.guard, argv)).ok:
            raise EnvironmentFailure(f"cannot unpack {wheel.name}:\n{finished.last_lines()}")
        wheel.unlink()
    if not any((out / top).exists() for top in layout.folders):  # it was built in place
        for at in (checkout / at for at in layout.folders.values()):
            for path in (at, *at.parent.glob("*.so")):
                shutil.move(path, out / path.name)
    if layout.is_compiled and not any(out.rglob("*.so")):
        raise EnvironmentFailure(f"the build of {package.label} left no compiled code in {{out}} or in its package")
    # The environment's own record of the package stays in force, as its lock must install it again.
    for extra in (*out.glob("*.dist-info"), *out.glob(".*"), out / "bin", checkout):
        files.remove(extra)


def _prune(builds: Path, runtime: Runtime) -> None:
    """Delete the least recently used builds down to the limit. One of the last day may be another task's."""
    used = {lock.parent: lock.stat().st_mtime for lock in builds.glob("*/lock")}
    sizes = {folder: cache.size_of(folder) for folder in used}
    for folder in sorted(used, key=used.__getitem__):
        if sum(sizes.values()) > runtime.settings.cache_limit and time.time() - used[folder] > _IN_USE_SECONDS:
            del sizes[folder]
            files.remove(folder)
