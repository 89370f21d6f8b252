"""Samples Python's stack on a timer, and says whose code each sample was in.

Torch's own tracer of Python records every call, so its cost has no bound and swells the very time that is in question.
"""

from __future__ import annotations

import functools
import os
import re
import signal
import sys
import sysconfig
import threading
import time
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .compiler_facts import generated_files, name_of

_PERIOD = 0.0002
_WORKER = os.path.dirname(__file__)
_AROUND_CALLS = [os.path.join(_WORKER, name) for name in ("evidence.py", "timing.py")]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_COMPILER = re.compile(r"/torch/_(dynamo|inductor|functorch)/")

# Innermost first: the code, and the line.
Stack = list[tuple[CodeType, int]]


class Owner(NamedTuple):
    kind: str  # python, generated (code), compiling, or wrapper (of compiled code)
    name: str = ""
    file: str = ""
    line: int = 0
    inside: str = ""  # the library's function that the user's had called


class Sampler:
    def __init__(self) -> None:
        self.calls: list[tuple[float, float]] = []  # the start and end of each, on the clock of the samples
        self.samples: list[tuple[float, Stack]] = []
        self._due = 0.0
        is_main = threading.current_thread() is threading.main_thread()
        self._is_on = is_main and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL

    def __enter__(self) -> Sampler:
        if self._is_on:
            if dynamo := sys.modules.get("torch._dynamo.eval_frame"):
                dynamo.skip_code(self._sample.__code__)  # or it would be compiled where it interrupts compiled code
            signal.signal(signal.SIGALRM, self._sample)
            signal.siginterrupt(signal.SIGALRM, False)
            self._sample(0, None)
        return self

    def __exit__(self, *_: Any) -> None:
        if self._is_on:
            self._is_on = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, signal.SIG_IGN)  # drops one that is on its way
            signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def _sample(self, _: int, frame: FrameType | None) -> None:
        """Python runs this only once an operator has returned, so a sample is dated by when it was due."""
        stack = []
        while frame is not None:
            stack.append((frame.f_code, frame.f_lineno or 0))
            frame = frame.f_back
        self.samples.append((self._due, stack))
        if self._is_on:
            self._due = time.perf_counter() + _PERIOD
            signal.setitimer(signal.ITIMER_REAL, _PERIOD)


@functools.cache
def _origin(path: str) -> str:
    if path in generated_files():
        return "generated"
    if _COMPILER.search(path):
        return "compiling" if path.endswith("convert_frame.py") else "wrapper"
    if path.startswith(_WORKER):
        return "ours"
    is_library = path.startswith(("<", _STANDARD_LIBRARY)) or re.search(r"/(site|dist)-packages/", path)
    return "library" if is_library else "user"


def is_in_work(stack: Stack) -> bool:
    """Not in the loop around the calls, nor in its wait for the GPU."""
    nearest = next((code.co_filename for code, _ in stack if _origin(code.co_filename) != "library"), "")
    return nearest not in _AROUND_CALLS


def owner_of(stack: Stack) -> Owner:
    """The user's nearest named function, unless the compiler's code comes first."""
    origins = [_origin(code.co_filename) for code, _ in stack]
    if "compiling" in origins:
        return Owner("compiling")
    users = [place for place, origin in enumerate(origins) if origin == "user"]
    called = origins[: users[0] if users else [*origins, "ours"].index("ours")]
    if "generated" in called:
        return Owner("generated")
    if "wrapper" in called:
        return Owner("wrapper")
    named = [place for place, (code, _) in enumerate(stack) if not name_of(code).startswith("<")]
    # A built-in workload has no code of the user's, so there the nearest outside torch stands for it.
    apart = [place for place in named if "/torch/" not in stack[place][0].co_filename]
    place = ([place for place in users if place in named] or users or apart or [0])[0]
    code, line = stack[place]
    inner = stack[named[0]][0] if named and named[0] < place else None
    inside = f"{name_of(inner)} in {'/'.join(inner.co_filename.split('/')[-2:])}" if inner else ""
    # A lambda that no named function called goes by the one that it was written in.
    outer = [name for name in getattr(code, "co_qualname", "").split(".") if name.isidentifier()]
    name = outer[-1] if outer and place not in named else name_of(code)
    return Owner("python", name, os.path.basename(code.co_filename), line, inside)
