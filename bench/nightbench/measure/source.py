"""The commit of the user's project, as a run records it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput
from nightbench.guard.command import Command
from nightbench.guard.runtime import Runtime
from nightbench.history.ci_job import github_event
from nightbench.history.store import RECORD
from nightbench.model.run import Run, SourceRecord
from nightbench.workloads import WORKLOADS


def git(runtime: Runtime, *arguments: str) -> str | None:
    command = Command(["git", "--no-optional-locks", *arguments], cwd=runtime.settings.root)
    finished = runtime.guard.run(command, capture_stdout=True)
    return finished.stdout.strip() if finished.ok else None


def git_files(runtime: Runtime, folder: Path, command: str, *arguments: str) -> list[str]:
    """The paths that a git command lists in `folder`. Empty if it fails."""
    return [name for name in (git(runtime, "-C", str(folder), command, "-z", *arguments) or "").split("\0") if name]


def resolve_ref(ref: str, runtime: Runtime) -> str:
    # A CI checkout has the other branches only as origin's.
    for name in (ref, f"origin/{ref}"):
        if commit := git(runtime, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"):
            return commit
    raise BadInput(f"git:{ref}: {runtime.settings.root} has no such commit. In CI, check out with `fetch-depth: 0`")


MOST_RECORDED, MOST_SEEN = 200, 20_000
_CODE = (".py", ".pyx", ".toml", ".yml", ".yaml", ".sh", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
_BUILT = re.compile(r"_?build|dist|site-packages|.*\.egg-info|_?version\.py")  # these follow from the commit
_OF_TOOLS = ("__pycache__", "node_modules", ".git", ".nox", ".tox")
_LARGEST_READ_BYTES = 4_000_000


def is_code(path: Path) -> bool:
    return path.suffix.lower() in _CODE


def fingerprint(path: Path) -> str | None:
    try:
        found = path.stat()
        if found.st_size > _LARGEST_READ_BYTES or not path.is_file():
            return files.short_digest([found.st_size, found.st_mtime_ns])
        return files.sha256_of(path)[:16]
    except OSError:
        return None


def files_under(paths: Iterable[Path], runtime: Runtime, with_hidden: bool = False) -> Iterator[Path]:
    """Without environments, caches and stored runs, whose content a run records anyway."""
    ours = {runtime.settings.results, runtime.settings.cache_dir, runtime.settings.state_dir}
    waiting = list(paths)
    while waiting:
        path = waiting.pop()
        if (path.name.startswith(".") and not with_hidden) or path.name in _OF_TOOLS or path in ours:
            continue
        if not path.is_dir():
            yield path
        elif not any(os.path.exists(path / sign) for sign in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", RECORD)):
            with suppress(OSError):
                waiting += [inner for inner in path.iterdir() if not (inner.is_symlink() and inner.is_dir())]


def untracked(runtime: Runtime, with_ignored: bool, with_hidden: bool = False) -> Iterator[Path]:
    """Outside git, that is every file of the project."""
    root = runtime.settings.root
    ignoring = [] if with_ignored else ["--exclude-standard"]
    listed = git(runtime, "ls-files", "-z", "--others", "--directory", *ignoring)
    if listed is None or listed == "./\0":
        return files_under(root.iterdir(), runtime, with_hidden)
    return files_under((root / name for name in listed.split("\0") if name), runtime, with_hidden)


def ignored_paths(folder: Path, runtime: Runtime) -> list[Path]:
    """The files and whole folders below `folder` that git ignores."""
    names = git_files(runtime, folder, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory")
    return [folder / name for name in names]


def _untracked_code(runtime: Runtime) -> dict[str, str | None] | None:
    """Fingerprints by path, of ignored code too unless there is too much of it. None where even the rest is."""
    root = runtime.settings.root
    for with_ignored in (True, False):
        paths = (path.relative_to(root) for path in islice(untracked(runtime, with_ignored), MOST_SEEN))
        found = [path for path in paths if is_code(path) and not any(map(_BUILT.fullmatch, path.parts))]
        if len(found) <= MOST_RECORDED:
            return {str(path): fingerprint(root / path) for path in found}
    return None


def describe_source(runtime: Runtime) -> SourceRecord:
    # Untracked files do not count as dirty: CI leaves plenty of them in a checkout.
    status = (git(runtime, "status", "--porcelain=v2", "--branch", "--untracked-files=no") or "").splitlines()
    heads = dict(line.split(" ", 2)[1:] for line in status if line.startswith("# branch."))
    named = {key: name for key, name in heads.items() if not name.startswith("(")}  # as in `(detached)`
    branch, sha = named.get("branch.head"), named.get("branch.oid")
    remote = git(runtime, "config", "--get", "remote.origin.url") if status else None
    dirty = any(not line.startswith("#") for line in status)
    source = SourceRecord(
        repo=_repository_name(remote or "") or os.environ.get("GITHUB_REPOSITORY") or runtime.settings.root.name,
        branch=branch or os.environ.get("GITHUB_HEAD_REF") or os.environ.get("GITHUB_REF_NAME"),
        sha=sha or os.environ.get("GITHUB_SHA"),
        dirty=dirty,
        changes=files.short_digest(git(runtime, "diff", "--binary", "--no-ext-diff", "HEAD")) if dirty else None,
        untracked=_untracked_code(runtime),
    )
    if sha:
        _place_in_history(source, branch, runtime)
    return source


def _place_in_history(source: SourceRecord, branch: str | None, runtime: Runtime) -> None:
    is_shallow = git(runtime, "rev-parse", "--is-shallow-repository") == "true"
    default = runtime.settings.default_branch or _default_branch(is_shallow, runtime)
    on_default = True if branch and branch == default else None
    if not branch:
        names = [default] if default else ["main", "master"]
        refs = [f"refs/{place}/{name}" for place in ("heads", "remotes/origin") for name in names]
        if git(runtime, "for-each-ref", "--contains=HEAD", *refs):
            on_default = True
        elif not is_shallow and git(runtime, "for-each-ref", *refs):
            on_default = False
    source.repo_id = None if is_shallow else git(runtime, "rev-list", "--first-parent", "--max-parents=0", "HEAD")
    source.default_branch, source.on_default_branch = default, on_default


def _default_branch(is_shallow: bool, runtime: Runtime) -> str | None:
    """As GitHub or the remote says. A repository's only branch leaves no doubt either, nor one renamed from main."""
    if name := (github_event().get("repository") or {}).get("default_branch"):
        return str(name)
    if name := git(runtime, "symbolic-ref", "--quiet", "refs/remotes/origin/HEAD"):
        return name.removeprefix("refs/remotes/origin/")
    refs = (git(runtime, "for-each-ref", "--format=%(refname)", "refs/heads", "refs/remotes/origin") or "").split()
    names = {ref.removeprefix("refs/heads/").removeprefix("refs/remotes/origin/") for ref in refs}
    # A shallow or single-branch clone has one branch, whichever that is.
    has_all = not is_shallow and "*" in (git(runtime, "config", "--get", "remote.origin.fetch") or "*")
    if len(names) == 1 and has_all:
        return names.pop()
    moves = git(runtime, "reflog", "--format=%gs", "--grep-reflog=^Branch: renamed refs/heads/ma", "--branches") or ""
    renamed = re.findall(r"(?m)renamed refs/heads/(?:main|master) to refs/heads/(\S+)$", moves)
    return next((name for name in renamed if name in names and not names & {"main", "master"}), None)


def runs_own_code(run: Run) -> bool:
    """Whether any code of the project's is measured, rather than torch under one of our workloads."""
    installs_a_folder = any("dir_info" in origin for origin in run.environment.origins.values())
    # A workload that takes any parameter passes it on to the user's code.
    return installs_a_folder or any(WORKLOADS[case.workload].parameters is None for case in run.cases)


def commit_to_repeat(run: Run, runtime: Runtime) -> str | None:
    """The commit that holds the run's code. None where the working tree does, with all that git does not track."""
    then, now = run.source, describe_source(runtime)
    if runs_own_code(run):
        _require_untracked_code(run, runtime)
    elif then.dirty or not then.sha:
        return None
    if not then.sha:
        runtime.console.warn(
            f"the run {run.id} has no commit, so today's files are measured in its place. "
            + ("Their code is unchanged; data files were not compared" if then.untracked else "They may differ")
        )
        return None
    if (then.sha, then.dirty, then.changes) == (now.sha, now.dirty, now.changes):
        return None
    if then.dirty:
        raise BadInput(f"the run {run.id} measured changes that were never committed, so it cannot be repeated")
    return resolve_ref(then.sha, runtime)


def _require_untracked_code(run: Run, runtime: Runtime) -> None:
    for name, then in sorted((run.source.untracked or {}).items()):
        if (now := fingerprint(runtime.settings.root / name)) is None:
            runtime.console.warn(f"the run {run.id} had {name}, which git did not track, and which is gone")
        elif now != then:
            raise BadInput(
                f"the run {run.id} cannot be repeated: {name} has changed since, and no commit holds it as it was"
            )


def _repository_name(remote: str) -> str:
    """`owner/name`: the same over SSH and HTTPS, and free of credentials."""
    path = re.sub(r"^(\w+://[^/]*|[^/]*:)", "", remote)
    return "/".join(path.strip("/").removesuffix(".git").split("/")[-2:])
