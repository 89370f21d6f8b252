"""Any table with a header: a column for each metric, or a `value` column beside the metric's name."""

import dataclasses
import itertools
import re
from array import array
from collections.abc import Sequence

from nightbench.formats.readers.report import MOST_CASES, MOST_METRICS, Report, add, check_limit, setting_text
from nightbench.formats.readers.roles import NAMES, USUAL_SIZES, Role, check_pooling, having, roles_of
from nightbench.formats.readers.rows import ended_badly, is_outcome, on_success, without_summaries
from nightbench.formats.readers.tables import INDEX, Row, Table, is_number, parse_number
from nightbench.model import units
from nightbench.model.run import Reading, Status

_METRIC = ("metric", "metric_name")
_UNIT = ("unit", "units", "metric_unit", "time_unit")
_STATISTIC = re.compile(r"result|mean|median|avg|average|min|max|std|stdev|stddev|p\d+")
_PAIR = re.compile(r"\d+(,[1-9]\d*)+")
_DAY = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}")


def read(table: Table, keys: Sequence[str] = (), suite: str = "csv") -> list[Report] | None:
    """`keys` are the columns that the user named."""
    is_long = "value" in table.titles
    written = without_summaries(table, keys)
    written = written if is_long else _with_unit_column(written, keys)
    outcomes = {title: key for key, title in written.titles.items() if is_outcome(title) and key not in keys}
    # A row that failed belongs to the case that it would have been a sample of.
    passing = {key: [on_success(title, cell) for cell in written.columns[key]] for title, key in outcomes.items()}
    table = dataclasses.replace(written, columns=written.columns | passing)
    roles = roles_of(table, keys)
    if is_long:
        roles |= {key: Role.PASSED_OVER for key in ("value", *_METRIC, *_UNIT, "better") if key in roles}
    labels, results = having(roles, Role.NAME, Role.SETTING), having(roles, Role.RESULT, Role.LIKELY_RESULT, Role.OPEN)
    results = [key for key in results if any(table.columns[key]) or roles[key] is Role.RESULT]
    if not (is_long or results or {"status", "error"} & roles.keys()):
        return None
    metric_key = next((key for key in _METRIC if is_long and key in roles), "")
    if metric_key:
        roles[metric_key] = Role.REPEAT  # rows of different metrics may differ in anything
    elif is_long and labels == ["name"] and "name" not in keys:
        metric_key = labels.pop()  # with `name,value` alone, the name is the metric's, as in flat JSON
        roles["name"] = Role.REPEAT
    cases = _cases(table, labels)
    check_limit(len(cases) * len(results), MOST_METRICS, "series")
    check_pooling(table, roles, cases.values())
    readings, series = [Reading(name) for name in cases], 0
    for reading, places in zip(readings, cases.values(), strict=True):
        if outcomes or {"status", "error"} & roles.keys():
            places = [place for place in places if not _is_bad(reading, Row(written, place), outcomes)]
        for row in (Row(table, place) for place in places if is_long):
            unit = next(filter(None, map(row.cell, _UNIT)), None)
            add(reading, row.cell(metric_key) or "value", [row.quantity("value")], unit, row.cell("better"))
            check_limit(series + len(reading.metrics), MOST_METRICS, "series")
        for key in results:
            add(reading, table.titles[key], (Row(table, place).quantity(key) for place in places))
        if reading.status is Status.SKIPPED and reading.metrics:
            reading.status, reading.error = Status.OK, None
        series += len(reading.metrics)
    notes = table.notes + _days(table, roles) if len(cases) < len(table.lines) else table.notes
    return [Report(suite, readings, notes=notes, columns=list(table.titles))]


def _is_bad(reading: Reading, row: Row, outcomes: dict[str, str]) -> bool:
    cells = {title: row.cell(key) for title, key in outcomes.items()}
    return ended_badly(reading, row.cell("status"), row.cell("error"), cells)


def _days(table: Table, roles: dict[str, Role]) -> list[str]:
    """One run may pass midnight. A log that a script adds to each night hides a slowdown among its older rows."""
    for key in having(roles, Role.PASSED_OVER, Role.REPEAT):
        days = {found[0] for cell in set(table.columns[key]) if (found := _DAY.match(cell))}
        if len(days) > (2 if ":" in table.columns[key][0] else 1):
            advice = "Ingest each night's rows alone, or judge them as a history with `check --csv`"
            return [f"took the rows of {len(days)} days in '{table.titles[key]}' for samples of one run. {advice}"]
    return []


def _with_unit_column(table: Table, keys: Sequence[str]) -> Table:
    """Moves the units of `name,mean,std,unit` into the results. Units that fit none stay a part of the name."""
    own = next((key for key in _UNIT if key in table.columns and key not in keys), "")
    unit = next(filter(None, table.columns.get(own, ())), "")
    results = [key for key, title in table.titles.items() if key not in keys and _may_be_in(title, unit)]
    if not results or not all(units.factor(other, unit) for other in set(table.columns[own]) if other):
        return table
    table = with_units(table, results, table.columns[own])
    return dataclasses.replace(table, titles={key: title for key, title in table.titles.items() if key != own})


def _may_be_in(title: str, unit: str) -> bool:
    if units.unit_in(title) or not (units.is_time(unit) or units.is_size(unit) or units.is_rate(unit)):
        return False
    words, better = units.words_in(title), units.direction_of(title, "")
    is_same_kind = units.measures_time(title, "") == units.is_time(unit) and not re.search("speed ?up|ratio$", words)
    return bool(_STATISTIC.fullmatch(words)) or (is_same_kind and better == units.direction_of("", unit))


def with_units(table: Table, keys: Sequence[str], unit_of_row: Sequence[str]) -> Table:
    """Writes each row's unit behind its numbers in these columns."""
    columns = dict(table.columns)
    for key in keys:
        pairs = zip(columns[key], unit_of_row, strict=True)
        columns[key] = [f"{cell} {unit}" if unit and is_number(cell) else cell for cell, unit in pairs]
    return dataclasses.replace(table, columns=columns)


def _cases(table: Table, labels: list[str]) -> dict[str, Sequence[int]]:
    """The places of each case's rows, by its name."""
    main = next((key for key in NAMES if key in labels), None)
    keys = sorted(labels, key=lambda key: key != main)
    as_written = {key for key in keys if _keeps_its_spelling(table, key)}
    by_cells: dict[tuple[str, ...], array[int]] = {}
    by_name: dict[str, array[int]] = {}
    rows = zip(*(table.columns[key] for key in keys), strict=True) if keys else itertools.repeat((), len(table.lines))
    for place, cells in enumerate(rows):
        if (places := by_cells.get(cells)) is None:
            check_limit(len(by_cells) + 1, MOST_CASES, "cases")
            texts = {k: c if k in as_written else _label(table, k, c) for k, c in zip(keys, cells, strict=True) if c}
            name = ",".join(text if key == main else f"{key}={text}" for key, text in texts.items())
            places = by_cells[cells] = by_name.setdefault(name, array("L"))
        places.append(place)
    return dict(by_name)


def _keeps_its_spelling(table: Table, key: str) -> bool:
    """Version 2.10 is not 2.1, and the tile 128,256 is not one number."""
    if key == "shape" or "version" in key or (key in NAMES and key != INDEX):
        return True
    are_pairs = table.decimal_mark != "," and all(map(_PAIR.fullmatch, filter(None, table.columns[key])))
    return are_pairs and not USUAL_SIZES.fullmatch(key)


def _label(table: Table, key: str, cell: str) -> str:
    """A spreadsheet may write a batch size of 8 as 8.0."""
    number = parse_number(cell, table.decimal_mark or ".")
    if number is None or abs(number) > 2**53 or (USUAL_SIZES.fullmatch(key) and not number.is_integer()):
        return cell
    return setting_text(number)
