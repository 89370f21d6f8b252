"""Reads a trace of torch's profiler. The file is never whole in memory, as a few steps can fill gigabytes."""

import functools
import gc
import gzip
import io
import itertools
import math
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nightbench.base.collector import without_collections
from nightbench.base.errors import BadInput, failing_as
from nightbench.formats.json_stream import JsonStream, require_within
from nightbench.model.evidence import Evidence, Steps, Trace, TraceTotals
from nightbench.worker.timeline import KERNEL, LABEL, RUNTIME, Span, Step, Timeline, span_of
from nightbench.worker.timeline_rows import idle_time, kernel_rows, operator_rows, time_by_step

MOST_BYTES = 4_000_000_000
_UNUSUAL, _FEWEST_FOR_USUAL = 2, 3  # times the median step; steps
_STEP = re.compile(r"ProfilerStep#\d{1,18}")
_LAUNCH, _MOST_LOST = re.compile(r"Launch\w*Kernel|GraphLaunch"), 0.01
_HOW = "Give a file that torch.profiler's export_chrome_trace wrote"


def _events(stream: JsonStream, header: dict[str, Any]) -> Iterator[Any]:
    if stream.peek() == "[":
        yield from (stream.value() for _ in stream.members("[]"))
    else:
        for _ in stream.members("{}"):
            key = stream.value()
            stream.take(":")
            if key == "traceEvents":
                yield from (stream.value() for _ in stream.members("[]"))
            else:
                header[str(key)] = stream.value()
    if stream.peek():
        raise ValueError("more follows after its end. Give one trace in each file")


def _spans(path: Path) -> tuple[list[Span], list[str]]:
    """And the names of the cards that they ran on."""
    header, spans, devices = dict[str, Any](), [], set()
    with failing_as(BadInput, f"read {path}"), path.open("rb") as raw:
        require_within(path.stat().st_size, MOST_BYTES)
        packed: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        stream = JsonStream(io.TextIOWrapper(packed, "utf-8-sig", "replace"), MOST_BYTES)
        for number, event in enumerate(_events(stream, header), 1):
            try:
                span = span_of(event)
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
                raise ValueError(f"its event {number:,} is none of the profiler's: {event!r:.200}. {_HOW}") from None
            if span:
                spans.append(span)
                if span.is_on_gpu:
                    devices.add(str(event.get("pid")))
    return spans, _cards(header.get("deviceProperties"), devices)


def _cards(properties: object, devices: set[str]) -> list[str]:
    """A trace lists all cards of its machine. A kernel's `pid` is the id of its own."""
    listed = [card for card in properties if isinstance(card, dict)] if devices and isinstance(properties, list) else []
    used = [card for card in listed if str(card.get("id")) in devices]
    return sorted({str(card.get("name")) for card in used or listed})


@without_collections()
def read_trace(path: Path) -> Trace:
    try:
        return _summary(path, *_spans(path))
    except EOFError:
        cause = "Its job may have ended, or its copy failed, before it was whole"
        raise BadInput(f"{path} is cut short. {cause}") from None
    except (ValueError, zlib.error, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BadInput(f"{path} cannot be read as a trace: {reason}") from None
    finally:
        gc.collect(0)  # the spans are all young, and a full search would cost as much as the caller's heap is large


def _summary(path: Path, spans: list[Span], cards: list[str]) -> Trace:
    is_step = functools.cache(lambda name: bool(_STEP.fullmatch(name)))
    marks, spans = [span for span in spans if is_step(span.name)], [span for span in spans if not is_step(span.name)]
    if not any(span.is_on_gpu or span.is_operator for span in spans):
        raise ValueError(f"it has neither an operator nor a kernel. {_HOW}")
    timeline = Timeline(spans, _without_gaps(marks))
    if not (steps := _holding_work(timeline)):
        timeline.cut([_around(spans)])
    marked, steps = bool(steps), steps or _holding_work(timeline)
    if not steps:
        raise ValueError(f"its work takes no time. {_HOW}")
    lossy = [step for step in timeline.steps if timeline.work and _has_lost_kernels(step)]
    steps = [step for step in steps if step not in lossy] or steps
    kernels = [span for span in timeline.work if span.kind == KERNEL]
    totals = TraceTotals(
        file=str(path),
        cards=cards,
        steps=len(steps) if marked else 0,
        steps_with_lost_kernels=[step.mark.name for step in lossy],
        kernels=len(kernels),
        kernel_microseconds=round(math.fsum(span.length for span in kernels), 3),
        kernels_with_operator=sum(span.launch.owner is not None for span in kernels),
        kernels_launched_earlier=len(timeline.earlier.intersection(kernels)),
        busy_microseconds=round(math.fsum(span.own for span in timeline.work), 3),
    )
    longest = _UNUSUAL * statistics.median(step.length for step in steps)
    usual = [step for step in steps if step.length <= longest or len(steps) < _FEWEST_FOR_USUAL]
    every = _steps(timeline, steps)
    return Trace(totals=totals, every=every, usual=_steps(timeline, usual) if len(usual) < len(steps) else every)


def _without_gaps(marks: list[Span]) -> list[Span]:
    """A step lasts until the next begins, unless the profiler's schedule has left steps out between them."""
    for mark, following in itertools.pairwise(sorted(marks, key=lambda mark: mark.start)):
        if int(following.name.partition("#")[2]) == int(mark.name.partition("#")[2]) + 1:
            mark.end = following.start
    return marks


def _holding_work(timeline: Timeline) -> list[Step]:
    """The profiler ends with a step that has only begun."""
    return [step for step in timeline.steps if (step.work if timeline.work else step.operators) and step.length]


def _has_lost_kernels(step: Step) -> bool:
    """The profiler stops recording the GPU once its buffer is full, and goes on recording the launches."""
    launches = {span for span in step.spans if span.kind == RUNTIME and _LAUNCH.search(span.name)}
    return len(launches - {span.launch for span in step.work}) > _MOST_LOST * len(launches)


def _around(spans: Sequence[Span]) -> Span:
    """The mark of a trace that has no steps."""
    start, end = min(span.start for span in spans), max(span.end for span in spans)
    threads = Counter(span.thread for span in spans if not span.is_on_gpu)
    thread = max(threads, key=threads.__getitem__, default="")
    return Span({"name": "the whole trace", "tid": thread, "ts": start, "dur": end - start}, LABEL)


def _steps(timeline: Timeline, steps: Sequence[Step]) -> Steps:
    def counts(span: Span | None) -> bool:
        return bool(timeline.work) or not (span and (span.is_operator or span.parent))

    by_step = time_by_step(steps)
    evidence = {
        "device": "cuda" if timeline.work else "cpu",
        "operators": operator_rows(steps, by_step, statistics.fmean),
        "kernels": kernel_rows(steps),
        "idle": idle_time(timeline, steps, counts),
        "by_step": by_step,
        "kernels_by_step": time_by_step(steps, of_kernels=True),
    }
    return Steps(
        names=[step.mark.name for step in steps],
        seconds=[step.length / 1e6 for step in steps],
        busy=[step.busy / 1e6 for step in steps],
        evidence=Evidence.model_validate(evidence),
    )
