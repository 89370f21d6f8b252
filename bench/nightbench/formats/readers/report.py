"""What a reader returns, the one way in which a value becomes a sample, and helpers for JSON of unknown types."""

import json
import math
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from nightbench.model.run import Metric, Reading, SourceRecord, Status
from nightbench.model.units import Better, direction_of, factor, is_rate, is_size, is_time, measures_time, unit_in

# With these, any file is read within 1 GB of memory.
LIMITS = {
    "cases": 100_000,
    "series": 300_000,
    "JSON objects": 300_000,
    "cells": 5_000_000,
    "keys and values": 5_000_000,
}

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_UNIT = r"[^\W\d_][\w/]*|%"
_MEASURED = re.compile(
    rf"([+-]?[\d.,][\d.,\s']*(?:[eE][+-]?\d+\s*)?)({_UNIT})?(?:\s*(?:±|\+/?-)\s*[\d.,]+(?:[eE][+-]?\d+)?\s*({_UNIT})?)?"
)
_DIRECTIONS: dict[str, Better] = {"higher": "higher", "lower": "lower"}
_OTHER_UNITS = ("%", "x", "W", "J")
OUT_OF_MEMORY = re.compile(r"out.?of.?memory|\boom\b|MemoryError|can(no|')t allocate memory", re.IGNORECASE)
SKIPPED = re.compile(r"\s*skip(ped)?\b", re.IGNORECASE)
FAILED = re.compile(
    r"fail|err|oom|cuda oom|out.of.memory|timed?.?out|crash|abort|kill|mismatch"
    r"|(?!no.?e|0)[\w.]+ ?(error|exception|failed)\b",
    re.IGNORECASE,
)
NO_VALUE = ("", "-", "nan", "inf", "-inf", "n/a", "na", "#n/a", "null", "none")


class Malformed(Exception):
    def __init__(self, reason: str, line: int | None = None) -> None:
        super().__init__(reason)
        self.line = line


class Quantity(NamedTuple):
    value: float
    unit: str


@dataclass
class Report:
    """One run of another tool. What the file does not say stays unknown."""

    suite: str
    readings: list[Reading] = field(default_factory=list)
    started: datetime | None = None
    source: SourceRecord = field(default_factory=SourceRecord)
    cpu: str | None = None
    gpu: str | None = None
    python: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    # How it was read, rather than what it holds:
    notes: list[str] = field(default_factory=list)  # what the reader had to choose
    columns: list[str] = field(default_factory=list)  # of a plain table
    has_checks: bool = False  # a reading with no number is a check that passed
    _by_name: dict[str, dict[tuple[tuple[str, str], ...], Reading]] = field(default_factory=dict)

    def reading_of(self, name: str, params: Mapping[str, str] = {}, others: Mapping[str, str] = {}) -> Reading:
        """The one reading with these settings. `others` only tell namesakes apart, and make no new series."""
        namesakes, settings = self._by_name.setdefault(name, {}), tuple(sorted({**others, **params}.items()))
        if settings not in namesakes:
            self.readings.append(namesakes.setdefault(settings, Reading(name, dict(params))))
            check_limit(len(self.readings), "cases")
        return namesakes[settings]

    def settle(self) -> None:
        """Adds to namesakes the settings in which they differ, and gives a status to what has text and no number."""
        for namesakes in self._by_name.values():
            shared = set.intersection(*map(set, namesakes))
            for settings, reading in namesakes.items():
                reading.name += "".join(f",{key}={value}" for key, value in settings if (key, value) not in shared)
        if self._by_name:  # in this order they go into a run's id
            self.readings = [reading for namesakes in self._by_name.values() for reading in namesakes.values()]
            self._by_name.clear()
        for reading in self.readings:
            if reading.status is Status.OK and reading.unread and not reading.metrics:
                name, text = max(reading.unread.items(), key=lambda pair: bool(OUT_OF_MEMORY.search(pair[1])))
                if all(map(SKIPPED.match, reading.unread.values())):
                    reading.status, reading.error = Status.SKIPPED, f"'{name}' is {text[:300]!r}"
                else:
                    fail(reading, f"no number: '{name}' is {text[:300]!r}")
        self.readings = [r for r in self.readings if r.metrics or r.status is not Status.OK or self.has_checks]


def check_limit(count: int, what: str) -> None:
    if count > LIMITS[what]:
        raise Malformed(f"it holds more than {LIMITS[what]:,} {what}, the limit for one file. Split it")


def fail(reading: Reading, error: str) -> None:
    reading.status, reading.error = Status.OOM if OUT_OF_MEMORY.search(error) else Status.FAILED, error


def is_missing(cell: str) -> bool:
    """Whether it is what a script writes in place of a number that it could not measure."""
    return cell.lower() in NO_VALUE or bool(FAILED.match(cell) or SKIPPED.match(cell) or OUT_OF_MEMORY.search(cell))


def number(value: object) -> float | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if abs(value) <= sys.float_info.max else None  # NaN compares as false


def split_unit(cell: str) -> tuple[str, str]:
    """`12.3 ms`, `12.3 ± 0.2 ms` and `12.3 ms ± 2%` give 12.3 and ms. Any other text has no unit."""
    if len(cell) < 60 and (found := _MEASURED.fullmatch(cell)):
        unit = found[2] or found[3] or ""
        if not unit or unit in _OTHER_UNITS or is_time(unit) or is_size(unit) or is_rate(unit):
            return found[1].strip(), unit
    return cell, ""


def add(reading: Reading, name: str, values: Iterable[object], unit: object = None, better: object = None) -> None:
    """What is not a finite number costs its own sample, and is noted. So does a time of zero."""
    stated = text(unit) or unit_in(name)
    for value in values:
        sample, own = value if isinstance(value, Quantity) else (number(value), stated)
        if own == "%" and is_time(stated):  # in `12.3 ± 2%`, it is the spread's
            own = stated
        if sample is None:
            reading.unread[name] = value if isinstance(value, str) else json.dumps(value)
        elif sample == 0 and measures_time(name, own) and direction_of(name, own) == "lower":
            reading.unread[name] = "0 (not measured)"
        else:
            if (metric := reading.metrics.get(name)) is None:
                kept = stated if stated and factor(own, stated) else own
                direction = as_direction(better) or direction_of(name, kept)
                metric = reading.metrics[name] = Metric(unit=kept, better=direction, samples=[])
            if own != metric.unit:
                if (scale := factor(own, metric.unit)) is None or not math.isfinite(sample * scale):
                    raise Malformed(f"'{name}' comes in two units: {metric.unit or 'none'} and {own or 'none'}")
                sample = float(f"{sample * scale:.15g}")  # 0.5 ms is 500 us, not 500.00000000000006
            metric.samples.append(sample)


def as_direction(word: object) -> Better | None:
    return _DIRECTIONS.get(str(word).lower())


def moment(value: object) -> datetime | None:
    """From ISO 8601, or Unix seconds or milliseconds since 2001. A time with no zone is taken as UTC."""
    with suppress(ValueError, OverflowError, OSError):
        if (seconds := number(value)) and (1e9 <= seconds < 1e10 or 1e12 <= seconds < 1e13):
            return datetime.fromtimestamp(seconds / 1000 if seconds > 1e11 else seconds, UTC)
        if isinstance(value, str):
            parsed = datetime.fromisoformat(value)
            return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    return None


def text(value: object) -> str | None:
    return value.strip() or None if isinstance(value, str) else None


def setting_text(value: object) -> str:
    """One spelling of a setting, however it was saved: 8, 8.0 and "8" are the same, as are true and 1."""
    if (found := float(value) if isinstance(value, bool) else number(value)) is None:
        return value.strip() if isinstance(value, str) else json.dumps(value)
    return str(int(found)) if found.is_integer() else repr(found)


def name_in(record: dict[str, Any], *keys: str) -> str:
    for key in keys:
        if isinstance(value := record.get(key), str | int | float) and (name := str(value).strip()):
            return name
    raise Malformed(f"an entry has no '{keys[-1]}': {json.dumps(record)[:120]}")


def records_in(document: Any) -> list[Any]:
    """One object, a list of them, or lines of either."""
    items = document if isinstance(document, list) else [document]
    return [record for item in items for record in (item if isinstance(item, list) else [item])]


def objects_with(document: Any, *keys: str) -> list[dict[str, Any]]:
    """Its records, if each has these keys."""
    records = records_in(document)
    return records if all(isinstance(record, dict) and record.keys() >= set(keys) for record in records) else []
