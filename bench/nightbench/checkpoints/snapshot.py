"""A model of any architecture as transformers loads it: its config, and if asked for its weights and code."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nightbench.base.errors import CheckpointFailure, failing_as
from nightbench.checkpoints.download import MAIN, Origin, download_files, finished_download, in_users_cache, is_commit
from nightbench.checkpoints.prepare import alone_with
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.shards import choose_weights
from nightbench.checkpoints.source import is_offline
from nightbench.guard.runtime import Runtime
from nightbench.specs.settings import Settings


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    commit: str | None = None


def snapshot_folder(ref: ModelRef, settings: Settings) -> Path:
    """Holds every revision of the model."""
    return Path(ref.model) if ref.is_local else settings.checkpoint_dir / ".transformers" / ref.model


def fetch_snapshot(ref: ModelRef, weights: bool, code: bool, runtime: Runtime) -> Snapshot:
    home = snapshot_folder(ref, runtime.settings)
    if ref.is_local:
        return Snapshot(home)
    kind = "-".join(["config", *["weights"] * weights, *["code"] * code])
    folder = home / (ref.revision or MAIN).replace("/", "--") / kind
    others = sorted(home.glob(f"*/{kind}"))
    for place in (folder, *others):
        if (manifest := finished_download(place)) and (place == folder or manifest["commit"] == ref.revision):
            return Snapshot(place, manifest["commit"])
    with failing_as(CheckpointFailure, f"download to {folder}"):
        origin = _origin(ref, weights, code, is_offline(runtime.settings))
        if origin is None:
            raise CheckpointFailure(f"offline, and {folder} holds no finished download of {ref.model}. Run once online")
        wanted = [origin.describe(name) for name in _names(origin, ref, weights, code)]
        with alone_with(folder, runtime.console):
            download_files(origin, wanted, ref, folder, runtime.console, others)
    return Snapshot(folder, origin.commit)


def _origin(ref: ModelRef, weights: bool, code: bool, offline: bool) -> Origin | None:
    """Only the Hub knows where a branch stands today, and whether the cache has all of a model's code."""
    cache_will_do = offline or (not code and (ref.revision is None or is_commit(ref.revision)))
    if cache_will_do and (cached := in_users_cache(ref.model, ref.revision)):
        with suppress(CheckpointFailure):
            _names(cached, ref, weights, code)
            return cached
    if offline:
        return None
    from nightbench.checkpoints.hub import HubRepository

    return HubRepository(ref.model, ref.revision)


def _names(origin: Origin, ref: ModelRef, weights: bool, code: bool) -> list[str]:
    if "config.json" not in origin.names:
        raise CheckpointFailure(f"{ref.model} has no config.json, so transformers cannot build it")
    names = ["config.json", *(name for name in origin.names if code and name.endswith(".py") and "/" not in name)]
    if weights:
        chosen = choose_weights(origin.names, origin.read, ref.model)
        names += filter(None, (chosen.index, *chosen.shards))
    return names
