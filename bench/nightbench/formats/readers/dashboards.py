"""What dashboards take: PyTorch's v3 records, the Bencher Metric Format, and github-action-benchmark's files."""

import json
from collections.abc import Sequence
from typing import Any

from nightbench.formats.readers import plain
from nightbench.formats.readers.report import Report, add, moment, name_in, records_in, setting_text, text
from nightbench.formats.readers.roles import ended_badly, labels_of
from nightbench.model.run import Reading, SourceRecord
from nightbench.model.units import direction_of

_BENCHER_UNITS = {"latency": "ns", "throughput": "ops/s", "build-time": "s", "file-size": "B"}
_BENCHER_KEYS = {"value", "lower_value", "upper_value"}
_ACTION_REMARKS = ("range", "extra", "biggerIsBetter")
# The tools that the action charts as bigger-is-better. For all its others, smaller is better.
_BIGGER_IS_BETTER = ("customBiggerIsBetter", "benchmarkjs", "pytest")


def read_v3(document: Any) -> list[Report] | None:
    reports: dict[str, Report] = {}
    for record in records_in(document):
        if not (isinstance(record, dict) and isinstance(metric := record.get("metric"), dict)):
            continue  # as the database does
        benchmark, model = record.get("benchmark") or {}, record.get("model") or {}
        suite = text(benchmark.get("name")) or "v3"
        origin = json.dumps([suite, *map(record.get, ("head_sha", "workflow_id", "job_id", "run_attempt"))])
        report = reports.setdefault(origin, _v3_report(suite, record))
        reading = report.reading_of(text(model.get("name")) or suite, _v3_params(record, benchmark, model))
        values, about = metric.get("benchmark_values"), metric.get("extra_info") or {}
        samples = values if isinstance(values, list) and values else [values or None]
        add(reading, name_in(metric, "name"), samples, about.get("unit"), about.get("better"))
    return list(reports.values())


def _v3_params(record: dict[str, Any], benchmark: dict[str, Any], model: dict[str, Any]) -> dict[str, str]:
    params = {"mode": benchmark.get("mode"), "dtype": benchmark.get("dtype"), "backend": model.get("backend")}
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
    branch = branch and branch.removeprefix("refs/heads/")
    source = SourceRecord(repo=text(record.get("repo")), branch=branch, sha=text(record.get("head_sha")))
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


def read_bencher(document: dict[str, Any]) -> list[Report] | None:
    entries = [(name, entry) for name, content in document.items() for entry in _bencher_entries(content)[:1]]
    if not all(_has_measures(entry) for _, entry in entries) or not any(entry["measures"] for _, entry in entries):
        return None
    report = Report("bencher")
    for name, content in document.items():
        for entry in _bencher_entries(content):
            parameters = sorted((entry.get("parameters") or {}).items())
            reading = report.reading_of(name + "".join(f",{key}={setting_text(value)}" for key, value in parameters))
            for title, measure in entry["measures"].items():
                add(reading, title, [measure.get("value")], _BENCHER_UNITS.get(title.lower().replace(" ", "-")))
    return [report]


def read_action_json(document: Any, keys: Sequence[str]) -> list[Report] | None:
    records = records_in(document)
    if not any(isinstance(record, dict) and {"name", "value"} <= record.keys() for record in records):
        return None
    names = [name_in(record, "name") for record in records]
    # With a further key that names cases, the records are a plain table.
    if table := plain.table_of_rows([{k: v for k, v in r.items() if k not in _ACTION_REMARKS} for r in records]):
        if set(labels_of(table, keys)) - {"name", "unit", "better"}:
            return plain.read_table(table, keys, "json")
        if table.titles.keys() - {"name", "value", "unit"}:
            plain.read_table(table, keys)  # it refuses records of one name that differ in what may be a setting
    reading = Reading()
    for name, record in zip(names, records, strict=True):
        if not ended_badly(reading, None, record.get("error"), {}):
            add(reading, name, [record.get("value")], record.get("unit"))
    return [Report("custom", [reading])]


def read_action_history(document: dict[str, Any]) -> list[Report] | None:
    if not (isinstance(document.get("entries"), dict)):
        return None
    repo = "/".join((text(document.get("repoUrl")) or "").rstrip("/").split("/")[-2:]) or None
    return [_action_entry(suite, entry, repo) for suite, entries in document["entries"].items() for entry in entries]


def _action_entry(suite: str, entry: dict[str, Any], repo: str | None) -> Report:
    tool = text(entry.get("tool"))
    source = SourceRecord(repo=repo, sha=text((entry.get("commit") or {}).get("id")))
    report = Report(suite, started=moment(entry.get("date")), source=source)
    # A plain unit decides before the tool does. JMH's direction depends on its mode, so it has only the unit.
    better = "higher" if tool in _BIGGER_IS_BETTER else "lower"
    for bench in entry["benches"]:
        unit = text(bench.get("unit")) or ""
        direction = direction_of("", unit) or (None if tool in (None, "jmh") else better)
        add(report.reading_of(name_in(bench, "name")), "value", [bench.get("value")], bench.get("unit"), direction)
    return report
