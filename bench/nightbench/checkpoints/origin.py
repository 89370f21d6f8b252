"""Where a model's files come from: the Hub, or a copy that is already on this machine."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from nightbench.base import files
from nightbench.base.console import Console
from nightbench.checkpoints.convert import require_space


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
