"""Brings a model's files into a folder, from the Hub or from a copy on this machine. The manifest is written last."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from nightbench.base import files
from nightbench.base.console import Console
from nightbench.base.errors import CheckpointFailure, failing_as
from nightbench.checkpoints.ref import MAIN, ModelRef
from nightbench.specs.documents import Model, read_stored

MANIFEST = "nightbench-download.json"
_LOCK = ".nightbench.lock"


class Download(Model):
    """The manifest of a finished download."""

    format: Literal[1] = 1
    repo: str
    revision: str
    commit: str
    files: dict[str, int]  # with their sizes


def finished_download(folder: Path) -> Download | None:
    found = read_stored(Download, folder / MANIFEST)
    with suppress(OSError):
        if found and all((folder / name).stat().st_size == size for name, size in found.files.items()):
            return found
    return None


@dataclass(frozen=True)
class RemoteFile:
    name: str
    size: int | None
    etag: str

    @property
    def sha256(self) -> str | None:
        """The checksum, which the Hub gives as the ETag of large files."""
        return self.etag if re.fullmatch(r"[0-9a-f]{64}", self.etag) else None

    def partial_in(self, folder: Path) -> Path:
        return folder / f".{self.name}.{files.short_digest(self.etag)}.download"

    def matches(self, path: Path) -> bool:
        if not path.is_file() or self.size not in (None, path.stat().st_size):
            return False
        return self.sha256 is None or files.sha256_of(path) == self.sha256


class Origin(Protocol):
    """Where the files of one model at one commit come from."""

    commit: str
    names: set[str]

    def read(self, name: str) -> bytes: ...

    def describe(self, name: str) -> RemoteFile: ...

    def download(self, remote: RemoteFile, folder: Path, console: Console) -> None: ...


class LocalCopy:
    """An origin on this machine. It is only read."""

    def __init__(self, folder: Path, commit: str = "", names: Iterable[str] = ()) -> None:
        self.folder, self.commit = folder, commit
        self.names = set(names) or {path.name for path in folder.iterdir() if path.is_file()}

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def describe(self, name: str) -> RemoteFile:
        return RemoteFile(name, (self.folder / name).stat().st_size, self.commit)

    def download(self, remote: RemoteFile, folder: Path, console: Console) -> None:
        share(self.folder / remote.name, folder / remote.name)


def in_users_cache(repo: str, revision: str | None) -> LocalCopy | None:
    """What transformers or `hf download` has fetched, which may be only some of the files."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        folder = Path(snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns="config.json"))
        return LocalCopy(folder, folder.name)
    return None


def share(source: Path, target: Path) -> None:
    """A hard link, else a copy. Sharing is safe, since a file of ours is replaced but never written to."""
    if target.exists() and target.samefile(source):
        return
    if source.stat().st_dev != target.parent.stat().st_dev:
        require_space(target.parent, source.stat().st_size)
    partial = target.with_name(f".{target.name}.shared.download")
    files.link_or_copy(source.resolve(), partial)
    partial.replace(target)


def require_space(path: Path, needed: int) -> None:
    if (free := files.free_bytes(path)) < needed:
        raise CheckpointFailure(
            f"the disk is too full for {path}: it needs {files.human_size(needed)} of free space and has "
            f"{files.human_size(free)}. Free some, or point CHECKPOINT_PATH at a larger disk"
        )


@contextmanager
def writing_in(folder: Path, doing: str, console: Console) -> Iterator[None]:
    """Creates the folder, and keeps other runs from writing in it."""
    with failing_as(CheckpointFailure, doing):
        folder.mkdir(parents=True, exist_ok=True)
        with files.locked(folder / _LOCK, lambda: console.say(f"waiting for another run to leave {folder}")):
            yield


def download(
    origin: Origin, wanted: list[RemoteFile], ref: ModelRef, folder: Path, others: Iterable[Path], console: Console
) -> None:
    """Bring the files into `folder`. `others` hold other commits of the model, whose weights are often the same."""
    (folder / MANIFEST).unlink(missing_ok=True)
    if isinstance(origin, LocalCopy):
        console.say(f"taking {ref.model} at {origin.commit} from {origin.folder}")
        missing = wanted
    else:
        cached = in_users_cache(ref.model, origin.commit) or in_users_cache(ref.model, None)
        places = list(dict.fromkeys([folder, *others, cached.folder if cached else folder]))
        missing = [file for file in wanted if not _take_equal(file, places, folder)]
        partials = {file.partial_in(folder) for file in missing}
        for stale in set(folder.glob(".*.download")) - partials:
            stale.unlink()
        size = sum(file.size or 0 for file in missing) - sum(path.stat().st_size for path in partials if path.exists())
        require_space(folder, size)
        console.say(f"downloading {files.human_size(size)} of {ref.model} at {origin.commit}")
    for file in missing:
        origin.download(file, folder, console)
    sizes = {file.name: (folder / file.name).stat().st_size for file in wanted}
    manifest = Download(repo=ref.model, revision=ref.revision or MAIN, commit=origin.commit, files=sizes)
    files.write_json(folder / MANIFEST, manifest.model_dump())


def _take_equal(file: RemoteFile, places: list[Path], folder: Path) -> bool:
    """Share a file with the same checksum from one of `places`. Returns whether there was one."""
    for place in places:
        if file.sha256 and file.matches(place / file.name):
            share(place / file.name, folder / file.name)
            return True
    return False
