"""tritonbench's CSV: a row for each input, and a column for each backend and metric."""

from nightbench.formats.readers.report import NO_VALUE, Readings, Report, add, fail, setting_text
from nightbench.formats.readers.tables import Row, Table
from nightbench.model.run import Reading

_UNITS = {
    **dict.fromkeys(("latency", "walltime", "compile_time", "cuda_time"), "ms"),
    **dict.fromkeys(("speedup", "nsys_gpu_speedup", "mem_footprint_compression_ratio"), "x"),
    **dict.fromkeys(("cpu_peak_mem", "gpu_peak_mem"), "GB"),
    "tflops": "TFLOPS",
    "gbps": "GB/s",
    "accuracy": "",
}
_NO_INPUTS = ("average", "hashes")


def read(table: Table) -> list[Report] | None:
    inputs = [key for key in table.titles if "-" not in key and key not in ("hw_roofline", "unnamed:_0")]
    backends: dict[str, dict[str, str]] = {}
    for key in (key for key in table.titles if "-" in key):
        backends.setdefault(table.titles[key].rpartition("-")[0], {})[key.rpartition("-")[2]] = key
    if not inputs or not any(metric in _UNITS for columns in backends.values() for metric in columns):
        return None
    shapes = next((key for key in inputs if key == "x_val" or key.startswith("(")), inputs[0])
    if shapes != "x_val" and not shapes.startswith("(") and table.columns[shapes][-1] not in _NO_INPUTS:
        return None
    readings = Readings()
    for row in (row for row in table.rows if row.cell(shapes).lower() not in (*_NO_INPUTS, "total", "mean")):
        shape = row.cell(shapes) if "," in row.cell(shapes) else setting_text(row.cell(shapes))
        for backend, columns in backends.items():
            _add(readings.of(f"{shape},backend={backend}"), row, columns)
    return [Report("tritonbench", readings.named(), has_checks=True)]


def _add(reading: Reading, row: Row, columns: dict[str, str]) -> None:
    """A backend that fails has its message in its first column, and nothing in the others."""
    values = {metric: row.value(key) for metric, key in columns.items()}
    if values.pop("accuracy", None) == 0:
        fail(reading, "its output differs from the baseline's")
    elif not any(isinstance(row.value(key), float) for key in columns.values()):
        said = next((cell for key in columns.values() if (cell := row.cell(key)).lower() not in NO_VALUE), None)
        fail(reading, said or "it has no number")
    else:
        for metric, value in values.items():
            if metric in _UNITS or isinstance(value, float):  # the rest are paths and configurations
                add(reading, metric, [value], _UNITS.get(metric))
