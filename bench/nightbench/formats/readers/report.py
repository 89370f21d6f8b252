"""What a reader returns, and the one way in which a value becomes a sample."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast

from nightbench.formats.readers.units import direction_of, is_duration, unit_in
from nightbench.model.run import Better, Metric, Reading, Status
from nightbench.model.units import factor, is_rate, is_size, is_time

# With these, any file is read within 1 GB of memory.
MOST_CASES = 100_000
MOST_METRICS = 300_000
MOST_VALUES = 5_000_000

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_UNIT = r"[^\W\d_][\w/]*|%"
_MEASURED = re.compile(
    rf"([+-]?[\d.,][\d.,\s']*(?:[eE][+-]?\d+\s*)?)({_UNIT})?(?:\s*(?:±|\+/?-)\s*[\d.,]+(?:[eE][+-]?\d+)?\s*({_UNIT})?)?"
)
_OTHER_UNITS = ("%", "x", "W", "J", "fps", "FPS")
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|\boom\b|MemoryError|can(no|')t allocate memory", re.IGNORECASE)
_SKIP = re.compile(r"\s*skip(ped)?\b", re.IGNORECASE)
_FAILURE = re.compile(
    r"fail|err|oom|cuda oom|out.of.memory|timed?.?out|crash|abort|kill|mismatch"
    r"|(?!no.?e|0)[\w.]+ ?(error|exception|failed)\b",
    re.IGNORECASE,
)
NO_VALUE = ("", "-", "nan", "inf", "-inf", "n/a", "na", "#n/a", "null", "none")
_NO_ERROR = (*NO_VALUE, "false", "no", "ok", "success", "no error")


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
    readings: list[Reading]
    started: datetime | None = None
    source: dict[str, Any] = field(default_factory=dict)
    cpu: str | None = None
    gpu: str | None = None
    python: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    # How it was read, rather than what it holds:
    notes: list[str] = field(default_factory=list)  # what the reader had to choose
    columns: list[str] = field(default_factory=list)  # of a plain table
    has_checks: bool = False  # a reading with no number is a check that passed

    def settle(self) -> None:
        """A benchmark that gave text and no number at all has failed, unless the text says that it was skipped."""
        for reading in self.readings:
            if reading.status is Status.OK and reading.unread and not reading.metrics:
                texts = reading.unread.items()
                name, text = max(texts, key=lambda pair: bool(_OUT_OF_MEMORY.search(pair[1])))
                if all(_SKIP.match(text) for _, text in texts):
                    reading.status, reading.error = Status.SKIPPED, f"'{name}' is {text[:300]!r}"
                else:
                    fail(reading, f"no number: '{name}' is {text[:300]!r}")
        self.readings = [r for r in self.readings if r.metrics or r.status != "ok" or self.has_checks]


class Readings:
    """Gives equal settings one reading, and different settings different names."""

    def __init__(self) -> None:
        self._by_name: dict[str, dict[str, tuple[Reading, dict[str, Any]]]] = {}
        self._count = 0

    def of(self, name: str, params: Mapping[str, Any] = {}, others: Mapping[str, Any] = {}) -> Reading:
        """`others` only tell namesakes apart, and do not make a new series when they change."""
        namesakes, settings = self._by_name.setdefault(name, {}), {**others, **params}
        if (key := json.dumps(settings, sort_keys=True)) not in namesakes:
            self._count += 1
            check_limit(self._count, MOST_CASES, "cases")
            namesakes[key] = Reading(name, dict(params)), settings
        return namesakes[key][0]

    def named(self) -> list[Reading]:
        for name, namesakes in self._by_name.items():
            every = [settings for _, settings in namesakes.values()]
            keys = {key for settings in every for key in settings}
            differing = sorted(key for key in keys if any(other.get(key) != every[0].get(key) for other in every))
            for reading, settings in namesakes.values():
                reading.name = name + "".join(f",{key}={settings[key]}" for key in differing if key in settings)
        return [reading for namesakes in self._by_name.values() for reading, _ in namesakes.values()]


def check_limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise Malformed(f"it holds more than {most:,} {what}, the limit for one file. Split it")


def fail(reading: Reading, error: str) -> None:
    reading.status, reading.error = Status.OOM if _OUT_OF_MEMORY.search(error) else Status.FAILED, error


def ended_badly(reading: Reading, status: object, error: object) -> bool:
    """Takes what a script wrote under `status` and `error`. If so, the numbers beside them are no measurement."""
    status, error = text(status) or "", text(error) or ""
    has_error = error.lower() not in _NO_ERROR and bool(re.search(r"[^\W\d]{3}", error))  # else it is a figure
    if _SKIP.match(status):
        if reading.status is Status.OK and not reading.metrics:
            reading.status, reading.error = Status.SKIPPED, error if has_error else f"its status is {status!r}"
    elif _FAILURE.match(status):
        fail(reading, f"its status is {status!r}" + f": {error[:2000]}" * has_error)
    elif has_error:
        fail(reading, error[:2000])
    else:
        return False
    return True


def number(value: object) -> float | None:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except OverflowError:
        return None


def split_unit(cell: str) -> tuple[str, str]:
    """`12.3 ms`, `12.3 ± 0.2 ms` and `12.3 ms ± 2%` give 12.3 and ms. Any other text has no unit."""
    if len(cell) < 60 and (found := _MEASURED.fullmatch(cell)):
        unit = found[2] or found[3] or ""
        if not unit or unit in _OTHER_UNITS or is_time(unit) or is_size(unit) or is_rate(unit):
            return found[1].strip(), unit
    return cell, ""


def add(reading: Reading, name: str, values: Iterable[object], unit: object = None, better: str | None = None) -> None:
    """What is not a finite number costs its own sample, and is noted. So does a time of zero."""
    stated = unit if isinstance(unit, str) and unit else unit_in(name)
    for value in values:
        sample, own = value if isinstance(value, Quantity) else (number(value), stated)
        if own == "%" and is_time(stated):  # in `12.3 ± 2%`, it is the spread's
            own = stated
        if sample is None:
            reading.unread[name] = value if isinstance(value, str) else json.dumps(value)
        elif sample == 0 and is_duration(name, own):
            reading.unread[name] = "0 (not measured)"
        else:
            if (metric := reading.metrics.get(name)) is None:
                kept = stated if stated and factor(own, stated) else own
                metric = reading.metrics[name] = Metric(
                    unit=kept, better=cast(Better | None, better or direction_of(name, kept)), samples=[]
                )
            metric.samples.append(sample if own == metric.unit else _converted(sample, own, metric.unit, name))


def _converted(sample: float, old: str, new: str, name: str) -> float:
    if (scale := factor(old, new)) is None or not math.isfinite(sample * scale):
        raise Malformed(f"'{name}' comes in two units: {new or 'none'} and {old or 'none'}")
    return float(f"{sample * scale:.15g}")  # 0.5 ms is 500 us, not 500.00000000000006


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
