"""Records of the PyTorch benchmark database, schema v3."""

import json
from typing import Any

from nightbench.formats.readers.documents import records_in
from nightbench.formats.readers.report import Readings, Report, add, moment, name_in, text

_MARKERS = {"benchmark", "model", "workflow_id", "schema_version"}
_MODEL_PARAMS = ("backend",)
_BENCHMARK_PARAMS = ("mode", "dtype")


def read(document: Any) -> list[Report] | None:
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
        reports.setdefault(origin, _report(suite, record))
        name, params = text(model.get("name")) or suite, _params(record, benchmark, model)
        reading = readings.setdefault(origin, Readings()).of(name, params)
        values, about = metric.get("benchmark_values"), metric.get("extra_info") or {}
        better = about.get("better") if about.get("better") in ("higher", "lower") else None
        samples = values if isinstance(values, list) and values else [values or None]
        add(reading, name_in(metric, "name"), samples, about.get("unit"), better)
    for origin, report in reports.items():
        report.readings = readings[origin].named()
    return list(reports.values())


def _params(record: dict[str, Any], benchmark: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    params = {key: benchmark.get(key) for key in _BENCHMARK_PARAMS} | {key: model.get(key) for key in _MODEL_PARAMS}
    params |= (benchmark.get("extra_info") or {}) | (model.get("extra_info") or {}) | {"inputs": record.get("inputs")}
    # As the database does it: all is text, so NaN and 1 against "1" make no difference.
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in params.items()
        if value not in (None, "", {})
    }


def _report(suite: str, record: dict[str, Any]) -> Report:
    runner = (record.get("runners") or [{}])[0]
    branch = text(record.get("head_branch"))
    source = {
        "repo": text(record.get("repo")),
        "branch": branch and branch.removeprefix("refs/heads/"),
        "sha": text(record.get("head_sha")),
    }
    gpu = text(runner.get("type")) if runner.get("name") != "cpu" else None
    return Report(suite, [], moment(record.get("timestamp")), source, text(runner.get("cpu_info")), gpu)
