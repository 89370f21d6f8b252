"""Says where one call's time goes: to operators by the profiler's trace, and by samples to Python and native code."""

from __future__ import annotations

import bisect
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from .calls import Calls
from .stacks import PERIOD, Sampler, function_rows
from .symbols import Sample, symbol_rows
from .timeline import Span, Step, Timeline, span_of
from .timeline_rows import idle_time, kernel_rows, operator_rows

T = TypeVar("T")
CALL = "nightbench: one call"
_MOST_ROWS, _MOST_SHOWN, _LONGEST_NAME = 1500, 5000, 200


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
        (stack, PERIOD + max(0.0, moments.before_an_operator(due, taken) - due))
        for due, (taken, stack), span in moments.within_calls(sampler.samples)
        if span is None or span.runs_python
    )
    named = [
        (sample, span.name if span and not span.runs_python else "") for _, sample, span in moments.within_calls(native)
    ]
    return {
        "operators": operator_rows(calls, lower_quartile)[:_MOST_ROWS],
        "functions": function_rows(stacks, max(lower_quartile(between), 0) / 1e6),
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
