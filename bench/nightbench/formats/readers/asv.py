"""asv's result files, formats 1 and 2."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nightbench.formats.readers.report import MOST_CASES, Malformed, Report, add, check_limit, fail, moment, text
from nightbench.model.run import Reading, SourceRecord, Status

# The file holds no units. They follow from the start of the benchmark's name.
_KINDS = {"time(raw)?": ("time", "s"), "peakmem": ("peak memory", "B"), "mem": ("memory", "B")}


def read(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and "commit_hash" in document and isinstance(document.get("results"), dict)):
        return None
    machine = document.get("params") or {}
    # asv writes a file for each environment, and these are different series.
    params = {"env": name} if (name := text(document.get("env_name"))) else {}
    readings: list[Reading] = []
    for name, row in document["results"].items():
        if isinstance(row, list):
            row = dict(zip(document["result_columns"], row, strict=False))
        row = row if isinstance(row, dict) else {"result": row}
        # The version is a hash of the benchmark's code. asv itself compares no results across two of them.
        version = row.get("version") or (document.get("benchmark_version") or {}).get(name)
        for reading in _readings(name, row):
            reading.params = params | ({"asv_version": str(version)} if version else {})
            readings.append(reading)
            check_limit(len(readings), MOST_CASES, "cases")
    packages = {name: version for name, version in (document.get("requirements") or {}).items() if text(version)}
    source, started = SourceRecord(sha=text(document["commit_hash"])), moment(document.get("date"))
    cpu, python = text(machine.get("cpu")), text(document.get("python"))
    return [Report("asv", readings, started, source, cpu, python=python, packages=packages)]


def _readings(name: str, row: dict[str, Any]) -> Iterator[Reading]:
    axes, results, samples = row.get("params") or [], row.get("result"), row.get("samples") or []
    count = math.prod(map(len, axes))
    if results is not None and len(results := results if isinstance(results, list) else [results]) != count:
        raise Malformed(f"{name} has {len(results)} results for {count} combinations of its parameters")
    for place, combination in enumerate(itertools.product(*axes)):
        own = samples[place] if place < len(samples) and isinstance(samples[place], list) else None
        reading = Reading(f"{name}({', '.join(map(str, combination))})" if combination else name)
        take_result(reading, name, results[place] if results else None, own)
        yield reading


def take_result(reading: Reading, name: str, result: Any, samples: list[Any] | None, unit: str | None = None) -> None:
    """`unit` is that of a `track_` benchmark, where it is known."""
    function = name.rpartition(".")[2]
    kinds = (kind for start, kind in _KINDS.items() if re.match(f"(?i:{start})[_A-Z]", function))
    metric, unit = next(kinds, ("value", unit))
    if result is None:
        fail(reading, "the benchmark failed: asv has no result for it")
    elif isinstance(result, float) and math.isnan(result):
        reading.status, reading.error = Status.SKIPPED, "the benchmark skipped itself"
    else:
        add(reading, metric, samples or [result], unit)


def describes_results(path: Path) -> bool:
    """The two files in asv's results folder that hold none."""
    if path.name == "machine.json":
        return (path.parent.parent / "benchmarks.json").is_file() or any(path.parent.glob("[0-9a-f]" * 8 + "-*.json"))
    return path.name == "benchmarks.json" and any(path.parent.glob("*/machine.json"))
