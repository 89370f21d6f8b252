"""pytest-benchmark's JSON."""

from typing import Any

from nightbench.formats.readers.report import Report, add, moment, name_in, number, text
from nightbench.model.run import Reading


def read(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and isinstance(benchmarks := document.get("benchmarks"), list)):
        return None
    if "machine_info" not in document and not any("stats" in benchmark for benchmark in benchmarks):
        return None
    machine, commit = document.get("machine_info") or {}, document.get("commit_info") or {}
    cpu = machine.get("cpu") or {}
    source = {"repo": text(commit.get("project")), "branch": text(commit.get("branch")), "sha": text(commit.get("id"))}
    return [
        Report(
            "pytest-benchmark",
            list(map(_reading, benchmarks)),
            moment(document.get("datetime")),
            source | {"dirty": commit.get("dirty") is True},
            cpu=text(cpu.get("brand_raw") or cpu.get("brand")),
            python=text(machine.get("python_version")),
        )
    ]


def _reading(benchmark: dict[str, Any]) -> Reading:
    reading, stats = Reading(name_in(benchmark, "fullname", "name")), benchmark["stats"]
    data = stats.get("data") or []
    # The first few rounds of many are not a fair sample, so data that was cut short gives way to the median.
    is_whole = data and len(data) == number(stats.get("rounds", len(data))) and None not in map(number, data)
    add(reading, "time", data if is_whole else [stats.get("median", stats.get("mean"))], "s")
    return reading
