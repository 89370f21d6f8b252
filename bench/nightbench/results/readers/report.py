"""What a reader returns, and the one way in which a value becomes a sample."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from nightbench.results.readers.units import direction_of, unit_in
from nightbench.results.record import Metric, Reading

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Malformed(Exception):
    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


@dataclass
class Report:
    """One run of another tool. What the file does not say stays unknown."""

    suite: str
    readings: list[Reading]
    started: datetime | None = None
    source: dict[str, Any] = field(default_factory=dict)
    cpu: str | None = None
    gpu: str | None = None
    python: str | None = None
    packages: dict[str, str] = field(default_factory=dict)

    def settle(self) -> None:
        """A benchmark that gave text and no number at all has failed."""
        for reading in self.readings:
            if reading.status == "ok" and reading.unread and not reading.metrics:
                name, text = next(iter(reading.unread.items()))
                reading.status, reading.error = "failed", f"no number: '{name}' is {text[:300]!r}"
        self.readings = [r for r in self.readings if r.metrics or r.status != "ok" or r.params.get("accuracy")]


def number(value: object) -> float | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    with suppress(OverflowError):
        return float(value) if math.isfinite(value) else None
    return None


def add(reading: Reading, name: str, values: Iterable[object], unit: object = None, better: str | None = None) -> None:
    """What is not a finite number costs its own sample, and is noted."""
    unit = unit if isinstance(unit, str) and unit else unit_in(name)
    for value in values:
        if (sample := number(value)) is None:
            reading.unread[name] = value if isinstance(value, str) else json.dumps(value)
            continue
        fresh = Metric(unit=unit, better=better or direction_of(name, unit), samples=[])
        if (metric := reading.metrics.setdefault(name, fresh))["unit"] != unit:
            raise Malformed(f"'{name}' comes in two units: {metric['unit'] or 'none'} and {unit or 'none'}")
        metric["samples"].append(sample)


def moment(value: object) -> datetime | None:
    """From ISO 8601, or Unix seconds or milliseconds. A time with no zone is taken as UTC."""
    with suppress(ValueError, OverflowError, OSError):
        if seconds := number(value):
            return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, UTC)
        if isinstance(value, str):
            parsed = datetime.fromisoformat(value)
            return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    return None


def text(value: object) -> str | None:
    return value.strip() or None if isinstance(value, str) else None


def name_in(record: dict[str, Any], *keys: str) -> str:
    for key in keys:
        if isinstance(value := record.get(key), str | int | float) and (name := str(value).strip()):
            return name
    raise Malformed(f"an entry has no '{keys[-1]}': {json.dumps(record)[:120]}")
