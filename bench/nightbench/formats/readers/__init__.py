"""Reads other tools' result files. The content chooses the reader, and the names say which files are repeats.

A new reader is a function in this folder and a line below.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, suggest
from nightbench.formats.readers import dashboards, harnesses, inference, plain, pytorch
from nightbench.formats.readers.report import Malformed, Report, check_limit
from nightbench.formats.readers.roles import NO_KEY, REPEATS, are_consecutive, key_flags
from nightbench.formats.readers.tables import Table, column_key, parse_table
from nightbench.specs.documents import read_text

# Each returns None for what is not its format. The first that answers wins, and the plain forms come last.
_JSON_READERS: tuple[Callable[[Any], list[Report] | None], ...] = (
    dashboards.read_action_history,
    pytorch.read_torchbench,
    harnesses.read_asv,
    harnesses.read_hyperfine,
    inference.read_vllm_serve,
    inference.read_sglang,
    inference.read_guidellm,
    inference.read_vllm_offline,
    inference.read_llama_bench,
    dashboards.read_bencher,
    inference.read_optimum,
    harnesses.read_pytest_benchmark,
    harnesses.read_pyperf,
    harnesses.read_nvbench,
    harnesses.read_google,
    dashboards.read_v3,
)
# Those that also take a list, or JSON lines. All others are given only an object.
_LIST_READERS = (inference.read_vllm_serve, inference.read_sglang, inference.read_llama_bench, dashboards.read_v3)
_TABLE_READERS: tuple[Callable[[Table], list[Report] | None], ...] = (
    pytorch.read_dynamo,
    inference.read_llama_bench_table,
    pytorch.read_liger,
    pytorch.read_tritonbench,
    harnesses.read_hyperfine_table,
)
_SIMPLEST = '{"latency_ms": 1.5}'
_MARKUP = re.compile(r"\s*<[?!A-Za-z]")

_MOST_BYTES = 256_000_000
_ASSIGNMENT = re.compile(r"\s*window\.BENCHMARK_DATA\s*=")
_DECORATION = re.compile(r"(?m)^```\w*$|\A(?://|# ).*")
_CONFLICT = re.compile(r"(?m)^\"?(<{7}|>{7})(?![<>])")
_BETWEEN = re.compile(r"[\s;]*")

_FILE_KEY = "file"  # as a key: the file's name is part of its cases' names
_TIME = r"(?:[-_T ]?(\d\d)[-_:.]?(\d\d)(?:[-_:.]?(\d\d))?Z?)?"
_DATE = re.compile(rf"(?<!\d)(20\d\d)[-_./]?([01]\d)[-_./]?([0-3]\d){_TIME}(?!\d)")
_HASH = re.compile(r"(?<![a-z\d])((?=[a-f]*\d)(?=\d*[a-f])[\da-f]{7,}(-[\da-f]{4,12}\b)*|\d{10,})(?![a-z\d])")
_COUNTER = re.compile(rf"(?<![a-z])({REPEATS}|rank|night(ly)?|day|build|job)[-_ ]?\d+", re.IGNORECASE)
_NUMBER = re.compile(r"(?:^|/|(?<![a-z])(?:results?|out|output|bench|benchmark|metrics|r)[-_ ]?)(\d+)(?=$|/)", re.I)


def read_files(
    names: Mapping[Path, Path], keys: Sequence[str], keys_given_as: str, suite: str | None = None
) -> tuple[dict[Path, list[Report]], list[str]]:
    """Returns the reports of the good files, and what is wrong with the others.

    `names` holds each file's path below the folder that was given. `suite` replaces the files' own.
    """
    files, problems, keys = {}, [], list(map(column_key, keys))
    for path, name in names.items():
        try:
            files[path] = read_results(path, keys)
        except BadInput as error:
            problems.append(str(error))
            continue
        for report in files[path]:
            report.suite = suite or report.suite
            if _FILE_KEY in keys and _FILE_KEY not in report.columns:
                _name_after_file(report, name)
    # A key need not fit every file, but one that fits none is a mistake. A file that only reports an error has none.
    reports = [report for own in files.values() for report in own]
    columns = {column for report in reports for column in report.columns}
    unknown = [key for key in keys if key not in (*columns, _FILE_KEY, NO_KEY)]
    if unknown and any(reading.metrics for report in reports for reading in report.readings):
        advice = suggest(unknown[0], columns) if columns else "Only a plain table has columns."
        raise BadInput(f"{keys_given_as}: there is no column '{unknown[0]}'. {advice}")
    if NO_KEY not in keys:
        _check_repeats(files)
    return files, problems


def read_results(path: Path, keys: Sequence[str] = ()) -> list[Report]:
    """`keys` are the columns that name a case in a plain table."""
    keys = list(map(column_key, keys))
    with text_of(path) as text:
        try:
            reports = _read(text, keys) if text.strip() else []
        except (AttributeError, LookupError, TypeError) as error:
            # Readers walk a known format without asking for the type of every field.
            raise Malformed(f"a field is missing or has the wrong type ({type(error).__name__}: {error})") from error
    if reports is None:
        raise BadInput(f"{path} holds no results in a format that nightbench reads. The simplest is {_SIMPLEST}")
    for report in reports:
        report.settle()
    if not (reports := [report for report in reports if report.readings]):
        raise BadInput(f"{path} holds no results")
    return reports


def _read(text: str, keys: Sequence[str]) -> list[Report] | None:
    if _ASSIGNMENT.match(text) or text.lstrip().startswith(("{", "[")):
        document = _parse_json(text)
        readers = _JSON_READERS if isinstance(document, dict) else _LIST_READERS
        found = next(filter(None, (reader(document) for reader in readers)), None)
        return found or dashboards.read_action_json(document, keys) or plain.read_json(document, keys)
    if _MARKUP.match(text) or not (table := parse_table(text, keys)).lines:
        return None
    return next(filter(None, (reader(table) for reader in _TABLE_READERS)), None) or plain.read_table(table, keys)


@contextmanager
def text_of(path: Path) -> Iterator[str]:
    """Gives the file's text. `Malformed` inside the block becomes `BadInput`, with the file and the line."""
    # Markdown's fences and a leading comment become empty lines, so that the lines keep their numbers.
    text = _DECORATION.sub("", unicodedata.normalize("NFC", read_text(path, _MOST_BYTES)))
    try:
        if conflict := _CONFLICT.search(text):
            line = text.count("\n", 0, conflict.start()) + 1
            raise Malformed("this is a marker of a merge conflict. Resolve the conflict", line)
        yield text
    except Malformed as error:
        raise BadInput(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from error


def _parse_json(text: str) -> Any:
    """One document, one on each line, or one behind `window.BENCHMARK_DATA =`."""
    check_limit(sum(map(text.count, ",:[")), "keys and values")
    check_limit(text.count("{"), "JSON objects")
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    position = found.end() if (found := _ASSIGNMENT.match(text)) else 0
    documents = []
    while (gap := _BETWEEN.match(text, position)) and (position := gap.end()) < len(text):
        try:
            document, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise Malformed(f"this is not valid JSON: {error.msg}", error.lineno) from error
        except (RecursionError, ValueError) as error:
            reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise Malformed(reason, text.count("\n", 0, position) + 1) from error
        documents.append(document)
    return documents[0] if len(documents) == 1 else documents


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if content.setdefault(key, value) is not value and content[key] != value:
            raise ValueError(f"the key '{key}' stands twice in an object that starts at or after this line")
    return content


def date_in(name: Path) -> datetime | None:
    """A date that begins with its year, as in `2026-12-01.json` or `20261201-0200/result.csv`. It is in local time."""
    with suppress(ValueError, IndexError):
        year, month, day, hour, minute, second = (int(part or 0) for part in _DATE.findall(name.as_posix())[-1])
        return datetime(year, month, day, hour, minute, second).astimezone(UTC)
    return None


def _steady_part(name: Path) -> str:
    """The name without its suffix, and without the dates and hashes that change from night to night."""
    return _HASH.sub("", _DATE.sub("", name.with_suffix("").as_posix())).strip("-_./ ")


def _name_after_file(report: Report, name: Path) -> None:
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


def _check_repeats(files: Mapping[Path, Sequence[Report]]) -> None:
    """`run1.json` and `run2.json` measure one thing. `bert.json` and `gpt.json` do not, so they must not be pooled."""
    for metric, paths in files_by_series(files):
        names = [_COUNTER.sub("", _steady_part(path)) for path in paths]
        if are_consecutive(digits for name in names for digits in _NUMBER.findall(name)[-1:]):
            names = [_NUMBER.sub("", name) for name in names]
        if other := next((path for path, name in zip(paths, names, strict=True) if name != names[0]), None):
            raise BadInput(
                f"{paths[0]} and {other} both give '{metric}' of one case. For a case named after each file, add "
                f"{key_flags([_FILE_KEY])}. If they measure the same thing, add {key_flags([NO_KEY])}"
            )
