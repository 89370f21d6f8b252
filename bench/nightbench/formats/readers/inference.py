"""The files of inference benchmarks: vLLM's offline two, llama.cpp's llama-bench, and optimum-benchmark."""

import re
from collections.abc import Iterable
from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import Report, add, fail, moment, name_in, setting_text, text
from nightbench.formats.readers.rows import without_summaries
from nightbench.formats.readers.tables import Table
from nightbench.model.run import Reading
from nightbench.model.units import direction_of

_THROUGHPUT_UNITS = {"elapsed_time": "s", "requests_per_second": "req/s", "tokens_per_second": "tok/s"}
_LLAMA_KEYS = ("model_filename", "n_prompt", "n_gen", "avg_ts")
_LLAMA_NO_SETTING = re.compile(
    r"(build|model|avg|stddev|samples)_\w+|[cg]pu_info|test_time|n_(prompt|gen|depth)|unnamed:.*"
)
# These make the series, where they are not off. Any other option only tells a file's tests apart, since each few
# builds add one.
_LLAMA_SETTINGS = re.compile(
    r"backends|n_\w+|type_[kv]|flash_attn|split_mode|tensor_\w+|main_gpu|devices|no_\w+|embeddings|cpu_\w+|poll"
)
_OFF = ("", "0", "0x0", "none", "auto", "false", "null")
_OPTIMUM_GROUPS = ("latency", "memory", "energy", "throughput", "efficiency")


def read_vllm_offline(document: Any) -> list[Report] | None:
    """`bench latency` and `bench throughput`. The latter is flat JSON, and keeps the names that it has as such."""
    reading, keys = Reading(), document.keys() if isinstance(document, dict) else set()
    if keys >= {"avg_latency", "latencies", "percentiles"}:
        add(reading, "latency", document["latencies"] or [document["avg_latency"]], "s")
        return [Report("vllm-latency", [reading])]
    if keys >= {"total_num_tokens", *_THROUGHPUT_UNITS}:
        for key, value in document.items():
            add(reading, key, [value], _THROUGHPUT_UNITS.get(key))
        return [Report("json", [reading])]
    return None


def read_llama_bench(document: Any) -> list[Report] | None:
    return _llama_reports(tests) if (tests := objects_with(document, *_LLAMA_KEYS)) else None


def read_llama_bench_table(table: Table) -> list[Report] | None:
    if not table.titles.keys() >= set(_LLAMA_KEYS):
        return None
    return _llama_reports(
        {key: row.cell(key) if key in ("build_commit", "model_filename") else row.value(key) for key in table.titles}
        for row in without_summaries(table).rows()
    )


def _llama_reports(tests: Iterable[dict[str, Any]]) -> list[Report]:
    """A run for each build and machine, since the output is often appended to one file."""
    reports: dict[tuple[str | None, ...], Report] = {}
    for test in tests:
        build, cpu, gpu = (text(test.get(key)) for key in ("build_commit", "cpu_info", "gpu_info"))
        started, packages = moment(test.get("test_time")), {"llama.cpp": build} if build else {}
        report = Report("llama-bench", started=started, cpu=cpu, gpu=gpu, packages=packages)
        options = {key: setting_text(value) for key, value in test.items() if not _LLAMA_NO_SETTING.fullmatch(key)}
        params = {k: v for k, v in options.items() if _LLAMA_SETTINGS.fullmatch(k) and v.lower() not in _OFF}
        options["model"] = name_in(test, "model_filename")
        reading = reports.setdefault((build, cpu, gpu), report).reading_of(_llama_name(test), params, options)
        add(reading, "avg_ts", test.get("samples_ts") or [test["avg_ts"]], "tok/s")
    return list(reports.values())


def _llama_name(test: dict[str, Any]) -> str:
    prompt, generated, depth = (setting_text(test.get(key, 0)) for key in ("n_prompt", "n_gen", "n_depth"))
    work = "+".join(f"{label}{count}" for label, count in (("pp", prompt), ("tg", generated)) if count != "0")
    model = re.split(r"[/\\]", name_in(test, "model_filename"))[-1]
    return f"{model},{work}" if depth == "0" else f"{model},{work}@d{depth}"


def _is_optimum_report(content: Any) -> bool:
    if not isinstance(content, dict):
        return False
    groups = (own.get(group) for own in content.values() if isinstance(own, dict) for group in _OPTIMUM_GROUPS)
    return list(content) == ["traceback"] or any(isinstance(group, dict) for group in groups)


def read_optimum(document: Any) -> list[Report] | None:
    if _is_optimum_report(document):
        return [Report("optimum-benchmark", [_optimum_reading("", document)])]
    if not (isinstance(document, dict) and _is_optimum_report(document.get("report"))):
        return None
    config = document.get("config") or {}
    backend, environment = config.get("backend") or {}, config.get("environment") or {}
    reading = _optimum_reading(text(config.get("name")) or "", document["report"])
    reading.params = {key: backend[key] for key in ("model", "device", "torch_dtype") if text(backend.get(key))}
    packages = {
        key.removesuffix("_version").replace("_", "-"): value
        for key, value in environment.items()
        if key.endswith("_version") and key != "python_version" and text(value)
    }
    gpu = text((environment.get("gpu") or [None])[0]) if backend.get("device") != "cpu" else None
    cpu, python = text(environment.get("cpu")), text(environment.get("python_version"))
    return [Report("optimum-benchmark", [reading], cpu=cpu, gpu=gpu, python=python, packages=packages)]


def _optimum_reading(name: str, report: dict[str, Any]) -> Reading:
    reading = Reading(name)
    if "traceback" in report:
        fail(reading, str(report["traceback"]).strip().rpartition("\n")[2] or "it failed")
        return reading
    for target, groups in report.items():
        for group in _OPTIMUM_GROUPS:
            if not (figures := (groups or {}).get(group)):
                continue
            title, unit, better = f"{target} {group}", figures.get("unit"), direction_of(group, "")
            if group == "latency":
                add(reading, title, figures.get("values") or [figures.get("mean")], unit, better)
            elif "value" in figures:
                add(reading, title, [figures["value"]], unit, better)
            else:
                for key in (key for key, value in figures.items() if key != "unit" and value is not None):
                    add(reading, f"{title} {key}", [figures[key]], unit, better)
    return reading
