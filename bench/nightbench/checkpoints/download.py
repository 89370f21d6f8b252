"""Downloads one set of weights and the tokenizer. The manifest is written last."""

from collections.abc import Sequence
from pathlib import Path

from nightbench.base import files
from nightbench.base.console import Console
from nightbench.checkpoints.convert import is_converted, manifest_of, require_space
from nightbench.checkpoints.copies import DOWNLOAD_FORMAT, DOWNLOAD_MANIFEST, MAIN, Copies, finished_download
from nightbench.checkpoints.origin import LocalCopy, Origin, RemoteFile, in_users_cache, share
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source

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
