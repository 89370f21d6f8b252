"""The Bencher Metric Format: each benchmark's measures, with a value and perhaps bounds."""

from typing import Any

from nightbench.formats.readers.report import Readings, Report, add, setting_text

_UNITS = {"latency": "ns", "throughput": "ops/s", "build-time": "s", "file-size": "B"}
_KEYS = {"value", "lower_value", "upper_value"}


def _entries(content: Any) -> list[Any]:
    """Newer versions also take a list, with an entry for each set of parameters."""
    return content if isinstance(content, list) else [{"measures": content}]


def _has_measures(entry: Any) -> bool:
    measures = entry.get("measures") if isinstance(entry, dict) else None
    return isinstance(measures, dict) and all(
        isinstance(measure, dict) and _KEYS & measure.keys() and "unit" not in measure for measure in measures.values()
    )


def read(document: Any) -> list[Report] | None:
    if not isinstance(document, dict):
        return None
    entries = [(name, entry) for name, content in document.items() for entry in _entries(content)[:1]]
    if not all(_has_measures(entry) for _, entry in entries) or not any(entry["measures"] for _, entry in entries):
        return None
    readings = Readings()
    for name, content in document.items():
        for entry in _entries(content):
            parameters = sorted((entry.get("parameters") or {}).items())
            reading = readings.of(name + "".join(f",{key}={setting_text(value)}" for key, value in parameters))
            for title, measure in entry["measures"].items():
                add(reading, title, [measure.get("value")], _UNITS.get(title.lower().replace(" ", "-")))
    return [Report("bencher", readings.named())]
