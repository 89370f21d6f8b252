"""A metric's unit and better direction, where its name or unit makes them plain."""

import re

_TIME = r"[numµμ]?s|[numµμ]?secs?|(nano|micro|milli)?seconds?|minutes?"
_SIZE = r"[kmgt]i?b|(kilo|mega|giga)?bytes?"
_COUNTED = (
    r"toks?|tokens?|imgs?|images?|its?|iters|samples|steps|frames|reqs?|requests|queries|ops|items|rows|[kmgt]?flops?"
)
_RATE = re.compile(r"/(s|sec|second|kwh)\b|\bper (s|sec|second)\b|\b([kmgt]?flops|[ftqr]ps|[kmgt]bps|ops|[km]?hz)\b")
_HIGHER = re.compile(r"\b(speed ?up|throughput|bandwidth|efficiency|compression ratio)s?\b")
_LOWER = re.compile(
    r"\b(times?|latency|latencies|duration|elapsed|runtime|ttft|mem|memory|v?ram|rss|energy|instruction count"
    r"|graph breaks)\b"
)
_SPREAD = re.compile(r"\b(std|stdev|stddev|variance|iqr|cv)\b")


def _words(name: str) -> str:
    return re.sub(r"[_\-.()\[\]:,]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)).lower().strip()


def unit_in(name: str) -> str:
    """As in `Fwd Time (ms)`, `latency_ms` or `tok/s`."""
    if found := re.search(r"[(\[]([A-Za-zµμ%/]{1,12})[)\]]\s*$", name):
        return found[1]
    *before, last = re.split(r"[_\s.-]", name.strip())
    if last.lower() in ("s", "sec") and before and not _LOWER.search(_words(" ".join(before))):
        # tokens_s is a rate, and load_s is a time.
        if re.fullmatch(f"{_COUNTED}|{_SIZE}", before[-1].lower()):
            return f"{before[-1]}/s"
        if _HIGHER.search(_words(name)):
            return ""
    if re.fullmatch(r"\w+/s(ec)?", last.lower()) or (
        re.fullmatch(f"{_TIME}|{_SIZE}", last.lower()) and "per" not in _words(name).split()[-2:]
    ):
        return last.lower() if re.fullmatch(_TIME, last.lower()) else last
    return ""


def direction_of(name: str, unit: str) -> str | None:
    """The unit decides before the name does: `memory bandwidth` in GB/s is a rate."""
    unit, words = unit.lower().strip(), _words(name)
    if _SPREAD.search(words):
        return None
    if _RATE.search(unit):
        return "higher"
    if re.fullmatch(f"({_TIME}|{_SIZE})(/\\w+)?|j|kwh", unit):
        return "lower"
    if _RATE.search(words) and re.search(r"\b(time|latency)\b", words):
        return None
    if _RATE.search(words) or _HIGHER.search(words):
        return "higher"
    return "lower" if _LOWER.search(words) and unit not in ("%", "percent", "x") else None
