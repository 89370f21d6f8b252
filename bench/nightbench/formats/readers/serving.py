"""The files of load generators: vLLM's `bench serve`, SGLang's `bench_serving`, and GuideLLM."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import Report, add, fail, moment, name_in, number, setting_text, text
from nightbench.model.metrics import FAILED_REQUESTS, FIRST_TOKEN, PER_TOKEN, REQUEST_LATENCY, THROUGHPUT
from nightbench.model.run import Reading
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


def _load_of(result: Mapping[str, Any]) -> dict[str, str]:
    given = {key: result[key] for key in _SERVE_LOAD if result.get(key) is not None}
    return {key: "inf" if value == math.inf else setting_text(value) for key, value in given.items()}


def _named(name: str, load: Mapping[str, str]) -> str:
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
        reading = report.reading_of(_named(name_in(result, "model_id"), load), params, labels)
        _add_served(reading, result, number(result["num_prompts"]))
    return [report]


def read_sglang(document: Any) -> list[Report] | None:
    """It says how many requests were sent only with --output-details. Else a lost one shows as other work."""
    if not (results := objects_with(document, "backend", "dataset_name", "completed", "output_throughput")):
        return None
    report = Report("sglang-serving")
    for result in results:
        server = result.get("server_info") or {}
        name = (
            text(server.get("served_model_name")) or text(server.get("model_path")) or name_in(result, "dataset_name")
        )
        keys = (key for key in result if key == "dataset_name" or _SGLANG_DATASET.fullmatch(key))
        params = {key: setting_text(result[key]) for key in keys if result[key] is not None}
        labels = {key: setting_text(result[key]) for key in ("backend", "tag") if result.get(key) is not None}
        reading = report.reading_of(_named(name, _load_of(result)), params, labels)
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
        _fail_for_lost_requests(reading, lost, asked, completed, result.get("errors") or ())
        return
    for key in (key for key in _figures_of(result) if result[key] is not None):
        add(reading, key, [result[key]], _SERVE_UNITS.get(key))
    _add_work(reading, {name: result.get(key) for key, name in _SERVE_WORK.items()})


def _fail_for_lost_requests(
    reading: Reading, lost: float, asked: float, completed: float, errors: Iterable[object]
) -> None:
    """The requests that did complete had the server to themselves, so their figures would read as an improvement."""
    cause = next(filter(None, map(text, errors)), "").rpartition("\n")[2][:300]
    count = f"{lost:.0f} of {asked:.0f} requests failed, and {completed:.0f} completed"
    fail(reading, (count if lost else "no request completed") + (cause and f": {cause}"))


def _add_work(reading: Reading, counts: Mapping[str, object]) -> None:
    for name, value in counts.items():
        if (count := number(value)) is not None:
            reading.work.setdefault(name, []).append(count)


def read_guidellm(document: Any) -> list[Report] | None:
    benchmarks = objects_with(document.get("benchmarks"), "type_") if isinstance(document, dict) else []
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
            _fail_for_lost_requests(reading, lost, asked, completed, errors)
        else:
            _add_figures(reading, benchmark["metrics"], completed)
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


def _add_figures(reading: Reading, metrics: dict[str, Any], requests: float) -> None:
    add(reading, THROUGHPUT, [metrics["output_tokens_per_second"]["successful"]["mean"]], "tok/s")
    times = [(name, metrics[key]["successful"], unit) for name, (key, unit) in _GUIDELLM_TIMES.items()]
    times = [
        (name, found, unit) for name, found, unit in times if number(found["median"])
    ]  # one token has no time per token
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
