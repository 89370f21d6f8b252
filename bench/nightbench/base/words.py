"""Numbers, counts and lists as they are written in messages."""

import math
from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    """Return "1 case" or "2 cases". `noun` is the singular, and its last word takes the regular English plural."""
    if number == 1 or noun.endswith("series"):
        return f"{number} {noun}"
    if noun.endswith(("s", "x", "ch", "sh")):
        return f"{number} {noun}es"
    if noun.endswith("y") and not noun.endswith(("ay", "ey", "oy")):
        return f"{number} {noun[:-1]}ies"
    return f"{number} {noun}s"


def listed(texts: Iterable[str], most: int, separator: str = ", ") -> str:
    """Return the first `most` texts and how many were left out: "a, b, c and 4 more"."""
    every = list(texts)
    shown = separator.join(every[:most])
    return f"{shown} and {len(every) - most} more" if len(every) > most else shown


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def amount(value: float | None, unit: str) -> str:
    """Return "12.5 ms", or "-" for no value. Less than 1 GB is written in MB."""
    if value is None:
        return "-"
    if unit.partition("/")[0] == "GB" and abs(value) < 1:
        value, unit = value * 1000, unit.replace("G", "M", 1)
    return f"{figure(value)} {unit}".strip()


def duration(seconds: float) -> str:
    """Return "40 s" or "12 min", rounded up."""
    return f"{math.ceil(seconds)} s" if seconds < 300 else f"{math.ceil(seconds / 60)} min"
