"""`{"name": number}`, where a list of numbers is that metric's samples. Several such objects are a table's rows."""

import json
from typing import Any

from nightbench.results.readers import plain_csv
from nightbench.results.readers.report import Report, add
from nightbench.results.readers.tables import Row, Table, column_key
from nightbench.results.record import Reading


def _is_flat(content: Any) -> bool:
    """Anything with more structure is some format that we do not know, and must not be half read."""
    if not isinstance(content, dict):
        return False
    values = (item for value in content.values() for item in (value if isinstance(value, list) else [value]))
    return not any(isinstance(value, dict | list) for value in values)


def read(document: Any) -> list[Report] | None:
    if _is_flat(document):
        return [Report("json", [_reading("", document)])]
    if isinstance(document, dict) and all(map(_is_flat, document.values())):
        return [Report("json", [_reading(name, content) for name, content in document.items()])]
    if isinstance(document, list) and all(map(_is_flat, document)):
        if any(isinstance(value, list) for content in document for value in content.values()):
            return None
        return [Report("json", report.readings) for report in plain_csv.read(_as_table(document)) or []]
    return None


def _reading(name: str, content: dict[str, Any]) -> Reading:
    reading = Reading(name)
    for metric, value in content.items():
        add(reading, metric, (value or [None]) if isinstance(value, list) else [value])
    return reading


def _as_table(objects: list[dict[str, Any]]) -> Table:
    def cells(content: dict[str, Any]) -> dict[str, str]:
        return {
            column_key(key): value if isinstance(value, str) else json.dumps(value) for key, value in content.items()
        }

    titles = {column_key(key): key for content in objects for key in content}
    return Table(titles, [Row(line, cells(content)) for line, content in enumerate(objects, 1)], ".")
