"""Turns the result files that another program wrote, and what it printed, into a measurement."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput
from nightbench.guard.command import Finished
from nightbench.model.run import Metric, Reading, Status
from nightbench.workloads.base import Measurement

if TYPE_CHECKING:
    from nightbench.workloads.context import CaseContext


def measurement_from_files(
    finished: Finished,
    paths: list[Path],
    expected: str | None,
    context: "CaseContext",
    keys: Sequence[str] = (),
    printed: Reading | None = None,
) -> Measurement:
    """`expected` describes the files that must be there. A bad file fails the case, and the good ones are kept."""
    readings = _read(paths, keys, context)
    parts, own = [r for r in readings if r.name], [r for r in readings if not r.name]
    if not finished.ok:
        ending = context.failure(finished)
        if ending.status == "failed" and (ran_out := next((r for r in own if r.status == "oom"), None)):
            ending = Measurement(Status.OOM, f"{ending.error}; {ran_out.error}")
        return Measurement(ending.status, ending.error, parts=parts)
    if expected and not paths:
        said = finished.last_lines(1)
        return Measurement(
            Status.FAILED, f"it exited 0, but wrote no {expected}" + (said and f". Its last line: {said}")
        )
    _warn_of_pooling(own, context)
    whole = _joined([printed, *own] if printed else own)
    if whole.status is not Status.SKIPPED:
        whole.metrics.setdefault("wall time", Metric(unit="s", better="lower", samples=[finished.seconds]))
    return Measurement(
        whole.status, whole.error, whole.metrics, {"unread": whole.unread} if whole.unread else {}, parts
    )


def _read(paths: list[Path], keys: Sequence[str], context: "CaseContext") -> list[Reading]:
    """A file that cannot be read gives a failed reading."""
    if not paths:
        return []
    from nightbench.formats.readers import check_keys, read_results

    reports, problems = [], []
    for path in paths:
        try:
            reports += (found := read_results(path, keys))
        except BadInput as error:
            problems.append(Reading(status=Status.FAILED, error=str(error)))
            continue
        for note in (note for report in found for note in report.notes):
            context.runtime.console.warn(f"{path.name}: {note}")
    if any(reading.status is Status.OK for report in reports for reading in report.readings):
        check_keys(keys, reports, "the suite's `key`")
    return problems + [reading for report in reports for reading in report.readings]


def _warn_of_pooling(readings: list[Reading], context: "CaseContext") -> None:
    """Files that name no case are samples of one, which is wrong if each holds another size."""
    values: dict[str, set[float]] = {}
    for reading in readings:
        for name, value in _lone_whole_numbers(reading.metrics).items():
            values.setdefault(name, set()).add(value)
    for name in (name for name, seen in values.items() if len(seen) > 1):
        context.runtime.console.warn(
            f"took '{name}' for a result, so the files that differ in it are samples of one case. "
            f'If it is a setting, write key = ["{name}"] in the suite, as for --key'
        )


def _lone_whole_numbers(metrics: Mapping[str, Metric]) -> dict[str, float]:
    lone = {name: m.samples[0] for name, m in metrics.items() if not m.better and len(m.samples) == 1}
    return {name: value for name, value in lone.items() if value.is_integer()}


def _joined(readings: list[Reading]) -> Reading:
    from nightbench.formats.readers.report import Malformed, Quantity, add

    whole = Reading()
    problems = [reading for reading in readings if reading.status.has_failed]
    for reading in readings:
        whole.unread |= reading.unread
        for name, metric in reading.metrics.items():
            try:
                add(
                    whole,
                    name,
                    (Quantity(sample, metric.unit) for sample in metric.samples),
                    metric.unit,
                    metric.better,
                )
            except Malformed as error:
                problems.append(Reading(status=Status.FAILED, error=str(error)))
    if problems:
        whole.status = Status.OOM if any(problem.status is Status.OOM for problem in problems) else Status.FAILED
        whole.error = "; ".join(str(problem.error) for problem in problems)
    elif readings and all(reading.status is Status.SKIPPED for reading in readings):
        whole.status, whole.error = Status.SKIPPED, readings[0].error
    return whole
