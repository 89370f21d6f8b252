"""`{"name": number}`, where a list of numbers is that metric's samples. Several such objects are a table's rows."""

import json
from collections.abc import Sequence
from typing import Any

from nightbench.formats.readers import plain
from nightbench.formats.readers.report import (
    MOST_CASES,
    MOST_METRICS,
    MOST_VALUES,
    Quantity,
    Report,
    add,
    check_limit,
    ended_badly,
    number,
    split_unit,
)
from nightbench.formats.readers.rows import has_failed, is_outcome
from nightbench.formats.readers.tables import Table, column_key
from nightbench.formats.readers.units import direction_of, unit_in
from nightbench.model.run import Reading


def _is_flat(content: Any) -> bool:
    """Anything with more structure is some format that we do not know, and must not be half read."""
    if not isinstance(content, dict):
        return False
    values = (item for value in content.values() for item in (value if isinstance(value, list) else [value]))
    return not any(isinstance(value, dict | list) for value in values)


def read(document: Any, keys: Sequence[str] = ()) -> list[Report] | None:
    if _is_flat(document):
        return _read_columns(document, keys) or [Report("json", [reading_of("", document)])]
    if isinstance(document, dict) and all(map(_is_flat, document.values())):
        if _is_frame(document):
            return _read_table({title: list(column.values()) for title, column in document.items()}, keys)
        check_limit(len(document), MOST_CASES, "cases")
        check_limit(sum(map(len, document.values())), MOST_METRICS, "series")
        return [Report("json", [reading_of(name, content) for name, content in document.items()])]
    if isinstance(document, list) and all(map(_is_flat, document)):
        if any(isinstance(value, list) for content in document for value in content.values()):
            return None
        titles = dict.fromkeys(title for content in document for title in content)
        check_limit(len(titles) * len(document), MOST_VALUES, "cells")
        return _read_table({title: [content.get(title, "") for content in document] for title in titles}, keys) or []
    return None


def _is_frame(document: dict[str, dict[str, Any]]) -> bool:
    """pandas' `to_json` writes each column as an object whose keys are the rows' numbers.

    Without a metric's name or a column of text, the outer keys may as well be cases, and the numbers their ranks.
    """
    rows = list(next(iter(document.values())))
    is_numbered = bool(rows) and set(rows) == set(map(str, range(len(rows))))
    has_roles = any(
        direction_of(title, unit_in(title)) or all(isinstance(cell, str) for cell in column.values())
        for title, column in document.items()
    )
    return (
        is_numbered
        and has_roles
        and all(
            list(column) == rows and not any(isinstance(cell, list) for cell in column.values())
            for column in document.values()
        )
    )


def reading_of(name: str, content: dict[str, Any]) -> Reading:
    check_limit(len(content), MOST_METRICS, "series")
    reading = Reading(name)
    outcomes = {key: str(value) for key, value in content.items() if is_outcome(key)}
    if not (ended_badly(reading, content.get("status"), content.get("error")) or has_failed(reading, outcomes)):
        for metric, value in content.items():
            add(reading, metric, map(_with_unit, (value or [None]) if isinstance(value, list) else [value]))
    return reading


def _with_unit(value: object) -> object:
    """`7B` is as likely a model's size as seven bytes, so here a space must stand before the unit."""
    if isinstance(value, str) and " " in value:
        digits, unit = split_unit(value.strip())
        if (found := number(digits)) is not None:
            return Quantity(found, unit) if unit else found
    return value


def _read_columns(document: dict[str, Any], keys: Sequence[str]) -> list[Report] | None:
    """Lists of one length may be a table's columns, as in `{"width": [64, 128], "time_ms": [1.5, 2.9]}`."""
    lists = {title: value for title, value in document.items() if isinstance(value, list)}
    lengths, is_keyed = set(map(len, lists.values())), any(column_key(title) in keys for title in document)
    if len(lengths) > 1 or 0 in lengths or not (is_keyed or len(lists) > 1):
        return None
    rows = max(lengths, default=1)
    kept = {
        t: v
        for t, v in document.items()
        if t in lists or not isinstance(v, str) or column_key(t) in (*keys, "status", "error")
    }
    check_limit(rows * len(kept), MOST_VALUES, "cells")
    reports = _read_table({title: lists.get(title) or [value] * rows for title, value in kept.items()}, keys)
    return reports if reports and (is_keyed or len(reports[0].readings) > 1) else None


def _read_table(columns: dict[str, list[Any]], keys: Sequence[str]) -> list[Report] | None:
    if not columns:
        return None
    cells = {
        column_key(title): [value if isinstance(value, str) else json.dumps(value) for value in values]
        for title, values in columns.items()
    }
    lines = range(1, len(next(iter(columns.values()))) + 1)
    reports = plain.read(Table({column_key(title): title for title in columns}, cells, lines, "."), keys)
    for report in reports or ():
        report.suite = "json"
    return reports
