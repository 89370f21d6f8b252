"""A history from a CSV with the columns series, run, value and better."""

from pathlib import Path

from nightbench.errors import BadInput, suggest
from nightbench.results.readers.documents import read_limited
from nightbench.results.readers.report import Malformed, moment
from nightbench.results.readers.tables import Row, Table, parse_table
from nightbench.results.record import Metric
from nightbench.results.series import CaseHistory, Point, RunInfo, Setting

_COLUMNS = ("series", "run", "value", "better")


def read_history_csv(path: Path) -> list[CaseHistory]:
    try:
        table = parse_table(read_limited(path))
        for column in (column for column in _COLUMNS if column not in table.titles):
            raise Malformed(f"it has no column '{column}', and needs {', '.join(_COLUMNS)}")
        by_series: dict[str, list[Row]] = {}
        for row in table.rows:
            if not row.cells.get("series"):
                raise Malformed("the series' name is empty", row.line)
            by_series.setdefault(row.cells["series"], []).append(row)
        if not by_series:
            raise Malformed("it has no rows")
        runs: dict[tuple[str, str], RunInfo] = {}
        return [_history(name, rows, table, runs) for name, rows in by_series.items()]
    except Malformed as error:
        raise BadInput(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from error


def _place(table: Table, row: Row) -> float:
    if isinstance(number := table.value(row, "run"), float):
        return number
    if when := moment(number):
        return when.timestamp()
    raise Malformed(f"'run' gives the order, so it must be a number or an ISO date, not {number!r}", row.line)


def _history(name: str, rows: list[Row], table: Table, runs: dict[tuple[str, str], RunInfo]) -> CaseHistory:
    better = rows[0].cells.get("better", "").lower()
    history = CaseHistory(Setting("", "", "", ""), "", name, {}, name)
    history.metrics["value"] = Metric(unit=rows[0].cells.get("unit", ""), better=better, samples=[])
    ordered: dict[float, Row] = {}
    for row in rows:
        if (own := row.cells.get("better", "").lower()) not in ("higher", "lower"):
            raise Malformed(f"'better' cannot be {own!r}. {suggest(own, ('higher', 'lower'))}", row.line)
        if own != better:
            raise Malformed(f"'better' was {better} in the first row of {name}", row.line)
        if ordered.setdefault(_place(table, row), row) is not row:
            raise Malformed(f"{name} has the run {row.cells['run']} twice", row.line)
    for place, row in sorted(ordered.items()):
        label = f"{place:.15g}" if isinstance(table.value(row, "run"), float) else row.cells["run"]
        when = moment(row.cells.get("date") or (label if not label[-1:].isdigit() or "-" in label[1:] else ""))
        started = when.isoformat() if when else ""
        run = runs.setdefault((label, started), RunInfo(label, started))
        value = table.value(row, "value")
        if isinstance(value, float):
            history.points.append(Point(run, "ok", {"value": value}, {}))
        else:
            history.points.append(Point(run, "failed", {}, {}, f"line {row.line} has {value!r} for its value"))
    return history
