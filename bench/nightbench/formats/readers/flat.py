"""JSON of no tool's format: `{"name": number}`, such objects by case, or a table by rows or by columns."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nightbench.formats.readers import plain
from nightbench.formats.readers.report import MOST_METRICS, MOST_VALUES, Report, add, check_limit
from nightbench.formats.readers.roles import labels_of
from nightbench.formats.readers.rows import ended_badly, is_outcome
from nightbench.formats.readers.tables import Table, column_key, parse_quantity
from nightbench.model.run import Reading
from nightbench.model.units import direction_of, unit_in


def read(document: Any, keys: Sequence[str] = ()) -> list[Report] | None:
    """Anything with more structure is some format that we do not know, and must not be half read."""
    if table := table_of_rows(document) or _table_of_frame(document) or _table_of_lists(document, keys):
        return plain.read(table, keys, "json") or []
    if _is_flat(document):
        document = {"": document}
    if not (isinstance(document, dict) and all(map(_is_flat, document.values()))):
        return None
    check_limit(sum(map(len, document.values())), MOST_METRICS, "series")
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
    if not (has_text or any(direction_of(title, unit_in(title)) for title in document)):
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
    check_limit(len(columns) * rows, MOST_VALUES, "cells")
    cells = {
        column_key(title): [value if isinstance(value, str) else json.dumps(value) for value in values]
        for title, values in columns.items()
    }
    return Table({column_key(title): title for title in columns}, cells, range(1, rows + 1), ".")
