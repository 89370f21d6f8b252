"""Temporary copies of the user's project: at a commit, or as the working tree is. The working tree is only read."""

import shutil
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure, failing_as
from nightbench.base.masking import without_url_credentials
from nightbench.envs.build import temporary_folder
from nightbench.envs.checkouts import Repository
from nightbench.envs.trees import Tree, is_compiled
from nightbench.guard.runtime import Runtime
from nightbench.measure.source import git, git_files, untracked
from nightbench.specs.envspec import Checkout

_LFS_POINTER = b"version https://git-lfs"


def tree_at(root: Path, runtime: Runtime) -> Tree:
    """`root` is the project's, in the working tree or in a copy."""
    here = runtime.settings.root
    working = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    return Tree(root, (root, *root.parents)[len(here.relative_to(working).parts)], working)


def copy_of_project(commit: str | None, runtime: Runtime) -> Path:
    """Returns the project's root there. Without a commit it has the working tree's files, except the ignored ones."""
    here = runtime.settings.root
    top = tree_at(here, runtime).working
    with failing_as(EnvironmentFailure, f"check out {commit or 'the working tree'}"):
        folder = temporary_folder(runtime) / top.name
        if start := commit or git(runtime, "rev-parse", "--verify", "--quiet", "HEAD"):
            _check_out(start, top, folder, runtime)
        if not commit:
            tracked = git_files(runtime, top, "ls-files", "--recurse-submodules")
            deleted = git_files(runtime, top, "diff", "--name-only", "--no-renames", "--diff-filter=D", "HEAD")
            paths = [top / name for name in (*tracked, *deleted)]
            loose = untracked(runtime, with_ignored=False, with_hidden=True)
            for path in (*paths, *(path for path in loose if not is_compiled(path))):
                _mirror(path, folder / path.relative_to(top))
    return folder / here.relative_to(top)


def _mirror(path: Path, copy: Path) -> None:
    if path.is_file() or path.is_symlink():
        files.remove(copy)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy, follow_symlinks=False)
    elif not path.exists():
        files.remove(copy)


def _check_out(commit: str, top: Path, folder: Path, runtime: Runtime) -> None:
    Repository(Checkout(repo=str(top), ref=commit), runtime, with_lfs=False).check_out(commit, folder)
    # The project's own remote names the repository in the run, and is where a submodule's relative URL starts.
    if origin := git(runtime, "config", "--get", "remote.origin.url"):
        git(runtime, "-C", str(folder), "remote", "set-url", "origin", without_url_credentials(origin))
    has_submodules = (folder / ".gitmodules").exists()
    if has_submodules and git(runtime, "-C", str(folder), "submodule", "update", "--init", "--recursive") is None:
        raise EnvironmentFailure(f"cannot fetch the submodules of {commit}")
    _fill_in_lfs_files(commit, top, folder, runtime)


def _fill_in_lfs_files(commit: str, top: Path, folder: Path, runtime: Runtime) -> None:
    """From the user's own store of them. Those that it lacks are fetched into it, with the clone's credentials."""
    there = ["-C", str(folder)]
    in_lfs = git_files(runtime, folder, "ls-files", ":(attr:filter=lfs)")
    wanted = [name for name in in_lfs if not _is_pointer(top / name)]
    if not wanted:
        return
    about = git(runtime, "lfs", "env") or ""
    if objects := next(
        (line.partition("=")[2] for line in about.splitlines() if line.startswith("LocalMediaDir=")), ""
    ):
        git(runtime, *there, "config", "lfs.storage", str(Path(objects).parent))
        git(runtime, *there, "lfs", "install", "--local", "--skip-repo")
        git(runtime, *there, "lfs", "checkout")
        if lacking := [name for name in wanted if _is_pointer(folder / name)]:
            remote = min((git(runtime, "remote") or "origin").split(), key=lambda name: name != "origin")
            git(runtime, "-C", str(top), "lfs", "fetch", f"--include={','.join(lacking)}", remote, commit)
            git(runtime, *there, "lfs", "checkout")
    if lacking := [name for name in wanted if _is_pointer(folder / name) and (top / name).exists()]:
        way_out = f"Run `git lfs fetch origin {commit[:12]}`" if objects else "Install git-lfs"
        raise EnvironmentFailure(f"Git LFS cannot give {lacking[0]} as it was at {commit[:12]}. {way_out}")


def _is_pointer(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER)
