"""optimum-benchmark: benchmark.json, or a benchmark_report.json alone."""

from typing import Any

from nightbench.formats.readers.report import Report, add, fail, text
from nightbench.model.run import Reading

_GROUPS = {"latency": "lower", "memory": "lower", "energy": "lower", "throughput": "higher", "efficiency": "higher"}
_VERSION_SUFFIX = "_version"


def _is_report(content: Any) -> bool:
    if not isinstance(content, dict):
        return False
    targets = [target for target in content.values() if isinstance(target, dict)]
    return list(content) == ["traceback"] or any(isinstance(t.get(group), dict) for t in targets for group in _GROUPS)


def read(document: Any) -> list[Report] | None:
    if _is_report(document):
        return [Report("optimum-benchmark", [_reading("", document)])]
    if not (isinstance(document, dict) and _is_report(document.get("report"))):
        return None
    config = document.get("config") or {}
    backend, environment = config.get("backend") or {}, config.get("environment") or {}
    reading = _reading(text(config.get("name")) or "", document["report"])
    reading.params = {key: backend[key] for key in ("model", "device", "torch_dtype") if text(backend.get(key))}
    packages = {
        key.removesuffix(_VERSION_SUFFIX).replace("_", "-"): value
        for key, value in environment.items()
        if key.endswith(_VERSION_SUFFIX) and key != "python_version" and text(value)
    }
    gpu = text((environment.get("gpu") or [None])[0]) if backend.get("device") != "cpu" else None
    cpu, python = text(environment.get("cpu")), text(environment.get("python_version"))
    return [Report("optimum-benchmark", [reading], cpu=cpu, gpu=gpu, python=python, packages=packages)]


def _reading(name: str, report: dict[str, Any]) -> Reading:
    reading = Reading(name)
    if "traceback" in report:
        fail(reading, str(report["traceback"]).strip().rpartition("\n")[2] or "it failed")
        return reading
    for target, groups in report.items():
        for group, better in _GROUPS.items():
            if not (figures := (groups or {}).get(group)):
                continue
            title, unit = f"{target} {group}", figures.get("unit")
            if group == "latency":
                add(reading, title, figures.get("values") or [figures.get("mean")], unit, better)
            elif "value" in figures:
                add(reading, title, [figures["value"]], unit, better)
            else:
                for key in (key for key, value in figures.items() if key != "unit" and value is not None):
                    add(reading, f"{title} {key}", [figures[key]], unit, better)
    return reading
