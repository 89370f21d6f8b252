"""What the names of several result files say: which are repeats of one benchmark, and of which day."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from nightbench.base.errors import BadInput
from nightbench.formats.readers.report import Report
from nightbench.formats.readers.roles import NO_KEY, REPEATS, are_consecutive, key_flags

FILE_KEY = "file"  # as a key: the file's name is part of its cases' names
_TIME = r"(?:[-_T ]?(\d\d)[-_:.]?(\d\d)(?:[-_:.]?(\d\d))?Z?)?"
_DATE = re.compile(rf"(?<!\d)(20\d\d)[-_./]?([01]\d)[-_./]?([0-3]\d){_TIME}(?!\d)")
_HASH = re.compile(r"(?<![a-z\d])((?=[a-f]*\d)(?=\d*[a-f])[\da-f]{7,}(-[\da-f]{4,12}\b)*|\d{10,})(?![a-z\d])")
_COUNTER = re.compile(rf"(?<![a-z])({REPEATS}|rank|night(ly)?|day|build|job)[-_ ]?\d+", re.IGNORECASE)
_NUMBER = re.compile(r"(?:^|/|(?<![a-z])(?:results?|out|output|bench|benchmark|metrics|r)[-_ ]?)(\d+)(?=$|/)", re.I)


def date_in(name: Path) -> datetime | None:
    """A date that begins with its year, as in `2026-12-01.json` or `20261201-0200/result.csv`. It is in local time."""
    with suppress(ValueError, IndexError):
        year, month, day, hour, minute, second = (int(part or 0) for part in _DATE.findall(name.as_posix())[-1])
        return datetime(year, month, day, hour, minute, second).astimezone(UTC)
    return None


def _steady_part(name: Path) -> str:
    """The name without its suffix, and without the dates and hashes that change from night to night."""
    return _HASH.sub("", _DATE.sub("", name.with_suffix("").as_posix())).strip("-_./ ")


def name_after_file(report: Report, name: Path) -> None:
    for reading in report.readings:
        reading.name = "/".join(filter(None, (_steady_part(name), reading.name)))


def files_by_series(files: Mapping[Path, Sequence[Report]]) -> Iterator[tuple[str, list[Path]]]:
    """Yields each metric that several files give for one case, with those files. A file's own date keeps it out."""
    found: dict[tuple[str | None, ...], list[Path]] = {}
    for path, reports in files.items() if len(files) > 1 else ():
        for report in (report for report in reports if report.started is None):
            for reading in report.readings:
                case = (report.suite, report.cpu, report.gpu, reading.name, str(reading.params))
                for metric in reading.metrics:
                    found.setdefault((*case, metric), []).append(path)
    shared = {tuple(dict.fromkeys(paths)): str(series[-1]) for series, paths in found.items()}
    return ((metric, list(paths)) for paths, metric in shared.items() if len(paths) > 1)


def check_repeats(files: Mapping[Path, Sequence[Report]]) -> None:
    """`run1.json` and `run2.json` measure one thing. `bert.json` and `gpt.json` do not, so they must not be pooled."""
    for metric, paths in files_by_series(files):
        names = [_COUNTER.sub("", _steady_part(path)) for path in paths]
        if are_consecutive(digits for name in names for digits in _NUMBER.findall(name)[-1:]):
            names = [_NUMBER.sub("", name) for name in names]
        if other := next((path for path, name in zip(paths, names, strict=True) if name != names[0]), None):
            raise BadInput(
                f"{paths[0]} and {other} both give '{metric}' of one case. For a case named after each file, add "
                f"{key_flags([FILE_KEY])}. If they measure the same thing, add {key_flags([NO_KEY])}"
            )
