"""What dashboards take: PyTorch's v3 records, the Bencher Metric Format, and github-action-benchmark's files."""

import json
from collections.abc import Sequence
from typing import Any

from nightbench.formats.readers import flat
from nightbench.formats.readers.documents import records_in
from nightbench.formats.readers.report import Readings, Report, add, ended_badly, moment, name_in, setting_text, text
from nightbench.formats.readers.tables import column_key
from nightbench.formats.readers.units import direction_of
from nightbench.model.run import Reading

_MARKERS = {"benchmark", "model", "workflow_id", "schema_version"}
_MODEL_PARAMS = ("backend",)
_BENCHMARK_PARAMS = ("mode", "dtype")
_BENCHER_UNITS = {"latency": "ns", "throughput": "ops/s", "build-time": "s", "file-size": "B"}
_BENCHER_KEYS = {"value", "lower_value", "upper_value"}
# The tools that the action charts as bigger-is-better. For all its others, smaller is better.
_BIGGER_IS_BETTER = ("customBiggerIsBetter", "benchmarkjs", "pytest")
_CUSTOM_KEYS = ("name", "value", "unit", "range", "extra")


def read_v3(document: Any) -> list[Report] | None:
    records = [record for record in records_in(document) if isinstance(record, dict)]
    measured = [record for record in records if isinstance(record.get("metric"), dict)]
    if not measured:
        is_v3 = isinstance(document, list) and any(_MARKERS & record.keys() for record in records)
        return [] if is_v3 and not any("value" in record for record in records) else None
    reports: dict[str, Report] = {}
    readings: dict[str, Readings] = {}
    for record in measured:
        benchmark, model, metric = record.get("benchmark") or {}, record.get("model") or {}, record["metric"]
        suite = text(benchmark.get("name")) or "v3"
        origin = json.dumps([suite, *map(record.get, ("head_sha", "workflow_id", "job_id", "run_attempt"))])
        reports.setdefault(origin, _v3_report(suite, record))
        name, params = text(model.get("name")) or suite, _v3_params(record, benchmark, model)
        reading = readings.setdefault(origin, Readings()).of(name, params)
        values, about = metric.get("benchmark_values"), metric.get("extra_info") or {}
        better = about.get("better") if about.get("better") in ("higher", "lower") else None
        samples = values if isinstance(values, list) and values else [values or None]
        add(reading, name_in(metric, "name"), samples, about.get("unit"), better)
    for origin, report in reports.items():
        report.readings = readings[origin].named()
    return list(reports.values())


def _v3_params(record: dict[str, Any], benchmark: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    params = {key: benchmark.get(key) for key in _BENCHMARK_PARAMS} | {key: model.get(key) for key in _MODEL_PARAMS}
    params |= (benchmark.get("extra_info") or {}) | (model.get("extra_info") or {}) | {"inputs": record.get("inputs")}
    # As the database does it: all is text, so NaN and 1 against "1" make no difference.
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in params.items()
        if value not in (None, "", {})
    }


def _v3_report(suite: str, record: dict[str, Any]) -> Report:
    runner = (record.get("runners") or [{}])[0]
    branch = text(record.get("head_branch"))
    source = {
        "repo": text(record.get("repo")),
        "branch": branch and branch.removeprefix("refs/heads/"),
        "sha": text(record.get("head_sha")),
    }
    gpu = text(runner.get("type")) if runner.get("name") != "cpu" else None
    return Report(suite, [], moment(record.get("timestamp")), source, text(runner.get("cpu_info")), gpu)


def _bencher_entries(content: Any) -> list[Any]:
    """Newer versions also take a list, with an entry for each set of parameters."""
    return content if isinstance(content, list) else [{"measures": content}]


def _has_measures(entry: Any) -> bool:
    measures = entry.get("measures") if isinstance(entry, dict) else None
    return isinstance(measures, dict) and all(
        isinstance(measure, dict) and _BENCHER_KEYS & measure.keys() and "unit" not in measure
        for measure in measures.values()
    )


def read_bencher(document: Any) -> list[Report] | None:
    if not isinstance(document, dict):
        return None
    entries = [(name, entry) for name, content in document.items() for entry in _bencher_entries(content)[:1]]
    if not all(_has_measures(entry) for _, entry in entries) or not any(entry["measures"] for _, entry in entries):
        return None
    readings = Readings()
    for name, content in document.items():
        for entry in _bencher_entries(content):
            parameters = sorted((entry.get("parameters") or {}).items())
            reading = readings.of(name + "".join(f",{key}={setting_text(value)}" for key, value in parameters))
            for title, measure in entry["measures"].items():
                add(reading, title, [measure.get("value")], _BENCHER_UNITS.get(title.lower().replace(" ", "-")))
    return [Report("bencher", readings.named())]


def read_action_json(document: Any, keys: Sequence[str]) -> list[Report] | None:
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


def read_action_history(document: Any) -> list[Report] | None:
    if not (isinstance(document, dict) and isinstance(document.get("entries"), dict)):
        return None
    repo = "/".join((text(document.get("repoUrl")) or "").rstrip("/").split("/")[-2:]) or None
    return [_action_entry(suite, entry, repo) for suite, entries in document["entries"].items() for entry in entries]


def _action_entry(suite: str, entry: dict[str, Any], repo: str | None) -> Report:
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
