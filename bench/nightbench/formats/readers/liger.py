"""Liger Kernel's CSV, which other kernel libraries have taken over: a row for each point of each curve."""

from nightbench.formats.readers.report import Readings, Report, add, setting_text
from nightbench.formats.readers.tables import Table
from nightbench.formats.readers.totals import without_totals

_VALUES = ("y_value_50", "y_value_mean", "y_value")
_LABELS = {"provider": "kernel_provider", "mode": "kernel_operation_mode"}


def read(table: Table) -> list[Report] | None:
    value = next((key for key in _VALUES if key in table.titles), None)
    if not value or not table.titles.keys() >= {"kernel_name", "metric_name", "x_value"}:
        return None
    described = {"kernel_name", "metric_name", "metric_unit", "x_name", "x_label", "x_value", "gpu_name", "timestamp"}
    rest = [
        key
        for key in table.titles
        if key not in (*described, *_LABELS.values()) and not key.startswith(("y_", "unnamed:"))
    ]
    config_key = next((key for key in rest if "config" in key), "")
    by_gpu: dict[str, Readings] = {}
    for row in without_totals(table)[0].rows:
        labels = {label: row.cell(key) for label, key in _LABELS.items() if row.cell(key)}
        labels[row.cell("x_name") or "x"] = setting_text(row.value("x_value"))
        name = row.cell("kernel_name") + "".join(f",{label}={cell}" for label, cell in labels.items())
        others = {key: row.cell(key) for key in rest if row.cell(key)}
        params = {"config": config} if (config := others.pop(config_key, "")) else {}
        reading = by_gpu.setdefault(row.cell("gpu_name"), Readings()).of(name, params, others)
        add(reading, row.cell("metric_name") or "value", [row.value(value)], row.cell("metric_unit"))
    return [Report("liger", readings.named(), gpu=gpu or None) for gpu, readings in by_gpu.items()]
