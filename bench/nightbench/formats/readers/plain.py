"""Any CSV with a header: a column for each metric, or a `value` column beside the metric's name."""

import dataclasses
import itertools
import re
from array import array
from collections.abc import Sequence

from nightbench.formats.readers.columns import METRIC, NAMES, SIZES
from nightbench.formats.readers.numerals import parse
from nightbench.formats.readers.report import (
    MOST_CASES,
    MOST_METRICS,
    Report,
    add,
    check_limit,
    ended_badly,
    setting_text,
)
from nightbench.formats.readers.roles import roles_of
from nightbench.formats.readers.rows import has_failed, is_outcome, on_success
from nightbench.formats.readers.tables import INDEX, Row, Table
from nightbench.formats.readers.totals import without_totals
from nightbench.formats.readers.unit_column import UNIT, with_units_in_cells
from nightbench.model.run import Reading, Status

_PAIR = re.compile(r"\d+(,[1-9]\d*)+")


def read(table: Table, keys: Sequence[str] = ()) -> list[Report] | None:
    written, notes = without_totals(table, keys)
    is_long = "value" in written.titles
    written = written if is_long else with_units_in_cells(written, keys)
    outcomes = [key for key in written.columns if is_outcome(key) and key not in keys]
    # A row that failed belongs to the case that it would have been a sample of.
    passing = {key: [on_success(key, cell) for cell in written.columns[key]] for key in outcomes}
    table = dataclasses.replace(written, columns=written.columns | passing)
    reserved = [key for key in ("value", *METRIC, *UNIT, "better") if is_long and key in table.titles]
    roles = roles_of(table, [key for key in keys if key in table.titles], reserved)
    if not is_long and not roles.results and not {"status", "error"} & table.titles.keys():
        return None
    metric_key = next((key for key in METRIC if key in reserved), "")
    if is_long and not metric_key and roles.labels == ["name"] and "name" not in keys:
        metric_key = roles.labels.pop()  # with `name,value` alone, the name is the metric's, as in flat JSON
    cases = _cases(table, roles.labels)
    check_limit(len(cases) * len(roles.results), MOST_METRICS, "series")
    readings, metrics = [], 0
    for name, places in cases.items():
        readings.append(reading := Reading(name))
        places = _good_rows(reading, written, places, outcomes)
        for row in (Row(table, place) for place in places if is_long):
            _add_value(reading, row, metric_key)
            check_limit(metrics + len(reading.metrics), MOST_METRICS, "series")
        for key in roles.results:
            add(reading, table.titles[key], (table.quantity(key, place) for place in places))
        if reading.status is Status.SKIPPED and reading.metrics:
            reading.status, reading.error = Status.OK, None
        metrics += len(reading.metrics)
    return [Report("csv", readings, notes=notes + roles.notes, columns=list(table.titles))]


def _good_rows(reading: Reading, table: Table, places: Sequence[int], outcomes: list[str]) -> Sequence[int]:
    if not outcomes and not {"status", "error"} & table.columns.keys():
        return places
    rows = (Row(table, place) for place in places)
    return [row.place for row in rows if not _is_bad(reading, row, outcomes)]


def _is_bad(reading: Reading, row: Row, outcomes: list[str]) -> bool:
    cells = {key: row.cell(key) for key in outcomes}
    return ended_badly(reading, row.cell("status"), row.cell("error")) or has_failed(reading, cells)


def _add_value(reading: Reading, row: Row, metric_key: str) -> None:
    better, unit = row.cell("better").lower(), next(filter(None, map(row.cell, UNIT)), None)
    value = row.table.quantity("value", row.place)
    add(reading, row.cell(metric_key) or "value", [value], unit, better if better in ("higher", "lower") else None)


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
    if key == "shape" or (key in NAMES and key != INDEX):
        return True
    cells = table.columns[key]
    are_pairs = table.decimal_mark != "," and all(map(_PAIR.fullmatch, filter(None, cells)))
    return "version" in key or (are_pairs and not SIZES.fullmatch(key))


def _label(table: Table, key: str, cell: str) -> str:
    """A spreadsheet may write a batch size of 8 as 8.0."""
    number = parse(cell, table.decimal_mark or ".")
    if number is None or abs(number) > 2**53 or (SIZES.fullmatch(key) and not number.is_integer()):
        return cell
    return setting_text(number)
