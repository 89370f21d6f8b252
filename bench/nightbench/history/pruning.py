"""Removes the bulk of old runs, here and in a remote history: logs, traces and telemetry. Every number stays."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import RunFailure, failing_as
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.access import open_history, open_mirror
from nightbench.history.mirror import Mirror, record_key
from nightbench.model.run import Run
from nightbench.stores.base import Item

_LOG_OR_TRACE = re.compile(
    r"(^|/)(log\.txt|[^/]*\.(log|nsys-rep|ncu-rep|qdrep|pftrace)|([^/]*[._-])?trace([._-]?\d+)*\.json)(\.gz)?$"
)
_BATCH = 50


def without_telemetry(run: Run) -> object:
    """The run's document. The flags that were derived from the telemetry stay."""
    return run.model_copy(update={"cases": [case.without("telemetry") for case in run.cases]}).as_json()


@dataclass(frozen=True)
class Bulk:
    here: list[str]  # logs and traces, as keys
    remote: list[str]
    telemetry: list[str]  # the runs whose records hold some

    @property
    def files(self) -> set[str]:
        return {*self.here, *self.remote}

    @property
    def runs(self) -> list[str]:
        return sorted({key.partition("/")[0] for key in self.files}.union(self.telemetry))


def find_bulk(before: datetime, runtime: Runtime) -> Bulk:
    with open_history(runtime) as index:
        runs = {index.results / run.folder: run for run in index.runs() if run.time < before.timestamp()}
    closed = {folder: run for folder, run in runs.items() if not (folder / store.SIDE_FILE).exists()}
    mirror = open_mirror(runtime)
    remote = mirror.remote.keys([folder.name for folder in closed]) if mirror else []
    return Bulk(
        here=[key for folder in closed for key in _keys_here(folder) if _LOG_OR_TRACE.search(key)],
        remote=list(filter(_LOG_OR_TRACE.search, remote)),
        telemetry=[folder.name for folder, run in closed.items() if run.has_telemetry],
    )


def _keys_here(folder: Path) -> Iterator[str]:
    """Links to folders are not followed: what they lead to is not the run's."""
    for parent, _, names in os.walk(folder):
        yield from (str(Path(parent, name).relative_to(folder.parent)) for name in names)


def remove_bulk(bulk: Bulk, runtime: Runtime) -> None:
    results, mirror = runtime.settings.results, open_mirror(runtime)
    with failing_as(RunFailure, f"prune the runs in {results}"):
        if mirror and bulk.remote:
            mirror.remote.delete(bulk.remote)
        for key in bulk.here:
            (results / key).unlink(missing_ok=True)
        records = list(map(record_key, bulk.telemetry))
        if mirror:
            for start in range(0, len(records), _BATCH):
                _slim_in_mirror(records[start : start + _BATCH], mirror)
        else:
            for key in records:
                files.write_atomically(results / key, _slimmed(results / key))
    if mirror:
        with open_history(runtime):
            pass  # this brings the remote's index up to date


def _slim_in_mirror(keys: list[str], mirror: Mirror) -> None:
    with mirror.held():
        remote = mirror.fetch(keys)  # anew, so that a stale copy never replaces a record
        sent = [key for key in remote if not mirror.is_unsent(key)]
        records = {key: _slimmed(mirror.folder / key) for key in keys if key in sent or mirror.is_unsent(key)}
        if sent:
            items = [Item(key, records[key].encode()) for key in sent]
            mirror.remote.send(items, "records without their telemetry", mirror.runtime.guard)
        for key, text in records.items():
            files.write_atomically(mirror.folder / key, text)
        mirror.note_sent(sent)


def _slimmed(record: Path) -> str:
    return json.dumps(without_telemetry(store.read_run(record.parent)), indent=1) + "\n"
