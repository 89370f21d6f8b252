"""The run record, format 1. docs/results.md describes each field."""

import json
from dataclasses import dataclass, field
from typing import Any, NotRequired

from typing_extensions import TypedDict  # before Python 3.12, pydantic makes a schema only of this one

FORMAT = 1
RECORD = "run.json"
FAILED_STATUSES = ("failed", "oom", "timeout")
UNFINISHED_STATUSES = ("pending", "interrupted")
# Parameters that leave the measured work as it is.
_NOT_MEASURED = ("profile", "max_seconds", "num_samples", "machine", "install")
_NOT_MEASURED_IN_USERS_CODE = {
    **dict.fromkeys(("command", "ingest", "pytest-benchmark", "asv"), ()),
    "function": ("profile", "max_seconds"),
}


class Metric(TypedDict):
    unit: str
    better: str | None
    samples: list[float]
    min_change: NotRequired[float]


@dataclass
class Reading:
    """One benchmark in another tool's output. With no name, it is the whole of that output."""

    name: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)  # by metric, what stood in the place of a number
    status: str = "ok"
    error: str | None = None


class CaseRecord(TypedDict):
    suite: str
    name: str
    workload: str
    workload_version: int
    params: dict[str, Any]
    status: str
    error: str | None
    metrics: dict[str, Metric]
    started: NotRequired[str]
    seconds: NotRequired[float]
    device: NotRequired[str]
    threads: NotRequired[int]  # torch's, as the case's process began
    clock_mhz: NotRequired[float]  # the median SM clock while the case was timed
    log: NotRequired[str]
    details: NotRequired[dict[str, Any]]
    flags: NotRequired[dict[str, str]]
    telemetry: NotRequired[dict[str, Any]]
    part_of: NotRequired[int]  # the index of the entry whose process reported this one
    pair: NotRequired[int]  # in a comparison, equal in the two entries that were measured side by side
    finished_in: NotRequired[str]  # the run that made --skip-finished skip it


class RunRecord(TypedDict):
    format: int
    id: str
    group: str
    variant: str | None
    status: str
    error: str | None
    started: str
    finished: str | None
    request: dict[str, Any]
    environment: dict[str, Any]
    machine: dict[str, Any]
    source: dict[str, Any]
    warnings: list[str]
    cases: list[CaseRecord]
    ci: NotRequired[dict[str, Any]]
    purpose: NotRequired[str]  # `compare` or `bisect`, for runs that are no part of the history
    resumed: NotRequired[list[str]]
    verdicts: NotRequired[list[dict[str, Any]]]  # in the second run of a swap
    speedups: NotRequired[dict[str, dict[str, float]]]


def title_of(case: CaseRecord) -> str:
    return case["name"] if case["name"] == case["suite"] else f"{case['suite']}/{case['name']}"


def case_key(case: CaseRecord) -> str:
    """Equal for entries that measure the same thing."""
    ignored = _NOT_MEASURED_IN_USERS_CODE.get(case.get("workload", ""), _NOT_MEASURED)
    params = {key: value for key, value in case["params"].items() if key not in ignored}
    return json.dumps([case["suite"], case["name"], params], sort_keys=True)


def without_repeats(cases: list[CaseRecord]) -> list[CaseRecord]:
    """What a comparison measured again serves its verdicts, and is neither shown nor published."""
    return [case for case in cases if not case.get("pair")]


def status_from_cases(cases: list[CaseRecord]) -> str:
    statuses = {"ok" if "finished_in" in case else case["status"] for case in cases}
    if statuses.intersection(UNFINISHED_STATUSES):
        return "interrupted"
    return "ok" if "ok" in statuses and statuses.isdisjoint(FAILED_STATUSES) else "failed"


def comes_and_goes(metric: str) -> bool:
    """A case has one of the two compile times, as its cache decides."""
    return metric in ("compile time", "compile time (cached)")
