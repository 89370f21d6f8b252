"""`{"name": number}`. A list of numbers is that metric's samples, and so are several lines."""

from collections.abc import Iterator
from typing import Any

from nightbench.results.readers.documents import Lines
from nightbench.results.readers.report import Report, add
from nightbench.results.record import Reading


def read(document: Any) -> list[Report] | None:
    objects = document if isinstance(document, Lines) else [document]
    if not all(isinstance(content, dict) for content in objects):
        return None
    # Anything with more structure is some format that we do not know, and must not be half read.
    pairs = [pair for content in objects for pair in _values(content)]
    if any(isinstance(value, dict | list) for _, values in pairs for value in values):
        return None
    reading = Reading()
    for name, values in pairs:
        add(reading, name, values)
    return [Report("json", [reading])]


def _values(content: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    for name, value in content.items():
        yield name, (value or [None]) if isinstance(value, list) else [value]
