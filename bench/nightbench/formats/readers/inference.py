"""The files of inference benchmarks: vLLM, SGLang, GuideLLM, llama.cpp's llama-bench, and optimum-benchmark."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nightbench.formats.readers.report import (
    Report,
    add,
    fail,
    moment,
    name_in,
    number,
    objects_with,
    setting_text,
    text,
)
from nightbench.formats.readers.roles import without_summaries
from nightbench.formats.readers.tables import Table
from nightbench.model.metrics import FAILED_REQUESTS, FIRST_TOKEN, PER_TOKEN, REQUEST_LATENCY, THROUGHPUT
from nightbench.model.run import Reading
from nightbench.model.units import direction_of
from nightbench.model.work import INPUT_TOKENS, OUTPUT_TOKENS, REQUESTS

_SERVE_UNITS = {
    "request_throughput": "req/s",
    "request_goodput": "req/s",
    "output_throughput": "tok/s",
    "total_token_throughput": "tok/s",
    "input_throughput": "tok/s",
    "total_throughput": "tok/s",
    "max_output_tokens_per_s": "tok/s",
    "duration": "s",
}
_SERVE_LATENCY = re.compile(r"(mean|median|std|p[\d.]+)_\w+_ms")
_RAMP_UP = ("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps")
_SERVE_LOAD = ("request_rate", "max_concurrency", "burstiness", *_RAMP_UP)
_SERVE_WORK = {
    "completed": REQUESTS,
    "total_input_tokens": INPUT_TOKENS,
    "total_output_tokens": OUTPUT_TOKENS,
    # SGLang gives the length that it asked for where a server reports none. This one is counted in the text.
    "total_output_tokens_retokenized": "retokenized output tokens",
}
_SGLANG_DATASET = re.compile(r"(random|sharegpt|gsp|image)_\w+")
# Its `time_per_output_token_ms` includes the wait for the first token. What others call so is its inter-token latency.
_GUIDELLM_TIMES = {
    FIRST_TOKEN: ("time_to_first_token_ms", "ms"),
    PER_TOKEN: ("inter_token_latency_ms", "ms"),
    REQUEST_LATENCY: ("request_latency", "s"),
}
_GUIDELLM_WORK = {"prompt_token_count": INPUT_TOKENS, "output_token_count": OUTPUT_TOKENS}
_UNCOUNTED = "it does not say how many requests completed"
_FEWEST_FOR_A_TAIL = 100  # requests. Among fewer, the 99th percentile is just the slowest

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


def _load_of(result: Mapping[str, Any]) -> dict[str, str]:
    given = {key: result[key] for key in _SERVE_LOAD if result.get(key) is not None}
    return {key: "inf" if value == math.inf else setting_text(value) for key, value in given.items()}


def _with_load(name: str, load: Mapping[str, str]) -> str:
    return name + "".join(f",{key}={value}" for key, value in load.items() if (key, value) != ("burstiness", "1"))


def _figures_of(result: Mapping[str, Any]) -> list[str]:
    return [key for key in _SERVE_UNITS if key in result] + sorted(filter(_SERVE_LATENCY.fullmatch, result))


def read_vllm_serve(document: Any) -> list[Report] | None:
    if not (results := objects_with(document, "model_id", "num_prompts", "completed")):
        return None
    report = Report("vllm-serve")
    for result in results:
        load = _load_of(result)
        # The backend, the label and `--metadata`. The prompts' length is not written, but follows from the totals.
        others = result.keys() - {"date", *load, *_figures_of(result)}
        labels = {key: result[key] for key in others if isinstance(result[key], str)}
        if (tokens := number(result.get("total_input_tokens"))) and (completed := number(result["completed"])):
            labels["input_len"] = setting_text(f"{tokens / completed:.2g}")
        params = {"num_prompts": setting_text(result["num_prompts"])}
        reading = report.reading_of(_with_load(name_in(result, "model_id"), load), params, labels)
        _add_served(reading, result, number(result["num_prompts"]))
    return [report]


def read_sglang(document: Any) -> list[Report] | None:
    """It says how many requests were sent only with --output-details. Else a lost one shows as other work."""
    if not (results := objects_with(document, "backend", "dataset_name", "completed", "output_throughput")):
        return None
    report = Report("sglang-serving")
    for result in results:
        server = result.get("server_info") or {}
        model = text(server.get("served_model_name")) or text(server.get("model_path"))
        keys = (key for key in result if key == "dataset_name" or _SGLANG_DATASET.fullmatch(key))
        params = {key: setting_text(result[key]) for key in keys if result[key] is not None}
        labels = {key: setting_text(result[key]) for key in ("backend", "tag") if result.get(key) is not None}
        reading = report.reading_of(
            _with_load(model or name_in(result, "dataset_name"), _load_of(result)), params, labels
        )
        _add_served(reading, result, len(result.get("errors") or ()) or number(result["completed"]))
        if version := text(server.get("version")):
            report.packages["sglang"] = version
    return [report]


def _add_served(reading: Reading, result: dict[str, Any], asked: float | None) -> None:
    if asked is None or (completed := number(result["completed"])) is None:
        fail(reading, _UNCOUNTED)
        return
    lost = max(asked - completed, number(result.get("failed")) or 0)
    if lost or not completed:
        _fail_for_lost(reading, lost, asked, completed, result.get("errors") or ())
        return
    for key in (key for key in _figures_of(result) if result[key] is not None):
        add(reading, key, [result[key]], _SERVE_UNITS.get(key))
    _add_work(reading, {name: result.get(key) for key, name in _SERVE_WORK.items()})


def _fail_for_lost(reading: Reading, lost: float, asked: float, completed: float, errors: Iterable[object]) -> None:
    """The requests that did complete had the server to themselves, so their figures would read as an improvement."""
    cause = next(filter(None, map(text, errors)), "").rpartition("\n")[2][:300]
    count = f"{lost:.0f} of {asked:.0f} requests failed, and {completed:.0f} completed"
    fail(reading, (count if lost else "no request completed") + (cause and f": {cause}"))


def _add_work(reading: Reading, counts: Mapping[str, object]) -> None:
    for name, value in counts.items():
        if (count := number(value)) is not None:
            reading.work.setdefault(name, []).append(count)


def read_guidellm(document: dict[str, Any]) -> list[Report] | None:
    benchmarks = objects_with(document.get("benchmarks"), "type_")
    if not benchmarks or any(benchmark["type_"] != "generative_benchmark" for benchmark in benchmarks):
        return None
    report = Report("guidellm", started=moment(benchmarks[0].get("start_time")))
    for step, benchmark in enumerate(benchmarks, 1):
        config = benchmark.get("config") or benchmark["args"]  # the latter up to 0.3
        model = text((config.get("backend") or {}).get("model") or (benchmark.get("worker") or {}).get("backend_model"))
        reading = report.reading_of(",".join(filter(None, [model, _guidellm_load(config, step)])))
        totals = benchmark["metrics"].get("request_totals") or benchmark["request_totals"]
        lost, completed, asked = (number(totals[key]) for key in ("errored", "successful", "total"))
        if lost is None or completed is None or asked is None:
            fail(reading, _UNCOUNTED)
        elif lost or not completed:
            errors = ((each.get("info") or each).get("error") for each in benchmark["requests"]["errored"])
            _fail_for_lost(reading, lost, asked, completed, errors)
        else:
            _add_guidellm_figures(reading, benchmark["metrics"], completed)
            _add_work(reading, _guidellm_work(benchmark, config, completed))
        add(reading, FAILED_REQUESTS, [lost])
    return [report]


def _guidellm_load(config: dict[str, Any], step: int) -> str:
    strategy, profile = config["strategy"], config["profile"].get("kind") or config["profile"]["type_"]
    if profile in ("sweep", "knee", "goodput"):  # these choose their loads by what they measure
        return f"step={step}"
    if "rate" in strategy:
        return f"{strategy['type_']},request_rate={setting_text(strategy['rate'])}"
    streams = 1 if strategy["type_"] == "synchronous" else strategy.get("streams")
    return f"concurrency={setting_text(streams)}" if streams else str(strategy["type_"])


def _add_guidellm_figures(reading: Reading, metrics: dict[str, Any], requests: float) -> None:
    add(reading, THROUGHPUT, [metrics["output_tokens_per_second"]["successful"]["mean"]], "tok/s")
    times = [(name, metrics[key]["successful"], unit) for name, (key, unit) in _GUIDELLM_TIMES.items()]
    # A single token has no time per token.
    times = [(name, found, unit) for name, found, unit in times if number(found["median"])]
    for name, found, unit in times:
        add(reading, name, [found["median"]], unit)
    for name, found, unit in times:
        add(reading, tail := f"{name} (p99)", [found["percentiles"]["p99"]], unit)
        if requests < _FEWEST_FOR_A_TAIL and tail in reading.metrics:
            reading.metrics[tail].better = None


def _guidellm_work(benchmark: dict[str, Any], config: dict[str, Any], requests: float) -> dict[str, object]:
    metrics = benchmark["metrics"]
    counts = {f"{name} per request": metrics[key]["successful"]["mean"] for key, name in _GUIDELLM_WORK.items()}
    if config.get("max_duration") or {"max_duration", "max_seconds"}.intersection(config.get("constraints", ())):
        return counts  # where the clock ends a load, a quicker server completes more requests
    # Its scheduler also counts a last request whose figures came too late for the report.
    return counts | {REQUESTS: (benchmark.get("scheduler_state") or {}).get("successful_requests", requests)}


def read_vllm_offline(document: dict[str, Any]) -> list[Report] | None:
    """`bench latency` and `bench throughput`. The latter is flat JSON, and keeps the names that it has as such."""
    reading = Reading()
    if document.keys() >= {"avg_latency", "latencies", "percentiles"}:
        add(reading, "latency", document["latencies"] or [document["avg_latency"]], "s")
        return [Report("vllm-latency", [reading])]
    if document.keys() >= {"total_num_tokens", *_THROUGHPUT_UNITS}:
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


def read_optimum(document: dict[str, Any]) -> list[Report] | None:
    if _is_optimum_report(document):
        return [Report("optimum-benchmark", [_optimum_reading("", document)])]
    if not (_is_optimum_report(document.get("report"))):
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
