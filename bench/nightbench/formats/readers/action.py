"""github-action-benchmark: its custom JSON, and the history in its data.js."""

from collections.abc import Sequence
from typing import Any

from nightbench.formats.readers import flat
from nightbench.formats.readers.documents import records_in
from nightbench.formats.readers.report import Report, add, ended_badly, moment, name_in, text
from nightbench.formats.readers.tables import column_key
from nightbench.formats.readers.units import direction_of
from nightbench.model.run import Reading

# The tools that the action charts as bigger-is-better. For all its others, smaller is better.
_BIGGER_IS_BETTER = ("customBiggerIsBetter", "benchmarkjs", "pytest")
_CUSTOM_KEYS = ("name", "value", "unit", "range", "extra")


def read_custom(document: Any, keys: Sequence[str]) -> list[Report] | None:
    records = records_in(document)
    if not any(isinstance(record, dict) and {"name", "value"} <= record.keys() for record in records):
        return None
    names = [name_in(record, "name") for record in records]
    # Where a name repeats, a further key may hold a setting. Then the records are a table.
    further = {column_key(key) for record in records for key in record} - set(_CUSTOM_KEYS)
    is_keyed = bool(further.intersection(keys))
    table = flat.read(records, keys) if is_keyed or (further and len(set(names)) < len(names)) else None
    if table and (is_keyed or len(table[0].readings) > 1):
        return table
    reading = Reading()
    for name, record in zip(names, records, strict=True):
        if not ended_badly(reading, None, record.get("error")):
            add(reading, name, [record.get("value")], record.get("unit"))
    return [Report("custom", [reading], notes=table[0].notes if table else [])]


def read_history(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and isinstance(document.get("entries"), dict)):
        return None
    repo = "/".join((text(document.get("repoUrl")) or "").rstrip("/").split("/")[-2:]) or None
    return [_entry(suite, entry, repo) for suite, entries in document["entries"].items() for entry in entries]


def _entry(suite: str, entry: dict[str, Any], repo: str | None) -> Report:
    tool = text(entry.get("tool"))
    readings: dict[str, Reading] = {}
    for bench in entry["benches"]:
        name = name_in(bench, "name")
        reading = readings.setdefault(name, Reading(name))
        # A plain unit decides before the tool does. JMH's direction depends on its mode, so it has only the unit.
        better = None if tool in (None, "jmh") else "higher" if tool in _BIGGER_IS_BETTER else "lower"
        unit = text(bench.get("unit")) or ""
        add(reading, "value", [bench.get("value")], bench.get("unit"), direction_of("", unit) or better)
    source = {"repo": repo, "sha": text((entry.get("commit") or {}).get("id"))}
    return Report(suite, list(readings.values()), moment(entry.get("date")), source)
