"""Downloads one set of weights and the tokenizer. The manifest is written last."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from nightbench.base import files
from nightbench.base.console import Console
from nightbench.checkpoints.convert import is_converted, manifest_of, require_space
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int | None
    etag: str

    @property
    def sha256(self) -> str | None:
        """The Hub gives it as the ETag of large files."""
        return self.etag if re.fullmatch(r"[0-9a-f]{64}", self.etag) else None

    def partial_in(self, folder: Path) -> Path:
        return folder / f".{self.name}.{files.short_digest(self.etag)}.download"

    def matches(self, path: Path) -> bool:
        if not path.is_file() or self.size not in (None, path.stat().st_size):
            return False
        return self.sha256 is None or files.sha256_of(path) == self.sha256


class Origin(Protocol):
    """One model at one commit."""

    commit: str
    names: set[str]

    def read(self, name: str) -> bytes: ...

    def describe(self, name: str) -> RemoteFile: ...

    def download(self, remote: RemoteFile, folder: Path, console: Console) -> None: ...


class LocalCopy:
    """A folder that is only read."""

    def __init__(self, folder: Path, commit: str) -> None:
        self.folder, self.commit = folder, commit
        self.names = {path.name for path in folder.iterdir() if path.is_file()}

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def describe(self, name: str) -> RemoteFile:
        return RemoteFile(name, (self.folder / name).stat().st_size, self.commit)

    def download(self, remote: RemoteFile, folder: Path, console: Console) -> None:
        share(self.folder / remote.name, folder / remote.name)


def share(source: Path, target: Path) -> None:
    """A hard link, else a copy. Sharing is safe, since a file of ours is replaced but never written to."""
    if target.exists() and target.samefile(source):
        return
    partial = target.with_name(f".{target.name}.shared.download")
    partial.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), partial)
    except OSError:
        require_space(target.parent, source.stat().st_size)
        shutil.copy2(source, partial)
    partial.replace(target)


def in_users_cache(repo: str, revision: str | None) -> LocalCopy | None:
    """What transformers or `hf download` has fetched, which may be only some of the files."""
    import huggingface_hub

    with suppress(OSError, ValueError):
        folder = Path(
            huggingface_hub.snapshot_download(
                repo, revision=revision, local_files_only=True, allow_patterns="config.json"
            )
        )
        return LocalCopy(folder, folder.name)
    return None


DOWNLOAD_MANIFEST = "nightbench-download.json"
DOWNLOAD_FORMAT = 1
MAIN = "main"


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def finished_download(folder: Path) -> dict[str, Any] | None:
    manifest = files.read_json_object(folder / DOWNLOAD_MANIFEST)
    try:
        if manifest is None or manifest["format"] != DOWNLOAD_FORMAT or not {"commit", "revision"} <= set(manifest):
            return None
        whole = all((folder / name).stat().st_size == size for name, size in manifest["files"].items())
    except (OSError, KeyError, AttributeError):
        return None
    return manifest if whole else None


@dataclass(frozen=True)
class Copies:
    checkpoint_dir: Path
    repo: str

    @property
    def _first(self) -> Path:
        return self.checkpoint_dir / self.repo

    @property
    def _others(self) -> Path:
        return self.checkpoint_dir / ".revisions" / self.repo.replace("/", "--")

    @property
    def default_folder(self) -> Path:
        """Earlier releases put any revision in the first folder. Such a download stays, under its own name."""
        manifest = files.read_json_object(self._first / DOWNLOAD_MANIFEST) or {}
        second = self._others / "default"
        return self._first if manifest.get("revision", MAIN) == MAIN and not second.exists() else second

    def finished(self) -> dict[Path, dict[str, Any]]:
        folders = (self.default_folder, self._first, *sorted(self._others.glob("*/")))
        return {folder: manifest for folder in folders if (manifest := finished_download(folder))}

    def folder_for(self, commit: str) -> Path:
        """The folder that has this commit, else the one that will."""
        having = (folder for folder, manifest in self.finished().items() if manifest["commit"] == commit)
        return next(having, self.own_folder(commit))

    def own_folder(self, commit: str) -> Path:
        return self._others / commit.replace("/", "--")

    def commit_named(self, revision: str) -> str | None:
        """What the branch or tag stood for when the Hub was last asked."""
        earlier = {manifest["revision"]: manifest["commit"] for manifest in self.finished().values()}
        return (earlier | self._names()).get(revision)

    def remember(self, revision: str, commit: str) -> None:
        if revision != commit and self.commit_named(revision) != commit and os.access(self.checkpoint_dir, os.W_OK):
            self._others.mkdir(parents=True, exist_ok=True)
            files.write_json(self._others / "names.json", self._names() | {revision: commit})

    def _names(self) -> dict[str, str]:
        return files.read_json_object(self._others / "names.json") or {}


_SMALL_FILES = ("config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json")


def wanted_files(source: Source) -> list[RemoteFile]:
    if not (source.remote and source.weights):
        return []
    names = [name for name in (*_SMALL_FILES, source.weights.index) if name and name in source.remote.names]
    return [source.remote.describe(name) for name in (*names, *source.weights.shards)]


def download(source: Source, copies: Copies, console: Console) -> None:
    manifest = finished_download(source.folder)
    if not source.remote or (manifest and manifest["commit"] == source.commit):
        console.say(f"already downloaded: {source.folder} at {source.commit}")
        return
    wanted = wanted_files(source)
    if manifest:
        console.say(f"runs that name no revision move from {manifest['commit']} to {source.commit}")
        _keep(source, manifest["files"], copies.own_folder(manifest["commit"]))
    download_files(source.remote, wanted, source.ref, source.folder, console, list(copies.finished()))


def _keep(source: Source, names: list[str], folder: Path) -> None:
    """Stored runs ask for the commit that is about to be replaced."""
    folder.mkdir(parents=True, exist_ok=True)
    pth = source.folder / "model.pth"
    converted = source.weights and is_converted(source.folder, source.weights, pth)
    for name in (*names, *([pth.name, manifest_of(pth).name] if converted else []), DOWNLOAD_MANIFEST):
        share(source.folder / name, folder / name)


def download_files(
    remote: Origin, wanted: list[RemoteFile], ref: ModelRef, folder: Path, console: Console, others: Sequence[Path] = ()
) -> None:
    """`others` are folders with other commits of the model, whose weights are often the same."""
    (folder / DOWNLOAD_MANIFEST).unlink(missing_ok=True)
    if isinstance(remote, LocalCopy):
        console.say(f"taking {ref.model} at {remote.commit} from {remote.folder}")
        missing = wanted
    else:
        cached = in_users_cache(ref.model, remote.commit) or in_users_cache(ref.model, None)
        places = dict.fromkeys([folder, *others, *([cached.folder] if cached else [])])
        missing = [file for file in wanted if not _found_here(file, list(places), folder)]
        size = _make_room(missing, folder)
        console.say(f"downloading {files.human_size(size)} of {ref.model} at {remote.commit}")
    for file in missing:
        remote.download(file, folder, console)
    files.write_json(
        folder / DOWNLOAD_MANIFEST,
        {
            "format": DOWNLOAD_FORMAT,
            "repo": ref.model,
            "revision": ref.revision or MAIN,
            "commit": remote.commit,
            "files": {file.name: (folder / file.name).stat().st_size for file in wanted},
        },
    )


def _found_here(file: RemoteFile, places: list[Path], folder: Path) -> bool:
    found = next((place for place in places if file.sha256 and file.matches(place / file.name)), None)
    if found:
        share(found / file.name, folder / file.name)
    return found is not None


def _make_room(missing: list[RemoteFile], folder: Path) -> int:
    """Returns the bytes still to come."""
    partials = {file.partial_in(folder) for file in missing}
    for stale in set(folder.glob(".*.download")) - partials:
        stale.unlink()
    size = sum(file.size or 0 for file in missing) - sum(path.stat().st_size for path in partials if path.exists())
    require_space(folder, size)
    return size
