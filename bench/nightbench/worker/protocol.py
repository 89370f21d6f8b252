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
from typing import IO, Any

FORMAT = 1
# A job is the `run` function of the module of its name. These are functions of their own name in a shared module.
_SHORT_JOBS = dict.fromkeys(("inventory", "probe", "prove_swap", "configs", "system_report", "gpu_load"), "environment")
_SHORT_JOBS["quantized_kernels"] = "quantization"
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
    module, function = (_SHORT_JOBS[name], name) if name in _SHORT_JOBS else (name, "run")
    if not pipes:
        return getattr(importlib.import_module(f".{module}", __package__), function)
    # A comparison imports torch in every pair, and collections are a good part of that time.
    gc.disable()
    job = getattr(importlib.import_module(f".{module}", __package__), function)
    gc.freeze()
    gc.enable()
    join_turns(pipes)
    return job


def _outcome(request: dict[str, Any], pipes: str | None, as_started: dict[str, Any]) -> dict[str, Any]:
    try:
        if request["format"] != FORMAT:
            raise Problem(f"the worker speaks format {FORMAT}, and was asked in {request['format']}")
        job = _job(request["job"], pipes)
        if count_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
            as_started["threads"] = count_threads()
        return {"status": "ok", "error": None, "result": job(**request["arguments"])}
    except Skip as reason:
        return {"status": "skipped", "error": str(reason)}
    except Problem as problem:
        return {"status": "failed", "error": str(problem)}
    except Exception as error:
        traceback.print_exc()
        ran_out = isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY_SIGNS)
        return {"status": "oom" if ran_out else "failed", "error": f"{type(error).__name__}: {error}"[:2000]}


_pipes: list[IO[str]] = []  # to the host, and from it


def join_turns(folder: str) -> None:
    """Returns when this side may set its case up."""
    _pipes.extend(open(os.path.join(folder, name), mode) for name, mode in (("reports", "w"), ("words", "r")))  # noqa: SIM115
    os.register_at_fork(after_in_child=_pipes.clear)
    wait_for_turn()


def takes_turns() -> bool:
    """Whether another side's calls run between ours, so that a counter of the whole GPU would count both."""
    return bool(_pipes)


def wait_for_turn(**report: Any) -> bool:
    """Returns whether to take another turn."""
    print(json.dumps(report), file=_pipes[0], flush=True)
    word = _pipes[1].readline().strip()
    if word == "alone":
        _pipes.clear()
    return word == "go"
