"""A cause, and the words that several kinds of cause share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Lead:
    """A cause whose share is not worked out yet."""

    kind: str
    name: str
    text: str
    seconds: float | None  # none for one that takes whatever the others leave
    is_fact: bool = False  # worth a mention even where little time is traced to it


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "us")
    return f"{seconds * scale:.3g} {unit}"


def counted(number: float, noun: str) -> str:
    return f"{round(number, 1):g} {noun}{'s' * (round(number, 1) != 1)}"


def differing(base: Mapping[str, Any], head: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Among the keys that both have."""
    return {key: (base[key], value) for key, value in head.items() if key in base and base[key] != value}
