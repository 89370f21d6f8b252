"""A case's memory: a call's peak, what is held between calls, and by how much that grows from call to call."""

from __future__ import annotations

import array
import bisect
import ctypes
import functools
import gc
import itertools
import mmap
import re
import sys
import time
import tracemalloc
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from types import CodeType, FrameType
from typing import Any

import torch

from . import compiling, evidence, timing
from .places import is_of_the_work, place_of
from .protocol import all_objects
from .timeline import OPERATOR
from .timing import Work, metric

_UNITS = {"MB": 1e6, "GB": 1e9}
_LEAST_PER_CALL, _LEAST_IN_ALL = 1000, 16_000  # bytes. The allocator's own lists move by less
_SMALL_OBJECT = 32  # bytes at the least. Python keeps those out of malloc
_BATCHES, _FIRST_BATCH_SECONDS, _LARGEST_FIRST_BATCH = 3, 0.03, 200
_MOST_BATCHES, _STEADY = 5, 0.9
_MOST_SECONDS, _MOST_BYTES = 1.0, 200e6  # that following a leak may cost
_CHANGE_OF_A_LEAK = 0.25  # its size is known less exactly than a peak
_CONTAINERS = (list, dict, set, deque)
_LEAST_BYTES = 250_000  # a smaller figure is given as this, so that a few more small objects are no regression
_MARK = "nightbench: line "
_PRODUCT = re.compile(r"aten::\w*(mm|mv|dot)(_\w*)?")
_MOST_MARKS, _MOST_ROWS = 20_000, 40
_LAST_NODE = 1 << 63  # autograd numbers a parameter's node after all others
_LEAST_BYTES_OF_A_LINE = 2000  # bytes. A line that moves less is not noted
Origin = tuple[int, str]  # the number of a line, and the operator that it called


class Memory:
    """Make it after the first call, whose output must be gone. On a GPU it makes a call at once."""

    def __init__(self, work: Work, device: str, reset: Work | None = None, look: Callable[[Any], object] = id) -> None:
        self._work, self._device, self._reset = work, device, reset or (lambda: None)
        self._at_start = self._growth = self._held = 0.0
        self._peak: float | None = None
        self._workspaces: int | None = None  # what those of single products add to the peak, once that is known
        self._growing: list[Any] | None = None
        self.lines: dict[str, Any] = {}  # for the evidence
        if device == "cpu":
            self._held = _bytes_of_tensors()
        else:  # before the timer's buffer is there
            self._reset()
            timing.reset_gpu_peak(device)
            output = timing.timed(work, device)[0]
            self._peak = getattr(torch, device).max_memory_allocated()
            look(output)

    def begin(self) -> None:
        """After the warm-up."""
        self._at_start = _bytes_in_use()

    def end(self, call: Callable[[int], object], seconds: list[float], sampled: dict[str, Any]) -> None:
        """After the samples. Growth counts only if it goes on in further calls, so a cache that fills is no leak."""
        calls, seconds_per_call = len(seconds) * sampled.get("calls_per_sample", [1])[-1], min(seconds)
        before, deadline = _bytes_in_use(), time.perf_counter() + _MOST_SECONDS
        if (grown := before - self._at_start) < max(_LEAST_IN_ALL, _LEAST_PER_CALL * calls):
            return
        count = int(min(_FIRST_BATCH_SECONDS / max(seconds_per_call, 1e-9), _LARGEST_FIRST_BATCH)) or 1
        count, start = min(count, int(_MOST_BYTES / 4 * calls / grown) or 1), before
        per_call = 0.0
        for batch in range(1, _MOST_BATCHES + 1):
            call(count)
            if (grown := (now := _bytes_in_use()) - before) < max(_LEAST_IN_ALL, _LEAST_PER_CALL * count):
                return
            is_slowing = grown / count < _STEADY * per_call  # a cache may have filled during this batch
            per_call, before, count = grown / count, now, 2 * count
            is_spent = batch > 1 and (time.perf_counter() > deadline or now - start > _MOST_BYTES)
            if (batch >= _BATCHES or is_spent) and not is_slowing:
                break
        self._growth, self._growing = per_call, []
        if evidence.is_wanted():  # only now, as the list keeps containers alive that the next call would free
            sizes = [(each, len(each)) for each in all_objects() if issubclass(type(each), _CONTAINERS)]
            call(1)
            self._growing = [container for container, size in sizes if len(container) > size]

    def trace(self) -> None:
        """Makes one call, after all timing."""
        with evidence.under_the_profiler("the call's allocations") as may_run:
            if may_run:
                self._reset()
                peak, self._workspaces, self.lines = _trace_allocations(
                    self._work, self._device, evidence.is_wanted(), self._growing
                )
                self._peak = peak if self._device == "cpu" else self._peak

    def metrics(self, unit: str, gpu_peak: int | None = None) -> dict[str, Any]:
        """Ask last: it frees cuBLAS's workspaces, into which a CUDA graph that the user captured may point.

        `gpu_peak` is for a workload that has its own rule, as its dashboard does.
        """

        def size(amount: float) -> dict[str, Any]:
            return metric(unit, "lower", [amount / _UNITS[unit]])

        if gpu_peak is not None:
            found = {"peak memory": size(gpu_peak)}
        elif self._device != "cpu":
            peak = max(0, (self._peak or 0) - (self._workspaces or 0) - timing.free_workspaces(self._device))
            found = {"peak memory": size(peak) | ({"basis": "with workspaces"} if self._workspaces is None else {})}
        else:
            found = {"held memory": size(max(self._held, _LEAST_BYTES))}
            if self._peak is not None:
                peak_memory = {**size(max(self._peak, _LEAST_BYTES)), "basis": "what a call allocates"}
                found = {"peak memory": peak_memory, **found}
        growth = {**metric("MB/call", "lower", [self._growth / 1e6]), "min_change": _CHANGE_OF_A_LEAK}
        return {**found, "memory growth": growth}


def _bytes_of_tensors() -> int:
    """Of those that Python can reach, with their gradients."""
    gc.collect()
    objects, kinds = gc.get_objects(), {torch.Tensor, getattr(getattr(torch, "nn", None), "Parameter", None)}
    sizes = {}
    for tensor in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        for each in (tensor, tensor.grad if tensor.is_leaf else None):
            with suppress(RuntimeError, NotImplementedError):  # it is sparse, or fake
                if each is not None and each.device.type == "cpu" and not timing.is_ours(each):
                    sizes[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
    return sum(sizes.values())


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j")]


def _bytes_of_malloc() -> int:
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _MallocInfo
    return int((found := read()).mapped + found.used)


@functools.cache
def _malloc_has_the_tensors() -> bool:
    """It has not under jemalloc or mimalloc, and other C libraries than glibc do not say."""
    try:
        before, tensor = _bytes_of_malloc(), torch.empty(1 << 16, dtype=torch.int8, device="cpu")
        return _bytes_of_malloc() - before >= len(tensor)
    except AttributeError:
        return False


def _bytes_in_use() -> int:
    """On the host and on the GPU. Where the allocator does not say, the process's size stands in."""
    gc.collect()
    on_gpu = sum(int(getattr(torch, device).memory_allocated()) for device in timing.accelerators())
    if _malloc_has_the_tensors():
        return on_gpu + _bytes_of_malloc() + _SMALL_OBJECT * sys.getallocatedblocks()
    with suppress(OSError), open("/proc/self/statm") as file:
        _, resident, shared, *_ = map(int, file.read().split())
        return on_gpu + (resident - shared) * mmap.PAGESIZE
    return on_gpu


def _trace_allocations(
    work: timing.Work, device: str, by_line: bool, growing: Sequence[Any] | None
) -> tuple[int, int, dict[str, Any]]:
    """Follows one call's allocations: tensors with torch's profiler, Python's and NumPy's with tracemalloc.

    Returns the peak, what cuBLAS's workspaces would add to it, and which lines hold it.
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
    if device == "cpu" and of_python >= _LEAST_BYTES:
        peak, at_peak, kept = peak + of_python, at_peak + lines.python_at_peak, kept + lines.python
    rows = {"at_peak": lines.rows(at_peak), "kept": lines.rows(kept), "keepers": lines.rows(lines.keepers)}
    return peak, workspaces, rows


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
        if abs(now - self._bytes) > _LEAST_BYTES_OF_A_LINE:
            self.python[self._line, ""] += now - self._bytes
        if items != self._items:
            self.keepers[self._line, ""] += items - self._items
        self._bytes, self._items = now, items
        if now > self._most_bytes + _LEAST_BYTES:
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


def _replay(events: Iterable[tuple[int, str, int, int]]) -> tuple[Counter[Origin], Counter[Origin]]:
    """The call's own bytes that are alive at its peak, and at its end."""
    blocks: dict[int, tuple[Origin, int]] = {}  # by address
    alive, at_peak = Counter[Origin](), Counter[Origin]()
    line, total, peak = -1, 0, 0
    for _, name, address, size in sorted(events, key=lambda event: event[0]):
        if name.startswith(_MARK):
            line = int(name.removeprefix(_MARK))
        elif size > 0:
            blocks[address] = (line, name), size
            alive[line, name] += size
            total += size
            if total > peak:
                peak, at_peak = total, alive.copy()
        elif address in blocks:
            origin, size = blocks.pop(address)
            alive[origin] -= size
            total -= size
    return at_peak, alive
