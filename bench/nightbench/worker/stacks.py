"""Samples Python's stack, to say which function has the time between operators.

A tracer sees every call, so its cost has no bound, and swells the very time that is in question.
"""

from __future__ import annotations

import itertools
import os
import random
import re
import signal
import sys
import threading
import time
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .calls import key_of
from .compiling import name_of
from .places import GENERATED, OWN, TIMERS, origin_of

PERIOD = 0.0002  # on average
_AROUND_CALLS = [(TIMERS, "evidence.py"), (TIMERS, "timing.py"), (TIMERS, "stacks.py")]
_COMPILER = re.compile(r"torch/_(dynamo|inductor|functorch)/")

Stack = list[tuple[CodeType, int]]  # the code and the line of each frame, innermost first


class Owner(NamedTuple):
    """The code to which a sample's time is charged."""

    kind: str  # python, generated (code), compiling, or wrapper (of compiled code)
    name: str = ""
    file: str = ""
    function: str = ""  # the innermost, by its key among the calls
    line: int = 0


class Sampler:
    """Samples Python's stack with SIGALRM, unless the user's code handles that signal."""

    def __init__(self) -> None:
        self.calls: list[tuple[float, float]] = []  # the start and end of each, on the clock of the samples
        self.samples: list[tuple[float, tuple[float, Stack]]] = []  # when each was due, and when it was taken
        # Each wait begins when native code has returned, so an even one would always end in the same part of a call.
        chance = random.Random(0)
        self._waits = itertools.cycle([1e-6 + chance.expovariate(1 / PERIOD) for _ in range(997)])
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
        stack, taken = [], time.perf_counter()
        while frame is not None:
            stack.append((frame.f_code, frame.f_lineno or 0))
            frame = frame.f_back
        self.samples.append((self._due, (taken, stack)))
        if self._is_on:
            self._due = time.perf_counter() + (wait := next(self._waits))
            signal.setitimer(signal.ITIMER_REAL, wait)


def _owner_of(stack: Stack) -> Owner | None:
    """The user's nearest named function, unless the compiler's code comes first. None between two calls."""
    origins = [origin_of(code.co_filename) for code, _ in stack]
    nearest = (each for each in origins if each[0] in (OWN, TIMERS, GENERATED) or _COMPILER.match(each[1]))
    if next(nearest, None) in _AROUND_CALLS:
        return None
    kinds = [origin for origin, _ in origins]
    if any(file == "torch/_dynamo/convert_frame.py" for _, file in origins):
        return Owner("compiling")
    users = [place for place, origin in enumerate(kinds) if origin == OWN]
    called = origins[: users[0] if users else [*kinds, TIMERS].index(TIMERS)]
    if any(origin == GENERATED for origin, _ in called):
        return Owner("generated")
    innermost = next(filter(None, (key_of(code) for code, _ in stack)), "")
    if any(_COMPILER.match(file) for _, file in called):
        return Owner("wrapper", function=innermost)
    named = [place for place, (code, _) in enumerate(stack) if not name_of(code).startswith("<")]
    place = ([place for place in users if place in named] or users or named or [0])[0]
    code, line = stack[place]
    # A lambda that no named function called goes by the one that it was written in.
    outer = [name for name in getattr(code, "co_qualname", "").split(".") if name.isidentifier()]
    name = outer[-1] if outer and place not in named else name_of(code)
    return Owner("python", name, os.path.basename(code.co_filename), innermost, line)


def function_rows(stacks: Iterable[tuple[Stack, float]], seconds: float) -> list[dict[str, Any]]:
    """Shares `seconds` out among the functions, by each sample's weight. A row names the line that weighs most."""
    weights: dict[Owner, list[float]] = {}
    for stack, weight in stacks:
        if owner := _owner_of(stack):
            weights.setdefault(owner, []).append(weight)
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    total = sum(map(sum, weights.values()))
    for owner, own in sorted(weights.items(), key=lambda item: -sum(item[1])):
        row = rows.setdefault(owner[:-1], {**owner._asdict(), "samples": 0, "seconds": 0})
        row["samples"] += len(own)
        row["seconds"] = round(row["seconds"] + seconds * sum(own) / total, 9)
    unsampled = {**Owner("python")._asdict(), "samples": 0, "seconds": seconds}
    return sorted(rows.values(), key=lambda row: -row["seconds"]) or [unsampled]
