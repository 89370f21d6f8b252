"""A model of any architecture as transformers loads it: its config, and if asked for its weights and code."""

from dataclasses import dataclass
from pathlib import Path

from nightbench.checkpoints.download import download_files
from nightbench.checkpoints.prepare import alone_with
from nightbench.checkpoints.shards import choose_weights
from nightbench.checkpoints.source import finished_download, is_offline
from nightbench.errors import CheckpointFailure, failing_as
from nightbench.runtime import Runtime
from nightbench.specs.settings import Settings
from nightbench.workloads.base import ModelRef


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    commit: str | None = None


def snapshot_folder(ref: ModelRef, settings: Settings) -> Path:
    if ref.is_local:
        return Path(ref.model)
    return settings.checkpoint_dir / ".transformers" / ref.model / (ref.revision or "main").replace("/", "--")


def fetch_snapshot(ref: ModelRef, weights: bool, code: bool, runtime: Runtime) -> Snapshot:
    folder = snapshot_folder(ref, runtime.settings)
    if ref.is_local:
        return Snapshot(folder)
    folder /= "-".join(["config", *["weights"] * weights, *["code"] * code])
    if manifest := finished_download(folder):
        return Snapshot(folder, manifest["commit"])
    if is_offline(runtime.settings):
        raise CheckpointFailure(f"offline, and {folder} holds no finished download of {ref.model}. Run once online")
    from nightbench.checkpoints.hub import HubRepository

    with failing_as(CheckpointFailure, f"download to {folder}"):
        remote = HubRepository(ref.model, ref.revision)
        if "config.json" not in remote.names:
            raise CheckpointFailure(f"{ref.model} has no config.json, so transformers cannot build it")
        names = ["config.json", *(name for name in remote.names if code and name.endswith(".py") and "/" not in name)]
        if weights:
            chosen = choose_weights(remote.names, remote.read, ref.model)
            names += filter(None, (chosen.index, *chosen.shards))
        with alone_with(folder, runtime.console):
            download_files(remote, [remote.describe(name) for name in names], ref, folder, runtime.console)
    return Snapshot(folder, remote.commit)
