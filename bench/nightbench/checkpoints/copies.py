"""The finished downloads of one model. Each commit has a folder, and one of them serves runs that name no revision."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.base import files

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
