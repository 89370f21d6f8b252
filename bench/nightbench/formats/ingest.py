"""Turns the reports of other tools into runs: gives each its date, and finds those that are stored already."""

import fnmatch
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput
from nightbench.formats.readers import date_in, files_by_series
from nightbench.formats.readers.report import Report, as_direction
from nightbench.history import store
from nightbench.model import run as records
from nightbench.model.dates import moment
from nightbench.model.run import INGESTED, CaseRecord, Run, SourceRecord
from nightbench.model.work import as_output


def set_directions(cases: list[CaseRecord], rules: Sequence[str]) -> set[str]:
    """A rule is `higher` or `lower` for the metrics that have no direction, or `GLOB=higher` for any.

    Returns the rules that fitted a metric.
    """
    used = set()
    for rule in rules:
        pattern, _, word = rule.rpartition("=")
        if not (better := as_direction(word)):
            raise BadInput(f"--better takes higher, lower or GLOB=higher, not {rule!r}")
        for name, metric in (pair for case in cases for pair in case.metrics.items()):
            if (name == pattern or fnmatch.fnmatchcase(name, pattern)) if pattern else metric.better is None:
                metric.better = better
                used.add(rule)
    return used


class Importer:
    """Makes runs for the store in `results`. A file that is read twice gives the same run."""

    def __init__(self, results: Path, project: SourceRecord) -> None:
        self._results, self._project, self.stored = results, project, set(store.folder_names(results))
        self.outdated: set[str] = set()  # the stored runs whose cases had other parameters than they have now

    def runs_of(self, reports: dict[Path, list[Report]], names: Mapping[Path, Path]) -> dict[Path, list[Run]]:
        """By file. It empties `reports`, as a long history does not fit into memory twice."""
        series = [paths for _, paths in files_by_series(reports)]
        runs: dict[Path, list[Run]] = {}
        for path, own in reports.items():
            runs[path] = [self._run_of(own.pop(0), path, names[path]) for _ in range(len(own))]
        for paths in series:
            self._check_order([(runs[path][0], path) for path in paths])
        return runs

    def _run_of(self, report: Report, path: Path, name: Path) -> Run:
        """Its date is the report's own, or else the one in `name`, or else the file's modification time."""
        changed = report.started or datetime.fromtimestamp(path.stat().st_mtime, UTC)
        started = report.started or date_in(name) or changed
        run = _run(report, path, started, self._project)
        if run.id in self.stored:
            return run
        # Another release may have read the same numbers with other units or parameters, and so under another id.
        for earlier in (earlier for when in {started, changed} for earlier in self._runs_like(run, when)):
            if _samples(earlier) == _samples(run):
                if [case.key for case in earlier.cases] != [case.key for case in run.cases]:
                    self.outdated.add(earlier.id)
                return run.model_copy(update=earlier.model_dump(include={"id", "group", "started", "finished"}))
        # A file that is written again under one name, such as `model-2024-05-13.json`, is not dated by that name.
        return _run(report, path, changed, self._project) if self._runs_like(run, started) else run

    def _runs_like(self, run: Run, when: datetime) -> list[Run]:
        """The stored runs of that time that came from a file of the same name, and have the same cases."""
        found, start = [], store.new_id(run.cases[0].suite, when).rpartition("-")[0]
        for name in (name for name in self.stored if name.rpartition("-")[0] == start):
            with suppress(BadInput):
                found.append(store.read_run(self._results / name))
        return [other for other in found if _origin(other) == _origin(run)]

    def _check_order(self, nights: list[tuple[Run, Path]]) -> None:
        """A clone or a copy gives all files one modification time, which would leave their order to chance."""
        new = {run.id: (moment(run.started), path) for run, path in nights if run.id not in self.stored}
        for (earlier, first), (later, second) in itertools.pairwise(sorted(new.values())):
            if (later - earlier).total_seconds() < 1:
                raise BadInput(
                    f"{first} and {second} are of the same second, so their order is unknown. Name each file after "
                    "its time, as in 2026-12-01.json or 2026-12-01T0200.json, or set its modification time"
                )


def _origin(run: Run) -> object:
    return run.environment.file, run.hardware(), [case.name for case in run.cases]


def _samples(run: Run) -> object:
    return [(case.status, [metric.samples for metric in case.metrics.values()]) for case in run.cases]


def _run(report: Report, path: Path, started: datetime, project: SourceRecord) -> Run:
    run_id, source = store.new_id(report.suite, started, _digest(report, started)), report.source.as_json()
    # A file with a date or a commit of its own says nothing about the commit that is checked out today.
    if report.started or any(source.values()):
        unknown = SourceRecord(repo=project.repo, branch=None, sha=None, dirty=False)
        project = unknown.model_copy(update={key: value for key, value in source.items() if value})
    gpus = [records.GpuRecord(name=report.gpu)] if report.gpu else []
    run = Run(
        format=records.FORMAT,
        id=run_id,
        group=run_id,
        variant=None,
        status=records.RunStatus.RUNNING,
        error=None,
        started=started.isoformat(timespec="milliseconds"),
        request=records.RequestRecord(),
        environment=records.EnvironmentRecord(
            name=INGESTED, python=report.python, packages=report.packages, file=path.name
        ),
        machine=records.MachineRecord(cpu=report.cpu, gpus=gpus, clock_policy="unknown"),
        source=project,
        warnings=[f"{path.name}: {note}" for note in report.notes],
        cases=[_case(report.suite, reading) for reading in report.readings],
    )
    run.conclude(run.started)
    return run


def _digest(report: Report, started: datetime) -> str:
    """Stored runs have it in their ids, so what goes into it must stay as it is."""
    readings = [
        {name: getattr(reading, name) for name in ("name", "params", "unread", "status", "error")}
        | {"metrics": {name: metric.as_json() for name, metric in reading.metrics.items()}}
        for reading in report.readings
    ]
    content = {name: getattr(report, name) for name in ("suite", "started", "cpu", "gpu", "python", "packages")}
    return files.short_digest([content | {"source": report.source.as_json(), "readings": readings}, started])


def _case(suite: str, reading: records.Reading) -> CaseRecord:
    case = CaseRecord(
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
    if output := as_output(reading.work):
        case.output = output
    return case
