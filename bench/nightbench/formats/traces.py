"""Reads a trace of torch's profiler. The file is never whole in memory, as a few steps can fill gigabytes."""

import functools
import gc
import gzip
import io
import json
import math
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from nightbench.base.errors import BadInput, failing_as
from nightbench.model.evidence import Evidence, Steps, Trace, TraceTotals
from nightbench.worker.timeline import KERNEL, LABEL, Span, Step, Timeline, span_of
from nightbench.worker.timeline_rows import idle_time, kernel_rows, operator_rows, time_by_step

MOST_BYTES, _LONGEST_VALUE, _CHUNK = 4_000_000_000, 1 << 26, 1 << 20
_UNUSUAL, _FEWEST_FOR_USUAL = 2, 3  # times the median step; steps
_STEP, _SPACE = re.compile(r"ProfilerStep#\d+"), re.compile(r"\s*")
_HOW = "Give a file that torch.profiler's export_chrome_trace wrote"


class _Stream:
    """JSON, a value at a time. Not a library's strict parser: torch writes control characters and stray bytes."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._passed = file, "", 0, 0
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def _read_on(self) -> bool:
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        self._text, self._at, self._passed = self._text[self._at :] + more, 0, self._passed + self._at
        if self._passed > MOST_BYTES:
            raise ValueError(f"it has over {MOST_BYTES / 1e9:g} GB, which is the limit. Profile fewer steps")
        return bool(more)

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while (space := _SPACE.match(self._text, self._at)) and space.end() == len(self._text):
            self._at = space.end()
            if not self._read_on():
                return ""
        self._at = space.end() if space else self._at
        return self._text[self._at]

    def take(self, *wanted: str) -> str:
        if (found := self.peek()) not in wanted:
            raise self._fault(f"'{wanted[0]}' should stand here", self._at) if found else EOFError
        self._at += len(found)
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 10
                if not may_go_on or len(self._text) - self._at > _LONGEST_VALUE:
                    raise self._fault("a value is too long" if may_go_on else error.msg, error.pos) from None
                if not self._read_on():
                    raise EOFError from None
                continue
            if len(self._text) - end > 2:
                self._at = end
                return value
            if not self._read_on():  # a number may go on in the next chunk
                value, self._at = self._decode(self._text, self._at)
                return value

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member of a list or an object."""
        self.take(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self.take(",")
        self.take(brackets[1])

    def _fault(self, what: str, at: int) -> ValueError:
        return ValueError(
            f"it is no JSON at character {self._passed + at + 1:,}, before {self._text[at : at + 20]!r}: {what}"
        )


def _events(stream: _Stream, header: dict[str, Any]) -> Iterator[Any]:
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
        if path.stat().st_size > MOST_BYTES:
            raise ValueError(f"it has over {MOST_BYTES / 1e9:g} GB, which is the limit. Profile fewer steps")
        packed: Any = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
        for number, event in enumerate(_events(_Stream(io.TextIOWrapper(packed, "utf-8-sig", "replace")), header), 1):
            try:
                if span := span_of(event):
                    if not (abs(span.end) < 1e19 and isinstance(span.correlation or 0, int)):
                        raise ValueError
                    hash(span.external)
                    spans.append(span)
                    devices |= {str(event.get("pid"))} if span.is_on_gpu else set()
            except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
                raise ValueError(f"its event {number:,} is none of the profiler's: {event!r:.200}. {_HOW}") from None
    cards = header.get("deviceProperties")
    names = (
        {str(c.get("id")): str(c.get("name")) for c in cards if isinstance(c, dict)} if isinstance(cards, list) else {}
    )
    return spans, sorted({names[key] for key in devices & names.keys() or (names if devices else ())})


def read_trace(path: Path) -> Trace:
    gc.disable()  # searching millions of spans for cycles would take as long as reading them
    try:
        return _summary(path, *_spans(path))
    except EOFError:
        raise BadInput(
            f"{path} is cut short. Its job may have ended, or its copy failed, before it was whole"
        ) from None
    except (ValueError, zlib.error, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BadInput(f"{path} cannot be read as a trace: {reason}") from None
    finally:
        gc.enable()
        gc.collect()


def _summary(path: Path, spans: list[Span], cards: list[str]) -> Trace:
    is_step = functools.cache(lambda name: bool(_STEP.fullmatch(name)))
    marks, spans = [span for span in spans if is_step(span.name)], [span for span in spans if not is_step(span.name)]
    if not any(span.is_on_gpu or span.is_operator for span in spans):
        raise ValueError(f"it has neither an operator nor a kernel. {_HOW}")
    timeline = Timeline(spans, marks)
    if not (steps := _holding_work(timeline)):
        timeline.cut([_around(spans)])
    marked, steps = len(steps), steps or _holding_work(timeline)
    if not steps:
        raise ValueError(f"its work takes no time. {_HOW}")
    kernels = [span for span in timeline.work if span.kind == KERNEL]
    totals = TraceTotals(
        file=str(path),
        cards=cards,
        steps=marked,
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


def _holding_work(timeline: Timeline) -> list[Step]:
    """The profiler ends with a step that has only begun, and stops recording the GPU once its buffer is full."""
    return [step for step in timeline.steps if (step.work if timeline.work else step.operators) and step.length]


def _around(spans: Sequence[Span]) -> Span:
    """The mark of a trace that has no steps."""
    start, end = min(span.start for span in spans), max(span.end for span in spans)
    threads = Counter(span.thread for span in spans if not span.is_on_gpu)
    thread = max(threads, key=threads.__getitem__, default="")
    return Span({"name": "the whole trace", "tid": thread, "ts": start, "dur": end - start}, LABEL)


def _steps(timeline: Timeline, steps: Sequence[Step]) -> Steps:
    def counts(span: Span | None) -> bool:
        return bool(timeline.work) or not (span and (span.is_operator or span.parent))

    evidence = {
        "device": "cuda" if timeline.work else "cpu",
        "operators": operator_rows(steps, statistics.fmean),
        "kernels": kernel_rows(steps),
        "idle": idle_time(timeline, steps, counts),
        "by_step": time_by_step(steps),
        "kernels_by_step": time_by_step(steps, of_kernels=True),
    }
    return Steps(
        names=[step.mark.name for step in steps],
        seconds=[step.length / 1e6 for step in steps],
        busy=[step.busy / 1e6 for step in steps],
        evidence=Evidence.model_validate(evidence),
    )
