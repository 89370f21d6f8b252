"""Sends runs to their destinations. One that fails does not stop the others."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nightbench.base.errors import UploadFailure
from nightbench.base.files import human_size
from nightbench.formats.destination import Destination
from nightbench.guard.runtime import Runtime
from nightbench.history.access import note_uploads, open_mirror
from nightbench.history.ci_job import describe_ci
from nightbench.measure.source import describe_source
from nightbench.stores.base import Item


def checked_destinations(urls: Sequence[str], flags: Mapping[str, Any], runtime: Runtime) -> list[Destination]:
    destinations = [Destination.parse(url, flags) for url in urls]
    in_buckets = any(destination.store.is_bucket for destination in destinations)
    repo = describe_ci().repo or (describe_source(runtime).repo if in_buckets else "")
    for destination in destinations:
        destination.store.attach(runtime)
        destination.check(repo or "", may_write=runtime.guard.journal is not None)
    return destinations


def history_destinations(runtime: Runtime) -> list[Destination]:
    """The bucket or branch that `--results` names, if it names one."""
    remote = runtime.settings.remote_results
    return checked_destinations([remote] if remote else [], {}, runtime)


def describe_uploads(run: Path, destinations: list[Destination]) -> list[str]:
    return [f"{to.store}/{item.key} ({human_size(item.size)})" for to in destinations for item in to.items(run)]


def upload_runs(runs: list[Path], destinations: list[Destination], runtime: Runtime) -> list[dict[str, object]]:
    """The history also gets whatever an earlier task failed to send it."""
    if runs and destinations:
        runtime.console.step("Upload")
    uploads: list[dict[str, object]] = []
    problems = []
    for destination in destinations:
        try:
            uploads += _send(runs, destination, runtime)
            if runs and _is_history(destination, runtime):
                send_unsent(runtime)
        except UploadFailure as failure:
            problems.append(str(failure))
    if problems:
        raise UploadFailure("\n".join(problems))
    return uploads


def send_unsent(runtime: Runtime) -> None:
    """Sends a remote history the runs and then the notes that only its mirror has."""
    if not (mirror := open_mirror(runtime)):
        return
    with mirror.held():
        runs = mirror.unsent_runs()
    _send(runs, Destination(mirror.remote), runtime)
    with mirror.held():
        if keys := mirror.unsent_notes():
            mirror.remote.send([Item(key, mirror.folder / key) for key in keys], keys[-1], runtime.guard)
            mirror.note_sent(keys)


def _is_history(destination: Destination, runtime: Runtime) -> bool:
    return str(destination) == (runtime.settings.remote_results or "").rstrip("/")


def _send(runs: list[Path], destination: Destination, runtime: Runtime) -> list[dict[str, object]]:
    arrived, uploads, problems = [], [], []
    for run in runs:
        again = ""
        try:
            items = destination.items(run)
            command = shlex.join(["upload", "--run", str(run), "--to", str(destination)])
            again = f". The run is safe; repeat with `{command}`"
            sent = destination.store.send(items, run.name, runtime.guard) if items else 0
        except UploadFailure as failure:
            problems.append(f"{failure}{again}")
            continue
        arrived.append(run)
        runtime.console.say(f"{run.name} to {destination}: {f'files sent: {sent}' if sent else 'already there'}")
        uploads.append({"run": run.name, "to": str(destination), "files_sent": sent, "keys": [i.key for i in items]})
    if arrived and _is_history(destination, runtime):
        note_uploads(arrived, runtime)
    if problems:
        raise UploadFailure("\n".join(problems))
    return uploads
