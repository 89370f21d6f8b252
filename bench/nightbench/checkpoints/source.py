"""Finds a model, checks that it is supported before any weights are fetched, and fetches it."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import CheckpointFailure, failing_as
from nightbench.checkpoints.config import Architecture, read_architecture
from nightbench.checkpoints.download import (
    MANIFEST,
    Download,
    LocalCopy,
    Origin,
    RemoteFile,
    download,
    finished_download,
    in_users_cache,
    share,
    writing_in,
)
from nightbench.checkpoints.pth import is_foreign
from nightbench.checkpoints.ref import MAIN, ModelRef
from nightbench.guard.runtime import Runtime
from nightbench.specs.settings import Settings

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SMALL_FILES = ("config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json")
_INDEX = ".index.json"


@dataclass(frozen=True)
class Source:
    """A model for the `llama` workload."""

    ref: ModelRef
    folder: Path
    architecture: Architecture
    weights: list[str]  # the files; none for a ready model.pth
    pth: Path
    commit: str | None = None
    remote: Origin | None = None  # set while there is something to download

    @property
    def shards(self) -> list[str]:
        return [name for name in self.weights if not name.endswith(_INDEX)]


@dataclass(frozen=True)
class Snapshot:
    """A model of any architecture, in a folder that transformers can load."""

    folder: Path
    commit: str | None = None


class _Revisions:
    """The downloads of one model. Each commit has a folder, and `default` serves the runs that name no revision."""

    def __init__(self, settings: Settings, repo: str) -> None:
        self.others = settings.checkpoint_dir / ".revisions" / repo.replace("/", "--")
        first, second = settings.checkpoint_dir / repo, self.others / "default"
        # The first folder may hold a download of a tag, which must not serve runs that did not ask for it.
        is_main = (files.read_json_object(first / MANIFEST) or {}).get("revision", MAIN) == MAIN
        self.default = first if is_main and not second.exists() else second
        folders = (self.default, first, *sorted(self.others.glob("*/")))
        self.finished: dict[Path, Download] = {f: found for f in folders if (found := finished_download(f))}
        # The commit that each branch or tag stood for when the Hub was last asked.
        self.commits = {found.revision: found.commit for found in self.finished.values()}
        self.commits |= files.read_json_object(self.others / "names.json") or {}

    def folder_for(self, commit: str) -> Path:
        """The folder that has this commit, else the one that will."""
        having = (folder for folder, found in self.finished.items() if found.commit == commit)
        return next(having, self.others / commit.replace("/", "--"))


def locate(ref: ModelRef, settings: Settings, may_update: bool = False) -> Source:
    """Find a model, fetching no weights. With `may_update`, `main` becomes the revision of runs that name none."""
    with failing_as(CheckpointFailure, f"read the model {ref.model}"):
        return _local(ref, settings) if ref.is_local else _on_hub(ref, settings, may_update and ref.revision == MAIN)


def _local(ref: ModelRef, settings: Settings) -> Source:
    path = Path(ref.model)
    if not path.exists():
        raise CheckpointFailure(f"the model {path} does not exist. Give a folder, a model.pth or a Hub id")
    if path.is_file() and path.suffix not in (".pth", ".pt"):
        raise CheckpointFailure(f"{path} is not a model.pth. Give the folder that holds it")
    folder, pth = (path, path / "model.pth") if path.is_dir() else (path.parent, path)
    origin = LocalCopy(folder)
    architecture = _architecture(origin, str(folder))
    has_weights = any(name.startswith(("model.safetensors", "pytorch_model")) for name in origin.names)
    if path.is_file() or (pth.is_file() and not has_weights):
        return Source(ref, folder, architecture, [], pth)
    if is_foreign(pth) or not os.access(folder, os.W_OK):
        pth = settings.checkpoint_dir / "local" / f"{folder.name}-{files.short_digest(folder)}" / "model.pth"
    return Source(ref, folder, architecture, _weights(origin, str(folder)), pth)


def _on_hub(ref: ModelRef, settings: Settings, update: bool) -> Source:
    """Find a Hub model. A finished download stays as it is: a push to its repository must not move a benchmark."""
    here, folder, remote = _Revisions(settings, ref.model), None, None
    if ref.revision is None and here.default in here.finished:
        folder = here.default
    elif _is_commit(ref.revision) or _is_offline(settings):
        folder = here.folder_for(here.commits.get(ref.revision or MAIN, ref.revision or MAIN))
    if folder and (found := here.finished.get(folder)):
        origin: Origin = LocalCopy(folder, found.commit, found.files)
    elif remote := _find_origin(ref, settings, True, lambda cached: "tokenizer.json" in cached.names):
        origin, folder = remote, here.default if update or ref.revision is None else here.folder_for(remote.commit)
    else:
        which = f"{ref.model} at {ref.revision}" if ref.revision else ref.model
        commits = ", ".join(sorted({found.commit for found in here.finished.values()}))
        raise CheckpointFailure(
            f"offline, and {settings.checkpoint_dir} holds no finished download of {which}. Run `download` first"
            + (f", or name a revision that is here: {commits}" if commits else "")
        )
    architecture = _architecture(origin, ref.model)
    return Source(ref, folder, architecture, _weights(origin, ref.model), folder / "model.pth", origin.commit, remote)


def _is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", revision or ""))


def _is_offline(settings: Settings) -> bool:
    return settings.offline or os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def _find_origin(ref: ModelRef, settings: Settings, weights: bool, is_whole: Callable[[Origin], bool]) -> Origin | None:
    """The user's Hugging Face cache if that will do, else the Hub. None if offline.

    Only the Hub knows where a branch stands today, and whether a file that the cache lacks exists at all.
    """
    offline = _is_offline(settings)
    if offline or ref.revision is None or _is_commit(ref.revision):
        cached = in_users_cache(ref.model, ref.revision)
        with suppress(CheckpointFailure):
            if cached and (offline or is_whole(cached)) and (not weights or _weights(cached, ref.model)):
                return cached
    if offline:
        return None
    from nightbench.checkpoints.hub import HubRepository  # a model that is here does not pay for the Hub's client

    return HubRepository(ref.model, ref.revision)


def _architecture(origin: Origin, where: str) -> Architecture:
    if "config.json" not in origin.names:
        raise CheckpointFailure(f"{where} has no config.json. Use a model in the Hugging Face transformers layout")
    return read_architecture(origin.read("config.json"), f"{where}/config.json")


def _weights(origin: Origin, where: str) -> list[str]:
    """One file, or an index and its shards. Many repositories hold the same weights twice: prefer safetensors."""
    name = next((name for single in _WEIGHTS for name in (single, single + _INDEX) if name in origin.names), None)
    if name is None:
        raise CheckpointFailure(f"{where} has no weights: expected {' or '.join(_WEIGHTS)}, or an index of shards")
    if name in _WEIGHTS:
        return [name]
    try:
        shards = sorted(set(json.loads(origin.read(name))["weight_map"].values()))
        if not shards or any("/" in shard or shard.endswith(_INDEX) for shard in shards):
            raise ValueError("it must list files of its own folder")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointFailure(f"{where}/{name} is not a valid index of shards: {error}") from error
    if missing := [shard for shard in shards if shard not in origin.names]:
        raise CheckpointFailure(f"{where} lacks {missing[0]}, which {name} lists. Fetch the model again")
    return [name, *shards]


def _wanted_files(source: Source, remote: Origin) -> list[RemoteFile]:
    return [remote.describe(name) for name in (*_SMALL_FILES, *source.weights) if name in remote.names]


def describe_fetch(source: Source) -> str:
    if not source.remote:
        return f"use {source.folder}" + (f" at {source.commit}" if source.commit else "")
    wanted = _wanted_files(source, source.remote)
    size, names = files.human_size(sum(file.size or 0 for file in wanted)), ", ".join(file.name for file in wanted)
    return f"download {source.ref.model} at {source.commit} to {source.folder} ({size}): {names}"


def fetch(source: Source, runtime: Runtime) -> None:
    ref, folder, console = source.ref, source.folder, runtime.console
    if not source.remote:
        if source.commit:
            console.say(f"already downloaded: {folder} at {source.commit}")
        return
    with writing_in(folder, f"download to {folder}", console):
        here = _Revisions(runtime.settings, ref.model)
        old = here.finished.get(folder)
        if old and old.commit == source.commit:
            console.say(f"already downloaded: {folder} at {source.commit}")
        else:
            wanted = _wanted_files(source, source.remote)
            if old:
                console.say(f"runs that name no revision move from {old.commit} to {source.commit}")
                _keep_commit(folder, old, here.others / old.commit.replace("/", "--"))
            download(source.remote, wanted, ref, folder, here.finished, console)
        if ref.revision and here.commits.get(ref.revision, ref.revision) != source.commit:
            here.others.mkdir(parents=True, exist_ok=True)
            files.write_json(here.others / "names.json", here.commits | {ref.revision: source.commit})


def _keep_commit(folder: Path, old: Download, own_folder: Path) -> None:
    """Keep the commit that is about to be replaced in a folder of its own, since stored runs ask for it."""
    own_folder.mkdir(parents=True, exist_ok=True)
    for name in (*old.files, "model.pth", "model.pth.json", MANIFEST):
        if (folder / name).exists():
            share(folder / name, own_folder / name)


def snapshot_folder(ref: ModelRef, settings: Settings) -> Path:
    """The folder that holds every revision of the model for transformers."""
    return Path(ref.model) if ref.is_local else settings.checkpoint_dir / ".transformers" / ref.model


def fetch_snapshot(ref: ModelRef, weights: bool, code: bool, runtime: Runtime) -> Snapshot:
    """Fetches the config, and if asked for the weights and the model's own code."""
    home = snapshot_folder(ref, runtime.settings)
    if ref.is_local:
        return Snapshot(home)
    kind = "-".join(part for part, wanted in (("config", True), ("weights", weights), ("code", code)) if wanted)
    folder, others = home / (ref.revision or MAIN).replace("/", "--") / kind, sorted(home.glob(f"*/{kind}"))
    for place in (folder, *others):
        if (found := finished_download(place)) and (place == folder or found.commit == ref.revision):
            return Snapshot(place, found.commit)
    if not (origin := _find_origin(ref, runtime.settings, weights, lambda cached: not code)):
        raise CheckpointFailure(f"offline, and {folder} holds no finished download of {ref.model}. Run once online")
    if "config.json" not in origin.names:
        raise CheckpointFailure(f"{ref.model} has no config.json, so transformers cannot build it")
    names = ["config.json", *(name for name in origin.names if code and name.endswith(".py") and "/" not in name)]
    with writing_in(folder, f"download to {folder}", runtime.console):
        names += _weights(origin, ref.model) if weights else []
        download(origin, list(map(origin.describe, names)), ref, folder, others, runtime.console)
    return Snapshot(folder, origin.commit)
