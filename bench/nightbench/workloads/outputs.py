"""Turns the result files that another program wrote, and what it printed, into a measurement."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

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
    keys: Sequence[str] = ("none",),
    printed: Reading | None = None,
) -> Measurement:
    """`expected` describes the files that must be there. A bad file fails the case, and the good ones are kept.

    `keys` are a suite's `key`. The default suits a program whose files name their own cases.
    """
    readings = _read(paths, keys, context)
    parts, own = [r for r in readings if r.name], [r for r in readings if not r.name]
    if not finished.ok:
        ending = context.failure(finished)
        if ending.status is Status.FAILED and (ran_out := next((r for r in own if r.status is Status.OOM), None)):
            ending = Measurement(Status.OOM, f"{ending.error}; {ran_out.error}")
        return Measurement(ending.status, ending.error, parts=parts)
    if expected and not paths:
        said = (last := finished.last_lines(1)) and f". Its last line: {last}"
        return Measurement(Status.FAILED, f"it exited 0, but wrote no {expected}{said}")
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
    from nightbench.formats.readers import read_files

    # The files are one process's, so their formats do not keep their cases apart.
    files, problems = read_files({p: p.relative_to(context.out) for p in paths}, keys, "the suite's `key`", "command")
    readings = [Reading(status=Status.FAILED, error=problem) for problem in problems]
    for path, reports in files.items():
        for report in reports:
            readings += report.readings
            for note in report.notes:
                context.runtime.console.warn(f"{path.name}: {note}")
    return readings


def _joined(readings: list[Reading]) -> Reading:
    from nightbench.formats.readers.report import Malformed, Quantity, add

    whole = Reading()
    problems = [reading for reading in readings if reading.status.has_failed]
    for reading in readings:
        whole.unread |= reading.unread
        for name, metric in reading.metrics.items():
            samples = (Quantity(sample, metric.unit) for sample in metric.samples)
            try:
                add(whole, name, samples, metric.unit, metric.better)
            except Malformed as error:
                problems.append(Reading(status=Status.FAILED, error=str(error)))
    if problems:
        whole.status = Status.OOM if any(problem.status is Status.OOM for problem in problems) else Status.FAILED
        whole.error = "; ".join(str(problem.error) for problem in problems)
    elif readings and all(reading.status is Status.SKIPPED for reading in readings):
        whole.status, whole.error = Status.SKIPPED, readings[0].error
    return whole
