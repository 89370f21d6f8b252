"""Reads a request, calls its job, and writes the reply beside it."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import json
import os
import signal
import sys
import traceback
from typing import Any

from . import turns

FORMAT = 1
_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "cannot allocate memory")


class Skip(Exception):
    """This machine cannot run the case."""


class Problem(Exception):
    """A failure that its message explains."""


def answer(request_path: str, pipes: str | None = None) -> None:
    faulthandler.enable()
    # A timeout sends SIGTERM first, so the log shows where the case hung.
    faulthandler.register(signal.SIGTERM, chain=True)
    with open(request_path, encoding="utf-8") as file:
        request = json.load(file)
    as_started: dict[str, Any] = {}
    reply = {"format": FORMAT, **_outcome(request, pipes, as_started), "as_started": as_started}
    with open(request["reply"] + ".partial", "w", encoding="utf-8") as file:
        json.dump(reply, file)
    os.replace(file.name, request["reply"])


def _job(name: str, pipes: str | None) -> Any:
    if not pipes:
        return importlib.import_module(f".{name}", __package__)
    # A comparison imports torch in every pair, and collections are a good part of that time.
    gc.disable()
    job = importlib.import_module(f".{name}", __package__)
    gc.freeze()
    gc.enable()
    turns.join(pipes)
    return job


def _outcome(request: dict[str, Any], pipes: str | None, as_started: dict[str, Any]) -> dict[str, Any]:
    try:
        if request["format"] != FORMAT:
            raise Problem(f"the worker speaks format {FORMAT}, and was asked in {request['format']}")
        job = _job(request["job"], pipes)
        if count_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
            as_started["threads"] = count_threads()
        return {"status": "ok", "error": None, "result": job.run(**request["arguments"])}
    except Skip as reason:
        return {"status": "skipped", "error": str(reason)}
    except Problem as problem:
        return {"status": "failed", "error": str(problem)}
    except Exception as error:
        traceback.print_exc()
        ran_out = isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY_SIGNS)
        return {"status": "oom" if ran_out else "failed", "error": f"{type(error).__name__}: {error}"[:2000]}
