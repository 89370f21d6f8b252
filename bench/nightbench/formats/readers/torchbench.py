"""TorchBench: a userbenchmark's metrics JSON, and the dynamo runner's CSV."""

from typing import Any

from nightbench.formats.readers.report import MOST_CASES, MOST_METRICS, Malformed, Report, add, check_limit, fail, text
from nightbench.formats.readers.tables import INDEX, Row, Table
from nightbench.model.run import Reading

_METRIC_UNITS = {"latencies": "ms", "cpu_peak_mem": "GB", "gpu_peak_mem": "GB"}
_DYNAMO_UNITS = {
    "speedup": "x",
    "abs_latency": "ms",
    "compilation_latency": "s",
    "compression_ratio": "x",
    "eager_peak_mem": "GB",
    "dynamo_peak_mem": "GB",
}
_LABELS = ("dev", "name", "batch_size", "tag", "accuracy", "nightbench_flags", INDEX)
_PASSED = ("pass", "pass_due_to_skip", "eager_variation", "Accuracy.PASS")


def read_metrics(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and "environ" in document and isinstance(document.get("metrics"), dict)):
        return None
    check_limit(len(document["metrics"]), MOST_CASES, "metrics")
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
    gpu = text(environ.get("device"))
    return [Report(suite, list(readings.values()), gpu=gpu, packages=packages, has_checks=True)]


def read_dynamo(table: Table) -> list[Report] | None:
    if not {"dev", "name", "batch_size"} <= table.titles.keys() or not {"speedup", "accuracy"} & table.titles.keys():
        return None
    check_limit(len(table.lines), MOST_CASES, "cases")
    check_limit(len(table.lines) * len(table.titles), MOST_METRICS, "series")
    return [Report("torchbench-dynamo", [_dynamo_row(table, row) for row in table.rows], has_checks=True)]


def _dynamo_row(table: Table, row: Row) -> Reading:
    """Each row is a process of its own, so a model that repeats has several entries."""
    if not row.cell("name"):
        raise Malformed("the row names no model. Remove it, if it is a total", row.line)
    reading = Reading(row.cell("name"), {key: row.cell(key) for key in ("dev", "tag") if row.cell(key)})
    if isinstance(batch_size := row.value("batch_size"), float) and batch_size:
        reading.params["batch_size"] = int(batch_size)
    timings = [row.value(key) for key in ("speedup", "abs_latency") if key in table.titles]
    if "accuracy" in table.titles and row.cell("accuracy") not in _PASSED:
        fail(reading, f"its accuracy is {row.cell('accuracy')!r}")
    elif timings and not any(isinstance(value, float) and value > 0 for value in timings):
        said = "a row of zeros" if 0 in timings else f"no timing ({timings[0]!r})"
        fail(reading, f"the runner wrote {said}: the model did not run")
    else:
        if batch_size == 0:
            reading.params["batch_size"] = 0
        for key in (key for key in table.titles if key not in _LABELS):
            # The runner writes 0 for a time or a size that it did not measure.
            value = "0 (not measured)" if row.value(key) == 0 and key in _DYNAMO_UNITS else row.value(key)
            add(reading, key, [value], _DYNAMO_UNITS.get(key))
    return reading
