"""Readers of other tools' output, chosen by content. A new one is a function in this folder and a line below."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, suggest
from nightbench.formats.readers import dashboards, flat, harnesses, inference, plain, pytorch, serving
from nightbench.formats.readers.documents import looks_like_json, parse_json, text_of
from nightbench.formats.readers.file_names import FILE_KEY, check_repeats, name_after_file
from nightbench.formats.readers.report import Malformed, Report
from nightbench.formats.readers.roles import NO_KEY
from nightbench.formats.readers.tables import Table, column_key, parse_table

# Each returns None for what is not its format. The first that answers wins, and the plain forms come last.
_JSON_READERS: tuple[Callable[[Any], list[Report] | None], ...] = (
    dashboards.read_action_history,
    pytorch.read_torchbench,
    harnesses.read_asv,
    harnesses.read_hyperfine,
    serving.read_vllm_serve,
    serving.read_sglang,
    serving.read_guidellm,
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
_TABLE_READERS: tuple[Callable[[Table], list[Report] | None], ...] = (
    pytorch.read_dynamo,
    inference.read_llama_bench_table,
    pytorch.read_liger,
    pytorch.read_tritonbench,
    harnesses.read_hyperfine_table,
)
_SIMPLEST = '{"latency_ms": 1.5}'
_MARKUP = re.compile(r"\s*<[?!A-Za-z]")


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
            if FILE_KEY in keys and FILE_KEY not in report.columns:
                name_after_file(report, name)
    # A key need not fit every file, but one that fits none is a mistake. A file that only reports an error has none.
    reports = [report for own in files.values() for report in own]
    columns = {column for report in reports for column in report.columns}
    unknown = [key for key in keys if key not in (*columns, FILE_KEY, NO_KEY)]
    if unknown and any(reading.metrics for report in reports for reading in report.readings):
        advice = suggest(unknown[0], columns) if columns else "Only a plain table has columns."
        raise BadInput(f"{keys_given_as}: there is no column '{unknown[0]}'. {advice}")
    if NO_KEY not in keys:
        check_repeats(files)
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
    if looks_like_json(text):
        document = parse_json(text)
        found = next(filter(None, (reader(document) for reader in _JSON_READERS)), None)
        return found or dashboards.read_action_json(document, keys) or flat.read(document, keys)
    if _MARKUP.match(text) or not (table := parse_table(text, keys)).lines:
        return None
    return next(filter(None, (reader(table) for reader in _TABLE_READERS)), None) or plain.read(table, keys)
