"""Any CSV with a header: a column for each metric, or a `value` column beside the metric's name."""

import re

from nightbench.results.readers.report import Report, add
from nightbench.results.readers.tables import Row, Table
from nightbench.results.readers.units import direction_of, unit_in
from nightbench.results.record import Reading

_NAMES = ("name", "case", "benchmark", "test", "model", "series")
# Numbers that say what was measured, and numbers that only count the rows.
_PARAMETERS = re.compile(r"batch(_size)?|bs|[mnk]|size|shape|seq(uence)?_len(gth)?|(num_)?threads|version")
_COUNTERS = re.compile(r"run|index|unnamed:_0|iter(ation)?|rep(eat|etition)?|trial|seed|step|date|timestamp")
_FAILURE = re.compile(r"fail|err|oom|time ?out|crash|abort|kill", re.IGNORECASE)
_NO_VALUE = ("", "-", "nan", "inf", "-inf", "n/a", "na", "#n/a", "null", "none")
_ABOUT_THE_VALUE = ("metric", "unit", "better", "value")
_REMARKS = ("note", "notes", "comment", "comments", "remark", "remarks", "status", "error")


def read(table: Table) -> list[Report] | None:
    is_long = "value" in table.titles
    columns = [key for key in table.titles if not _COUNTERS.fullmatch(key) and key not in _REMARKS]
    columns = [key for key in columns if not (is_long and key in _ABOUT_THE_VALUE)]
    measured = [key for key in columns if _is_metric(table, key)]
    if not is_long and not measured:
        return None
    labels = [key for key in columns if key not in measured and any(row.cells.get(key) for row in table.rows)]
    # With `name,value` alone, the name is the metric's, as in flat JSON.
    metric_key = "metric" if "metric" in table.titles else labels.pop() if is_long and labels == ["name"] else ""
    readings: dict[str, Reading] = {}
    for row in table.rows:
        name = _name(table, row, labels)
        reading = readings.setdefault(name, Reading(name))
        if _FAILURE.match(status := row.cells.get("status", "")):
            reading.status, reading.error = "failed", f"its status is {status!r}"
            continue
        if is_long:
            better = row.cells.get("better", "").lower()
            direction = better if better in ("higher", "lower") else None
            metric = row.cells.get(metric_key) or "value"
            add(reading, metric, [table.value(row, "value")], row.cells.get("unit"), direction)
        for key in (key for key in measured if key in row.cells):
            add(reading, table.titles[key], [table.value(row, key)])
    return [Report("csv", list(readings.values()))]


def _is_metric(table: Table, key: str) -> bool:
    if key in _NAMES or _PARAMETERS.fullmatch(key):
        return False
    title = table.titles[key]
    if direction_of(title, unit_in(title)):
        return True
    filled = [row for row in table.rows if row.cells.get(key, "").lower() not in _NO_VALUE]
    if not filled:
        return any(row.cells.get(key) for row in table.rows)
    return any(isinstance(table.value(row, key), float) for row in filled)


def _name(table: Table, row: Row, labels: list[str]) -> str:
    main = next((key for key in _NAMES if key in labels), None)
    others = (f"{key}={_label(table, row, key)}" for key in labels if key != main and row.cells.get(key))
    return ",".join(filter(None, (row.cells.get(main or ""), *others)))


def _label(table: Table, row: Row, key: str) -> str:
    """A spreadsheet may write a batch size of 8 as 8.0."""
    value = table.value(row, key) if key not in ("version", "shape") and _PARAMETERS.fullmatch(key) else None
    return str(int(value)) if isinstance(value, float) and value.is_integer() else row.cells[key]
