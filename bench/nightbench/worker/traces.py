"""Says where one call's time goes: to operators by the profiler's trace, and by samples to Python and native code."""

from __future__ import annotations

import bisect
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from .calls import OPERATOR, Calls
from .stacks import PERIOD, Sampler, function_rows
from .symbols import Sample, symbol_rows

T = TypeVar("T")
CALL = "nightbench: one call"
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "long int": "int64", "long": "int64"}
_DTYPES |= {"int": "int32", "short int": "int16", "signed char": "int8", "unsigned char": "uint8"}
_MOST_ROWS, _MOST_SHOWN = 1500, 5000


class Span:
    """One event of the trace that has a length. Times are in microseconds."""

    def __init__(self, event: dict[str, Any]) -> None:
        self.name, self.category, self.thread = event["name"][:200], event.get("cat", ""), event["tid"]
        self.start, self.length, self.end = event["ts"], event["dur"], event["ts"] + event["dur"]
        self.args = event.get("args", {})
        self.own = 0.0  # of an operator: its time without the operators that it calls, or on a GPU its kernels' time
        self.within = ""  # the outermost operator around it, which is the one that Python called
        self.parent: Span | None = None  # the operator that called it
        self.site: int | None = None
        self.runs_python = False  # then its own time counts as that of the functions that it calls
        self.kernels: list[str] = []
        self.launch = self  # of work on a GPU: the host's call that queued it


def lower_quartile(values: Sequence[float]) -> float:
    """Stands for the typical time, since a busy machine only ever adds time."""
    return sorted(values)[len(values) // 4]


def summarise(
    events: list[dict[str, Any]], sampler: Sampler, traced: Calls, native: Sequence[Sample]
) -> dict[str, Any]:
    spans = [Span(e) for e in events if e.get("ph") == "X" and e.get("cat") not in ("Trace", "gpu_user_annotation")]
    _find_launches(spans)
    # A parent before its children, and a kernel after its launch. The kernel's own time says nothing of whose it is.
    spans.sort(key=lambda span: (span.launch.start, span.name != CALL, span.launch is not span, -span.length))
    marks, starts = [span for span in spans if span.name == CALL], [span.launch.start for span in spans]
    calls = [spans[bisect.bisect_left(starts, mark.start) : bisect.bisect_right(starts, mark.end)] for mark in marks]
    operators = [_operators(call, traced) for call in calls]
    lengths = [(end - start) * 1e6 for start, end in sampler.calls]
    between = [max(length - sum(span.own for span in call), 0) for length, call in zip(lengths, operators)]
    moments = _Moments(marks, operators, sampler.calls)
    # Native code holds a sample back, which then stands for all that were missed.
    stacks = (
        (stack, PERIOD + max(0.0, moments.before_an_operator(due, taken) - due))
        for due, (taken, stack), span in moments.within_calls(sampler.samples)
        if span is None or span.runs_python
    )
    named = [
        (sample, span.name if span and not span.runs_python else "") for _, sample, span in moments.within_calls(native)
    ]
    return {
        "operators": _operator_rows(operators),
        "functions": function_rows(stacks, lower_quartile(between) / 1e6),
        "symbols": symbol_rows(named, len(calls)),
        "timeline": list(_timeline(calls[lengths.index(lower_quartile(lengths))])),
    }


def _find_launches(spans: list[Span]) -> None:
    """By `correlation`. A kernel's `External id` is its operator's only in some versions of torch."""
    launches = {span.args.get("correlation"): span for span in spans if span.category in _LAUNCHES}
    for span in spans:
        if span.category in _ON_DEVICE and "correlation" in span.args:
            span.launch = launches.get(span.args["correlation"], span)


def _operators(call: list[Span], traced: Calls) -> list[Span]:
    """The operators among one call's spans, with all their fields filled in."""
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
        elif span.category == "cpu_op" and OPERATOR.fullmatch(span.name):
            span.within, span.parent = (above[0].name, above[-1]) if above else ("", None)
            if not is_on_gpu:
                span.own = span.length
                if above:
                    above[-1].own -= span.length
            above.append(span)
            operators.append(span)
    turns: Counter[str] = Counter()
    for span in operators:  # the traced call has run them in the same order
        if sites := traced.sites_of.get(span.name):
            turn = min(turns[span.name], len(sites) - 1)
            span.site, span.runs_python = sites[turn], (span.name, turn) in traced.run_python
            turns[span.name] += 1
        if span.runs_python and not is_on_gpu:
            span.own = 0.0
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
            "site": Counter(span.site for span in same).most_common(1)[0][0],
        }
        for key, same in rows.items()
    ]
    return sorted(found, key=lambda row: -row["seconds"])[:_MOST_ROWS]


class _Moments:
    """Finds the operator that was running when a sample was taken."""

    def __init__(self, marks: list[Span], operators: list[list[Span]], calls: list[tuple[float, float]]) -> None:
        self._calls, self._starts = calls, [start for start, _ in calls]
        # A mark opens just before its call and closes just after, which gives the offset between the two clocks.
        self._offset = statistics.median(
            (mark.start + mark.end - (start + end) * 1e6) / 2 for mark, (start, end) in zip(marks, calls)
        )
        self._spans = [span for call in operators for span in call if span.category == "cpu_op"]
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


def _timeline(call: list[Span]) -> Iterator[list[Any]]:
    """The name, track, start, length and shapes of each span of one call."""
    tracks: dict[Any, int] = {}
    for span in call[:_MOST_SHOWN]:
        kind = "stream" if span.category in _ON_DEVICE else "thread"
        track = f"{kind} {tracks.setdefault((kind, span.thread), len(tracks))}"
        yield [span.name, track, round(span.start - call[0].start, 3), round(span.length, 3), _inputs(span.args)[1]]
