"""Says where one call's time goes: to operators by the profiler's trace, and by samples to Python and native code."""

from __future__ import annotations

import bisect
import itertools
import os
import random
import re
import signal
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from .calls import Calls, key_of
from .compiling import name_of
from .places import GENERATED, OWN, TIMERS, origin_of
from .symbols import Sample, symbol_rows
from .timeline import Span, Step, Timeline, span_of
from .timeline_rows import idle_time, kernel_rows, operator_rows, time_by_step

T = TypeVar("T")
CALL = "nightbench: one call"
_MOST_ROWS, _MOST_SHOWN, _LONGEST_NAME = 1500, 5000, 200
_PERIOD = 0.0002  # seconds between two samples of the stack, on average
_AROUND_CALLS = [(TIMERS, "evidence.py"), (TIMERS, "timing.py"), (TIMERS, "traces.py")]
_COMPILER = re.compile(r"torch/_(dynamo|inductor|functorch)/")

Stack = list[tuple[CodeType, int]]  # the code and the line of each frame, innermost first


def lower_quartile(values: Sequence[float]) -> float:
    """Stands for the typical time, since a busy machine only ever adds time."""
    return sorted(values)[len(values) // 4]


def summarise(
    events: list[dict[str, Any]], sampler: Sampler, traced: Calls, native: Sequence[Sample]
) -> dict[str, Any]:
    spans = list(filter(None, map(span_of, events)))
    for span in spans:
        span.name = span.name[:_LONGEST_NAME]
    timeline = Timeline([span for span in spans if span.name != CALL], [span for span in spans if span.name == CALL])
    calls = timeline.steps
    for call in calls:
        _add_sites(call, traced)
    lengths = [(end - start) * 1e6 for start, end in sampler.calls]
    between = [length - sum(span.own for span in call.operators) for length, call in zip(lengths, calls)]
    of_the_gpu = {}
    if timeline.work:  # while Python runs, the samples say more of an idle GPU than the trace does
        idle = idle_time(timeline, calls, lambda span: bool(span and (span.parent or span.is_operator or span.is_wait)))
        between = [rest - seconds * 1e6 for rest, seconds in zip(between, idle["by_step"])]
        of_the_gpu = {"idle": idle, "kernels": kernel_rows(calls)}
    moments = _Moments(calls, sampler.calls)
    # Native code holds a sample back, which then stands for all that were missed.
    stacks = (
        (stack, _PERIOD + max(0.0, moments.before_an_operator(due, taken) - due))
        for due, (taken, stack), span in moments.within_calls(sampler.samples)
        if span is None or span.runs_python
    )
    named = [
        (sample, span.name if span and not span.runs_python else "") for _, sample, span in moments.within_calls(native)
    ]
    return {
        "operators": operator_rows(calls, time_by_step(calls), lower_quartile)[:_MOST_ROWS],
        "functions": _function_rows(stacks, max(lower_quartile(between), 0) / 1e6),
        "symbols": symbol_rows(named, len(calls)),
        "timeline": list(_timeline(calls[lengths.index(lower_quartile(lengths))])),
        **of_the_gpu,
    }


def _add_sites(call: Step, traced: Calls) -> None:
    turns: Counter[str] = Counter()
    for span in call.operators:  # the traced call has run them in the same order
        if sites := traced.sites_of.get(span.name):
            turn = min(turns[span.name], len(sites) - 1)
            span.site, span.runs_python = sites[turn], (span.name, turn) in traced.run_python
            turns[span.name] += 1
        if span.runs_python and not call.work:
            span.own = 0.0


class _Moments:
    """Finds the operator that was running when a sample was taken."""

    def __init__(self, steps: Sequence[Step], calls: list[tuple[float, float]]) -> None:
        self._calls, self._starts = calls, [start for start, _ in calls]
        # A mark opens just before its call and closes just after, which gives the offset between the two clocks.
        self._offset = statistics.median(
            (step.mark.start + step.mark.end - (start + end) * 1e6) / 2 for step, (start, end) in zip(steps, calls)
        )
        self._spans = [span for step in steps for span in step.operators if span.is_operator]
        self._begins = [span.start for span in self._spans]

    def within_calls(self, samples: Sequence[tuple[float, T]]) -> Iterator[tuple[float, T, Span | None]]:
        for seconds, sample in samples:
            call, moment = bisect.bisect(self._starts, seconds) - 1, seconds * 1e6 + self._offset
            if call >= 0 and seconds < self._calls[call][1]:
                span = self._spans[last - 1] if (last := bisect.bisect(self._begins, moment)) else None
                while span and span.end < moment:
                    span = span.parent
                yield seconds, sample, span

    def before_an_operator(self, start: float, end: float) -> float:
        """`end`, or the start of the first operator after `start` if that is earlier."""
        following = bisect.bisect(self._begins, start * 1e6 + self._offset)
        return min([end, *((begin - self._offset) / 1e6 for begin in self._begins[following : following + 1])])


def _timeline(call: Step) -> Iterator[list[Any]]:
    """The name, track, start, length and shapes of each span of one call."""
    tracks: dict[Any, int] = {}
    for span in [call.mark, *call.spans][:_MOST_SHOWN]:
        kind = "stream" if span.is_on_gpu else "thread"
        track = f"{kind} {tracks.setdefault((kind, span.thread), len(tracks))}"
        yield [span.name, track, round(span.start - call.mark.start, 3), round(span.length, 3), span.inputs[1]]


class Owner(NamedTuple):
    """The code to which a sample's time is charged."""

    kind: str  # python, generated (code), compiling, or wrapper (of compiled code)
    name: str = ""
    file: str = ""
    function: str = ""  # the innermost, by its key among the calls
    line: int = 0


class Sampler:
    """Samples Python's stack with SIGALRM, unless the user's code handles that signal.

    A tracer sees every call, so its cost has no bound, and swells the very time between operators that is in question.
    """

    def __init__(self) -> None:
        self.calls: list[tuple[float, float]] = []  # the start and end of each, on the clock of the samples
        self.samples: list[tuple[float, tuple[float, Stack]]] = []  # when each was due, and when it was taken
        # Each wait begins when native code has returned, so an even one would always end in the same part of a call.
        chance = random.Random(0)
        self._waits = itertools.cycle([1e-6 + chance.expovariate(1 / _PERIOD) for _ in range(997)])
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


def _function_rows(stacks: Iterable[tuple[Stack, float]], seconds: float) -> list[dict[str, Any]]:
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
