"""What the index holds of one run. All of it is derived from the run's record."""

import json
import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple, TypedDict

from nightbench.base import files
from nightbench.base.errors import BadInput, failing_as
from nightbench.history import store
from nightbench.history.bulk import has_telemetry
from nightbench.model.digest import DIGEST_VERSION, digest
from nightbench.model.run import Run, RunStatus

# In the names of index files, so that releases which derive other things keep apart. Raise it with any change here.
VERSION = f"1.{DIGEST_VERSION}"


class Head(NamedTuple):
    id: str
    started: str
    lane: str  # empty for a run that is no part of the history


class Summary(TypedDict):
    id: str
    started: str
    status: str
    purpose: str | None
    group: str | None
    env: str
    variant: str | None
    hardware: str
    repo: str | None
    branch: str | None
    sha: str | None
    suites: list[str]
    cases: dict[str, int]  # how many have each status
    has_verdicts: bool
    has_telemetry: bool
    likeness: str


class Entry(NamedTuple):
    head: bytes  # JSON
    summary: bytes  # JSON
    digest: bytes  # compressed JSON


def likeness(run: Run) -> str:
    """Runs that differ in this did not measure with the same packages, models and hardware."""
    environment = run.environment.model_dump(include={"name", "python", "packages", "checkpoints"})
    gpus = [gpu.name for gpu in run.machine.gpus or []]
    return files.short_digest([environment, run.variant, gpus, run.machine.cpu, run.machine.driver])


def summary_of(run: Run) -> Summary:
    return Summary(
        id=run.id,
        started=run.started,
        status=run.status,
        purpose=run.purpose,
        group=run.group,
        env=run.environment.name,
        variant=run.variant,
        hardware=run.hardware(),
        repo=run.source.repo,
        branch=run.source.branch,
        sha=run.source.sha,
        suites=list(dict.fromkeys(case.suite for case in run.cases)),
        cases=dict(Counter(case.status for case in run.cases)),
        has_verdicts=bool(run.verdicts),
        has_telemetry=has_telemetry(run),
        likeness=likeness(run),
    )


def read_entry(folder: Path) -> Entry:
    with failing_as(BadInput, f"read the run {folder}"):
        run = store.read_run(folder)
    try:
        found = None if run.status is RunStatus.RUNNING else digest(run)
        head = Head(run.id, run.started, found["lane"] if found and run.purpose is None else "")
        return Entry(_encoded(head), _encoded(summary_of(run)), zlib.compress(_encoded(found), 3))
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise BadInput(f"{folder / store.RECORD} is damaged: {error!r}") from error


def _encoded(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
