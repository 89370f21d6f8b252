"""Readers of other tools' output, chosen by content. A new one is a file here and a line below."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nightbench.errors import BadInput
from nightbench.results.readers import action, flat, google, optimum, plain_csv, pytest_benchmark, torchbench, v3
from nightbench.results.readers.documents import looks_like_json, parse_json, read_limited
from nightbench.results.readers.report import Malformed, Report
from nightbench.results.readers.tables import Table, parse_table

# Each returns None for what is not its format. The first that answers wins.
_JSON_READERS: tuple[Callable[[Any], list[Report] | None], ...] = (
    action.read_history,
    torchbench.read_metrics,
    optimum.read,
    pytest_benchmark.read,
    google.read,
    v3.read,
    action.read_custom,
    flat.read,
)
_TABLE_READERS: tuple[Callable[[Table], list[Report] | None], ...] = (torchbench.read_dynamo, plain_csv.read)


def read_results(path: Path) -> list[Report]:
    text = read_limited(path)
    try:
        reports = _read(text)
    except Malformed as error:
        raise BadInput(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from error
    except (AttributeError, LookupError, TypeError) as error:
        # Readers walk a known format without asking for the type of every field.
        raise BadInput(f"{path}: a field is missing or has the wrong type ({type(error).__name__}: {error})") from error
    for report in reports:
        report.settle()
    if not (reports := [report for report in reports if report.readings]):
        raise BadInput(f"{path} holds no results")
    return reports


def _read(text: str) -> list[Report]:
    if not text.strip():
        return []
    if looks_like_json(text):
        document = parse_json(text)
        answers = (reader(document) for reader in _JSON_READERS)
    else:
        table = parse_table(text)
        answers = (reader(table) for reader in _TABLE_READERS)
    if (reports := next((answer for answer in answers if answer is not None), None)) is None:
        raise Malformed('it holds no results in a format that nightbench reads. The simplest is {"latency_ms": 1.5}')
    return reports
