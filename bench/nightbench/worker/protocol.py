"""How the worker talks to the host: a request file in, a reply file out, and pipes for taking turns.

In a comparison two workers take turns. Each reports and waits, and the host stops its process while the other works.
"""

from __future__ import annotations

import faulthandler
import gc
import importlib
import io
import json
import os
import signal
import sys
import traceback
import weakref
from pathlib import Path
from typing import IO, Any

FORMAT = 1
# A job is the `run` function of the module of its name. These are functions of their own name in a shared module.
_SHORT_JOBS = dict.fromkeys(("inventory", "probe", "prove_swap", "configs", "system_report", "gpu_load"), "environment")
_SHORT_JOBS.update(locate="environment", installed="environment", quantized_kernels="quantization")
_OUT_OF_MEMORY_SIGNS = ("out of memory", "can't allocate memory", "cannot allocate memory")
_pipes: list[IO[str]] = []  # to the host and from it, while this process takes turns
flags: dict[str, str] = {}  # why the numbers of this process's case are in doubt, by a short name
open_files: weakref.WeakSet[Any] = weakref.WeakSet()  # that a forked worker must flush at its end


class Skip(Exception):
    """This machine cannot run the case."""


class Problem(Exception):
    """A failure that its message explains."""


def answer(request_path: str, pipe_folder: str | None = None) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # a timeout sends it first, so the log shows where the case hung
    request = json.loads(Path(request_path).read_bytes())
    reply: dict[str, Any] = {"format": FORMAT, "status": "ok", "error": None, "as_started": {}, "flags": flags}
    flags.clear()
    try:
        job = _import_for_turns(request["job"], pipe_folder) if pipe_folder else _import(request["job"])
        if count_threads := getattr(sys.modules.get("torch"), "get_num_threads", None):
            reply["as_started"]["threads"] = count_threads()
        reply["result"] = job(**request["arguments"])
        if "torch._dynamo.utils" in sys.modules:
            flags.update(importlib.import_module(".compiling", __package__).eager_flags())
    except (Skip, Problem) as reason:
        reply.update(status="skipped" if isinstance(reason, Skip) else "failed", error=str(reason))
    except Exception as error:
        traceback.print_exc()
        ran_out = isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in _OUT_OF_MEMORY_SIGNS)
        reply.update(status="oom" if ran_out else "failed", error=f"{type(error).__name__}: {error}"[:2000])
    partial = Path(request["reply"] + ".partial")
    partial.write_text(json.dumps(reply))
    partial.replace(request["reply"])


def _import(job: str) -> Any:
    module, function = (_SHORT_JOBS[job], job) if job in _SHORT_JOBS else (job, "run")
    return getattr(importlib.import_module(f".{module}", __package__), function)


def import_quickly(modules: list[str]) -> None:
    gc.disable()  # collections are a good part of the time that `import torch` takes
    for name in modules:
        importlib.import_module(name, __package__)
    gc.freeze()
    gc.enable()


def note_open_files() -> None:
    """Of those that the collector can still see. So call it before `gc.freeze`."""
    writers = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    open_files.update(value for value in gc.get_objects() if type(value) in writers)


def all_objects() -> list[Any]:
    """Also those that were frozen before the timing."""
    gc.unfreeze()
    found = gc.get_objects()
    gc.freeze()
    return found


def _import_for_turns(job: str, folder: str) -> Any:
    """Returns when the host lets this side set its case up."""
    import_quickly([f".{job}"])
    _pipes.extend([Path(folder, "reports").open("w"), Path(folder, "words").open()])  # noqa: SIM115
    os.register_at_fork(after_in_child=_pipes.clear)
    wait_for_turn()
    return _import(job)


def takes_turns() -> bool:
    """Whether the other side of a comparison runs between our samples."""
    return bool(_pipes)


def wait_for_turn(**report: Any) -> str | None:
    """Sends the report. Returns `go` or `long` if the host asks for another turn."""
    print(json.dumps(report), file=_pipes[0], flush=True)
    word = _pipes[1].readline().strip()
    if word == "alone":
        _pipes.clear()
    return word if word in ("go", "long") else None
