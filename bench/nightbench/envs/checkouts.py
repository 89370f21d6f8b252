"""Source folders: git checkouts at a recorded commit, and telling whether a folder must be built again."""

import itertools
import os
import re
from collections.abc import Iterator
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

    def _run(self, folder: Path, *arguments: str, timeout: float | None = None, **variables: str) -> Finished:
        command = Command(["git", *arguments], self._variables | variables, folder)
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
    digests = {}
    for name in _git_files(folder, runtime) or itertools.filterfalse(_USUALLY_IGNORED.search, _walk(folder, runtime)):
        if _BUILD_OUTPUT.search(name) or _is_our_output(path := folder / name, folder, runtime):
            continue
        if path.is_file():
            digests[name] = files.sha256_of(path)
        elif (path / ".git").exists() and not path.is_symlink():  # a submodule
            digests[name] = content_digest(path, runtime)
    return files.short_digest(digests)


def _git_files(folder: Path, runtime: Runtime, *pathspecs: str) -> list[str]:
    """The files that git does not ignore, tracked or not. Empty outside a repository."""
    argv = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *pathspecs]
    listed = runtime.guard.run(Command(argv, cwd=folder), capture_stdout=True)
    return sorted(set(listed.stdout.split("\0")) - {""}) if listed.ok else []


def build_inputs(folder: Path, interpreter: Interpreter, runtime: Runtime) -> str:
    """A digest of all that a folder is built from. Take it before the build, or an edit made meanwhile is missed."""
    inputs: list[object] = [content_digest(folder, runtime), build_variables(interpreter)]
    # The code elsewhere in its repository counts too, as bindings in python/ are built from ../csrc.
    for name in _git_files(folder, runtime, ":/", ":!."):
        path = Path(os.path.normpath(folder / name))
        if name.endswith((*_CODE, *_BUILD_FILES)) and path.is_file() and not _is_our_output(path, folder, runtime):
            inputs.append((name, files.sha256_of(path)))
    return files.short_digest(inputs)


def build_variables(interpreter: Interpreter) -> dict[str, str]:
    return {name: value for name, value in interpreter.all_variables().items() if _BUILD_VARIABLE.match(name)}


def code_stamp(folder: Path, runtime: Runtime) -> str:
    """A digest of sizes and times, taken after a build. It covers code that git ignores, such as a built extension."""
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
