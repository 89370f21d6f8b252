"""Follows one call's allocations: tensors with torch's profiler, Python's and NumPy's with tracemalloc."""

from __future__ import annotations

import array
import bisect
import gc
import re
import sys
import tracemalloc
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import CodeType, FrameType
from typing import Any

import torch

from . import compiling, timing
from .places import is_of_the_work, place_of
from .timeline import OPERATOR

LEAST_BYTES = 250_000  # a smaller figure is given as this, so that a few more small objects are no regression
_MARK = "nightbench: line "
_PRODUCT = re.compile(r"aten::\w*(mm|mv|dot)(_\w*)?")
_MOST_MARKS, _MOST_ROWS = 20_000, 40
_LAST_NODE = 1 << 63  # autograd numbers a parameter's node after all others
_SMALL_OBJECTS = 2000  # bytes. A line that moves less is not noted
Origin = tuple[int, str]  # the number of a line, and the operator that it called


def trace_allocations(
    work: timing.Work, device: str, by_line: bool, growing: Sequence[Any] | None
) -> tuple[int, int, dict[str, Any]]:
    """Returns the peak, what cuBLAS's workspaces would add to it, and which lines hold it.

    Of a case that leaks, `growing` are the containers that do.
    """
    lines, profiler = _Lines(growing or (), by_line), None
    with ExitStack() as stack:
        if hasattr(torch, "autograd"):
            if torch._C._autograd._profiler_enabled():
                raise RuntimeError("the case runs a profiler of its own")
            profiler = stack.enter_context(torch.autograd.profiler.profile(use_kineto=True, profile_memory=True))
            if not by_line and device == "cpu":  # without the operators, which cost far more than the allocations
                stack.callback(torch._C._autograd._enable_record_function, True)
                torch._C._autograd._enable_record_function(False)
        if not tracemalloc.is_tracing():
            stack.callback(tracemalloc.stop)
            tracemalloc.start()
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        if by_line and profiler and not sys.gettrace():
            stack.callback(sys.settrace, None)
            lines.begin()
        timing.timed(work, device)
        of_python = tracemalloc.get_traced_memory()[1] - before
    if by_line and growing is not None:
        lines.note_growing_graphs()
    roots = profiler.kineto_results.experimental_event_tree() if profiler else []
    at_peak, kept = _replay(_events(roots, device, with_workspaces=device == "cpu"))
    peak = sum(at_peak.values())
    workspaces = 0 if device == "cpu" else sum(_replay(_events(roots, device, True))[0].values()) - peak
    if device == "cpu" and of_python >= LEAST_BYTES:
        peak, at_peak, kept = peak + of_python, at_peak + lines.python_at_peak, kept + lines.python
    return (
        peak,
        workspaces,
        {"at_peak": lines.rows(at_peak), "kept": lines.rows(kept), "keepers": lines.rows(lines.keepers)},
    )


class _Lines:
    """Puts a mark into the profile whenever another line of the work begins.

    What this allocates counts as the call's, so it takes none for a line that it has seen before.
    """

    def __init__(self, growing: Sequence[Any], is_used: bool) -> None:
        self._places: dict[tuple[CodeType, int], int] = {}
        self._growing = [each for each in growing if not _holds_plain_values(each)]
        self._line, self._marks, self._items = -1, 0, sum(map(len, self._growing))
        self._bytes = self._most_bytes = 0
        # For each mark, the number of autograd's next node, and the line.
        self._nodes, self._lines = (array.array("q", bytes(8 * (_MOST_MARKS + 1) if is_used else 0)) for _ in range(2))
        self.python: Counter[Origin] = Counter()  # what each line has added to Python's own memory
        self.python_at_peak: Counter[Origin] = Counter()
        self.keepers: Counter[Origin] = Counter()  # how many items each has added to the growing containers

    def begin(self) -> None:
        self._tracer: Any = compiling.uncompiled(self._trace)
        self._bytes = self._most_bytes = tracemalloc.get_traced_memory()[0]
        sys.settrace(self._tracer)

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if not is_of_the_work(frame.f_code.co_filename):
            return None
        self._close_the_line()
        current: FrameType | None = frame.f_back if event == "return" else frame
        while current and not is_of_the_work(current.f_code.co_filename):
            current = current.f_back
        if self._marks == _MOST_MARKS:
            current = sys.settrace(None)  # type: ignore[func-returns-value]
        place = current and (current.f_code, current.f_lineno or 0)
        self._line = self._places.setdefault(place, len(self._places)) if place else -1
        self._nodes[self._marks], self._lines[self._marks] = torch._C._autograd._get_sequence_nr(), self._line
        self._marks += 1
        with torch._C._profiler._RecordFunctionFast(f"{_MARK}{self._line}"):
            return self._tracer

    def _close_the_line(self) -> None:
        now, items = tracemalloc.get_traced_memory()[0], sum(map(len, self._growing))
        if abs(now - self._bytes) > _SMALL_OBJECTS:
            self.python[self._line, ""] += now - self._bytes
        if items != self._items:
            self.keepers[self._line, ""] += items - self._items
        self._bytes, self._items = now, items
        if now > self._most_bytes + LEAST_BYTES:
            self._most_bytes, self.python_at_peak = now, +self.python

    def note_growing_graphs(self) -> None:
        """Finds the lines that tie a tensor which lives on to an earlier call's graph, as `total += loss` does."""
        starts = self._nodes[: self._marks]
        nodes = [each.grad_fn for each in all_objects() if type(each) is torch.Tensor and each.grad_fn]
        seen = set()
        while starts and nodes:
            if (node := nodes.pop()) in seen or not starts[0] <= (number := node._sequence_nr()) < _LAST_NODE:
                continue
            seen.add(node)
            nodes += (inputs := [earlier for earlier, _ in node.next_functions if earlier])
            if any(earlier._sequence_nr() < starts[0] for earlier in inputs):
                self.keepers[self._lines[bisect.bisect(starts, number) - 1], ""] += 1

    def rows(self, amounts: Counter[Origin]) -> list[dict[str, Any]]:
        """One for each line, with the operator that has the most."""
        places, by_line = list(self._places), dict[int, dict[str, Any]]()
        for (line, operator), amount in (+amounts).most_common():
            if line not in by_line:
                by_line[line] = {**(place_of(*places[line]) if line >= 0 else {}), "operator": operator, "amount": 0}
            by_line[line]["amount"] += amount
        return sorted(by_line.values(), key=lambda row: -row["amount"])[:_MOST_ROWS]


def all_objects() -> list[Any]:
    """Also those that were frozen before the timing."""
    gc.unfreeze()
    found = gc.get_objects()
    gc.freeze()
    return found


def _holds_plain_values(container: Any) -> bool:
    values = container.values() if isinstance(container, dict) else container
    return all(type(value) in (int, float, bool) for value in values)


def _events(
    events: Sequence[Any], device: str, with_workspaces: bool, within: str = ""
) -> Iterator[tuple[int, str, int, int]]:
    """Of marks and allocations: the time, the mark's or the outermost operator's name, the address and the size."""
    for event in events:
        if (name := event.name) == "[memory]":
            if (about := event.extra_fields).device.type == device:
                yield event.start_time_ns, within, about.ptr, about.alloc_size
        elif name.startswith(_MARK):
            yield event.start_time_ns, name, 0, 0
        else:
            inner = event.children if with_workspaces or not _PRODUCT.fullmatch(name) else _less_scratch(event.children)
            yield from _events(inner, device, with_workspaces, within or (name if OPERATOR.fullmatch(name) else ""))


def _less_scratch(events: Sequence[Any]) -> list[Any]:
    """From torch 2.16 a product takes its workspace straight from the allocator, and gives it back before it ends.

    Its result outlives it, and its temporary tensors come from an operator inside it.
    """
    taken, scratch = dict[int, int](), set[int]()
    for place, about in ((n, event.extra_fields) for n, event in enumerate(events) if event.name == "[memory]"):
        if about.alloc_size > 0:
            taken[about.ptr] = place
        elif about.ptr in taken:
            scratch |= {taken.pop(about.ptr), place}
    return [event for place, event in enumerate(events) if place not in scratch]


def _replay(unordered: Iterable[tuple[int, str, int, int]]) -> tuple[Counter[Origin], Counter[Origin]]:
    """The call's own bytes that are alive at its peak, and at its end."""
    events = sorted(unordered, key=lambda event: event[0])
    born: dict[int, int] = {}  # by address, the step of a block that is alive
    blocks: dict[int, tuple[Origin, int]] = {}
    freed: dict[int, int] = {}
    line, total, peak, peak_step = -1, 0, 0, -1
    for step, (_, name, address, size) in enumerate(events):
        if name.startswith(_MARK):
            line = int(name.removeprefix(_MARK))
        elif size > 0:
            born[address], blocks[step], total = step, ((line, name), size), total + size
            if total > peak:
                peak, peak_step = total, step
        elif address in born:
            birth = born.pop(address)
            freed[birth] = step
            total -= blocks[birth][1]

    def alive(moment: int) -> Counter[Origin]:
        found: Counter[Origin] = Counter()
        for step, (origin, size) in blocks.items():
            if step <= moment < freed.get(step, moment + 1):
                found[origin] += size
        return found

    return alive(peak_step), alive(len(events))
