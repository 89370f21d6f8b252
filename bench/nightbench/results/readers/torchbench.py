"""TorchBench: a userbenchmark's metrics JSON, and the dynamo runner's CSV."""

from typing import Any

from nightbench.results.readers.report import Malformed, Report, add, text
from nightbench.results.readers.tables import Row, Table
from nightbench.results.record import Reading

_METRIC_UNITS = {"latencies": "ms", "cpu_peak_mem": "GB", "gpu_peak_mem": "GB"}
_DYNAMO_UNITS = {
    "speedup": "x",
    "abs_latency": "ms",
    "compilation_latency": "s",
    "compression_ratio": "x",
    "eager_peak_mem": "GB",
    "dynamo_peak_mem": "GB",
}
_LABELS = ("dev", "name", "batch_size", "tag", "accuracy")
_PASSED = ("pass", "pass_due_to_skip", "Accuracy.PASS")


def read_metrics(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and "environ" in document and isinstance(document.get("metrics"), dict)):
        return None
    readings: dict[str, Reading] = {}
    for key, value in document["metrics"].items():
        name, found, metric = key.rpartition(", metric=")
        # A key of another form is a benchmark of its own, so that its failure is one.
        name, metric = (name, metric) if found else (key, key)
        reading = readings.setdefault(name, Reading(name))
        if metric == "accuracy" and value in _PASSED:
            reading.params["accuracy"] = "checked"
        else:
            add(reading, metric, value if isinstance(value, list) and value else [value], _METRIC_UNITS.get(metric))
    environ = document["environ"] or {}
    packages = {"torch": version} if (version := text(environ.get("pytorch_version"))) else {}
    suite = text(document.get("name")) or "torchbench"
    return [Report(suite, list(readings.values()), gpu=text(environ.get("device")), packages=packages)]


def read_dynamo(table: Table) -> list[Report] | None:
    if not {"dev", "name", "batch_size"} <= table.titles.keys() or not {"speedup", "accuracy"} & table.titles.keys():
        return None
    return [Report("torchbench-dynamo", [_dynamo_row(table, row) for row in table.rows])]


def _dynamo_row(table: Table, row: Row) -> Reading:
    """Each row is a process of its own, so a model that repeats has several entries."""
    if not row.cells.get("name"):
        raise Malformed("the row names no model. Remove it, if it is a total", row.line)
    reading = Reading(row.cells["name"])
    reading.params = {key: row.cells[key] for key in ("dev", "tag") if row.cells.get(key)}
    timings = [table.value(row, key) for key in ("speedup", "abs_latency") if key in table.titles]
    if "accuracy" in table.titles and row.cells.get("accuracy") not in _PASSED:
        reading.status, reading.error = "failed", f"its accuracy is {row.cells.get('accuracy', '')!r}"
    elif timings and not any(isinstance(value, float) and value > 0 for value in timings):
        said = "a row of zeros" if 0 in timings else f"no timing ({timings[0]!r})"
        reading.status, reading.error = "failed", f"the runner wrote {said}: the model did not run"
    else:
        if isinstance(batch_size := table.value(row, "batch_size"), float):
            reading.params["batch_size"] = int(batch_size)
        for key in (key for key in table.titles if key not in _LABELS):
            value = table.value(row, key)
            # The runner writes 0 for a time or a size that it did not measure.
            add(
                reading,
                key,
                ["0 (not measured)" if value == 0 and key in _DYNAMO_UNITS else value],
                _DYNAMO_UNITS.get(key),
            )
    return reading
