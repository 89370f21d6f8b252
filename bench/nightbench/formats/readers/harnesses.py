"""The files of benchmark harnesses: Google Benchmark, pytest-benchmark, pyperf, hyperfine and NVBench."""

import re
from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import (
    Malformed,
    Readings,
    Report,
    add,
    fail,
    moment,
    name_in,
    number,
    setting_text,
    text,
)
from nightbench.model.run import Reading, Status

_GOOGLE_TIME_UNITS = ("ns", "us", "ms", "s")
_GOOGLE_RATES = {"bytes_per_second": "B/s", "items_per_second": "items/s"}
# A row's other keys are the benchmark's own counters.
_GOOGLE_FIELDS = {"name", "run_name", "run_type", "family_index", "per_family_instance_index", "threads", "label"}
_GOOGLE_FIELDS |= {"repetitions", "repetition_index", "iterations", "aggregate_name", "aggregate_unit", "time_unit"}
_GOOGLE_FIELDS |= {"real_time", "cpu_time", "error_occurred", "error_message", "skipped", "skip_message"}
_PYPERF_METRICS = {"second": ("time", "s"), "byte": ("memory", "B"), "integer": ("value", "")}
_NVBENCH_UNITS = {"duration": "s", "item_rate": "items/s", "byte_rate": "B/s", "bytes": "B"}
# Of NVBench's own summaries, the rest are spreads, counts and the benchmark's sizes.
_NVBENCH_RESULTS = re.compile(r"nv/\w+/(time/[cg]pu/mean|gpu/time/mean|bw/.*)|(?!nv/).*")


def read_google(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and isinstance(document.get("benchmarks"), list)):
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
        if (unit := row.get("time_unit", "ns")) not in _GOOGLE_TIME_UNITS:
            raise Malformed(f"{name} has the unknown time_unit {unit!r}")
        for key in ("real_time", "cpu_time"):
            add(reading, key, [row.get(key)], unit)
        for key in (key for key in row if key not in _GOOGLE_FIELDS):
            add(reading, key, [row[key]], _GOOGLE_RATES.get(key))
    return reading


def read_pytest_benchmark(document: Any) -> list[Report] | None:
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
            list(map(_pytest_reading, benchmarks)),
            moment(document.get("datetime")),
            source | {"dirty": commit.get("dirty") is True},
            cpu=text(cpu.get("brand_raw") or cpu.get("brand")),
            python=text(machine.get("python_version")),
        )
    ]


def _pytest_reading(benchmark: dict[str, Any]) -> Reading:
    reading, stats = Reading(name_in(benchmark, "fullname", "name")), benchmark["stats"]
    data = stats.get("data") or []
    # The first few rounds of many are not a fair sample, so data that was cut short gives way to the median.
    is_whole = data and len(data) == number(stats.get("rounds", len(data))) and None not in map(number, data)
    add(reading, "time", data if is_whole else [stats.get("median", stats.get("mean"))], "s")
    return reading


def read_pyperf(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and (benchmarks := objects_with(document.get("benchmarks"), "runs"))):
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


def read_hyperfine(document: Any) -> list[Report] | None:
    results = objects_with(document.get("results"), "command") if isinstance(document, dict) else []
    if not results or not all({"times", "median", "measurements"} & result.keys() for result in results):
        return None
    readings = Readings()
    for result in results:
        # A parameter that only `--prepare` uses leaves the commands equal.
        parameters = {key: _value_of(value) for key, value in (result.get("parameters") or {}).items()}
        reading = readings.of(
            name_in(result, "name", "command"), {}, {k: setting_text(v) for k, v in parameters.items()}
        )
        if runs := result.get("measurements"):  # since version 2
            times, memory = (
                [_value_of(run.get(key)) for run in runs] for key in ("time_wall_clock", "memory_peak_resident")
            )
            _add_hyperfine_runs(reading, times, memory, [run.get("exit_code", 0) for run in runs])
        else:
            times = result.get("times") or [result.get("median")]
            _add_hyperfine_runs(reading, times, result.get("memory_usage_byte") or [], result.get("exit_codes") or [])
    return [Report("hyperfine", readings.named())]


def _value_of(entry: Any) -> Any:
    return entry["value"] if isinstance(entry, dict) else entry


def _add_hyperfine_runs(reading: Reading, times: list[Any], memory: list[Any], codes: list[Any]) -> None:
    if bad := [code for code in codes if number(code) != 0]:
        ending = "was killed by a signal" if bad[0] is None else f"exited with code {setting_text(bad[0])}"
        fail(reading, f"the command {ending} in {len(bad)} of {len(codes)} runs")
    else:
        add(reading, "time", times, "s")
        add(reading, "peak memory", filter(None, memory), "B")


def read_nvbench(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and (benchmarks := objects_with(document.get("benchmarks"), "states"))):
        return None
    gpus = {setting_text(device["id"]): text(device.get("name")) for device in document.get("devices") or ()}
    reports: dict[str | None, Report] = {}
    for benchmark in benchmarks:
        for state in benchmark["states"] or ():
            gpu = gpus.get(setting_text(state.get("device")))
            report = reports.setdefault(gpu, Report("nvbench", [], gpu=gpu))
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
    summaries = [
        s for s in state["summaries"] or () if s.get("hint") in _NVBENCH_UNITS and _NVBENCH_RESULTS.fullmatch(s["tag"])
    ]
    for summary in sorted(summaries, key=lambda summary: "/gpu/" not in summary["tag"]):
        value = next((entry.get("value") for entry in summary.get("data") or () if entry["name"] == "value"), None)
        title = name_in(summary, "name", "tag")
        add(reading, summary["tag"] if title in reading.metrics else title, [value], _NVBENCH_UNITS[summary["hint"]])
    if not summaries:
        fail(reading, "the state was not skipped, and has no measurement")
    return reading
