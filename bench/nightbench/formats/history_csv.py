"""A history from a CSV with the columns series, run, value and better."""

from pathlib import Path

from nightbench.base.errors import BadInput, suggest
from nightbench.formats.readers.documents import read_limited
from nightbench.formats.readers.report import Malformed, moment
from nightbench.formats.readers.tables import Row, parse_table
from nightbench.model import units
from nightbench.model.run import Metric
from nightbench.model.series import CaseHistory, Point, RunInfo, Setting

_COLUMNS = ("series", "run", "value", "better")


def read_history_csv(path: Path) -> list[CaseHistory]:
    try:
        table = parse_table(read_limited(path))
        for column in (column for column in _COLUMNS if column not in table.titles):
            raise Malformed(f"it has no column '{column}', and needs {', '.join(_COLUMNS)}")
        by_series: dict[str, list[Row]] = {}
        for row in table.rows:
            if not row.cell("series"):
                raise Malformed("the series' name is empty", row.line)
            by_series.setdefault(row.cell("series"), []).append(row)
        if not by_series:
            raise Malformed("the table has a header and no rows")
        runs: dict[tuple[str, str], RunInfo] = {}
        return [_history(name, rows, runs) for name, rows in by_series.items()]
    except Malformed as error:
        raise BadInput(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from error


def _place(row: Row) -> float:
    if isinstance(number := row.value("run"), float):
        return number
    if when := moment(number):
        return when.timestamp()
    raise Malformed(f"'run' gives the order, so it must be a number or an ISO date, not {number!r}", row.line)


def _factor(row: Row, named: list[str]) -> float:
    """Into the first of the units that the series names. Where it names only one, an empty cell means that one."""
    if len(named) < 2:
        return 1.0
    if not (factor := units.factor(row.cell("unit"), named[0])):
        raise Malformed(f"the unit {row.cell('unit')!r} does not convert to the series' newest, {named[0]!r}", row.line)
    return factor


def _history(name: str, rows: list[Row], runs: dict[tuple[str, str], RunInfo]) -> CaseHistory:
    better = rows[0].cell("better").lower()
    history = CaseHistory(Setting("", "", "", ""), "", name, {}, name)
    ordered: dict[float, Row] = {}
    for row in rows:
        if (own := row.cell("better").lower()) not in ("higher", "lower"):
            raise Malformed(f"'better' cannot be {own!r}. {suggest(own, ('higher', 'lower'))}", row.line)
        if own != better:
            raise Malformed(f"'better' was {better} in the first row of {name}", row.line)
        if ordered.setdefault(_place(row), row) is not row:
            raise Malformed(f"{name} has the run {row.cell('run')} twice", row.line)
    named = list(dict.fromkeys(unit for place in sorted(ordered)[::-1] if (unit := ordered[place].cell("unit"))))
    history.metrics["value"] = Metric(
        unit=named[0] if named else "", better="higher" if better == "higher" else "lower", samples=[]
    )
    for place, row in sorted(ordered.items()):
        label = f"{place:.15g}" if isinstance(row.value("run"), float) else row.cell("run")
        when = moment(row.cell("date") or (label if not label[-1:].isdigit() or "-" in label[1:] else ""))
        started = when.isoformat() if when else ""
        run = runs.setdefault((label, started), RunInfo(label, started))
        value = row.value("value")
        if isinstance(value, float):
            history.points.append(Point(run, "ok", {"value": value * _factor(row, named)}, {}))
        else:
            history.points.append(Point(run, "failed", {}, {}, f"line {row.line} has {value!r} for its value"))
    return history
