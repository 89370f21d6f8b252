"""A branch of the project's git remote as a store. The user's clone is only asked for its settings."""

import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath

from nightbench.base import files
from nightbench.base.errors import BadInput, UploadFailure, failing_as
from nightbench.base.masking import declare_secret, declare_url_credentials
from nightbench.guard.client import Guard
from nightbench.guard.command import Command, Finished
from nightbench.guard.runtime import Runtime
from nightbench.model.run import RECORD
from nightbench.stores.base import Fetched, HistoryStore, Item, State

_TIP, _NEXT = "refs/nightbench/tip", "refs/nightbench/next"
_FETCH = ("fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--recurse-submodules=no", "--filter=blob:none")
_MOST_RACES, _MOST_REFUSALS, _BATCH = 40, 3, 200
_HOLDS_CODE = "holds the project's code. Give the results a branch of their own"
_OF_A_PROJECT = {"pyproject.toml", "setup.py", "noxfile.py", "tasks.py"}
_OF_A_RUN = re.compile(rf"\d{{8}}[^/]*/{re.escape(RECORD)}")
# What the dashboard formats and the notes leave, and what a person puts on a new branch.
_NO_CODE = re.compile(r"(?is).*\.(json|jsonl|csv|gz|zip)|(readme|licen[sc]e)(\.\w+)?|cname|\.(git\w+|nojekyll)")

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


class BranchStore(HistoryStore):
    never_forgets = True

    def __init__(self, url: str) -> None:
        self.url, self._branch = url, url.removeprefix("git:")
        self._ref = f"refs/heads/{self._branch}"
        if not self._branch:
            raise BadInput("git: names no branch. Write git:BRANCH, such as git:benchmark-results")
        self._tip: str | None = None  # empty while the remote has no such branch, and None until we have looked
        self._blobs: dict[str, str] = {}  # the tip's, by key
        self._staged: dict[str, Item | None] = {}  # None deletes

    def attach(self, runtime: Runtime) -> None:
        self._repository = Repository(self.url, runtime)

    @contextmanager
    def _held(self, anew: bool = False) -> Iterator[None]:
        with failing_as(UploadFailure, f"use {self}"), self._repository.held():
            if anew or self._tip is None:
                self._look()
            yield

    def _look(self) -> None:
        """Fetches the tip without its past, and where the server allows it without the files' contents."""
        git = self._repository.git
        heads = [line.split("\t") for line in git("ls-remote", "--symref", REMOTE, "HEAD", self._ref).splitlines()]
        if self._tip is None:
            if not self._repository.attempt("check-ref-format", self._ref).ok:
                raise BadInput(f"{self}: git allows no branch named '{self._branch}'")
            is_checked_out = self._repository.ask_project("symbolic-ref", "--quiet", "HEAD") == self._ref
            if is_checked_out or [f"ref: {self._ref}", "HEAD"] in heads:
                raise BadInput(f"{self} {_HOLDS_CODE}")
        if not (tip := next((commit for commit, name in heads if name == self._ref), "")):
            self._tip, self._blobs = "", {}
        elif tip != self._tip:
            git(*_FETCH, "--depth=1", REMOTE, f"+{self._ref}:{_TIP}")
            tip = git("rev-parse", _TIP).strip()
            listed = (entry.partition("\t") for entry in git("ls-tree", "-r", "-z", tip).split("\0"))
            blobs = {key: about.split()[2] for about, _, key in listed if about.startswith("100")}
            if not self._tip and not _is_for_results(blobs):
                raise BadInput(f"{self} {_HOLDS_CODE}")
            self._tip, self._blobs = tip, blobs

    def check(self, root: str, may_write: bool) -> None:
        with self._held():
            if may_write:
                self._commit("Check the right to push")
                finished = self._repository.attempt("push", "--dry-run", REMOTE, f"{_NEXT}:{self._ref}")
                if "[rejected]" not in finished.output:  # another job has pushed since we looked
                    self._repository.checked(finished)

    def state(self, item: Item) -> State:
        if item.key not in self._blobs:
            return State.MISSING
        return State.SAME if item.git_blob_id == self._blobs[item.key] else State.DIFFERENT

    def put(self, item: Item, replace: bool) -> bool:
        self._staged[item.key] = item
        return True

    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        """All arrive in one commit."""
        return self._change(f"Add {title}", lambda: list(map(self.send_one, items)))

    def delete(self, keys: Sequence[str]) -> None:
        self._change("Remove files", lambda: self._staged.update({key: None for key in keys if key in self._blobs}))

    def _change(self, message: str, stage: Callable[[], object]) -> int:
        """A push that another job has overtaken is made again on top of theirs."""
        refusals = Counter[str | None]()  # by the tip that was built on
        while True:
            with self._held(anew=True):
                self._staged = {}
                stage()
                try:
                    if self._staged:
                        self._commit(message)
                        self._push()
                    return len(self._staged)
                except UploadFailure:
                    refusals[self._tip] += 1
                    if refusals.total() >= _MOST_RACES or refusals[self._tip] >= _MOST_REFUSALS:
                        raise
            time.sleep(random.uniform(0, min(2 ** refusals.total() / 8, 10)))

    def _commit(self, message: str) -> None:
        self._repository.git("update-ref", "-d", _NEXT)
        self._repository.pipe(self._import_script(message), "fast-import", "--quiet")

    def _import_script(self, message: str) -> Iterator[bytes]:
        """fast-import needs no working tree, no identity, and none of the files that stay as they are."""
        yield f"commit {_NEXT}\ncommitter nightbench <nightbench@localhost> {int(time.time())} +0000\n".encode()
        yield _data(message.encode(errors="replace"))
        if self._tip:
            yield f"from {self._tip}\n".encode()
        for key, item in self._staged.items():
            yield b"M 100644 inline %b\n%b" % (_quoted(key), _data(item.read())) if item else b"D %b\n" % _quoted(key)

    def _push(self) -> None:
        # A thin pack would first fetch the files that it builds on.
        self._repository.git("push", "--quiet", "--no-thin", REMOTE, f"{_NEXT}:{self._ref}")

    def survey(self, folders: Sequence[str]) -> dict[str, str | None]:
        with self._held(anew=True):
            parts = ((key, *key.partition("/")) for key in self._blobs)
            return {key: self._blobs[key] for key, top, _, rest in parts if rest == RECORD or (rest and top in folders)}

    def versions(self, keys: Sequence[str]) -> dict[str, str]:
        with self._held(anew=True):
            return {key: self._blobs[key] for key in keys if key in self._blobs}

    def keys(self, folders: Sequence[str]) -> list[str]:
        tops = set(folders)
        with self._held():
            return [key for key in self._blobs if key.partition("/")[0] in tops]

    def fetch(self, keys: Sequence[str], into: Path) -> Iterator[Fetched]:
        with self._held():
            blobs = [(key, self._blobs[key]) for key in keys if key in self._blobs]
        for start in range(0, len(blobs), _BATCH):
            found = [Fetched(key, blob, into / str(n)) for n, (key, blob) in enumerate(blobs[start : start + _BATCH])]
            names = [f"{file.version}\n".encode() for file in found]
            with self._held():
                self._repository.pipe(names, "-c", "fetch.negotiationAlgorithm=noop", *_FETCH, "--stdin", REMOTE)
                with self._repository.pipe(names, "cat-file", "--batch").open("rb") as output:
                    for file in found:
                        file.path.write_bytes(output.read(int(output.readline().split()[2])))
                        output.readline()
            yield from found


def _is_for_results(keys: Collection[str]) -> bool:
    """Runs may lie beside other files, such as a Pages site, but never beside a project."""
    names = {PurePosixPath(key).name for key in keys}
    has_runs = any(map(_OF_A_RUN.fullmatch, keys))
    return names.isdisjoint(_OF_A_PROJECT) and (has_runs or all(map(_NO_CODE.fullmatch, names)))


def _data(content: bytes) -> bytes:
    return b"data %d\n%b\n" % (len(content), content)


def _quoted(key: str) -> bytes:
    escaped = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % byte[0][0], key.encode(errors="surrogateescape"))
    return b'"%b"' % escaped


class Repository:
    """A bare repository in the cache that reaches the project's remote as the project's own clone would."""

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
