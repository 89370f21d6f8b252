"""The files of benchmark harnesses: Google Benchmark, pytest-benchmark, pyperf, hyperfine, NVBench and asv."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nightbench.formats.readers import plain
from nightbench.formats.readers.report import (
    Malformed,
    Report,
    add,
    check_limit,
    fail,
    moment,
    name_in,
    number,
    objects_with,
    setting_text,
    text,
)
from nightbench.formats.readers.tables import Table
from nightbench.model.run import Reading, SourceRecord, Status

_GOOGLE_RATES = {"bytes_per_second": "B/s", "items_per_second": "items/s"}
# A row's other keys are the benchmark's own counters.
_GOOGLE_FIELDS = {"name", "run_name", "run_type", "family_index", "per_family_instance_index", "threads", "label"}
_GOOGLE_FIELDS |= {"repetitions", "repetition_index", "iterations", "aggregate_name", "aggregate_unit", "time_unit"}
_GOOGLE_FIELDS |= {"real_time", "cpu_time", "error_occurred", "error_message", "skipped", "skip_message"}
_PYPERF_METRICS = {"second": ("time", "s"), "byte": ("memory", "B"), "integer": ("value", "")}
_NVBENCH_UNITS = {"duration": "s", "item_rate": "items/s", "byte_rate": "B/s", "bytes": "B"}
# Of NVBench's own summaries, the rest are spreads, counts and the benchmark's sizes.
_NVBENCH_RESULTS = re.compile(r"nv/\w+/(time/[cg]pu/mean|gpu/time/mean|bw/.*)|(?!nv/).*")
# asv's file holds no units. They follow from the start of the benchmark's name.
_ASV_KINDS = {"time(raw)?": ("time", "s"), "peakmem": ("peak memory", "B"), "mem": ("memory", "B")}


def read_google(document: dict[str, Any]) -> list[Report] | None:
    if not (isinstance(document.get("benchmarks"), list)):
        return None
    if "context" not in document and not any("real_time" in row for row in document["benchmarks"]):
        return None
    by_name: dict[str, list[dict[str, Any]]] = {}
    for row in document["benchmarks"]:
        by_name.setdefault(name_in(row, "run_name", "name"), []).append(row)
    readings = [_google_reading(name, rows) for name, rows in by_name.items()]
    return [Report("google-benchmark", readings, moment((document.get("context") or {}).get("date")))]


def _google_reading(name: str, rows: list[dict[str, Any]]) -> Reading:
    reading = Reading(name)
    for row in rows:
        if row.get("error_occurred") or row.get("skipped"):
            reason = str(row.get("error_message") or row.get("skip_message") or "no reason given")
            reading.status, reading.error = Status.SKIPPED, reason
            if row.get("error_occurred"):
                fail(reading, reason)
            return reading
    # Aggregates only repeat the repetitions, unless they are all that was kept.
    chosen = [row for row in rows if row.get("run_type") != "aggregate"]
    for aggregate in ("median", "mean"):
        chosen = chosen or [row for row in rows if row.get("aggregate_name") == aggregate]
    for row in chosen:
        if (unit := row.get("time_unit", "ns")) not in ("ns", "us", "ms", "s"):
            raise Malformed(f"{name} has the unknown time_unit {unit!r}")
        add(reading, "real_time", [row.get("real_time")], unit)
        add(reading, "cpu_time", [row.get("cpu_time")], unit)
        for key in (key for key in row if key not in _GOOGLE_FIELDS):
            add(reading, key, [row[key]], _GOOGLE_RATES.get(key))
    return reading


def read_pytest_benchmark(document: dict[str, Any]) -> list[Report] | None:
    if not (isinstance(benchmarks := document.get("benchmarks"), list)):
        return None
    if "machine_info" not in document and not any("stats" in benchmark for benchmark in benchmarks):
        return None
    machine, commit = document.get("machine_info") or {}, document.get("commit_info") or {}
    cpu = machine.get("cpu") or {}
    repo, branch, sha = (text(commit.get(key)) for key in ("project", "branch", "id"))
    source = SourceRecord(repo=repo, branch=branch, sha=sha, dirty=commit.get("dirty") is True)
    readings, started = list(map(_pytest_reading, benchmarks)), moment(document.get("datetime"))
    brand, python = text(cpu.get("brand_raw") or cpu.get("brand")), text(machine.get("python_version"))
    return [Report("pytest-benchmark", readings, started, source, brand, python=python)]


def _pytest_reading(benchmark: dict[str, Any]) -> Reading:
    reading, stats = Reading(name_in(benchmark, "fullname", "name")), benchmark["stats"]
    data = stats.get("data") or []
    # The first few rounds of many are not a fair sample, so data that was cut short gives way to the median.
    is_whole = data and len(data) == number(stats.get("rounds", len(data))) and None not in map(number, data)
    add(reading, "time", data if is_whole else [stats.get("median", stats.get("mean"))], "s")
    return reading


def read_pyperf(document: dict[str, Any]) -> list[Report] | None:
    if not (benchmarks := objects_with(document.get("benchmarks"), "runs")):
        return None
    shared, readings = document.get("metadata") or {}, []
    for benchmark in benchmarks:
        metadata = shared | (benchmark.get("metadata") or benchmark.get("common_metadata") or {})
        readings.append(reading := Reading(name_in(metadata, "name")))
        if (unit := metadata.get("unit", "second")) not in _PYPERF_METRICS:
            raise Malformed(f"{reading.name} has the unknown unit {unit!r}")
        values = [value for run in benchmark["runs"] for value in run.get("values") or run.get("samples") or ()]
        add(reading, _PYPERF_METRICS[unit][0], values or ["only warm-ups"], _PYPERF_METRICS[unit][1])
    python = (text(metadata.get("python_version")) or "").partition(" ")[0] or None
    return [Report("pyperf", readings, cpu=text(metadata.get("cpu_model_name")), python=python)]


def read_hyperfine(document: dict[str, Any]) -> list[Report] | None:
    results = objects_with(document.get("results"), "command")
    if not results or not all({"times", "median", "measurements"} & result.keys() for result in results):
        return None
    report = Report("hyperfine")
    for result in results:
        # A parameter that only `--prepare` uses leaves the commands equal.
        parameters = {key: setting_text(_value_of(value)) for key, value in (result.get("parameters") or {}).items()}
        reading = report.reading_of(name_in(result, "name", "command"), others=parameters)
        runs = result.get("measurements") or ()  # since version 2
        times = [_value_of(run.get("time_wall_clock")) for run in runs] or result.get("times") or [result.get("median")]
        memory = [_value_of(run.get("memory_peak_resident")) for run in runs] or result.get("memory_usage_byte") or []
        codes = [run.get("exit_code", 0) for run in runs] or result.get("exit_codes") or []
        if bad := [code for code in codes if number(code) != 0]:
            ending = "was killed by a signal" if bad[0] is None else f"exited with code {setting_text(bad[0])}"
            fail(reading, f"the command {ending} in {len(bad)} of {len(codes)} runs")
        else:
            add(reading, "time", times, "s")
            add(reading, "peak memory", filter(None, memory), "B")
    return [report]


def read_hyperfine_table(table: Table) -> list[Report] | None:
    """The CSV of version 1 is a plain table, but does not say that it is in seconds."""
    times = ("mean", "stddev", "median", "user", "system", "min", "max")
    if not table.titles.keys() >= {"command", *times} - {"median"}:
        return None
    table = plain.with_units(table, [key for key in times if key in table.titles], ["s"] * len(table.lines))
    return plain.read_table(table, [key for key in table.titles if key.startswith("parameter_")])


def _value_of(entry: Any) -> Any:
    return entry["value"] if isinstance(entry, dict) else entry


def read_nvbench(document: dict[str, Any]) -> list[Report] | None:
    if not (benchmarks := objects_with(document.get("benchmarks"), "states")):
        return None
    gpus = {setting_text(device["id"]): text(device.get("name")) for device in document.get("devices") or ()}
    reports: dict[str | None, Report] = {}
    for benchmark in benchmarks:
        for state in benchmark["states"] or ():
            gpu = gpus.get(setting_text(state.get("device")))
            report = reports.setdefault(gpu, Report("nvbench", gpu=gpu))
            name = ",".join(filter(None, (name_in(benchmark, "name"), text(state["name"]))))
            report.readings.append(_nvbench_reading(name, state))
    return list(reports.values())


def _nvbench_reading(name: str, state: dict[str, Any]) -> Reading:
    reading = Reading(name)
    if state.get("is_skipped") is True:
        reading.status, reading.error = Status.SKIPPED, text(state.get("skip_reason")) or "no reason given"
        if reading.error.startswith("Unexpected error"):  # NVBench files an exception as a skip
            fail(reading, reading.error)
        return reading
    with_units = (summary for summary in state["summaries"] or () if summary.get("hint") in _NVBENCH_UNITS)
    summaries = [summary for summary in with_units if _NVBENCH_RESULTS.fullmatch(summary["tag"])]
    for summary in sorted(summaries, key=lambda summary: "/gpu/" not in summary["tag"]):
        value = next((entry.get("value") for entry in summary.get("data") or () if entry["name"] == "value"), None)
        title = name_in(summary, "name", "tag")
        add(reading, summary["tag"] if title in reading.metrics else title, [value], _NVBENCH_UNITS[summary["hint"]])
    if not summaries:
        fail(reading, "the state was not skipped, and has no measurement")
    return reading


def read_asv(document: dict[str, Any]) -> list[Report] | None:
    if "commit_hash" not in document or not isinstance(document.get("results"), dict):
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
        for reading in _asv_readings(name, row):
            reading.params = params | ({"asv_version": str(version)} if version else {})
            readings.append(reading)
            check_limit(len(readings), "cases")
    packages = {name: version for name, version in (document.get("requirements") or {}).items() if text(version)}
    source, started = SourceRecord(sha=text(document["commit_hash"])), moment(document.get("date"))
    cpu, python = text(machine.get("cpu")), text(document.get("python"))
    return [Report("asv", readings, started, source, cpu, python=python, packages=packages)]


def _asv_readings(name: str, row: dict[str, Any]) -> Iterator[Reading]:
    axes, results, samples = row.get("params") or [], row.get("result"), row.get("samples") or []
    count = math.prod(map(len, axes))
    if results is not None and len(results := results if isinstance(results, list) else [results]) != count:
        raise Malformed(f"{name} has {len(results)} results for {count} combinations of its parameters")
    for place, combination in enumerate(itertools.product(*axes)):
        own = samples[place] if place < len(samples) and isinstance(samples[place], list) else None
        reading = Reading(f"{name}({', '.join(map(str, combination))})" if combination else name)
        take_asv_result(reading, name, results[place] if results else None, own)
        yield reading


def take_asv_result(
    reading: Reading, name: str, result: Any, samples: list[Any] | None, unit: str | None = None
) -> None:
    """`unit` is that of a `track_` benchmark, where it is known."""
    function = name.rpartition(".")[2]
    kinds = (kind for start, kind in _ASV_KINDS.items() if re.match(f"(?i:{start})[_A-Z]", function))
    metric, unit = next(kinds, ("value", unit))
    if result is None:
        fail(reading, "the benchmark failed: asv has no result for it")
    elif isinstance(result, float) and math.isnan(result):
        reading.status, reading.error = Status.SKIPPED, "the benchmark skipped itself"
    else:
        add(reading, metric, samples or [result], unit)


def describes_asv_results(path: Path) -> bool:
    """The two files in asv's results folder that hold none."""
    if path.name == "machine.json":
        return (path.parent.parent / "benchmarks.json").is_file() or any(path.parent.glob("[0-9a-f]" * 8 + "-*.json"))
    return path.name == "benchmarks.json" and any(path.parent.glob("*/machine.json"))
