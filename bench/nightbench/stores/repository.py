"""A bare git repository in the cache that reaches the project's remote as the project's own clone would."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, UploadFailure
from nightbench.base.masking import declare_secret, declare_url_credentials
from nightbench.guard.command import Command, Finished
from nightbench.guard.runtime import Runtime

REMOTE = "nightbench"
_OLDEST_GIT = (2, 31)  # it takes settings from variables, which keeps credentials out of arguments and files
_SECONDS = 1800
_FOR_CONNECTING = ("http.", "credential.", "url.", "protocol.", "ssh.", "safe.", "core.sshcommand", "core.askpass")
_OF_THE_REMOTE = ("url", "pushurl", "proxy", "uploadpack", "receivepack")
# In a hook, these point at the user's repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_NAMESPACE")
_TOKEN_HELPER = '!f() { echo username=x-access-token; echo "password=$GITHUB_TOKEN"; }; f'
_OURS = [("gc.autoDetach", "false"), ("maintenance.autoDetach", "false"), ("core.hooksPath", os.devnull)]
_REFUSED = re.compile(r"could not read Username|Authentication failed|Permission.* denied|error: 40[13]")

Setting = tuple[str, str]


class Repository:
    def __init__(self, name: str, runtime: Runtime) -> None:
        """`name` is the destination's, git:BRANCH."""
        self._name, self._runtime, self._root = name, runtime, runtime.settings.root
        self.folder = runtime.settings.cache_dir / "branches" / files.short_digest([name, self._root])

    def ask_project(self, *arguments: str) -> str:
        command = Command(["git", *arguments], dict(os.environ), self._root)
        finished = self._runtime.guard.run(command, capture_stdout=True, timeout=60)
        return finished.stdout.removesuffix("\n") if finished.ok else ""

    @cached_property
    def _top(self) -> Path:
        """A remote's relative path starts here."""
        version = re.search(r"(\d+)\.(\d+)", self.ask_project("--version"))
        if not version or (int(version[1]), int(version[2])) < _OLDEST_GIT:
            raise UploadFailure(f"{self._name} needs git {'.'.join(map(str, _OLDEST_GIT))} or newer on the PATH")
        if not (top := self.ask_project("rev-parse", "--show-toplevel")):
            raise BadInput(f"{self._name} needs a git repository, and `git status` finds none in {self._root}")
        return Path(top)

    def _project_settings(self) -> list[Setting]:
        """git's settings in the project. Global headers are left out, as git finds them itself and would send both."""
        words = self.ask_project("config", "--list", "--show-scope", "-z").split("\0")
        listed = ((scope, *entry.partition("\n")) for scope, entry in zip(words[::2], words[1::2], strict=False))
        return [
            (key, value if has_value else "true")
            for scope, key, has_value, value in listed
            if scope not in ("system", "global") or not key.endswith(".extraheader")
        ]

    def _connection(self) -> list[Setting]:
        settings = self._project_settings()
        remotes = {key[7:-4] for key, _ in settings if key.startswith("remote.") and key.endswith(".url")}
        if "origin" not in remotes and len(remotes) != 1:
            raise BadInput(f"{self._name} is a branch of the remote `origin`, and {self._top} has no such remote")
        remote = "origin" if "origin" in remotes else remotes.pop()
        renamed = {f"remote.{remote}.{key}": f"remote.{REMOTE}.{key}" for key in _OF_THE_REMOTE}
        return [(renamed.get(k, k), v) for k, v in settings if k in renamed or k.startswith(_FOR_CONNECTING)]

    @cached_property
    def _variables(self) -> dict[str, str]:
        settings = [*self._connection(), *_OURS]
        if os.environ.get("GITHUB_TOKEN"):
            # Only GitHub's own server is offered the token, and only when it asks for credentials.
            helper = f"credential.{os.environ.get('GITHUB_SERVER_URL') or 'https://github.com'}.helper"
            if "GITHUB_ACTIONS" in os.environ:
                settings.append((helper, ""))  # drops the other helpers, which would store the token on the runner
            settings.append((helper, _TOKEN_HELPER))
        variables = {name: value for name, value in os.environ.items() if name not in _LOCATIONS}
        variables.pop("GIT_CONFIG_PARAMETERS", None)  # what `git -c` gave is among the settings
        variables |= {"GIT_DIR": str(self.folder), "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
        for number, (key, value) in enumerate(settings):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
            declare_url_credentials(f"{key} {value}")
            if key.endswith(".extraheader") and value.lower().startswith("authorization:"):
                declare_secret(value.split()[-1])
        return variables | {"GIT_CONFIG_COUNT": str(len(settings))}

    @contextmanager
    def held(self) -> Iterator[None]:
        """One process at a time works here, so any lock file of git's is what a kill has left."""
        assert self._top
        self.folder.mkdir(parents=True, exist_ok=True)
        with files.locked(self.folder / "held", lambda: None):
            for stale in (*self.folder.glob("*.lock"), *self.folder.glob("refs/*/*.lock")):
                stale.unlink()
            if not (self.folder / "objects/pack").exists():
                self.git("init", "--quiet", "--bare", "--template=")
            try:
                yield
            finally:
                for name in ("input", "output"):
                    (self.folder / name).unlink(missing_ok=True)

    def attempt(self, *arguments: str, program: Iterable[str] = ("git",)) -> Finished:
        command = Command([*program, *arguments], self._variables, self._top)
        return self._runtime.guard.run(command, capture_stdout=True, timeout=_SECONDS)

    def git(self, *arguments: str) -> str:
        return self.checked(self.attempt(*arguments)).stdout

    def pipe(self, chunks: Iterable[bytes], *arguments: str) -> Path:
        """Gives git the chunks as its input, and returns the file that holds its output."""
        with (self.folder / "input").open("wb") as file:
            file.writelines(chunks)
        script = 'exec git "$@" <"$GIT_DIR/input" >"$GIT_DIR/output"'
        self.checked(self.attempt(*arguments, program=["/bin/sh", "-c", script, "git"]))
        return self.folder / "output"

    def checked(self, finished: Finished) -> Finished:
        if finished.ok:
            return finished
        problem = f"cannot use {self._name}, as git {finished.ending}:\n{finished.last_lines(6)}"
        if _REFUSED.search(finished.output):
            problem += "\nIn GitHub Actions, give the step GITHUB_TOKEN, and the job `contents: write`"
        raise UploadFailure(problem)
