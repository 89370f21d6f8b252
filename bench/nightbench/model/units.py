"""Units, and what a metric's name says about its unit and its better direction."""

import functools
import re
from typing import Literal

Better = Literal["higher", "lower"]

_TIMES = {
    r"ps|psecs?|picoseconds?": 1e-12,
    r"ns|nsecs?|nanoseconds?": 1e-9,
    r"[uµμ]s|[uµμ]secs?|microseconds?": 1e-6,
    r"ms|msecs?|millis|milliseconds?": 1e-3,
    r"s|secs?|seconds?": 1.0,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
}
_SIZES = {
    r"b|bytes?": 1.0,
    r"kb|kilobytes?": 1e3,
    r"mb|megabytes?": 1e6,
    r"gb|gigabytes?": 1e9,
    r"tb|terabytes?": 1e12,
    **{f"{prefix}ib": 1024.0**power for power, prefix in enumerate("kmgt", 1)},
}
_SCALES = {
    "time": _TIMES,
    "size": _SIZES,
    "energy": {r"j|joules?": 1.0, r"kj": 1e3, r"wh": 3600.0, r"kwh": 3.6e6},
    "flop": {r"flops?": 1.0, r"mflops?": 1e6, r"gflops?": 1e9, r"tflops?": 1e12, r"pflops?": 1e15},
    "token": {r"toks?|tokens?": 1.0},
    "request": {r"reqs?|requests?": 1.0},
    "image": {r"imgs?|images?": 1.0},
    "call": {r"ops?|its?|iters?|iterations?|calls?": 1.0},
    **{things: {things: 1.0} for things in ("samples", "steps", "frames", "queries", "items", "rows")},
}
_BITS = re.compile(r"[KMGT]i?b")  # a small b after a capital: `Gb/s` is not `GB/s`
_RATE_WORD = re.compile(r"\b([kmgtp]flops|[ftqr]ps|[kmgt]bps)\b|^(flops|ops|hz)$")  # `graph_ops` is a count
_NO_SUFFIX = ("min", "h", "b", "ps")  # `loss_min` is a minimum, and `params_b` counts billions

_HIGHER = re.compile(r"\b(speed ?up|throughput|bandwidth|mem(ory)? bw|efficiency|compression ratio)s?\b")
_DURATION = re.compile(r"\b(times?|latency|latencies|duration|elapsed|runtime|seconds|ttft|tpot)\b")
_COST = re.compile(r"\b(mem|memory|v?ram|rss|energy|instruction count|graph breaks)\b")
# A gain, or the name of an implementation, which says nothing about what was measured of it.
_NO_COST = re.compile(
    r"^.*\b(improvement|gain|(time|latency|mem|memory) reduction)$|\b(mem(ory)? efficient|onnx runtime)\b"
)
_SPREAD = re.compile(r"\b(std|stdev|stddev|variance|iqr|cv)\b")
_SPARE = re.compile(r"\b(free|avail|available|remaining|left|unused|spare|headroom)\b")
_SAVED = re.compile(r"\b(saved|savings?|freed)\b")
_NO_MINUTES = re.compile(rf"{_HIGHER.pattern}|{_COST.pattern}|\b[ftqr]ps\b|/| per |\b(acc|accuracy|score|loss)\b")


def _simple(word: str) -> tuple[str, float]:
    if _BITS.fullmatch(word):
        return "bit", _simple(word.upper())[1]
    for quantity, scales in _SCALES.items():
        for pattern, scale in scales.items():
            if re.fullmatch(pattern, word.lower()):
                return quantity, scale
    return f"other {word.lower()}", 1.0


@functools.cache
def _parsed(unit: str) -> tuple[str, float]:
    """The quantity that the unit measures, such as `size/time`, and its scale."""
    above, *below = (_simple(part.strip()) for part in re.split(r"/|\sper\s", unit, maxsplit=1))
    if not below and _RATE_WORD.fullmatch(unit.lower()):
        below = [("time", 1.0)]
    if not below or (above[0], below[0][0]) in (("time", "call"), ("size", "call")):
        return above
    return f"{above[0]}/{below[0][0]}", above[1] / below[0][1]


def factor(old: str, new: str) -> float | None:
    """What turns a value in `old` into one in `new`. None where the two measure different things."""
    (was, scale), (now, target) = _parsed(old), _parsed(new)
    return scale / target if was == now else None


def is_time(unit: str) -> bool:
    """Also a time for each token, or the like."""
    return _parsed(unit)[0].partition("/")[0] == "time"


def measures_time(metric: str, unit: str) -> bool:
    return is_time(unit) if unit else bool(_DURATION.search(words_in(metric)))


def is_rate(unit: str) -> bool:
    return _parsed(unit)[0].endswith("/time")


def is_size(unit: str) -> bool:
    return _parsed(unit)[0] == "size"


def words_in(name: str) -> str:
    """`peakMem_(GB)` gives `peak mem gb`."""
    return re.sub(r"[\s_\-.()\[\]:,]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name)).lower().strip()


@functools.lru_cache(1024)
def unit_in(name: str) -> str:
    """The unit that ends a name, as in `Fwd Time (ms)`, `latency_ms`, `tok/s`, or Triton's `Fused (Time (ms))`."""
    words = words_in(name)
    if found := re.search(r"[(\[\uff08]([A-Za-zµμ%/]{1,12})[)\]\uff09]+\s*$", name):
        # `epoch (min)` is in minutes, but `throughput (min)` is a minimum.
        return "" if found[1].lower() == "min" and _NO_MINUTES.search(words) else found[1]
    *before, last = re.split(r"[_\s.-]", name.strip().removesuffix(")"))
    if last.lower() in ("s", "sec") and before and not _DURATION.search(words):
        # tokens_s and mem_gb_s are rates, and load_s is a time.
        if _simple(before[-1].lower())[0] in _SCALES.keys() - {"time"}:
            return f"{before[-1]}/s"
        if _HIGHER.search(words):
            return ""
    if re.fullmatch(r"\w+/s(ec)?", last.lower()):
        return last
    if last.lower() in _NO_SUFFIX or "per" in words.split()[-2:] or "/" in last:
        return ""
    if is_time(last):
        return last.lower()
    return last if is_size(last.lower()) else ""


@functools.lru_cache(1024)
def direction_of(name: str, unit: str) -> Better | None:
    """The unit decides before the name does: `memory bandwidth` in GB/s is a rate."""
    words, by_unit = words_in(name), _direction_of_unit(unit.strip().lower())
    if _SPREAD.search(words):
        return None
    found = by_unit or _unitless_direction(words)
    is_spare = _SPARE.search(words) and not is_time(unit) and not _DURATION.search(words)
    if found == "lower" and (is_spare or _SAVED.search(words) or unit.lower() in ("%", "percent", "x")):
        return None
    return found


def _direction_of_unit(unit: str) -> Better | None:
    above, _, below = _parsed(unit)[0].partition("/")
    if above != "time" and (below in ("time", "energy") or re.search(r"/s(ec)?\b", unit)):
        return "higher"
    return "lower" if above in ("time", "size", "energy") else None


def _unitless_direction(words: str) -> Better | None:
    ratio = re.search(r"(\w*)(?:/| per )(\w+)", words)  # such as `tokens per s`, or `ms/iter`
    if ratio and is_time(ratio[1]):
        return "lower"
    if _RATE_WORD.search(words) or any(map(is_time, re.findall(r"(?:/|\bper )(\w{3,}|m?s)\b", words))):
        return None if re.search(r"\b(time|latency)\b", words) else "higher"
    if _HIGHER.search(words):
        return "higher"
    words = _NO_COST.sub("", words)
    return "lower" if _DURATION.search(words) or _COST.search(words) else None
