"""The files of PyTorch's benchmark suites: TorchBench, its dynamo runner, tritonbench, and Liger Kernel."""

from typing import Any

from nightbench.formats.readers.report import NO_VALUE, Malformed, Report, add, check_limit, fail, setting_text, text
from nightbench.formats.readers.roles import without_summaries
from nightbench.formats.readers.tables import Row, Table
from nightbench.model.run import Reading

_TORCHBENCH_UNITS = {"latencies": "ms", "cpu_peak_mem": "GB", "gpu_peak_mem": "GB"}
_DYNAMO_UNITS = {"speedup": "x", "abs_latency": "ms", "compilation_latency": "s", "compression_ratio": "x"}
_DYNAMO_UNITS |= {"eager_peak_mem": "GB", "dynamo_peak_mem": "GB"}
_DYNAMO_LABELS = ("dev", "name", "batch_size", "tag", "accuracy", "nightbench_flags")
_PASSED = ("pass", "pass_due_to_skip", "eager_variation", "Accuracy.PASS")
_TRITONBENCH_UNITS = {
    **dict.fromkeys(("latency", "walltime", "compile_time", "cuda_time"), "ms"),
    **dict.fromkeys(("speedup", "nsys_gpu_speedup", "mem_footprint_compression_ratio"), "x"),
    **dict.fromkeys(("cpu_peak_mem", "gpu_peak_mem"), "GB"),
    "tflops": "TFLOPS",
    "gbps": "GB/s",
    "accuracy": "",
}
_NO_INPUTS = ("average", "hashes")
_LIGER_VALUES = ("y_value_50", "y_value_mean", "y_value")
_LIGER_LABELS = {"provider": "kernel_provider", "mode": "kernel_operation_mode"}


def read_torchbench(document: dict[str, Any]) -> list[Report] | None:
    if "environ" not in document or not isinstance(document.get("metrics"), dict):
        return None
    environ = document["environ"] or {}
    packages = {"torch": version} if (version := text(environ.get("pytorch_version"))) else {}
    suite = text(document.get("name")) or "torchbench"
    report = Report(suite, gpu=text(environ.get("device")), packages=packages, has_checks=True)
    for key, value in document["metrics"].items():
        name, found, metric = key.rpartition(", metric=")
        reading = report.reading_of(name if found else key)  # a key of another form fails on its own
        if metric == "accuracy" and value in _PASSED:
            reading.params["accuracy"] = "checked"
        else:
            add(reading, metric, value if isinstance(value, list) and value else [value], _TORCHBENCH_UNITS.get(metric))
    return [report]


def read_dynamo(table: Table) -> list[Report] | None:
    if not {"dev", "name", "batch_size"} <= table.titles.keys() or not {"speedup", "accuracy"} & table.titles.keys():
        return None
    check_limit(len(table.lines), "cases")
    check_limit(len(table.lines) * len(table.titles), "series")
    return [Report("torchbench-dynamo", [_dynamo_row(table, row) for row in table.rows()], has_checks=True)]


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
        for key in (key for key in table.titles if key not in _DYNAMO_LABELS and not key.startswith("unnamed:")):
            # The runner writes 0 for a time or a size that it did not measure.
            value = "0 (not measured)" if row.value(key) == 0 and key in _DYNAMO_UNITS else row.value(key)
            add(reading, key, [value], _DYNAMO_UNITS.get(key))
    return reading


def read_tritonbench(table: Table) -> list[Report] | None:
    inputs = [key for key in table.titles if "-" not in key and key != "hw_roofline" and not key.startswith("unnamed:")]
    backends: dict[str, dict[str, str]] = {}
    for key in (key for key in table.titles if "-" in key):
        backends.setdefault(table.titles[key].rpartition("-")[0], {})[key.rpartition("-")[2]] = key
    if not inputs or not any(metric in _TRITONBENCH_UNITS for columns in backends.values() for metric in columns):
        return None
    shapes = next((key for key in inputs if key == "x_val" or key.startswith("(")), inputs[0])
    if shapes != "x_val" and not shapes.startswith("(") and table.columns[shapes][-1] not in _NO_INPUTS:
        return None
    report = Report("tritonbench", has_checks=True)
    for row in (row for row in table.rows() if row.cell(shapes).lower() not in (*_NO_INPUTS, "total", "mean")):
        shape = row.cell(shapes) if "," in row.cell(shapes) else setting_text(row.cell(shapes))
        for backend, columns in backends.items():
            _add_backend(report.reading_of(f"{shape},backend={backend}"), row, columns)
    return [report]


def _add_backend(reading: Reading, row: Row, columns: dict[str, str]) -> None:
    """A backend that fails has its message in its first column, and nothing in the others."""
    values = {metric: row.value(key) for metric, key in columns.items()}
    if values.pop("accuracy", None) == 0:
        fail(reading, "its output differs from the baseline's")
    elif not any(isinstance(row.value(key), float) for key in columns.values()):
        said = next((cell for key in columns.values() if (cell := row.cell(key)).lower() not in NO_VALUE), None)
        fail(reading, said or "it has no number")
    else:
        for metric, value in values.items():
            if metric in _TRITONBENCH_UNITS or isinstance(value, float):  # the rest are paths and configurations
                add(reading, metric, [value], _TRITONBENCH_UNITS.get(metric))


def read_liger(table: Table) -> list[Report] | None:
    value = next((key for key in _LIGER_VALUES if key in table.titles), None)
    if not value or not table.titles.keys() >= {"kernel_name", "metric_name", "x_value"}:
        return None
    described = {"kernel_name", "metric_name", "metric_unit", "x_name", "x_label", "x_value", "gpu_name", "timestamp"}
    described.update(_LIGER_LABELS.values())
    rest = [key for key in table.titles if key not in described and not key.startswith(("y_", "unnamed:"))]
    config_key = next((key for key in rest if "config" in key), "")
    by_gpu: dict[str, Report] = {}
    for row in without_summaries(table).rows():
        labels = {label: row.cell(key) for label, key in _LIGER_LABELS.items() if row.cell(key)}
        labels[row.cell("x_name") or "x"] = setting_text(row.value("x_value"))
        name = row.cell("kernel_name") + "".join(f",{label}={cell}" for label, cell in labels.items())
        others = {key: row.cell(key) for key in rest if row.cell(key)}
        params = {"config": config} if (config := others.pop(config_key, "")) else {}
        gpu = row.cell("gpu_name")
        reading = by_gpu.setdefault(gpu, Report("liger", gpu=gpu or None)).reading_of(name, params, others)
        add(reading, row.cell("metric_name") or "value", [row.value(value)], row.cell("metric_unit"))
    return list(by_gpu.values())
