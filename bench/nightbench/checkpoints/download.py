"""Downloads one set of weights and the tokenizer. The manifest is written last."""

from pathlib import Path
from typing import TYPE_CHECKING

from nightbench import files
from nightbench.checkpoints.convert import require_space
from nightbench.checkpoints.source import DOWNLOAD_FORMAT, DOWNLOAD_MANIFEST, Source, finished_download
from nightbench.console import Console
from nightbench.workloads.base import ModelRef

if TYPE_CHECKING:
    from nightbench.checkpoints.hub import HubRepository, RemoteFile

_SMALL_FILES = ("config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json")


def wanted_files(source: Source) -> list["RemoteFile"]:
    if not (source.remote and source.weights):
        return []
    names = [name for name in (*_SMALL_FILES, source.weights.index) if name and name in source.remote.names]
    return [source.remote.describe(name) for name in (*names, *source.weights.shards)]


def download(source: Source, console: Console) -> None:
    manifest = finished_download(source.folder)
    if not source.remote or (manifest and manifest["commit"] == source.commit):
        console.say(f"already downloaded: {source.folder} at {source.commit}")
        return
    download_files(source.remote, wanted_files(source), source.ref, source.folder, console)


def download_files(
    remote: "HubRepository", wanted: list["RemoteFile"], ref: ModelRef, folder: Path, console: Console
) -> None:
    from nightbench.checkpoints.hub import matches, partial_download

    missing = [file for file in wanted if not (file.sha256 and matches(folder / file.name, file))]
    partials = {partial_download(file, folder) for file in missing}
    for stale in set(folder.glob(".*.download")) - partials:
        stale.unlink()
    size = sum(file.size or 0 for file in missing) - sum(path.stat().st_size for path in partials if path.exists())
    require_space(folder, size)
    console.say(f"downloading {files.human_size(size)} of {ref.model} at {remote.commit}")
    (folder / DOWNLOAD_MANIFEST).unlink(missing_ok=True)
    for file in missing:
        remote.download(file, folder, console)
    files.write_json(
        folder / DOWNLOAD_MANIFEST,
        {
            "format": DOWNLOAD_FORMAT,
            "repo": ref.model,
            "revision": ref.revision or "main",
            "commit": remote.commit,
            "files": {file.name: (folder / file.name).stat().st_size for file in wanted},
        },
    )
