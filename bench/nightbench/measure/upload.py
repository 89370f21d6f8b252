"""Sends runs to their destinations. One that fails does not stop the others."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nightbench.base.errors import UploadFailure
from nightbench.base.files import human_size
from nightbench.formats.destination import Destination
from nightbench.guard.runtime import Runtime
from nightbench.history.access import note_uploads
from nightbench.history.ci_job import describe_ci
from nightbench.measure.source import describe_source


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
    if runs and destinations:
        runtime.console.step("Upload")
    uploads: list[dict[str, object]] = []
    problems = []
    for destination in destinations:
        arrived = []
        for run in runs:
            again = ""
            try:
                items = destination.items(run)
                command = shlex.join(["upload", "--run", str(run), "--to", str(destination)])
                again = f". The run is safe; repeat with `{command}`"
                sent = destination.store.send(items, run.name, runtime.guard) if items else 0
            except UploadFailure as failure:
                problems.append(f"{failure}{again}")
            else:
                arrived.append(run)
                runtime.console.say(
                    f"{run.name} to {destination}: {f'files sent: {sent}' if sent else 'already there'}"
                )
                uploads.append(
                    {"run": run.name, "to": str(destination), "files_sent": sent, "keys": [item.key for item in items]}
                )
        if arrived and str(destination) == (runtime.settings.remote_results or "").rstrip("/"):
            note_uploads(arrived, runtime)
    if problems:
        raise UploadFailure("\n".join(problems))
    return uploads
