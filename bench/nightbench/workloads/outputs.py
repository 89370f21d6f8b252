"""Turns the result files that another program wrote into a measurement."""

from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.errors import BadInput
from nightbench.guard.command import Finished
from nightbench.results.record import Metric, Reading
from nightbench.workloads.base import Measurement

if TYPE_CHECKING:
    from nightbench.runner.context import CaseContext


def measurement_from_files(
    finished: Finished, paths: list[Path], expected: str | None, context: "CaseContext"
) -> Measurement:
    """`expected` describes the files that must be there. A bad file fails the case, and the good ones are kept."""
    readings, problems = _read(paths)
    parts = [reading for reading in readings if reading.name]
    if not finished.ok:
        ending = context.failure(finished)
        return Measurement(ending.status, ending.error, parts=parts)
    if expected and not paths:
        said = finished.last_lines(1)
        return Measurement("failed", f"it exited 0, but wrote no {expected}" + (said and f". Its last line: {said}"))
    metrics: dict[str, Metric] = {}
    unread: dict[str, str] = {}
    for reading in (reading for reading in readings if not reading.name):
        problems += [reading.error] if reading.error else []
        unread |= reading.unread
        for name, metric in reading.metrics.items():
            if metrics.setdefault(name, metric | {"samples": []})["unit"] == metric["unit"]:
                metrics[name]["samples"] += metric["samples"]
            else:
                problems.append(f"'{name}' comes in two units: {metrics[name]['unit']} and {metric['unit']}")
    metrics.setdefault("wall time", Metric(unit="s", better="lower", samples=[finished.seconds]))
    details = {"unread": unread} if unread else {}
    return Measurement("failed" if problems else "ok", "; ".join(problems) or None, metrics, details, parts)


def _read(paths: list[Path]) -> tuple[list[Reading], list[str]]:
    readings, problems = [], []
    for path in paths:
        from nightbench.results.readers import read_results

        try:
            readings += [reading for report in read_results(path) for reading in report.readings]
        except BadInput as error:
            problems.append(str(error))
    return readings, problems
