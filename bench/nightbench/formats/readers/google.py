"""Google Benchmark's JSON."""

from typing import Any

from nightbench.formats.readers.report import Malformed, Report, add, fail, moment, name_in
from nightbench.model.run import Reading, Status

_TIME_UNITS = ("ns", "us", "ms", "s")
_RATES = {"bytes_per_second": "B/s", "items_per_second": "items/s"}
# A row's other keys are the benchmark's own counters.
_BOOKKEEPING = {"name", "run_name", "run_type", "family_index", "per_family_instance_index", "threads", "label"}
_BOOKKEEPING |= {"repetitions", "repetition_index", "iterations", "aggregate_name", "aggregate_unit", "time_unit"}
_BOOKKEEPING |= {"real_time", "cpu_time", "error_occurred", "error_message", "skipped", "skip_message"}


def read(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and isinstance(document.get("benchmarks"), list)):
        return None
    if "context" not in document and not any("real_time" in row for row in document["benchmarks"]):
        return None
    by_name: dict[str, list[dict[str, Any]]] = {}
    for row in document["benchmarks"]:
        by_name.setdefault(name_in(row, "run_name", "name"), []).append(row)
    readings = [_reading(name, rows) for name, rows in by_name.items()]
    return [Report("google-benchmark", readings, moment((document.get("context") or {}).get("date")))]


def _reading(name: str, rows: list[dict[str, Any]]) -> Reading:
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
        if (unit := row.get("time_unit", "ns")) not in _TIME_UNITS:
            raise Malformed(f"{name} has the unknown time_unit {unit!r}")
        for key in ("real_time", "cpu_time"):
            add(reading, key, [row.get(key)], unit)
        for key in (key for key in row if key not in _BOOKKEEPING):
            add(reading, key, [row[key]], _RATES.get(key))
    return reading
