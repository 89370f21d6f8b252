"""Finds a model and checks that it is supported, before any weights are fetched."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nightbench import files
from nightbench.checkpoints.config import Architecture, read_architecture
from nightbench.checkpoints.convert import is_foreign
from nightbench.checkpoints.shards import WeightSet, choose_weights
from nightbench.errors import CheckpointFailure, failing_as
from nightbench.specs.settings import Settings
from nightbench.workloads.base import ModelRef

if TYPE_CHECKING:
    from nightbench.checkpoints.hub import HubRepository

DOWNLOAD_MANIFEST = "nightbench-download.json"
DOWNLOAD_FORMAT = 1


@dataclass(frozen=True)
class Source:
    ref: ModelRef
    folder: Path
    architecture: Architecture
    weights: WeightSet | None  # none for a ready model.pth
    pth: Path
    commit: str | None = None
    remote: "HubRepository | None" = None  # set while there is something to download

    @property
    def in_store(self) -> bool:
        return self.commit is not None


def locate(ref: ModelRef, settings: Settings) -> Source:
    with failing_as(CheckpointFailure, f"read the model {ref.model}"):
        return _local(ref, settings) if ref.is_local else _on_hub(ref, settings)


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


def _on_hub(ref: ModelRef, settings: Settings) -> Source:
    folder = settings.checkpoint_dir / ref.model
    manifest = finished_download(folder)
    offline = is_offline(settings)
    # A finished download stays as it is: a push to the model's repository must not move a benchmark.
    if manifest and ref.revision in (None, manifest["commit"], *([manifest["revision"]] if offline else [])):
        return _inspect(ref, folder, manifest["files"], lambda name: (folder / name).read_bytes(), manifest["commit"])
    if offline:
        which = f"{ref.model} at {ref.revision}" if ref.revision else ref.model
        raise CheckpointFailure(f"offline, and {folder} holds no finished download of {which}. Run `download` first")
    from nightbench.checkpoints.hub import HubRepository

    remote = HubRepository(ref.model, ref.revision)
    return _inspect(ref, folder, remote.names, remote.read, remote.commit, remote)


def _inspect(
    ref: ModelRef,
    folder: Path,
    names: Collection[str],
    read: Callable[[str], bytes],
    commit: str,
    remote: "HubRepository | None" = None,
) -> Source:
    architecture = _architecture(names, read, ref.model)
    weights = choose_weights(names, read, ref.model)
    return Source(ref, folder, architecture, weights, folder / "model.pth", commit, remote)


def _architecture(names: Collection[str], read: Callable[[str], bytes], where: str) -> Architecture:
    if "config.json" not in names:
        raise CheckpointFailure(f"{where} has no config.json. Use a model in the Hugging Face transformers layout")
    return read_architecture(read("config.json"), f"{where}/config.json")


def finished_download(folder: Path) -> dict[str, Any] | None:
    manifest = files.read_json_object(folder / DOWNLOAD_MANIFEST)
    try:
        if manifest is None or manifest["format"] != DOWNLOAD_FORMAT or not {"commit", "revision"} <= set(manifest):
            return None
        whole = all((folder / name).stat().st_size == size for name, size in manifest["files"].items())
    except (OSError, KeyError, AttributeError):
        return None
    return manifest if whole else None
