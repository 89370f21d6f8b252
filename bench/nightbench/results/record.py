"""The run record, format 1. docs/results.md describes each field."""

from typing import Any, NotRequired, TypedDict

FORMAT = 1
FAILED_STATUSES = ("failed", "oom", "timeout")
UNFINISHED_STATUSES = ("pending", "interrupted")


class Metric(TypedDict):
    unit: str
    better: str | None
    samples: list[float]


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
    log: NotRequired[str]
    details: NotRequired[dict[str, Any]]
    flags: NotRequired[dict[str, str]]
    telemetry: NotRequired[dict[str, Any]]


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


def title_of(case: CaseRecord) -> str:
    return case["name"] if case["name"] == case["suite"] else f"{case['suite']}/{case['name']}"


def status_from_cases(cases: list[CaseRecord]) -> str:
    statuses = {case["status"] for case in cases}
    if statuses.intersection(UNFINISHED_STATUSES):
        return "interrupted"
    return "ok" if "ok" in statuses and statuses.isdisjoint(FAILED_STATUSES) else "failed"
