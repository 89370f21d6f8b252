"""A metric's unit and better direction, where its name or unit makes them plain."""

import functools
import re

_TIME = r"[numµμ]?s|[numµμ]?secs?|(nano|micro|milli)?seconds?|minutes?"
_SIZE = r"[kmgt]i?b|(kilo|mega|giga)?bytes?"
_COUNTED = (
    r"toks?|tokens?|imgs?|images?|its?|iters|samples|steps|frames|reqs?|requests|queries|ops|items|rows|[kmgt]?flops?"
)
_RATE = re.compile(r"/(s|sec|second|kwh)\b|\bper (s|sec|second)\b|\b([kmgt]?flops|[ftqr]ps|[kmgt]bps|ops|[km]?hz)\b")
_THROUGHPUT = "throughput|bandwidth"
_MEMORY = "mem|memory|v?ram|rss"
_HIGHER = re.compile(rf"\b(speed ?up|{_THROUGHPUT}|mem(ory)? bw|efficiency|compression ratio)s?\b")
_DURATION = re.compile(r"\b(times?|latency|latencies|duration|elapsed|runtime|ttft)\b")
_LOWER = re.compile(rf"{_DURATION.pattern}|\b({_MEMORY}|energy|instruction count|graph breaks)\b")
# A gain, or the name of an implementation, which says nothing about what was measured of it.
_NO_COST = re.compile(
    r"^.*\b(improvement|gain|(time|latency|mem|memory) reduction)$|\b(mem(ory)? efficient|onnx runtime)\b"
)
_TIME_EACH = re.compile(rf"(^| )({_TIME})(/| per )(?!s\b|sec)\w+$")
_SPREAD = re.compile(r"\b(std|stdev|stddev|variance|iqr|cv)\b")
_SPARE = re.compile(r"\b(free|avail|available|remaining|left|unused|spare|headroom)\b")
_SAVED = re.compile(r"\b(saved|savings?|freed)\b")


def words_in(name: str) -> str:
    return re.sub(r"[_\-.()\[\]:,]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)).lower().strip()


@functools.lru_cache(1024)
def unit_in(name: str) -> str:
    """As in `Fwd Time (ms)`, `latency_ms`, `tok/s`, or Triton's `Fused (Time (ms))`."""
    if found := re.search(r"[(\[\uff08]([A-Za-zµμ%/]{1,12})[)\]\uff09]+\s*$", name):
        return found[1]
    *before, last = re.split(r"[_\s.-]", name.strip().removesuffix(")"))
    if last.lower() in ("s", "sec") and before and not _DURATION.search(words_in(" ".join(before))):
        # tokens_s and mem_gb_s are rates, and load_s is a time.
        if re.fullmatch(f"{_COUNTED}|{_SIZE}", before[-1].lower()):
            return f"{before[-1]}/s"
        if _HIGHER.search(words_in(name)):
            return ""
    if re.fullmatch(r"\w+/s(ec)?", last.lower()) or (
        re.fullmatch(f"{_TIME}|{_SIZE}", last.lower()) and "per" not in words_in(name).split()[-2:]
    ):
        return last.lower() if re.fullmatch(_TIME, last.lower()) else last
    return ""


@functools.lru_cache(1024)
def direction_of(name: str, unit: str) -> str | None:
    """The unit decides before the name does: `memory bandwidth` in GB/s is a rate."""
    unit, words = unit.lower().strip(), words_in(name)
    if _SPREAD.search(words):
        return None
    is_time = re.fullmatch(f"({_TIME})(/\\w+)?", unit)
    if _RATE.search(unit) and not is_time:
        return "higher"
    if _SAVED.search(words) or (_SPARE.search(words) and not is_time and not _DURATION.search(words)):
        return "higher" if _RATE.search(words) or _HIGHER.search(words) else None
    if is_time or _TIME_EACH.search(words) or re.fullmatch(f"(b|{_SIZE})(/\\w+)?|j|kwh", unit):
        return "lower"
    if _RATE.search(words) and re.search(r"\b(time|latency)\b", words):
        return None
    if _RATE.search(words) or _HIGHER.search(words):
        return "higher"
    return "lower" if _LOWER.search(_NO_COST.sub("", words)) and unit not in ("%", "percent", "x") else None


def is_duration(name: str, unit: str) -> bool:
    if direction_of(name, unit) != "lower":
        return False
    return bool(re.fullmatch(f"({_TIME})(/\\w+)?", unit.lower()) if unit else _DURATION.search(words_in(name)))


def is_memory(name: str) -> bool:
    return direction_of(name, "") == "lower" and bool(re.search(rf"\b({_MEMORY})\b", words_in(name)))


def is_throughput(name: str) -> bool:
    return bool(re.search(rf"\b({_THROUGHPUT})\b", words_in(name)))
