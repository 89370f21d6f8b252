"""The units that convert into each other: times, sizes, and one thing per another."""

import functools
import re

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
    r"kib": 2.0**10,
    r"mib": 2.0**20,
    r"gib": 2.0**30,
    r"tib": 2.0**40,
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
}
_BITS = re.compile(r"[KMGT]i?b")  # a small b after a capital: `Gb/s` is not `GB/s`


_NAMES_A_TIME = re.compile(r"(?<![a-z])(time|latency|duration|elapsed|runtime|seconds|ttft|tpot)(?![a-z])")


def _simple(word: str) -> tuple[str, float]:
    if _BITS.fullmatch(word):
        return "bit", _simple(word.upper())[1]
    for quantity, scales in _SCALES.items():
        for pattern, scale in scales.items():
            if re.fullmatch(pattern, word.lower()):
                return quantity, scale
    return word.lower(), 1.0


@functools.cache
def _parsed(unit: str) -> tuple[str, float]:
    above, *below = (_simple(part.strip()) for part in re.split(r"/|\sper\s", unit, maxsplit=1))
    if above[0] == "flop" and not below and unit.lower().endswith("s"):
        below = [("time", 1.0)]  # TFLOPS is a rate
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
    return is_time(unit) if unit else bool(_NAMES_A_TIME.search(metric.lower()))


def is_rate(unit: str) -> bool:
    return _parsed(unit)[0].endswith("/time")


def is_size(unit: str) -> bool:
    return _parsed(unit)[0] == "size"
