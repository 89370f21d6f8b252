"""Tables and JSON of no tool's format, as a script or a spreadsheet writes them."""

import dataclasses
import itertools
import json
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nightbench.formats.readers.report import Report, add, check_limit, setting_text
from nightbench.formats.readers.roles import (
    NAMES,
    USUAL_SIZES,
    Role,
    check_pooling,
    ended_badly,
    having,
    is_outcome,
    labels_of,
    on_success,
    roles_of,
    without_summaries,
)
from nightbench.formats.readers.tables import (
    INDEX,
    Row,
    Table,
    column_key,
    has_direction,
    is_number,
    parse_number,
    parse_quantity,
)
from nightbench.model import units
from nightbench.model.run import Reading, Status

_METRIC = ("metric", "metric_name")
_UNIT = ("unit", "units", "metric_unit", "time_unit")
_STATISTIC = re.compile(r"result|mean|median|avg|average|min|max|std|stdev|stddev|p\d+")
_PAIR = re.compile(r"\d+(,[1-9]\d*)+")
_DAY = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}")


def read_table(table: Table, keys: Sequence[str], suite: str = "csv") -> list[Report] | None:
    """A column for each metric, or a `value` column beside the metric's name. `keys` are the user's --key."""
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
    check_limit(len(cases) * len(results), "series")
    check_pooling(table, roles, cases.values())
    readings, series = [Reading(name) for name in cases], 0
    for reading, places in zip(readings, cases.values(), strict=True):
        if outcomes or {"status", "error"} & roles.keys():
            places = [place for place in places if not _row_ended_badly(reading, Row(written, place), outcomes)]
        for row in (Row(table, place) for place in places if is_long):
            unit = next(filter(None, map(row.cell, _UNIT)), None)
            add(reading, row.cell(metric_key) or "value", [row.quantity("value")], unit, row.cell("better"))
            check_limit(series + len(reading.metrics), "series")
        for key in results:
            add(reading, table.titles[key], (Row(table, place).quantity(key) for place in places))
        if reading.status is Status.SKIPPED and reading.metrics:
            reading.status, reading.error = Status.OK, None
        series += len(reading.metrics)
    notes = table.notes + _note_on_several_days(table, roles) if len(cases) < len(table.lines) else table.notes
    return [Report(suite, readings, notes=notes, columns=list(table.titles))]


def _row_ended_badly(reading: Reading, row: Row, outcomes: dict[str, str]) -> bool:
    cells = {title: row.cell(key) for title, key in outcomes.items()}
    return ended_badly(reading, row.cell("status"), row.cell("error"), cells)


def _note_on_several_days(table: Table, roles: dict[str, Role]) -> list[str]:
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
            check_limit(len(by_cells) + 1, "cases")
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


def read_json(document: Any, keys: Sequence[str]) -> list[Report] | None:
    """Reads `{"name": number}`, such objects by case, or a table by rows or by columns.

    Anything with more structure is some format that we do not know, and must not be half read.
    """
    if table := table_of_rows(document) or _table_of_frame(document) or _table_of_lists(document, keys):
        return read_table(table, keys, "json") or []
    if _is_flat(document):
        document = {"": document}
    if not (isinstance(document, dict) and all(map(_is_flat, document.values()))):
        return None
    check_limit(sum(map(len, document.values())), "series")
    report = Report("json")
    for name, content in document.items():
        _add_object(report.reading_of(name), content)
    return [report]


def _is_flat(content: Any, with_lists: bool = True) -> bool:
    if not isinstance(content, dict):
        return False
    lists = (value if with_lists and isinstance(value, list) else [value] for value in content.values())
    return not any(isinstance(item, dict | list) for items in lists for item in items)


def _add_object(reading: Reading, content: dict[str, Any]) -> None:
    """A list is its metric's samples."""
    outcomes = {key: str(value) for key, value in content.items() if is_outcome(key)}
    if ended_badly(reading, content.get("status"), content.get("error"), outcomes):
        return
    for metric, value in content.items():
        samples = (value or [None]) if isinstance(value, list) else [value]
        # `7B` is as likely a model's size as seven bytes, so here a space must stand before the unit.
        add(reading, metric, (parse_quantity(one) if isinstance(one, str) and " " in one else one for one in samples))


def table_of_rows(document: Any) -> Table | None:
    """As in `[{"width": 64, "time_ms": 1.5}, {"width": 128, "time_ms": 2.9}]`."""
    if not (isinstance(document, list) and any(document) and all(_is_flat(row, with_lists=False) for row in document)):
        return None
    titles = dict.fromkeys(title for row in document for title in row)
    return _table({title: [row.get(title, "") for row in document] for title in titles}, len(document))


def _table_of_frame(document: Any) -> Table | None:
    """pandas' `to_json` writes each column as an object whose keys are the rows' numbers."""
    columns = list(document.values()) if isinstance(document, dict) else []
    if not (columns and all(_is_flat(own, with_lists=False) and list(own) == list(columns[0]) for own in columns)):
        return None
    if not columns[0] or set(columns[0]) != set(map(str, range(len(columns[0])))):
        return None
    # Without a metric's name or a column of text, the outer keys may as well be cases, and the numbers their ranks.
    has_text = any(all(isinstance(cell, str) for cell in column.values()) for column in columns)
    if not (has_text or any(has_direction(title) for title in document)):
        return None
    return _table({title: column.values() for title, column in document.items()}, len(columns[0]))


def _table_of_lists(document: Any, keys: Sequence[str]) -> Table | None:
    """As in `{"width": [64, 128], "time_ms": [1.5, 2.9]}`. If no list names the cases, they are all samples."""
    if not _is_flat(document):
        return None
    lists = {column_key(title): len(value) for title, value in document.items() if isinstance(value, list)}
    is_keyed, rows = any(column_key(title) in keys for title in document), max(lists.values(), default=1)
    if not rows or any(length != rows for length in lists.values()) or not (is_keyed or len(lists) > 1):
        return None
    columns = {
        title: value if isinstance(value, list) else itertools.repeat(value, rows)
        for title, value in document.items()
        if not isinstance(value, str) or column_key(title) in (*keys, "status", "error")
    }
    table = _table(columns, rows)
    return table if is_keyed or lists.keys() & labels_of(table, keys) else None


def _table(columns: Mapping[str, Iterable[object]], rows: int) -> Table:
    check_limit(len(columns) * rows, "cells")
    cells = {
        column_key(title): [value if isinstance(value, str) else json.dumps(value) for value in values]
        for title, values in columns.items()
    }
    return Table({column_key(title): title for title in columns}, cells, range(1, rows + 1), ".")
