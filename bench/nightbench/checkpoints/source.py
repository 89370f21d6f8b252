"""Finds a model and checks that it is supported, before any weights are fetched."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import CheckpointFailure, failing_as
from nightbench.checkpoints.config import Architecture, read_architecture
from nightbench.checkpoints.convert import is_foreign
from nightbench.checkpoints.download import (
    MAIN,
    Copies,
    LocalCopy,
    Origin,
    finished_download,
    in_users_cache,
    is_commit,
)
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.shards import WeightSet, choose_weights
from nightbench.specs.settings import Settings


@dataclass(frozen=True)
class Source:
    ref: ModelRef
    folder: Path
    architecture: Architecture
    weights: WeightSet | None  # none for a ready model.pth
    pth: Path
    commit: str | None = None
    remote: Origin | None = None  # set while there is something to download

    @property
    def in_store(self) -> bool:
        return self.commit is not None


def locate(ref: ModelRef, settings: Settings, may_update: bool = False) -> Source:
    """With `may_update`, the revision `main` also becomes the one of runs that name none."""
    with failing_as(CheckpointFailure, f"read the model {ref.model}"):
        return _local(ref, settings) if ref.is_local else _on_hub(ref, settings, may_update and ref.revision == MAIN)


def _local(ref: ModelRef, settings: Settings) -> Source:
    path = Path(ref.model)
    if not path.exists():
        raise CheckpointFailure(f"the model {path} does not exist. Give a folder, a model.pth or a Hub id")
    if path.is_file() and path.suffix not in (".pth", ".pt"):
        raise CheckpointFailure(f"{path} is not a model.pth. Give the folder that holds it")
    folder = path if path.is_dir() else path.parent
    names = {file.name for file in folder.iterdir() if file.exists()}

    def read(name: str) -> bytes:
        return (folder / name).read_bytes()

    architecture = _architecture(names, read, str(folder))
    if path.is_file():
        return Source(ref, folder, architecture, None, path)
    pth = folder / "model.pth"
    if pth.is_file() and not any(name.startswith(("model.safetensors", "pytorch_model")) for name in names):
        return Source(ref, folder, architecture, None, pth)
    if is_foreign(pth) or not os.access(folder, os.W_OK):
        pth = settings.checkpoint_dir / "local" / f"{folder.name}-{files.short_digest(folder)}" / "model.pth"
    return Source(ref, folder, architecture, choose_weights(names, read, str(folder)), pth)


def is_offline(settings: Settings) -> bool:
    return settings.offline or os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def _on_hub(ref: ModelRef, settings: Settings, update: bool) -> Source:
    copies, offline = Copies(settings.checkpoint_dir, ref.model), is_offline(settings)
    if (folder := _folder_here(ref.revision, copies, offline)) and (manifest := finished_download(folder)):
        return _inspect(ref, folder, manifest["files"], LocalCopy(folder, manifest["commit"]), fetch=False)
    origin: Origin | None = _whole_in_users_cache(ref, offline)
    if origin is None:
        if offline:
            raise _not_here(ref, copies)
        from nightbench.checkpoints.hub import HubRepository

        origin = HubRepository(ref.model, ref.revision)
    folder = copies.default_folder if update or ref.revision is None else copies.folder_for(origin.commit)
    return _inspect(ref, folder, origin.names, origin, fetch=True)


def _folder_here(revision: str | None, copies: Copies, offline: bool) -> Path | None:
    """A finished download stays as it is: a push to the model's repository must not move a benchmark."""
    if revision is None and finished_download(copies.default_folder):
        return copies.default_folder
    revision = revision or MAIN
    commit = revision if is_commit(revision) else copies.commit_named(revision) if offline else None
    return copies.folder_for(commit) if commit else None


def _whole_in_users_cache(ref: ModelRef, offline: bool) -> LocalCopy | None:
    """Only the Hub knows where a branch stands today, and whether a tokenizer is missing or does not exist."""
    if not (offline or ref.revision is None or is_commit(ref.revision)):
        return None
    if (cached := in_users_cache(ref.model, ref.revision)) and (offline or "tokenizer.json" in cached.names):
        with suppress(CheckpointFailure):
            choose_weights(cached.names, cached.read, ref.model)
            return cached
    return None


def _not_here(ref: ModelRef, copies: Copies) -> CheckpointFailure:
    which = f"{ref.model} at {ref.revision}" if ref.revision else ref.model
    commits = sorted({manifest["commit"] for manifest in copies.finished().values()})
    return CheckpointFailure(
        f"offline, and {copies.checkpoint_dir} holds no finished download of {which}. Run `download` first"
        + (f", or name a revision that is here: {', '.join(commits)}" if commits else "")
    )


def _inspect(ref: ModelRef, folder: Path, names: Collection[str], origin: Origin, fetch: bool) -> Source:
    architecture = _architecture(names, origin.read, ref.model)
    weights = choose_weights(names, origin.read, ref.model)
    return Source(ref, folder, architecture, weights, folder / "model.pth", origin.commit, origin if fetch else None)


def _architecture(names: Collection[str], read: Callable[[str], bytes], where: str) -> Architecture:
    if "config.json" not in names:
        raise CheckpointFailure(f"{where} has no config.json. Use a model in the Hugging Face transformers layout")
    return read_architecture(read("config.json"), f"{where}/config.json")
