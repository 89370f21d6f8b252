"""Builds of a package's commits, and their cache."""

import shlex
import shutil
import time
from pathlib import Path

from uv import find_uv_bin

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.envs import cache
from nightbench.envs.build import temporary_folder
from nightbench.envs.checkouts import Repository, build_variables
from nightbench.envs.environment import Environment, setup_log
from nightbench.envs.package_history import Layout, PackageHistory
from nightbench.guard.runtime import Runtime
from nightbench.model.run import PackageAt
from nightbench.specs.envspec import Checkout

_BUILD_SECONDS, _IN_USE_SECONDS = 12 * 3600, 86400
_UNPACK = ("pip", "install", "--no-deps", "--no-index", "--no-cache", "--no-config")


def cached_build(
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
    """In a new checkout, since what another commit's build has left may pass for this one's."""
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
            raise EnvironmentFailure(
                f"the build of {package.label} {finished.ending}; see {log}\n{finished.last_lines(25)}"
            )
    for wheel in list(out.glob("*.whl")):
        argv = [find_uv_bin(), *_UNPACK, f"--target={out}"]
        if not (finished := interpreter.run(runtime.guard, [*argv, f"--python={interpreter.python}", str(wheel)])).ok:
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
    """The least recently used go first. One of the last day may be another task's."""
    used = {lock.parent: lock.stat().st_mtime for lock in builds.glob("*/lock")}
    sizes = {folder: cache.size_of(folder) for folder in used}
    for folder in sorted(used, key=used.__getitem__):
        if sum(sizes.values()) > runtime.settings.cache_limit and time.time() - used[folder] > _IN_USE_SECONDS:
            del sizes[folder]
            files.remove(folder)
