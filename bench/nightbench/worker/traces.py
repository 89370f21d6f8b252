"""Says where one call's time goes: to operators, by the profiler's trace, or to Python, by samples of its stack.

Torch's own tracer of Python records every call, so its cost has no bound and swells the very time that is in question.
"""

from __future__ import annotations

import bisect
import functools
import os
import re
import signal
import statistics
import sys
import sysconfig
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .compiling import generated_files, name_of

_PERIOD = 0.0002
_WORKER = os.path.dirname(__file__)
_AROUND_CALLS = [os.path.join(_WORKER, name) for name in ("evidence.py", "timing.py")]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_COMPILER = re.compile(r"/torch/_(dynamo|inductor|functorch)/")
CALL = "nightbench: one call"
_OPERATOR = re.compile(r"\w+::[\w.]+")
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "long int": "int64", "long": "int64"}
_DTYPES |= {"int": "int32", "short int": "int16", "signed char": "int8", "unsigned char": "uint8"}
_MOST_ROWS, _MOST_SHOWN = 1500, 5000

Stack = list[tuple[CodeType, int]]  # the code and the line of each frame, innermost first


class Owner(NamedTuple):
    """The code to which a sample's time is charged."""

    kind: str  # python, generated (code), compiling, or wrapper (of compiled code)
    name: str = ""
    file: str = ""
    line: int = 0
    inside: str = ""  # the library's function that the user's had called


class Sampler:
    """Samples Python's stack with SIGALRM, unless the user's code handles that signal."""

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


def _owner_of(stack: Stack) -> Owner | None:
    """The user's nearest named function, unless the compiler's code comes first. None between two calls."""
    if next((code.co_filename for code, _ in stack if _origin(code.co_filename) != "library"), "") in _AROUND_CALLS:
        return None
    origins = [_origin(code.co_filename) for code, _ in stack]
    if "compiling" in origins:
        return Owner("compiling")
    users = [place for place, origin in enumerate(origins) if origin == "user"]
    called = origins[: users[0] if users else [*origins, "ours"].index("ours")]
    if kinds := [kind for kind in ("generated", "wrapper") if kind in called]:
        return Owner(kinds[0])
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


class Span:
    """One event of the trace that has a length. Times are in microseconds."""

    def __init__(self, event: dict[str, Any]) -> None:
        self.name, self.category, self.thread = event["name"][:200], event.get("cat", ""), event["tid"]
        self.start, self.length, self.end = event["ts"], event["dur"], event["ts"] + event["dur"]
        self.args = event.get("args", {})
        self.own = 0.0  # of an operator: its time without the operators that it calls, or on a GPU its kernels' time
        self.within = ""  # the outermost operator around it, which is the one that Python called
        self.kernels: list[str] = []
        self.launch = self  # of work on a GPU: the host's call that queued it


def lower_quartile(values: Sequence[float]) -> float:
    """Stands for the typical time, since a busy machine only ever adds time."""
    return sorted(values)[len(values) // 4]


def summarise(events: list[dict[str, Any]], sampler: Sampler) -> dict[str, Any]:
    spans = [Span(e) for e in events if e.get("ph") == "X" and e.get("cat") not in ("Trace", "gpu_user_annotation")]
    _find_launches(spans)
    # A parent before its children, and a kernel after its launch. The kernel's own time says nothing of whose it is.
    spans.sort(key=lambda span: (span.launch.start, span.name != CALL, span.launch is not span, -span.length))
    marks, starts = [span for span in spans if span.name == CALL], [span.launch.start for span in spans]
    calls = [spans[bisect.bisect_left(starts, mark.start) : bisect.bisect_right(starts, mark.end)] for mark in marks]
    operators = [_operators(call) for call in calls]
    lengths = [(end - start) * 1e6 for start, end in sampler.calls]
    between = [max(length - sum(span.own for span in call), 0) for length, call in zip(lengths, operators)]
    owners = filter(None, map(_owner_of, _stacks_between(marks, operators, sampler)))
    return {
        "calls": len(calls),
        "operators": _operator_rows(operators),
        "functions": _function_rows(Counter(owners), lower_quartile(between) / 1e6),
        "timeline": list(_timeline(calls[lengths.index(lower_quartile(lengths))])),
    }


def _find_launches(spans: list[Span]) -> None:
    """By `correlation`. A kernel's `External id` is its operator's only in some versions of torch."""
    launches = {span.args.get("correlation"): span for span in spans if span.category in _LAUNCHES}
    for span in spans:
        if span.category in _ON_DEVICE and "correlation" in span.args:
            span.launch = launches.get(span.args["correlation"], span)


def _operators(call: list[Span]) -> list[Span]:
    """The operators among one call's spans, with `own`, `within` and `kernels` filled in."""
    operators: list[Span] = []
    open_spans: dict[Any, list[Span]] = defaultdict(list)
    is_on_gpu = any(span.category in _ON_DEVICE for span in call)
    for span in call:
        above = open_spans[span.launch.thread]
        while above and above[-1].end <= span.launch.start:
            above.pop()
        if span.category in _ON_DEVICE:
            # A generated kernel, or one that a CUDA graph replays, has no operator, and stands for itself.
            if (owner := above[-1] if above else span) is span:
                operators.append(span)
            owner.own += span.length
            owner.kernels.append(span.name)
        elif span.category == "cpu_op" and _OPERATOR.fullmatch(span.name):
            span.within = above[0].name if above else ""
            if not is_on_gpu:
                span.own = span.length
                if above:
                    above[-1].own -= span.length
            above.append(span)
            operators.append(span)
    return operators


def _inputs(args: dict[str, Any]) -> tuple[str, str, str]:
    """The dtypes, shapes and layouts of the tensors. Older versions of torch record no strides."""
    sizes = args.get("Input Dims") or []
    every = zip(args.get("Input type") or [], sizes, args.get("Input Strides") or [None] * len(sizes))
    tensors = [(dtype, size, strides) for dtype, size, strides in every if size and dtype != "ScalarList"][:6]
    dtypes = [dtype.replace("c10::", "").lower() for dtype, _, _ in tensors]
    return (
        ", ".join(_DTYPES.get(dtype, dtype) for dtype in dtypes),
        ", ".join(str(size).replace(" ", "")[:80] for _, size, _ in tensors),
        ", ".join(str(strides).replace(" ", "")[:80] for _, _, strides in tensors if strides),
    )


def _operator_rows(calls: list[list[Span]]) -> list[dict[str, Any]]:
    """A row for each operator and kind of input. Inputs may vary between calls, so times are judged by operator."""
    rows: dict[tuple[str, ...], list[Span]] = defaultdict(list)
    by_call: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(calls))
    known: dict[str, tuple[str, str, str]] = {}  # a model's layers repeat the same few inputs
    for number, call in enumerate(calls):
        for span in call:
            if (raw := str([span.args.get(f"Input {key}") for key in ("type", "Dims", "Strides")])) not in known:
                known[raw] = _inputs(span.args)
            rows[(span.name, span.within, *known[raw])].append(span)
            by_call[span.name][number] += max(span.own, 0)
    scale = {name: lower_quartile(times) / (sum(times) or 1) / 1e6 for name, times in by_call.items()}
    found: list[dict[str, Any]] = [
        {
            **dict(zip(("name", "within", "dtypes", "shapes", "strides"), key)),
            "count": round(len(same) / len(calls), 2),
            "seconds": round(sum(max(span.own, 0) for span in same) * scale[key[0]], 9),
            "kernels": sorted({name for span in same for name in span.kernels}),
        }
        for key, same in rows.items()
    ]
    return sorted(found, key=lambda row: -row["seconds"])[:_MOST_ROWS]


def _stacks_between(marks: list[Span], operators: list[list[Span]], sampler: Sampler) -> Iterator[Stack]:
    """The samples that were due inside a call, and outside its operators."""
    starts = [start for start, _ in sampler.calls]
    # A mark opens just before its call and closes just after, which gives the offset between the two clocks.
    offset = statistics.median(
        (mark.start + mark.end - (start + end) * 1e6) / 2 for mark, (start, end) in zip(marks, sampler.calls)
    )
    outermost = [span for call in operators for span in call if span.category == "cpu_op" and not span.within]
    begins = [span.start for span in outermost]
    for due, stack in sampler.samples:
        call, moment = bisect.bisect(starts, due) - 1, due * 1e6 + offset
        last = bisect.bisect(begins, moment) - 1
        if call >= 0 and due < sampler.calls[call][1] and (last < 0 or moment > outermost[last].end):
            yield stack


def _function_rows(owners: Counter[Owner], seconds: float) -> list[dict[str, Any]]:
    """Shares `seconds` out among the functions. Each row names the line that was seen most often."""
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    total = sum(owners.values())
    for owner, count in owners.most_common():
        row = rows.setdefault((owner.kind, owner.name, owner.file), {**owner._asdict(), "samples": 0})
        row["samples"] += count
        row["seconds"] = round(seconds * row["samples"] / total, 9)
    unsampled = {**Owner("python")._asdict(), "samples": 0, "seconds": seconds}
    return sorted(rows.values(), key=lambda row: -row["seconds"]) or [unsampled]


def _timeline(call: list[Span]) -> Iterator[list[Any]]:
    """The name, track, start, length and shapes of each span of one call."""
    tracks: dict[Any, int] = {}
    for span in call[:_MOST_SHOWN]:
        kind = "stream" if span.category in _ON_DEVICE else "thread"
        track = f"{kind} {tracks.setdefault((kind, span.thread), len(tracks))}"
        yield [span.name, track, round(span.start - call[0].start, 3), round(span.length, 3), _inputs(span.args)[1]]
