"""The user's project at another commit, in a temporary folder. Their repository is only read."""

import shutil
from pathlib import Path

from nightbench import files
from nightbench.envs.build import temporary_folder
from nightbench.envs.checkouts import Repository
from nightbench.errors import BadInput, EnvironmentFailure, failing_as
from nightbench.guard.command import Command
from nightbench.masking import without_url_credentials
from nightbench.runtime import Runtime
from nightbench.specs.checkout import Checkout
from nightbench.workloads.base import Suite


def git(runtime: Runtime, *arguments: str) -> str | None:
    finished = runtime.guard.run(Command(["git", *arguments], cwd=runtime.settings.root), capture_stdout=True)
    return finished.stdout.strip() if finished.ok else None


def resolve_ref(ref: str, runtime: Runtime) -> str:
    # A CI checkout has the other branches only as origin's.
    for name in (ref, f"origin/{ref}"):
        if commit := git(runtime, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"):
            return commit
    raise BadInput(f"git:{ref}: {runtime.settings.root} has no such commit. In CI, check out with `fetch-depth: 0`")


def project_at(commit: str, runtime: Runtime) -> Path:
    """Returns the project's root there."""
    top, prefix = git(runtime, "rev-parse", "--show-toplevel"), git(runtime, "rev-parse", "--show-prefix")
    assert top is not None and prefix is not None
    with failing_as(EnvironmentFailure, f"check out {commit}"):
        folder = temporary_folder(runtime) / Path(top).name
        Repository(Checkout(repo=top, ref=commit), runtime).check_out(commit, folder)
    # The project's own remote names the repository in the run, and is where a submodule's relative URL starts.
    if origin := git(runtime, "config", "--get", "remote.origin.url"):
        git(runtime, "-C", str(folder), "remote", "set-url", "origin", without_url_credentials(origin))
    has_submodules = (folder / ".gitmodules").exists()
    if has_submodules and git(runtime, "-C", str(folder), "submodule", "update", "--init", "--recursive") is None:
        raise EnvironmentFailure(f"cannot fetch the submodules of {commit}")
    return folder / prefix


def lend_suite(suite: Suite, source: Path, root: Path) -> Path:
    """Puts the suite of the project at `source` into the one at `root`, with those of its files that are missing."""
    if root == source or not suite.path.is_relative_to(source):
        return suite.path
    content = suite.file.model_dump()
    named = [
        content.get("entry", "").rpartition(":")[0],
        *content.get("run", []),
        *map(str, content["params"].values()),
    ]
    beside = (
        [] if suite.folder == source else [path for path in suite.folder.rglob("*") if "__pycache__" not in path.parts]
    )
    target = root / suite.path.relative_to(source)
    with failing_as(EnvironmentFailure, f"copy the suite {suite.name}"):
        files.remove(target)
        for path in (suite.path, *beside, *((suite.folder / name).resolve() for name in named if 0 < len(name) < 200)):
            if (
                path.is_file()
                and path.is_relative_to(source)
                and not (copy := root / path.relative_to(source)).exists()
            ):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
    return target
