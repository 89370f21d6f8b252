"""A trace of torch's profiler, cut into steps: which operator launched each kernel, and whose each moment is.

The host reads other people's traces with this module too, so it imports only the standard library.
Times are in microseconds.
"""

from __future__ import annotations

import bisect
import functools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

OPERATOR = re.compile(r"\w+::[\w.]+")
COMMUNICATION = re.compile(r"(?i)^(void )?([nr]ccl|msccl|oneccl|gloo:)|nvshmem|deep_ep|all_?reduce|cross_device_reduce")
OF_TORCH, LABEL, RUNTIME, KERNEL, COPY = "operator", "label", "runtime", "kernel", "copy"
_KINDS = {"cpu_op": OF_TORCH, "operator": OF_TORCH, "user_annotation": LABEL, "python_function": LABEL}
_KINDS |= {"kernel": KERNEL, **dict.fromkeys(("gpu_memcpy", "gpu_memset", "memcpy", "memset"), COPY)}
_COLLECTIVE = re.compile(r"\w*ccl:\w+")
_COMPILED = re.compile(r"Torch-Compiled Region|## Call CompiledFxGraph")  # each build numbers these anew
_WAIT = re.compile(r"Synchronize|^(cuda|hip)(Memcpy|MemcpyWithStream|Free)$|^ur(EventWait|QueueFinish)$")
_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "long int": "int64", "long": "int64"}
_DTYPES |= {"int": "int32", "short int": "int16", "signed char": "int8", "unsigned char": "uint8"}
_LATEST = 1e19
_NO_WORK: list[Span] = []  # one list for the millions of spans that launch nothing
_DEEPEST = 100  # of the names around a span, the innermost so many are kept


class Span:
    """One event that has a length. A trace has millions."""

    __slots__ = (
        *("name", "kind", "thread", "start", "length", "end", "inputs", "resources", "correlation", "external"),
        *("launch", "parent", "owner", "within", "own", "work", "path", "site", "runs_python"),
    )

    def __init__(self, event: dict[str, Any], kind: str) -> None:
        args = event.get("args") or {}
        self.name, self.kind, self.thread = sys.intern(event["name"]), kind, sys.intern(str(event.get("tid")))
        self.start, self.length = float(event["ts"]), max(float(event["dur"]), 0.0)
        self.end = self.start + self.length
        if not abs(self.end) < _LATEST:
            raise ValueError("no time")
        self.inputs = _inputs(args) if "Input Dims" in args else ("", "", "")
        self.resources: tuple[int, int] | None = None
        if kind == KERNEL and "registers per thread" in args:
            self.resources = int(args["registers per thread"]), int(args.get("shared memory", 0))
        self.correlation, self.external = _number(args.get("correlation")), _number(args.get("External id"))
        self.launch = self  # of work on a GPU: the host's call that queued it
        self.parent: Span | None = None  # the innermost operator around it
        self.owner: Span | None = None  # of a runtime's call: whose kernel it launches. That may be a custom function
        self.within = ""  # the outermost operator around it, which is the one that Python called
        self.own = 0.0  # its share of the step: without the operators that it calls, or on a GPU by its kernels
        self.work: list[Span] = _NO_WORK  # on a GPU
        self.path: tuple[str, ...] = ()  # the names of all that is open on its thread, and its own
        self.site: int | None = None
        self.runs_python = False  # then its own time counts as that of the functions that it calls

    @property
    def is_on_gpu(self) -> bool:
        return self.kind in (KERNEL, COPY)

    @property
    def is_operator(self) -> bool:
        return self.kind == OF_TORCH and _matches(OPERATOR.fullmatch, self.name)

    @property
    def is_wait(self) -> bool:
        """Whether the host stands still in it until the GPU has caught up."""
        return self.kind == RUNTIME and _matches(_WAIT.search, self.name)


@functools.lru_cache(1 << 16)
def _matches(test: Callable[[str], object], name: str) -> bool:
    return bool(test(name))


def span_of(event: dict[str, Any]) -> Span | None:
    if event.get("ph") != "X":
        return None
    category = str(event.get("cat")).lower()
    kind = _KINDS.get(category, RUNTIME if category.endswith(("runtime", "driver")) else None)
    return Span(event, kind) if kind else None


_known_inputs: dict[str, tuple[str, str, str]] = {}  # a model's layers repeat the same few


def _inputs(args: dict[str, Any]) -> tuple[str, str, str]:
    """The dtypes, shapes and layouts of the tensors. Older versions of torch record no strides."""
    types, sizes, layouts = args.get("Input type") or [], args["Input Dims"] or [], args.get("Input Strides")
    if (key := str((types, sizes, layouts))) not in _known_inputs:
        every = zip(types, sizes, layouts or [None] * len(sizes))
        tensors = [(dtype, size, strides) for dtype, size, strides in every if size and dtype != "ScalarList"][:6]
        dtypes = [dtype.replace("c10::", "").lower() for dtype, _, _ in tensors]
        if len(_known_inputs) > 20_000:
            _known_inputs.clear()
        _known_inputs[key] = (
            ", ".join(_DTYPES.get(dtype, dtype) for dtype in dtypes),
            ", ".join(_spelt(size) for _, size, _ in tensors),
            ", ".join(_spelt(strides) for _, _, strides in tensors if strides),
        )
    return _known_inputs[key]


def _spelt(sizes: object) -> str:
    """As in `[4,8]`, also where a tool has saved the numbers as floats or as text."""
    return re.sub(r"[ ']|\.0\b", "", str(sizes))[:80]


def _number(value: Any) -> int | None:
    return None if value is None else int(value)


class Step:
    """What the host did between the two ends of a mark, and the GPU's work that this launched."""

    def __init__(self, mark: Span) -> None:
        self.mark, self.start, self.end = mark, mark.start, mark.end
        self.spans: list[Span] = []  # a parent before its children, and a kernel after its launch
        self.operators: list[Span] = []  # and the kernels that stand for themselves
        self.work: list[Span] = []
        self.gaps: list[tuple[float, float, Span | None]] = []  # when no stream ran, and the work that came next

    @property
    def busy(self) -> float:
        return sum(span.own for span in self.work)

    @property
    def length(self) -> float:
        return self.busy + sum(end - start for start, end, _ in self.gaps)


class Timeline:
    def __init__(self, spans: list[Span], marks: Sequence[Span]) -> None:
        """`marks` are not among the `spans`."""
        self.work = sorted((span for span in spans if span.is_on_gpu), key=attrgetter("start"))
        # By `correlation`. A kernel's own time says nothing of whose it is, nor in many traces does its `External id`.
        launches = {span.correlation: span for span in spans if span.kind == RUNTIME and span.correlation is not None}
        for span in self.work:
            span.launch = span if span.correlation is None else launches.get(span.correlation, span)
        spans.sort(key=lambda span: (span.launch.start, span.is_on_gpu, -span.length, span.kind == RUNTIME))
        self._spans = spans
        first = min(launches, default=0)
        self.earlier = {span for span in self.work if span.launch is span and (span.correlation or first) < first}
        self._nest()
        _share_out(self.work)
        self.cut(marks)

    def cut(self, marks: Sequence[Span]) -> None:
        """Other marks may follow, if no step has held work."""
        self.steps = [Step(mark) for mark in sorted(marks, key=attrgetter("start"))]
        self._fill_steps()
        self._find_gaps()

    def _nest(self) -> None:
        stacks: dict[str, list[Span]] = defaultdict(list)
        by_id: dict[object, Span] = {}
        for span in self._spans:
            is_owner = span.kind == OF_TORCH or (span.kind == LABEL and _matches(_COLLECTIVE.fullmatch, span.name))
            if not (is_owner or span.kind == RUNTIME):
                continue
            above = stacks[span.thread]
            while above and above[-1].end <= span.start and above[-1].end < span.end:
                above.pop()
            owner = above[-1] if above else None
            if not (owner or is_owner) and (named := by_id.get(span.external)) and span.end <= named.end:
                owner = named  # some traces have other ids of threads for the runtime's calls
            span.owner, span.parent = owner, owner if owner is None or owner.is_operator else owner.parent
            span.within = span.parent.within or span.parent.name if span.parent else ""
            if is_owner:
                above.append(span)
                if span.external is not None:
                    by_id[span.external] = span
            if span.is_operator and not self.work:
                span.own += span.length
                if span.parent:
                    span.parent.own -= span.length

    def _fill_steps(self) -> None:
        starts = [step.start for step in self.steps]
        for span in self._spans:
            step = self.steps[place - 1] if (place := bisect.bisect(starts, span.launch.start)) else None
            if not step or span.launch.start > step.mark.end or span in self.earlier:
                continue
            step.spans.append(span)
            if span.is_operator:
                step.operators.append(span)
            elif span.is_on_gpu:
                owner = owner_of(span)
                if not (owner.is_operator or owner.work):
                    step.operators.append(owner)
                if owner is not span:
                    owner.own += span.own
                owner.work = owner.work or []
                owner.work.append(span)
                step.work.append(span)

    def _find_gaps(self) -> None:
        """A step lasts until its last kernel has ended, and the next one does not begin before that."""
        reached = max((span.end for span in self.earlier), default=float("-inf"))
        busy_until, waiting = float("-inf"), iter(self.work)
        following = next(waiting, None)
        for step in self.steps:
            step.start = max(step.start, reached)
            step.end = reached = max([step.start, step.end, *(span.end for span in step.work)])
            while True:
                start, end = max(busy_until, step.start), min(following.start if following else step.end, step.end)
                if end > start:
                    step.gaps.append((start, end, following))
                if not following or following.start >= step.end:
                    break
                busy_until, following = max(busy_until, following.end), next(waiting, None)

    @functools.cached_property
    def _threads(self) -> dict[str, tuple[list[float], list[Span | None]]]:
        """For each thread, the moments at which its innermost span changes, and that span."""
        threads: dict[str, tuple[list[float], list[Span | None]]] = defaultdict(lambda: ([float("-inf")], [None]))
        stacks: dict[str, list[Span]] = defaultdict(list)
        paths: dict[tuple[int, str], tuple[str, ...]] = {}

        def close(thread: str, until: float) -> None:
            above, (moments, spans) = stacks[thread], threads[thread]
            while above and above[-1].end <= until:
                moments.append(max(above.pop().end, moments[-1]))
                spans.append(above[-1] if above else None)

        for span in (span for span in self._spans if not span.is_on_gpu):
            close(span.thread, span.start)
            outer = above[-1].path if (above := stacks[span.thread]) else ()
            if (key := (id(outer), span.name)) not in paths:
                paths[key] = (*outer[1 - _DEEPEST :], span.name)
            span.path = paths[key]
            above.append(span)
            threads[span.thread][0].append(span.start)
            threads[span.thread][1].append(span)
        for thread in stacks:
            close(thread, float("inf"))
        return threads

    def doing(self, threads: Sequence[str], start: float, end: float) -> Iterator[tuple[Span | None, float]]:
        """The innermost spans between two moments, each with its time: of the first thread that has one open."""
        moments, spans = self._threads[threads[0]]
        place = bisect.bisect(moments, start)
        while start < end:
            until = min(moments[place], end) if place < len(moments) else end
            if spans[place - 1] or len(threads) == 1:
                yield spans[place - 1], until - start
            else:
                yield from self.doing(threads[1:], start, until)
            start, place = until, place + 1


def owner_of(work: Span) -> Span:
    """The operator that launched it. A kernel that has none stands for itself."""
    owner = work.launch.owner
    return work if owner is None or _matches(_COMPILED.match, owner.name) else owner


def _share_out(work: Sequence[Span]) -> None:
    """Streams that run at once share that time. Communication gets only the time in which nothing else runs."""
    edges = sorted((moment, place) for place, span in enumerate(work) for moment in (span.start, span.end))
    running, dealt, begun, last = Counter[bool](), {False: 0.0, True: 0.0}, dict[int, float](), 0.0
    for moment, place in edges:
        only_communicates = not running[False]
        if running[only_communicates]:
            dealt[only_communicates] += (moment - last) / running[only_communicates]
        last, communicates = moment, _matches(COMMUNICATION.search, work[place].name)
        if place in begun:
            work[place].own = dealt[communicates] - begun.pop(place)
            running[communicates] -= 1
        else:
            begun[place] = dealt[communicates]
            running[communicates] += 1
