"""All that histories need of one run, small enough to keep in an index and quick to parse."""

import json
import statistics
from typing import Any, NamedTuple, TypedDict

from nightbench.base import files
from nightbench.model import units
from nightbench.model.run import Better, CaseRecord, Run, Status, without_repeats

DIGEST_VERSION = 3
FINISHED_EARLIER = "finished earlier"  # the status of a case that --skip-finished has skipped
LARGEST_VALUE = 1e100  # it stands for all that are larger or not finite, with which sums and ratios overflow
_SELECTION = ("suites", "assignments", "only", "shard")


class Row(NamedTuple):
    """What stays the same in a case from night to night."""

    suite: str
    name: str
    params: dict[str, Any]
    key: str
    version: int
    device: str | None
    threads: int | None
    whole: int | None  # the row whose process reported this one
    metrics: list[tuple[str, str, Better | None, float | None]]  # name, unit, better, min_change


class Digest(TypedDict):
    id: str
    group: str
    started: str
    status: str
    error: str | None
    lane: str  # equal for runs that were asked for the same cases on the same kind of machine
    asked: str
    source: dict[str, Any]
    cwd: str | None  # none for another tool's output
    env: str
    variant: str
    built: bool
    packages: dict[str, str]
    python: str | None
    places: list[str]
    hardware: str
    gpus: str
    cpu: str
    host: str | None
    driver: str | None
    accelerator: str | None
    threads: int | None
    rows: str  # a list of `Row` as JSON. Most nights repeat it, so it is parsed once
    values: list[float]  # for each row, one for each of its metrics
    notes: list[tuple[int, str, str | None, dict[str, str]]]  # row, status, error, flags; unless it is plainly ok
    clocks: list[float | None]  # for each row, or empty


def digest(run: Run) -> Digest:
    """Raises LookupError, TypeError, AttributeError or ValueError for a damaged run."""
    request, environment, machine = run.request, run.environment, run.machine
    selection = (
        [getattr(request, key) for key in _SELECTION] if not run.is_ingested else sorted({c.suite for c in run.cases})
    )
    asked = files.short_digest([selection, request.python])
    gpus, cpu, variant = run.machine.gpu_models, machine.cpu or "", run.variant or ""
    ran = any(case.device is not None or case.status is not Status.FAILED for case in run.cases)
    found = Digest(
        id=run.id,
        group=run.group or run.id,
        started=run.started,
        status=run.status,
        error=run.error,
        lane=files.short_digest([run.source.repo, environment.name, variant, gpus or cpu, asked]),
        asked=asked,
        source=run.source.as_json(),
        cwd=None if run.is_ingested else request.cwd or "",
        env=environment.name,
        variant=variant,
        built=ran or bool(environment.packages) or (run.is_ingested and not run.error),
        packages=dict(environment.packages or {}),
        python=run.environment.minor_python,
        places=run.interpreter_places(),
        hardware=run.hardware(),
        gpus=gpus,
        cpu=cpu,
        host=machine.host,
        driver=machine.driver,
        accelerator=run.accelerator,
        threads=run.threads(),
        rows="",
        values=[],
        notes=[],
        clocks=[],
    )
    _add_cases(run.cases, found)
    return found


def _add_cases(cases: list[CaseRecord], found: Digest) -> None:
    keys = [(case.key, case.workload_version, case.device == "cpu") for case in cases]
    groups: dict[tuple[str, int, bool], list[CaseRecord]] = {}
    for key, case in zip(keys, cases, strict=True):
        groups.setdefault(key, []).append(case)
    numbers, rows = {key: number for number, key in enumerate(groups)}, []
    for number, ((text, version, _), entries) in enumerate(groups.items()):
        counted = _counted(entries)
        case = counted[0]
        status = FINISHED_EARLIER if case.finished_in is not None else case.status
        if status != "ok" or case.flags:
            flags = case.flags or {} if status == "ok" else {}
            found["notes"].append((number, status, case.error, flags))
        found["clocks"].append(case.clock_mhz)
        whole = numbers[keys[case.part_of]] if case.part_of is not None and 0 <= case.part_of < len(keys) else None
        metrics = _add_values(counted, found) if status == "ok" else []
        about = (text, version, case.device, case.threads, whole, metrics)
        rows.append(Row(case.suite, case.name, case.params, *about))
    found["rows"] = json.dumps(rows, separators=(",", ":"))
    if not any(found["clocks"]):
        found["clocks"] = []


def _counted(entries: list[CaseRecord]) -> list[CaseRecord]:
    """Of a case that ran several times: those that speak for it."""
    if good := [entry for entry in entries if entry.status is Status.OK]:
        good = without_repeats(good) or good  # a comparison's pairs are measured in another way
        return [entry for entry in good if not entry.flags] or good
    return [next((entry for entry in entries if entry.status.has_failed), entries[0])]


def _add_values(entries: list[CaseRecord], found: Digest) -> list[tuple[str, str, Better | None, float | None]]:
    """A case counts once in a run, by the median of its processes."""
    metrics = []
    for name, about in {name: metric for entry in entries for name, metric in entry.metrics.items()}.items():
        medians = [
            metric.median * scale
            for entry in entries
            if (metric := entry.metrics.get(name))
            and metric.samples
            and (scale := units.factor(metric.unit, about.unit))
        ]
        if medians:
            value = statistics.median(medians)
            found["values"].append(value if abs(value) < LARGEST_VALUE else LARGEST_VALUE)
            metrics.append((name, about.unit, about.better, about.min_change))
    return metrics
