"""Source folders: git checkouts at a recorded commit, and telling whether a folder must be built again."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from nightbench.base import files
from nightbench.base.errors import EnvironmentFailure
from nightbench.base.masking import public_variables, without_url_credentials
from nightbench.envs.environment import Interpreter
from nightbench.envs.installer import real_url
from nightbench.guard.command import Command, Finished
from nightbench.guard.runtime import Runtime
from nightbench.specs.envspec import Checkout

_BUILD_OUTPUT = re.compile(r"^build/|\.egg-info/")
_USUALLY_IGNORED = re.compile(r"(^|/)(__pycache__|build|dist)/")
_BUILD_VARIABLE = re.compile(r"CC|CXX|(C|CPP|LD)FLAGS|CMAKE_|NVCC|CUDA_HOME|TORCH_CUDA_ARCH_LIST|USE_|BUILD_|DEBUG")
_BUILD_FILES = ("CMakeLists.txt", ".cmake", "Makefile", "meson.build")
_CODE = (".py", ".pyx", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu", ".cuh", ".hip", ".rs", ".so")


class Repository:
    def __init__(self, checkout: Checkout, runtime: Runtime, log: Path | None = None, with_lfs: bool = True) -> None:
        self._checkout, self._runtime, self._log = checkout, runtime, log
        url = real_url(checkout.repo, runtime.settings)
        self._url = without_url_credentials(url) if url.startswith("http") else url
        self._variables = public_variables() | {"GIT_TERMINAL_PROMPT": "0"}
        if not with_lfs:
            self._variables["GIT_LFS_SKIP_SMUDGE"] = "1"
        if self._url != url:
            # Credentials reach git by variable: not its command line, nor the checkout's .git/config.
            secret, plain = (urlsplit(address)._replace(path="/").geturl() for address in (url, self._url))
            index = int(self._variables.get("GIT_CONFIG_COUNT") or 0)
            self._variables |= {"GIT_CONFIG_COUNT": str(index + 1), f"GIT_CONFIG_VALUE_{index}": plain}
            self._variables[f"GIT_CONFIG_KEY_{index}"] = f"url.{secret}.insteadOf"

    def _run(
        self, folder: Path, *arguments: str, timeout: float | None = None, variables: Mapping[str, str] | None = None
    ) -> Finished:
        command = Command(["git", *arguments], {**self._variables, **(variables or {})}, folder)
        return self._runtime.guard.run(command, log=self._log, capture_stdout=True, timeout=timeout)

    def _git(self, folder: Path, *arguments: str, check: bool = True) -> Finished:
        finished = self._run(folder, *arguments)
        if check and not finished.ok:
            raise EnvironmentFailure(f"cannot check out {self._url} at {self._checkout.ref}:\n{finished.last_lines(6)}")
        return finished

    def resolve(self) -> str:
        """The commit that the ref names today. An abbreviated commit stays so until it is fetched."""
        ref = self._checkout.ref
        if re.fullmatch(r"[0-9a-f]{40}", ref):
            return ref
        listing = self._git(self._runtime.guard.scratch, "ls-remote", self._url, ref, f"{ref}^{{}}").stdout
        commits = {name: commit for commit, name in (line.split("\t") for line in listing.splitlines())}
        for name in (ref, f"refs/tags/{ref}", f"refs/heads/{ref}", f"refs/{ref}"):
            if name in commits:
                return commits.get(f"{name}^{{}}", commits[name])  # an annotated tag's commit, not the tag itself
        if re.fullmatch(r"[0-9a-f]{6,}", ref):
            return ref
        raise EnvironmentFailure(f"{self._url} has no branch, tag or commit '{ref}'. Correct `ref` in [checkout]")

    def check_out(self, commit: str, folder: Path) -> str:
        folder.mkdir(parents=True)
        self._git(folder, "init", "--quiet")
        self._git(folder, "remote", "add", "origin", self._url)
        if not self._git(folder, "fetch", "--quiet", "--depth=1", "origin", commit, check=False).ok:
            self._git(folder, "fetch", "--quiet", "--tags", "origin")
        if not self._git(folder, "rev-parse", "--quiet", "--verify", f"{commit}^{{commit}}", check=False).ok:
            raise EnvironmentFailure(f"{self._url} has no commit {commit}. Correct `ref` in [checkout]")
        self._git(folder, "checkout", "--quiet", "--detach", commit)
        if self._checkout.submodules:
            # A repository on this machine may have its submodules here too.
            local = ["-c", "protocol.file.allow=always"] if self._url.startswith(("/", "file:")) else []
            self._git(folder, *local, "submodule", "update", "--quiet", "--init", "--recursive")
        return self._git(folder, "rev-parse", "HEAD").stdout.strip()


def content_digest(folder: Path, runtime: Runtime) -> str:
    """Identifies a source folder by content. git knows which files are build output; without it we guess."""
    command = Command(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=folder)
    listed = runtime.guard.run(command, capture_stdout=True)
    names = set(filter(None, listed.stdout.split("\0"))) if listed.ok else set()
    digests = {}
    for name in names or itertools.filterfalse(_USUALLY_IGNORED.search, _walk(folder, runtime)):
        if _BUILD_OUTPUT.search(name) or _is_our_output(path := folder / name, folder, runtime):
            continue
        if path.is_file():
            digests[name] = files.sha256_of(path)
        elif (path / ".git").exists() and not path.is_symlink():  # a submodule
            digests[name] = content_digest(path, runtime)
    return files.short_digest(digests)


def build_inputs(folder: Path, interpreter: Interpreter, runtime: Runtime) -> str:
    """Taken before a build, so that an edit made meanwhile is not missed."""
    variables = build_variables(interpreter)
    return files.short_digest([content_digest(folder, runtime), variables, *_sources_beside(folder, runtime)])


def build_variables(interpreter: Interpreter) -> dict[str, str]:
    return {name: value for name, value in interpreter.all_variables().items() if _BUILD_VARIABLE.match(name)}


def _sources_beside(folder: Path, runtime: Runtime) -> list[tuple[str, str]]:
    """The code elsewhere in the folder's repository, as bindings in python/ are built from ../csrc."""
    argv = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", ":/", ":!."]
    listed = runtime.guard.run(Command(argv, cwd=folder), capture_stdout=True)
    names = sorted(set(listed.stdout.split("\0"))) if listed.ok else []
    paths = {name: Path(os.path.normpath(folder / name)) for name in names if name.endswith((*_CODE, *_BUILD_FILES))}
    sources = {
        name: path for name, path in paths.items() if path.is_file() and not _is_our_output(path, folder, runtime)
    }
    return [(name, files.sha256_of(path)) for name, path in sources.items()]


def code_stamp(folder: Path, runtime: Runtime) -> str:
    """Taken after a build. It covers code that git ignores, such as an extension that another torch built in place."""
    stamps = {}
    for name in _walk(folder, runtime):
        with suppress(OSError):
            if name.endswith(_CODE):
                found = (folder / name).stat()
                stamps[name] = found.st_size, found.st_mtime_ns
    return files.short_digest(stamps)


def _walk(top: Path, runtime: Runtime) -> Iterator[str]:
    """The relative names of its files, except those in hidden folders, environments and our own output."""
    for parent, folders, names in os.walk(top):
        if "pyvenv.cfg" in names or "conda-meta" in folders or _is_our_output(Path(parent), top, runtime):
            folders.clear()
        else:
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (os.path.relpath(os.path.join(parent, name), top) for name in names)


def _is_our_output(path: Path, project: Path, runtime: Runtime) -> bool:
    settings = runtime.settings
    ours = (settings.results, settings.cache_dir, settings.checkpoint_dir, settings.state_dir)
    return any(path.is_relative_to(folder) and not project.is_relative_to(folder) for folder in ours)
