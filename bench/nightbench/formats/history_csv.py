"""The table that `check --csv` judges: the columns series, run, value and better, and perhaps date and unit."""

import functools
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from nightbench.base.errors import suggest
from nightbench.formats.readers import text_of
from nightbench.formats.readers.report import Malformed, as_direction, moment, number
from nightbench.formats.readers.tables import Row, parse_table
from nightbench.model import units
from nightbench.model.units import Better

_COLUMNS = ("series", "run", "value", "better")
_YEAR_FIRST = re.compile(r"^(\d{4})([-/.])(\d\d?)\2(\d\d?)(?=$|[T ])")
_YEAR_LAST = re.compile(r"\d\d?\.\d\d?\.\d{4}")  # 01.12.2026 would pass for a version


class TableRow(NamedTuple):
    run: str
    date: datetime | None
    value: float | None
    error: str | None  # where it has no value


@dataclass(frozen=True)
class TableSeries:
    name: str
    unit: str
    better: Better
    rows: list[TableRow]  # oldest first


def read_series_table(path: Path) -> list[TableSeries]:
    with text_of(path) as text:
        table = parse_table(text, labels=("series", "run", "date"))
        if missing := [column for column in _COLUMNS if column not in table.titles]:
            raise Malformed(f"it has no column '{missing[0]}', and needs {', '.join(_COLUMNS)}")
        by_series: dict[str, list[Row]] = {}
        for row, name in zip(table.rows(), table.columns["series"], strict=True):
            if not name:
                raise Malformed("the series' name is empty", row.line)
            by_series.setdefault(name, []).append(row)
        return [_series(name, _in_order(name, rows)) for name, rows in by_series.items()]


@functools.lru_cache(10_000)
def _date(cell: str) -> datetime | None:
    return moment(_YEAR_FIRST.sub(lambda day: f"{day[1]}-{day[3]:0>2}-{day[4]:0>2}", cell.removesuffix(" UTC")))


@functools.lru_cache(10_000)
def _place(run: str) -> Version | datetime | None:
    """A whole number is a version too."""
    if _YEAR_FIRST.match(run) or _YEAR_LAST.fullmatch(run):
        return _date(run)
    try:
        return Version(run)
    except InvalidVersion:
        return _date(run)


def version_of(run: str) -> Version:
    """For sorting the runs that have no date."""
    return place if isinstance(place := _place(run), Version) else Version("0")


def _in_order(name: str, rows: list[Row]) -> list[Row]:
    by_place: dict[Version | datetime, Row] = {}
    kind = type(_place(rows[0].cell("run")))
    for row in rows:
        if (place := _place(run := row.cell("run"))) is None or type(place) is not kind:
            kinds = "all whole numbers or versions, or all ISO dates such as 2026-12-01"
            raise Malformed(f"'run' gives the order, so a series' runs must be {kinds}. This one is {run!r}", row.line)
        if by_place.setdefault(place, row) is not row:
            raise Malformed(f"{name} has the run {run} twice", row.line)
    ordered = [by_place[place] for place in sorted(by_place)]
    if [row.place for row in ordered] != [row.place for row in rows]:
        decimals = [found for row in rows if (found := number(row.cell("run"))) is not None]
        if len(decimals) == len(rows) and decimals == sorted(decimals):
            advice = "Put the rows in the order of their versions, or give the runs whole numbers"
            raise Malformed(f"the runs of {name} are sorted as decimals, but 2.10 follows 2.9. {advice}", rows[0].line)
    return ordered


def _series(name: str, rows: list[Row]) -> TableSeries:
    if not (better := as_direction(word := rows[0].cell("better"))):
        raise Malformed(f"'better' cannot be {word!r}. {suggest(word, ('higher', 'lower'))}", rows[0].line)
    if other := next((row for row in rows if row.cell("better").lower() != better), None):
        raise Malformed(f"'better' cannot be {other.cell('better')!r}: it was {better} earlier in {name}", other.line)
    named = list(dict.fromkeys(unit for row in reversed(rows) if (unit := row.cell("unit"))))
    return TableSeries(name, named[0] if named else "", better, [_row(row, named) for row in rows])


def _row(row: Row, named: list[str]) -> TableRow:
    """`named` are the series' units, the newest first. Where it names only one, an empty cell means that one."""
    run, written, unit, value = row.cell("run"), row.cell("date"), row.cell("unit"), row.value("value")
    if not (factor := units.factor(unit, named[0]) if len(named) > 1 else 1.0):
        raise Malformed(f"the unit {unit!r} does not convert to the series' newest, {named[0]!r}", row.line)
    if (date := _date(written or run)) is None and written:
        raise Malformed(f"the date {written!r} is not written as 2026-12-01 or 2026-12-01T02:00:00Z", row.line)
    if not written and not isinstance(_place(run), datetime):
        date = None  # a build's number may look like a Unix time
    if isinstance(value, float):
        return TableRow(run, date, value * factor, None)
    return TableRow(run, date, None, f"line {row.line} has {value!r} for its value")
