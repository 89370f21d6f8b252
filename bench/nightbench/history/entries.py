"""What the index holds of one run. All of it is derived from the run's record."""

import json
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import pydantic_core

from nightbench.base import files
from nightbench.base.errors import BadInput, failing_as
from nightbench.history import store
from nightbench.history.bulk import has_telemetry
from nightbench.history.digest import DIGEST_VERSION, digest
from nightbench.model.conditions import hardware_of
from nightbench.model.run import RunRecord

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


def parse_quickly(text: bytes) -> Any:
    try:
        return pydantic_core.from_json(text, cache_strings="keys")  # twice as fast as json
    except ValueError:
        return json.loads(text)  # takes a BOM too, and the lone surrogates of a file name that is not UTF-8


def likeness(run: RunRecord) -> str:
    """Runs that differ in this did not measure with the same packages, models and hardware."""
    environment = [run["environment"].get(key) for key in ("name", "python", "packages", "checkpoints")]
    gpus = [gpu["name"] for gpu in run["machine"].get("gpus") or []]
    return files.short_digest([environment, run.get("variant"), gpus, *map(run["machine"].get, ("cpu", "driver"))])


def summary_of(run: RunRecord) -> Summary:
    return Summary(
        id=run["id"],
        started=run["started"],
        status=run["status"],
        purpose=run.get("purpose"),
        group=run.get("group"),
        env=run["environment"]["name"],
        variant=run.get("variant"),
        hardware=hardware_of(run),
        repo=run["source"].get("repo"),
        branch=run["source"].get("branch"),
        sha=run["source"].get("sha"),
        suites=list(dict.fromkeys(case["suite"] for case in run["cases"])),
        cases=dict(Counter(case["status"] for case in run["cases"])),
        has_verdicts=bool(run.get("verdicts")),
        has_telemetry=has_telemetry(run),
        likeness=likeness(run),
    )


def read_entry(folder: Path) -> Entry:
    with failing_as(BadInput, f"read the run {folder}"):
        run = store.read_run(folder, parse_quickly)
    try:
        found = None if run["status"] == "running" else digest(run)
        head = Head(run["id"], run["started"], found["lane"] if found and "purpose" not in run else "")
        return Entry(_encoded(head), _encoded(summary_of(run)), zlib.compress(_encoded(found), 3))
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        raise BadInput(f"{folder / store.RECORD} is damaged: {error!r}") from error


def _encoded(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()
