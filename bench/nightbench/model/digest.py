"""All that a history needs of one run, small enough to keep in an index and quick to parse."""

import functools
import json
import statistics
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import TypeAdapter

from nightbench.base import files
from nightbench.model import units
from nightbench.model.dates import moment
from nightbench.model.run import INGESTED, CaseRecord, Run, Status, without_repeats
from nightbench.model.series import RunInfo, SeriesKey, Setting
from nightbench.model.units import Better

LARGEST_VALUE = 1e100  # it stands for all that are larger or not finite, with which sums and ratios overflow


class Column(NamedTuple):
    metric: str
    unit: str
    better: Better | None
    min_change: float | None
    basis: str


class Row(NamedTuple):
    """What stays the same in a case from night to night."""

    key: SeriesKey
    params: dict[str, object]
    measures: str
    version: int
    whole: int | None  # the row whose process reported this one
    columns: list[Column]


class Remark(NamedTuple):
    """Of a case that has more than numbers, or is not plainly ok."""

    status: Status = Status.OK
    flags: dict[str, str] = {}
    error: str | None = None
    clock: float | None = None
    was_finished: bool = False
    output: str = ""  # its digest


@dataclass
class Digest:
    run: RunInfo
    rows: bytes = b""  # compressed JSON. Most nights repeat it, so it is parsed once
    values: list[float] = field(default_factory=list)  # for each row, one for each of its columns
    remarks: dict[int, Remark] = field(default_factory=dict)  # by row


@functools.cache
def _rows() -> TypeAdapter[list[Row]]:
    return TypeAdapter(list[Row])


@functools.lru_cache(maxsize=256)
def parse_rows(packed: bytes) -> list[Row]:
    return _rows().validate_python(json.loads(zlib.decompress(packed)))


def describe(run: Run, folder: str = "") -> RunInfo:
    request, environment, machine, source = run.request, run.environment, run.machine, run.source
    suites = list(dict.fromkeys(case.suite for case in run.cases))
    asked = sorted(suites) if run.is_ingested else [request.suites, request.assignments, request.only, request.shard]
    track = [environment.name, run.variant, machine.gpu_models or machine.cpu, asked, request.python]
    changes = source.dirty and (source.changes or run.id)
    build = files.short_digest([environment.packages, source.sha, source.untracked, changes])
    has_run = any(case.device or case.status is not Status.FAILED for case in run.cases)
    return RunInfo(
        **run.model_dump(include={"id", "started", "group", "status", "error", "purpose"}),
        **source.model_dump(include={"branch", "sha", "repo_id", "dirty", "default_branch", "on_default_branch"}),
        time=moment(run.started).timestamp(),
        folder=folder or run.id,
        build=build if source.sha or environment.packages else "",
        hardware=run.hardware(),
        host=machine.host,
        driver=machine.driver,
        repo=source.repo or "",
        env=environment.name,
        variant=run.variant or "",
        packages=environment.packages,
        built=has_run or bool(environment.packages) or (run.is_ingested and not run.error),
        ingested=run.is_ingested and environment.name == INGESTED,
        file=environment.file,
        cwd=request.cwd,
        interpreter=run.interpreter_places(),
        gpus=machine.gpu_models,
        cpu=machine.cpu or "",
        machine=request.machine or "",
        track=files.short_digest(track),
        lane=files.short_digest([source.repo, track]),
        likeness=files.short_digest(
            [track[:3], machine.cpu, machine.driver, environment.python, environment.packages, environment.checkpoints]
        ),
        suites=suites,
        cases=dict(Counter(case.status for case in run.cases)),
        has_verdicts=bool(run.verdicts),
        has_telemetry=any(case.telemetry for case in run.cases),
    )


def digest(run: Run, folder: str = "") -> Digest:
    """A case counts once in a run, by the median of its processes."""
    identities = [(case.key, case.workload_version, case.device == "cpu") for case in run.cases]
    groups: dict[tuple[str, int, bool], list[CaseRecord]] = {}
    for identity, case in zip(identities, run.cases, strict=True):
        groups.setdefault(identity, []).append(case)
    numbers = {identity: number for number, identity in enumerate(groups)}
    wholes = dict(enumerate(numbers[identity] for identity in identities))
    found, rows, settings = Digest(describe(run, folder)), [], dict[object, Setting]()
    for number, ((measures, version, _), group) in enumerate(groups.items()):
        case = (entries := _speaking_for(group))[0]
        if (alike := (case.status, case.device, case.threads, case.pinning)) not in settings:
            settings[alike] = Setting.of(run, case)
        flags = case.flags if case.status is Status.OK else {}
        output = case.output.digest if case.output else ""
        remark = Remark(case.status, flags, case.error, case.clock_mhz, bool(case.finished_in), output)
        if remark != Remark():
            found.remarks[number] = remark
        medians = _medians(entries) if case.status is Status.OK else {}
        found.values += medians.values()
        whole = None if case.part_of is None else wholes.get(case.part_of)
        rows.append(Row(SeriesKey.of(settings[alike], case), case.params, measures, version, whole, list(medians)))
    found.rows = zlib.compress(json.dumps(rows, default=vars).encode(), 3)
    return found


def _speaking_for(entries: list[CaseRecord]) -> list[CaseRecord]:
    """Of a case that ran several times, the entries that count."""
    if good := [entry for entry in entries if entry.status is Status.OK]:
        good = without_repeats(good) or good  # a comparison's pairs are measured in another way
        return [entry for entry in good if not entry.flags] or good
    return [next((entry for entry in entries if entry.status.has_failed), entries[0])]


def _medians(entries: list[CaseRecord]) -> dict[Column, float]:
    found = {}
    for name, about in {name: metric for entry in entries for name, metric in entry.metrics.items()}.items():
        own = (metric for entry in entries if (metric := entry.metrics.get(name)) and metric.samples)
        if medians := [metric.median * scale for metric in own if (scale := units.factor(metric.unit, about.unit))]:
            value = statistics.median(medians)
            column = Column(name, about.unit, about.better, about.min_change, about.basis)
            found[column] = value if abs(value) < LARGEST_VALUE else LARGEST_VALUE
    return found
