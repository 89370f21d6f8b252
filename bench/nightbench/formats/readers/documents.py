"""A result file's text, and JSON in it: one document, one per line, or behind `window.BENCHMARK_DATA =`."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput
from nightbench.formats.readers.report import MOST_VALUES, Malformed, check_limit
from nightbench.specs.documents import read_text

MOST_BYTES = 256_000_000
MOST_OBJECTS = 300_000
_ASSIGNMENT = re.compile(r"\s*window\.BENCHMARK_DATA\s*=")
_DECORATION = re.compile(r"(?m)^```\w*$|\A(?://|# ).*")
_CONFLICT = re.compile(r"(?m)^\"?(<{7}|>{7})(?![<>])")
_BETWEEN = re.compile(r"[\s;]*")


@contextmanager
def text_of(path: Path) -> Iterator[str]:
    """Gives the file's text. `Malformed` inside the block becomes `BadInput`, with the file and the line."""
    # Markdown's fences and a leading comment become empty lines, so that the lines keep their numbers.
    text = _DECORATION.sub("", unicodedata.normalize("NFC", read_text(path, MOST_BYTES)))
    try:
        if conflict := _CONFLICT.search(text):
            line = text.count("\n", 0, conflict.start()) + 1
            raise Malformed("this is a marker of a merge conflict. Resolve the conflict", line)
        yield text
    except Malformed as error:
        raise BadInput(f"{path}{f', line {error.line}' if error.line else ''}: {error}") from error


def looks_like_json(text: str) -> bool:
    return bool(_ASSIGNMENT.match(text)) or text.lstrip().startswith(("{", "["))


def parse_json(text: str) -> Any:
    check_limit(sum(map(text.count, ",:[")), MOST_VALUES, "keys and values")
    check_limit(text.count("{"), MOST_OBJECTS, "JSON objects")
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


def records_in(document: Any) -> list[Any]:
    """One object, a list of them, or lines of either."""
    items = document if isinstance(document, list) else [document]
    return [record for item in items for record in (item if isinstance(item, list) else [item])]


def objects_with(document: Any, *keys: str) -> list[dict[str, Any]]:
    """Its records, if each has these keys."""
    records = records_in(document)
    return records if all(isinstance(record, dict) and record.keys() >= set(keys) for record in records) else []
