"""pyperf's and pyperformance's JSON."""

from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import Malformed, Report, add, name_in, text
from nightbench.model.run import Reading

_METRICS = {"second": ("time", "s"), "byte": ("memory", "B"), "integer": ("value", "")}


def read(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and (benchmarks := objects_with(document.get("benchmarks"), "runs"))):
        return None
    shared, readings = document.get("metadata") or {}, []
    for benchmark in benchmarks:
        metadata = shared | (benchmark.get("metadata") or benchmark.get("common_metadata") or {})
        readings.append(reading := Reading(name_in(metadata, "name")))
        if (unit := metadata.get("unit", "second")) not in _METRICS:
            raise Malformed(f"{reading.name} has the unknown unit {unit!r}")
        values = [value for run in benchmark["runs"] for value in run.get("values") or run.get("samples") or ()]
        add(reading, _METRICS[unit][0], values or ["only warm-ups"], _METRICS[unit][1])
    python = (text(metadata.get("python_version")) or "").partition(" ")[0] or None
    return [Report("pyperf", readings, cpu=text(metadata.get("cpu_model_name")), python=python)]
