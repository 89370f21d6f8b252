"""The git history of an installed package: its commits, their files, and which commit a build was made from.

A repository on this machine is only read. Any other is fetched into the cache, without the contents of its files until
a commit is used.
"""

import hashlib
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, EnvironmentFailure
from nightbench.envs.build import temporary_folder
from nightbench.envs.checkouts import Repository
from nightbench.envs.overlays import Installed, can_be_laid_over, files_in
from nightbench.envs.trees import NATIVE_SOURCES, is_version_file
from nightbench.guard.runtime import Runtime
from nightbench.model.run import PackageAt
from nightbench.specs.envspec import Checkout

# A nightly is one commit on the `nightly` branch: the tree of a commit on main, which its message names.
NIGHTLY_MESSAGE = re.compile(r"nightly release \(([0-9a-f]{40})\)")
_NO_PART_OF_A_BUILD = re.compile(
    r"(^|/)(tests?|docs?|benchmarks?|suites|envspecs|examples?|\.[\w-]+)/|\.(md|rst|pyi)$|(^|/)(\.[\w.-]+|[A-Z_-]+)$"
    r"|^(?!CMakeLists)[^/]*\.(txt|ini|ya?ml|json|cff)$"
)
_GENERATORS = ("torchgen/",)  # installed Python that writes the native code
_FETCH_SECONDS = 7200
_MOST_SEARCHED = 5000  # commits, for the one that has a build's files
_CHANGE = re.compile(r":\d+ \d+ (\w+) \w+ \w+\0([^\0]+)")


@dataclass(frozen=True)
class Commit:
    sha: str
    parents: list[str]
    subject: str
    before: dict[str, str]  # for each path that it changes, the blob that was there


@dataclass(frozen=True)
class Layout:
    """Where in its repository a package's modules lie."""

    folders: Mapping[str, str]  # by top-level name, as in `torch` or `six.py`
    is_compiled: bool
    is_built: bool  # it is compiled, or has a build command, which may generate Python

    def installed_name(self, path: str) -> str | None:
        """A repository file's name relative to site-packages. None unless it can be laid over a build."""
        inside = (top + path[len(at) :] for top, at in self.folders.items() if f"{path}/".startswith(f"{at}/"))
        return next(inside, None) if not self.is_compiled or can_be_laid_over(path) else None

    def is_read_by_a_build(self, path: str) -> bool:
        is_python = self.installed_name(path) and not path.startswith(_GENERATORS)
        return not (is_python or _NO_PART_OF_A_BUILD.search(path))

    def needs_a_build(self, path: str) -> bool:
        return self.is_built and self.is_read_by_a_build(path)


class PackageHistory(Repository):
    def __init__(self, package: PackageAt, runtime: Runtime, seconds: float = math.inf) -> None:
        """A fetch may take `seconds`."""
        super().__init__(Checkout(repo=package.repo), runtime, with_lfs=False)
        self._name, self._seconds, self._is_local = package.name, seconds, package.repo.startswith("/")
        fetched = runtime.settings.cache_dir / "sources" / files.short_digest(self._url)
        self._folder = Path(self._url) if self._is_local else fetched
        self._has_a_build = bool(package.build)
        self._files: dict[str, dict[str, str]] = {}
        if self._is_local and not (self._folder.is_dir() and self._run(self._folder, "rev-parse", "--git-dir").ok):
            raise BadInput(f"the source of {package.name}, {self._folder}, is no git repository")

    def _read(self, *arguments: str, **variables: str) -> str:
        if not (finished := self._run(self._folder, *arguments, timeout=None, **variables)).ok:
            raise EnvironmentFailure(f"cannot read the history of {self._name}:\n{finished.last_lines(6)}")
        return finished.stdout

    def find(self, ref: str) -> str | None:
        """The commit that a ref names today, if the repository has it."""
        name, steps = re.split(r"(?=[~^])|$", ref, maxsplit=1)
        # A CI checkout has the other branches only as origin's.
        names = [name, f"origin/{name}"] if self._is_local else self._fetch(name)
        return next(filter(None, (self._parse(f"{each}{steps}") for each in names)), None)

    def _parse(self, ref: str) -> str:
        """A ref's commit, or empty. No protocol is allowed, or git would fetch a commit that a partial clone lacks."""
        words = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")
        return self._run(self._folder, *words, GIT_ALLOW_PROTOCOL="none").stdout.strip()

    def resolve_ref(self, ref: str) -> str:
        if commit := self.find(ref):
            return commit
        is_shallow = self._run(self._folder, "rev-parse", "--is-shallow-repository").stdout.strip() == "true"
        why = ". It is a shallow clone: run `git fetch --unshallow` there" if is_shallow else ""
        raise BadInput(f"{self._name}:{ref}: {self._url} has no such branch, tag or commit{why}")

    def _fetch(self, name: str) -> list[str]:
        """Fetch a ref, once in a task. Returns the names that it may have in our copy."""
        own, runtime = f"refs/fetched/{files.short_digest(name)}", self._runtime
        is_commit = re.fullmatch(r"[0-9a-f]{6,40}", name)
        fresh = runtime.guard.scratch / files.short_digest([self._url, name])  # exists once this task has fetched it
        self._folder.mkdir(parents=True, exist_ok=True)
        with files.locked(self._folder / "nightbench.lock", lambda: runtime.console.say(f"waiting for {self._url}")):
            self._read("init", "--quiet", "--bare")
            self._read("config", "remote.origin.url", self._url)
            if is_commit and self._parse(name):
                return [name]
            if not (runtime.settings.offline or fresh.exists()):
                runtime.console.say(f"fetching {name} from {self._url}")
                if not self._fetch_refs(f"+{name}:{own}"):
                    self._read("update-ref", "-d", own)
                    if is_commit:  # a server does not expand an abbreviation
                        self._fetch_refs("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
                fresh.touch()
        return [own, name] if is_commit else [own]

    def _fetch_refs(self, *refs: str) -> bool:
        """Returns False if the server lacks one of the refs."""
        words = ("fetch", "--quiet", "--filter=blob:none", "--no-tags", "--end-of-options", "origin", *refs)
        finished = self._run(self._folder, *words, timeout=min(self._seconds, _FETCH_SECONDS), LC_ALL="C")
        if not (finished.ok or re.search("find remote ref|not our ref|unadvertised|invalid refspec", finished.output)):
            raise EnvironmentFailure(f"cannot fetch {self._url}: {finished.last_lines(1) or finished.ending}")
        return finished.ok

    def files_at(self, commit: str) -> dict[str, str]:
        """The blob of each path."""
        if commit not in self._files:
            listing = self._read("ls-tree", "-r", "-z", "--full-tree", commit)
            self._files[commit] = {path: blob for blob, path in re.findall(r"(\w+)\t([^\0]+)", listing)}
        return self._files[commit]

    def differing(self, one: str, other: str) -> list[str]:
        return sorted({path for path, _ in self.files_at(one).items() ^ self.files_at(other).items()})

    def layout(self, commit: str, installed: Installed) -> Layout:
        """Find the package's modules in a commit. Each is taken to be the least nested one of its name."""
        paths, folders = sorted(self.files_at(commit), key=lambda path: path.count("/")), {}
        guessed = self._name.replace("-", "_")
        for top in installed.places or (guessed, f"{guessed}.py"):
            ending = f"/{top}" if top.endswith(".py") else f"/{top}/__init__.py"
            if path := next((path for path in paths if f"/{path}".endswith(ending)), None):
                folders[top] = path.removesuffix("/__init__.py")
        if not folders:
            raise BadInput(
                f"{self._url} has no module of the package {self._name} at {commit[:10]}. One that is not installed "
                "goes by the name that it is imported under, and a namespace package cannot be replaced"
            )
        has_sources = any(path.endswith(NATIVE_SOURCES) and not _NO_PART_OF_A_BUILD.search(path) for path in paths)
        is_compiled = installed.is_compiled if installed.places else has_sources
        return Layout(folders, is_compiled, is_compiled or self._has_a_build)

    def export(self, commit: str, layout: Layout) -> dict[str, Path]:
        """Writes the package's files to a temporary folder. Returns them by their installed names."""
        found: dict[str, Path] = {}
        for top, at in layout.folders.items():
            inside = {} if top.endswith(".py") else files_in({top: self._export_tree(f"{commit}:{at}")})
            if not (inside and all(map(Path.exists, inside.values()))):  # a link may lead out of the package
                inside = files_in({top: self._export_tree(commit) / at})
            found |= inside
        return {name: path for name, path in found.items() if not layout.is_compiled or can_be_laid_over(name)}

    def _export_tree(self, tree: str) -> Path:
        (target := temporary_folder(self._runtime) / "tree").mkdir()
        words = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", f"--work-tree={target}", "read-tree")
        self._read(*words, "-u", "--reset", "--no-recurse-submodules", tree, GIT_INDEX_FILE=f"{target}.index")
        return target

    def log(self, *what: str) -> Iterator[Commit]:
        """The commits of `git log --first-parent`, the newest first."""
        words = ("log", "--first-parent", "-m", "--raw", "--no-abbrev", "--no-renames", "--no-show-signature", "-z")
        for entry in self._read(*words, "--no-relative", "--format=%x01%H %P%x02%s", *what).split("\1")[1:]:
            commits, _, rest = entry.partition("\2")
            subject, _, changes = rest.partition("\0")
            before = {path: blob for blob, path in _CHANGE.findall(changes)}
            yield Commit(commits.split()[0], commits.split()[1:], subject, before)

    def commits_of(self, installed: Installed) -> list[str]:
        """The commits that a build may be from, the newest first: the one that it names, those that have its
        Python files, or else the one with its version's tag.
        """
        if installed.commit and (named := self.find(installed.commit)):
            on_main = NIGHTLY_MESSAGE.search(self._read("log", "-1", "--format=%B", named))
            return [(on_main and self.find(on_main[1])) or named]
        version = installed.version.partition("+")[0]
        tags = (self.find(f"refs/tags/{start}{version}") for start in ("v", "") if version)
        return self._with_the_files_of(installed) or [tag for tag in tags if tag][:1]

    def _with_the_files_of(self, installed: Installed) -> list[str]:
        if not (installed.places and (head := self.find("HEAD"))):
            return []
        layout, found = self.layout(head, installed), list[str]()
        own = {name: _blob_of(path) for name, path in files_in(installed.places).items() if _identifies_a_commit(path)}

        def judged(blobs: Mapping[str, str]) -> dict[str, bool]:
            names = ((layout.installed_name(path), blob) for path, blob in blobs.items())
            return {name: own[name] == blob for name, blob in names if name in own and name}

        is_same = judged(self.files_at(head))
        for commit in self.log(f"--max-count={_MOST_SEARCHED}", head):
            if is_same and all(is_same.values()):
                found.append(commit.sha)
            elif found:
                break
            is_same |= judged(commit.before)
        return found

    def installed_names(self, commits: Collection[str], layout: Layout) -> set[str]:
        return {name for commit in commits for name in map(layout.installed_name, self.files_at(commit)) if name}


def _identifies_a_commit(path: Path) -> bool:
    return path.suffix == ".py" and not is_version_file(path)


def _blob_of(path: Path) -> str:
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()
