"""The one way from a stored document to today's type. Nothing above this module knows of older formats."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pydantic_core
from pydantic import TypeAdapter, ValidationError

from nightbench.base import files
from nightbench.base.errors import BadInput
from nightbench.model.run import FORMAT, Run
from nightbench.model.verdict import Doubt, Verdict

T = TypeVar("T")
Document = dict[str, Any]

# Before verdicts had the field `doubt`, it stood at the start of their reason.
_DOUBTS = {
    "looks ": Doubt.LOOKS_WORSE,
    "it looks ": Doubt.FLAGGED,
    "not comparable": Doubt.NOT_COMPARABLE,
    "not confirmed": Doubt.CLEARED,
}


def parse_json(text: bytes) -> Any:
    try:
        return pydantic_core.from_json(text, cache_strings="keys")  # twice as fast as json
    except ValueError:
        return json.loads(text)  # takes a BOM too, and the lone surrogates of a file name that is not UTF-8


def read(kind: type[T], path: Path) -> T:
    return upgrade(kind, files.read_json_object(path, parse_json) or {}, str(path))


def upgrade(kind: type[T], document: Document, name: str) -> T:
    """`name` says where the document lies, for the error."""
    if isinstance(version := document.get("format"), int) and version > FORMAT:
        raise BadInput(f"{name} has format {version}, from a newer nightbench. Upgrade to read it")
    try:
        found: T = _adapter(kind).validate_python(_STEPS[kind](document) if kind in _STEPS else document)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{name} is damaged ({'.'.join(map(str, first['loc']))}: {first['msg']})") from error
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise BadInput(f"{name} is damaged") from error
    return found


_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _run(run: Document) -> Document:
    run = run | {"group": run.get("group") or run["id"], "request": run.get("request") or {}}
    return run | {"verdicts": list(map(_verdict, run["verdicts"]))} if run.get("verdicts") else run


def _verdict(verdict: Document) -> Document:
    reason = verdict["reason"]
    doubt = next((doubt for start, doubt in _DOUBTS.items() if reason.startswith(start)), None)
    return {"doubt": doubt, "error": reason.partition(": ")[2] if verdict["verdict"] == "failed" else None} | verdict


_STEPS = {Run: _run, Verdict: _verdict}
