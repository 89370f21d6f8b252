"""The files of inference benchmarks: vLLM's three, llama.cpp's llama-bench, and optimum-benchmark."""

import re
from collections.abc import Iterable
from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import Readings, Report, add, fail, moment, name_in, number, setting_text, text
from nightbench.formats.readers.tables import Table
from nightbench.formats.readers.totals import without_totals
from nightbench.model.run import Reading

_SERVE_UNITS = {
    "request_throughput": "req/s",
    "request_goodput": "req/s",
    "output_throughput": "tok/s",
    "total_token_throughput": "tok/s",
    "max_output_tokens_per_s": "tok/s",
    "duration": "s",
}
_SERVE_LATENCY = re.compile(r"(mean|median|std|p[\d.]+)_\w+_ms")
_SERVE_LOAD = (
    "request_rate",
    "max_concurrency",
    "burstiness",
    "ramp_up_strategy",
    "ramp_up_start_rps",
    "ramp_up_end_rps",
)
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
_OPTIMUM_GROUPS = {
    "latency": "lower",
    "memory": "lower",
    "energy": "lower",
    "throughput": "higher",
    "efficiency": "higher",
}
_VERSION_SUFFIX = "_version"


def read_vllm_serve(document: Any) -> list[Report] | None:
    if not (results := objects_with(document, "model_id", "num_prompts", "completed")):
        return None
    readings = Readings()
    for result in results:
        load = {key: setting_text(result[key]) for key in _SERVE_LOAD if result.get(key) is not None}
        shown = (f",{key}={value}" for key, value in load.items() if (key, value) != ("burstiness", "1"))
        params = {"num_prompts": setting_text(result["num_prompts"])}
        _add_served(readings.of(name_in(result, "model_id") + "".join(shown), params, _serve_labels(result)), result)
    return [Report("vllm-serve", readings.named())]


def _serve_labels(result: dict[str, Any]) -> dict[str, str]:
    """The backend, the label and `--metadata`. The prompts' length is not written, but follows from the totals."""
    others = {key: value for key, value in result.items() if isinstance(value, str)}
    if (tokens := number(result.get("total_input_tokens"))) and (completed := number(result["completed"])):
        others["input_len"] = setting_text(f"{tokens / completed:.2g}")
    return {
        key: value for key, value in others.items() if key != "date" and key not in _SERVE_LOAD and not _is_figure(key)
    }


def _is_figure(key: str) -> bool:
    return key in _SERVE_UNITS or bool(_SERVE_LATENCY.fullmatch(key))


def _add_served(reading: Reading, result: dict[str, Any]) -> None:
    """The requests that did complete had the server to themselves, so their figures would read as an improvement."""
    asked, completed = number(result["num_prompts"]), number(result["completed"])
    if asked is None or completed is None:
        fail(reading, "it does not say how many requests completed")
    elif lost := max(asked - completed, number(result.get("failed")) or 0):
        cause = next(filter(None, map(text, result.get("errors") or ())), "").rpartition("\n")[2][:300]
        count = f"{lost:.0f} of {asked:.0f} requests failed, and {completed:.0f} completed"
        fail(reading, count + (cause and f": {cause}"))
    else:
        figures = [key for key in _SERVE_UNITS if key in result] + sorted(filter(_SERVE_LATENCY.fullmatch, result))
        for key in (key for key in figures if result[key] is not None):
            add(reading, key, [result[key]], _SERVE_UNITS.get(key))


def read_vllm_latency(document: Any) -> list[Report] | None:
    if not (objects_with(document, "avg_latency", "latencies", "percentiles") and isinstance(document, dict)):
        return None
    reading = Reading()
    add(reading, "latency", document["latencies"] or [document["avg_latency"]], "s")
    return [Report("vllm-latency", [reading])]


def read_vllm_throughput(document: Any) -> list[Report] | None:
    """It is flat JSON with no units, and keeps the names that it has as such."""
    if not (objects_with(document, "total_num_tokens", *_THROUGHPUT_UNITS) and isinstance(document, dict)):
        return None
    reading = Reading()
    for key, value in document.items():
        add(reading, key, [value], _THROUGHPUT_UNITS.get(key))
    return [Report("json", [reading])]


def read_llama_bench(document: Any) -> list[Report] | None:
    return _llama_reports(tests) if (tests := objects_with(document, *_LLAMA_KEYS)) else None


def read_llama_bench_table(table: Table) -> list[Report] | None:
    if not table.titles.keys() >= set(_LLAMA_KEYS):
        return None
    numeric = [key for key in table.titles if key not in ("build_commit", "model_filename")]
    texts = [key for key in table.titles if key not in numeric]
    return _llama_reports(
        {key: row.cell(key) for key in texts} | {key: row.value(key) for key in numeric}
        for row in without_totals(table)[0].rows
    )


def _llama_reports(tests: Iterable[dict[str, Any]]) -> list[Report]:
    """A run for each build and machine, since the output is often appended to one file."""
    runs: dict[tuple[str | None, ...], tuple[Readings, Report]] = {}
    for test in tests:
        build, cpu, gpu = (text(test.get(key)) for key in ("build_commit", "cpu_info", "gpu_info"))
        packages = {"llama.cpp": build} if build else {}
        report = Report("llama-bench", [], moment(test.get("test_time")), cpu=cpu, gpu=gpu, packages=packages)
        readings, _ = runs.setdefault((build, cpu, gpu), (Readings(), report))
        settings = {key: setting_text(value) for key, value in test.items() if not _LLAMA_NO_SETTING.fullmatch(key)}
        params = {
            key: value
            for key, value in settings.items()
            if _LLAMA_SETTINGS.fullmatch(key) and value.lower() not in _OFF
        }
        others = {key: value for key, value in settings.items() if key not in params}
        reading = readings.of(_llama_name(test), params, others | {"model": name_in(test, "model_filename")})
        add(reading, "avg_ts", test.get("samples_ts") or [test["avg_ts"]], "tok/s")
    for readings, report in runs.values():
        report.readings = readings.named()
    return [report for _, report in runs.values()]


def _llama_name(test: dict[str, Any]) -> str:
    prompt, generated, depth = (setting_text(test.get(key, 0)) for key in ("n_prompt", "n_gen", "n_depth"))
    work = "+".join(f"{label}{count}" for label, count in (("pp", prompt), ("tg", generated)) if count != "0")
    model = re.split(r"[/\\]", name_in(test, "model_filename"))[-1]
    return f"{model},{work}" + f"@d{depth}" * (depth != "0")


def _is_optimum_report(content: Any) -> bool:
    if not isinstance(content, dict):
        return False
    targets = [target for target in content.values() if isinstance(target, dict)]
    return list(content) == ["traceback"] or any(
        isinstance(t.get(group), dict) for t in targets for group in _OPTIMUM_GROUPS
    )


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
        key.removesuffix(_VERSION_SUFFIX).replace("_", "-"): value
        for key, value in environment.items()
        if key.endswith(_VERSION_SUFFIX) and key != "python_version" and text(value)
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
        for group, better in _OPTIMUM_GROUPS.items():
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
