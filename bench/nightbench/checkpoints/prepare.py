"""The checkpoint steps of a task: download, then convert, one process at a time per model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nightbench.base import files
from nightbench.base.console import Console
from nightbench.base.errors import CheckpointFailure, failing_as
from nightbench.checkpoints.convert import Unpickle, convert, is_converted
from nightbench.checkpoints.download import Copies, download, wanted_files
from nightbench.checkpoints.source import Source
from nightbench.guard.runtime import Runtime


@contextmanager
def alone_with(folder: Path, console: Console) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder / ".nightbench.lock", lambda: console.say(f"waiting for another run to leave {folder}")):
        yield


def fetch(source: Source, runtime: Runtime) -> None:
    copies = Copies(runtime.settings.checkpoint_dir, source.ref.model)
    if source.remote:
        with failing_as(CheckpointFailure, f"download to {source.folder}"), alone_with(source.folder, runtime.console):
            download(source, copies, runtime.console)
            if source.ref.revision:
                copies.remember(source.ref.revision, source.remote.commit)
    elif source.in_store:
        download(source, copies, runtime.console)


def make_pth(source: Source, runtime: Runtime, unpickle: Unpickle) -> None:
    if source.weights is None or is_converted(source.folder, source.weights, source.pth):
        runtime.console.say(f"already converted: {source.pth}")
        return
    with failing_as(CheckpointFailure, f"write {source.pth}"), alone_with(source.pth.parent, runtime.console):
        convert(source.folder, source.weights, source.architecture, source.pth, runtime, unpickle)


def describe_fetch(source: Source) -> str:
    if wanted := wanted_files(source):
        size = files.human_size(sum(file.size or 0 for file in wanted))
        names = ", ".join(file.name for file in wanted)
        return f"download {source.ref.model} at {source.commit} to {source.folder} ({size}): {names}"
    return f"use {source.folder}" + (f" at {source.commit}" if source.commit else "")


def describe_conversion(source: Source) -> str:
    if source.weights is None or (not source.remote and is_converted(source.folder, source.weights, source.pth)):
        return f"use {source.pth}, which is already converted"
    return f"convert to {source.pth}"
