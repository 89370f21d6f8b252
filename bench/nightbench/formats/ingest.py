"""A report of another tool as a run record."""

import fnmatch
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import BadInput
from nightbench.formats.readers.report import Report
from nightbench.history.store import new_id
from nightbench.model.run import (
    FORMAT,
    INGESTED,
    CaseRecord,
    EnvironmentRecord,
    GpuRecord,
    MachineRecord,
    Reading,
    RequestRecord,
    Run,
    RunStatus,
    SourceRecord,
)

_CONTENT = ("suite", "started", "source", "cpu", "gpu", "python", "packages")


def set_directions(cases: list[CaseRecord], rules: Sequence[str]) -> set[str]:
    """A rule is `higher` or `lower` for the metrics that have no direction, or `GLOB=higher` for any.

    Returns the rules that fitted a metric.
    """
    used = set()
    for rule in rules:
        pattern, _, better = rule.rpartition("=")
        if better not in ("higher", "lower"):
            raise BadInput(f"--better takes higher, lower or GLOB=higher, not {rule!r}")
        for case in cases:
            for name, metric in case.metrics.items():
                if (name == pattern or fnmatch.fnmatchcase(name, pattern)) if pattern else metric.better is None:
                    metric.better = "higher" if better == "higher" else "lower"
                    used.add(rule)
    return used


def run_from_report(report: Report, path: Path, project: SourceRecord) -> Run:
    """The id follows from the content and its date, so that a file which is read twice is stored once."""
    started = report.started or datetime.fromtimestamp(path.stat().st_mtime, UTC)
    run_id = new_id(report.suite, started, files.short_digest([_content(report), started]))
    cases = [_case(report.suite, reading) for reading in report.readings]
    # A file with a date or a commit of its own says nothing about the commit that is checked out today.
    is_ours = report.started is None and not any(report.source.values())
    unknown = {"repo": project.repo, "branch": None, "sha": None, "dirty": False}
    run = Run(
        format=FORMAT,
        id=run_id,
        group=run_id,
        variant=None,
        status=RunStatus.RUNNING,
        error=None,
        started=started.isoformat(timespec="milliseconds"),
        request=RequestRecord(),
        environment=EnvironmentRecord(name=INGESTED, python=report.python, packages=report.packages, file=path.name),
        machine=MachineRecord(
            cpu=report.cpu, gpus=[GpuRecord(name=report.gpu)] if report.gpu else [], clock_policy="unknown"
        ),
        source=project
        if is_ours
        else SourceRecord.model_validate(unknown | {k: v for k, v in report.source.items() if v}),
        warnings=[f"{path.name}: {note}" for note in report.notes],
        cases=cases,
    )
    run.conclude(run.started)
    return run


def _content(report: Report) -> dict[str, Any]:
    return {name: getattr(report, name) for name in _CONTENT} | {
        "readings": [vars(r) | {"metrics": {n: m.as_json() for n, m in r.metrics.items()}} for r in report.readings]
    }


def _case(suite: str, reading: Reading) -> CaseRecord:
    return CaseRecord(
        suite=suite,
        name=reading.name or suite,
        workload=INGESTED,
        workload_version=1,
        params=reading.params,
        status=reading.status,
        error=reading.error,
        metrics=reading.metrics,
        details={"unread": reading.unread},
    )
