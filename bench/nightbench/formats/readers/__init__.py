"""Readers of other tools' output, chosen by content. A new one is a file here and a line below."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, suggest
from nightbench.formats.readers import asv, dashboards, flat, harnesses, inference, plain, pytorch
from nightbench.formats.readers.documents import looks_like_json, parse_json, read_limited
from nightbench.formats.readers.report import Malformed, Report
from nightbench.formats.readers.tables import Table, column_key, parse_table

# Each returns None for what is not its format. The first that answers wins, and the plain forms come last.
_JSON_READERS: tuple[Callable[[Any], list[Report] | None], ...] = (
    dashboards.read_action_history,
    pytorch.read_torchbench,
    asv.read,
    harnesses.read_hyperfine,
    inference.read_vllm_serve,
    inference.read_vllm_latency,
    inference.read_vllm_throughput,
    inference.read_llama_bench,
    dashboards.read_bencher,
    inference.read_optimum,
    harnesses.read_pytest_benchmark,
    harnesses.read_pyperf,
    harnesses.read_nvbench,
    harnesses.read_google,
    dashboards.read_v3,
)
_TABLE_READERS: tuple[Callable[[Table], list[Report] | None], ...] = (
    pytorch.read_dynamo,
    inference.read_llama_bench_table,
    pytorch.read_liger,
    pytorch.read_tritonbench,
)


def read_results(path: Path, keys: Sequence[str] = ()) -> list[Report]:
    """`keys` are the columns that name a case, where the file is a plain table that has them."""
    text = read_limited(path)
    try:
        reports = _read(text, list(map(column_key, keys)))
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


def check_keys(keys: Sequence[str], reports: Sequence[Report], given_as: str) -> None:
    """A key need not fit every file, but one that fits none is a mistake."""
    columns = {column for report in reports for column in report.columns}
    for key in (key for key in keys if column_key(key) not in columns):
        advice = suggest(key, columns) if columns else "Only a plain table has columns: other formats name their cases."
        raise BadInput(f"{given_as}: there is no column '{key}'. {advice}")


def _read(text: str, keys: list[str]) -> list[Report]:
    if not text.strip():
        return []
    reports = (
        _read_json(parse_json(text), keys) if looks_like_json(text) else _read_table(parse_table(text, keys), keys)
    )
    if reports is None:
        raise Malformed('it holds no results in a format that nightbench reads. The simplest is {"latency_ms": 1.5}')
    return reports


def _read_json(document: Any, keys: list[str]) -> list[Report] | None:
    for reader in _JSON_READERS:
        if (reports := reader(document)) is not None:
            return reports
    return dashboards.read_action_json(document, keys) or flat.read(document, keys)


def _read_table(table: Table, keys: list[str]) -> list[Report] | None:
    if not table.lines:
        header = ", ".join(table.titles.values())[:200]
        raise Malformed(f"the table has a header ({header}) and no rows, so nothing was measured")
    for reader in _TABLE_READERS:
        if (reports := reader(table)) is not None:
            return reports
    return plain.read(table, keys)
