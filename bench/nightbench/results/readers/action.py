"""github-action-benchmark: its custom JSON, and the history in its data.js."""

from typing import Any

from nightbench.results.readers.documents import records_in
from nightbench.results.readers.report import Report, add, moment, name_in, text
from nightbench.results.record import Reading

# The tools that the action charts as bigger-is-better. For all its others, smaller is better.
_BIGGER_IS_BETTER = ("customBiggerIsBetter", "benchmarkjs", "pytest")


def read_custom(document: Any) -> list[Report] | None:
    records = records_in(document)
    if not any(isinstance(record, dict) and {"name", "value"} <= record.keys() for record in records):
        return None
    reading = Reading()
    for record in records:
        add(reading, name_in(record, "name"), [record.get("value")], record.get("unit"))
    return [Report("custom", [reading])]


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
        # JMH is the one tool whose direction depends on its mode, which the unit shows.
        better = None if tool in (None, "jmh") else "higher" if tool in _BIGGER_IS_BETTER else "lower"
        add(reading, "value", [bench.get("value")], bench.get("unit"), better)
    source = {"repo": repo, "sha": text((entry.get("commit") or {}).get("id"))}
    return Report(suite, list(readings.values()), moment(entry.get("date")), source)
