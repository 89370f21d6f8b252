"""vLLM's `bench serve`, `bench latency` and `bench throughput`."""

import re
from typing import Any

from nightbench.formats.readers.documents import objects_with
from nightbench.formats.readers.report import Readings, Report, add, fail, name_in, number, setting_text, text
from nightbench.model.run import Reading

_SERVE_UNITS = {
    "request_throughput": "req/s",
    "request_goodput": "req/s",
    "output_throughput": "tok/s",
    "total_token_throughput": "tok/s",
    "max_output_tokens_per_s": "tok/s",
    "duration": "s",
}
_LATENCY = re.compile(r"(mean|median|std|p[\d.]+)_\w+_ms")
_LOAD = ("request_rate", "max_concurrency", "burstiness", "ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps")
_THROUGHPUT_UNITS = {"elapsed_time": "s", "requests_per_second": "req/s", "tokens_per_second": "tok/s"}


def read_serve(document: Any) -> list[Report] | None:
    if not (results := objects_with(document, "model_id", "num_prompts", "completed")):
        return None
    readings = Readings()
    for result in results:
        load = {key: setting_text(result[key]) for key in _LOAD if result.get(key) is not None}
        shown = (f",{key}={value}" for key, value in load.items() if (key, value) != ("burstiness", "1"))
        params = {"num_prompts": setting_text(result["num_prompts"])}
        _serve(readings.of(name_in(result, "model_id") + "".join(shown), params, _others(result)), result)
    return [Report("vllm-serve", readings.named())]


def _others(result: dict[str, Any]) -> dict[str, str]:
    """The backend, the label and `--metadata`. The prompts' length is not written, but follows from the totals."""
    others = {key: value for key, value in result.items() if isinstance(value, str)}
    if (tokens := number(result.get("total_input_tokens"))) and (completed := number(result["completed"])):
        others["input_len"] = setting_text(f"{tokens / completed:.2g}")
    return {key: value for key, value in others.items() if key != "date" and key not in _LOAD and not _is_figure(key)}


def _is_figure(key: str) -> bool:
    return key in _SERVE_UNITS or bool(_LATENCY.fullmatch(key))


def _serve(reading: Reading, result: dict[str, Any]) -> None:
    """The requests that did complete had the server to themselves, so their figures would read as an improvement."""
    asked, completed = number(result["num_prompts"]), number(result["completed"])
    if asked is None or completed is None:
        fail(reading, "it does not say how many requests completed")
    elif lost := max(asked - completed, number(result.get("failed")) or 0):
        cause = next(filter(None, map(text, result.get("errors") or ())), "").rpartition("\n")[2][:300]
        count = f"{lost:.0f} of {asked:.0f} requests failed, and {completed:.0f} completed"
        fail(reading, count + (cause and f": {cause}"))
    else:
        figures = [key for key in _SERVE_UNITS if key in result] + sorted(filter(_LATENCY.fullmatch, result))
        for key in (key for key in figures if result[key] is not None):
            add(reading, key, [result[key]], _SERVE_UNITS.get(key))


def read_latency(document: Any) -> list[Report] | None:
    if not (objects_with(document, "avg_latency", "latencies", "percentiles") and isinstance(document, dict)):
        return None
    reading = Reading()
    add(reading, "latency", document["latencies"] or [document["avg_latency"]], "s")
    return [Report("vllm-latency", [reading])]


def read_throughput(document: Any) -> list[Report] | None:
    """It is flat JSON with no units, and keeps the names that it has as such."""
    if not (objects_with(document, "total_num_tokens", *_THROUGHPUT_UNITS) and isinstance(document, dict)):
        return None
    reading = Reading()
    for key, value in document.items():
        add(reading, key, [value], _THROUGHPUT_UNITS.get(key))
    return [Report("json", [reading])]
