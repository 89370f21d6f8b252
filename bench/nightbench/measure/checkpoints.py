"""Downloads and converts the models that the cases name."""

from collections.abc import Sequence
from pathlib import Path

from nightbench.base.errors import CheckpointFailure
from nightbench.checkpoints.convert import Unpickle, make_pth
from nightbench.checkpoints.ref import ModelRef
from nightbench.checkpoints.source import Source, fetch
from nightbench.envs.environment import Environment
from nightbench.guard.runtime import Runtime


def prepare_checkpoints(sources: dict[ModelRef, Source], environment: Environment, runtime: Runtime) -> None:
    for source in sources.values():
        runtime.console.step(f"Checkpoint {source.ref.model}")
        fetch(source, runtime)
        make_pth(source, runtime, unpickler(environment, runtime))


def unpickler(environment: Environment, runtime: Runtime) -> Unpickle:
    def unpickle(shards: Sequence[Path], folder: Path) -> list[Path]:
        targets = [folder / f"{shard.name}.safetensors" for shard in shards]
        arguments = {"shards": list(map(str, shards)), "targets": list(map(str, targets))}
        failure = "cannot read the .bin weights"
        environment.interpreter.ask(runtime.guard, "unpickle", arguments, failure, CheckpointFailure, timeout=None)
        return targets

    return unpickle
