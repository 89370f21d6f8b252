"""Counts who calls whom in one call: Python functions, in any package, and operators. The counts are exact.

A tracer puts a mark into torch's profile at each call, return and line, so the two kinds of call come in one order.
"""

from __future__ import annotations

import dis
import hashlib
import inspect
import linecache
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from . import compiling
from .places import GENERATED, OWN, PACKAGE, TIMERS, origin_of, place_of
from .timeline import OPERATOR

_MARK = "nightbench: Python"
_MOST_MARKS, _MOST_LINES, _LONGEST_SOURCE = 100_000, 3000, 12_000
_PARTS_OF_A_FUNCTION = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_DOCSTRING = re.compile(r"""(?ms)(?<=:\n)\s*r?("{3}|'{3}).*?\1$""")
_ANY_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_BACKWARD, _OPTIMIZER = "in the backward pass", "in the optimizer"
_PHASES = {"autograd::engine::evaluate_function": _BACKWARD, "Optimizer.step#": _OPTIMIZER}


def key_of(code: CodeType) -> str | None:
    """What a function is known by on both sides. None for one that counts as its caller."""
    origin, file = origin_of(code.co_filename)
    if origin == TIMERS or code.co_name in _PARTS_OF_A_FUNCTION:
        return None
    *outer, _ = getattr(code, "co_qualname", "").replace(".<locals>", "").split(".")
    return GENERATED if origin == GENERATED else f"{file}:{'.'.join([*outer, compiling.name_of(code)])}"


class Tracer:
    """To be entered under the profiler. It leaves a debugger or a coverage tool in its place."""

    def __init__(self) -> None:
        self.log: list[tuple[str, CodeType, int]] = []  # for each mark: the event, and where it was
        self.problem = "the case has a tracer of its own" if sys.gettrace() else None
        self._lines_left: dict[CodeType, int | None] = {}  # none for a function that counts as its caller
        self._tracer: Any = compiling.uncompiled(self._trace)

    def __enter__(self) -> None:
        if not self.problem:
            sys.settrace(self._tracer)

    def __exit__(self, *_: object) -> None:
        if sys.gettrace() is self._tracer:
            sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        code, line = frame.f_code, frame.f_lineno or 0
        if code not in self._lines_left:
            lines = _MOST_LINES if origin_of(code.co_filename)[0] == OWN else 0
            self._lines_left[code] = lines if key_of(code) else None
        if (left := self._lines_left[code]) is None:
            return None
        frame.f_trace_lines = left > 0
        if event == "line":  # what a long loop runs from then on goes to the function's first line
            self._lines_left[code], line = left - 1, line if left > 0 else code.co_firstlineno
        if len(self.log) == _MOST_MARKS:
            self.problem = f"a call has over {_MOST_MARKS} calls, returns and lines of Python"
            return sys.settrace(None)
        self.log.append((event, code, line))
        with torch._C._profiler._RecordFunctionFast(_MARK):
            return self._tracer


class _Event(NamedTuple):
    """A mark or an operator."""

    start: int
    name: str
    around: _Event | None  # the operator
    phase: str


class _Frame(NamedTuple):
    key: str
    around: _Event | None
    line: tuple[CodeType, int] | None  # the innermost of the user's own
    unwrapped: str  # its key, or of a wrapper that of the nearest caller which is none


def _events(events: Sequence[Any], around: _Event | None = None, phase: str = "") -> Iterator[_Event]:
    for event in events:
        if (name := event.name) == _MARK:
            yield _Event(event.start_time_ns, name, around, phase)
        elif OPERATOR.fullmatch(name):
            yield (operator := _Event(event.start_time_ns, name[:200], around, phase))
            yield from _events(event.children, operator, phase)
        else:
            begun = next((title for start, title in _PHASES.items() if name.startswith(start)), phase)
            yield from _events(event.children, around, begun)


def _phases(events: Sequence[_Event]) -> list[str]:
    """Of a training step. The profile marks the backward pass and the optimizer, and the rest lies between those."""
    following, upcoming = [], ""
    for event in reversed(events):
        following.append(upcoming := event.phase or upcoming)
    phases, last = [], ""
    for event, upcoming in zip(events, reversed(following)):
        last = event.phase or last
        if event.phase or upcoming == _BACKWARD:
            phases.append(event.phase or "in the forward pass")
        elif last == _BACKWARD:
            phases.append("between the backward pass and the optimizer" if upcoming else "after the backward pass")
        else:
            phases.append("after the optimizer" if last else "")
    return phases


class Calls:
    """Of one traced call. A site is a line of the user's in one phase, and is known by its number."""

    def __init__(self, roots: Sequence[Any] = (), log: Sequence[tuple[str, CodeType, int]] = ()) -> None:
        self.sites_of: dict[str, list[int]] = defaultdict(list)  # by operator, of each of its calls in order
        self.run_python: set[tuple[str, int]] = set()  # the operators that call a function, each with its turn
        self._edges: Counter[tuple[str, str, str, int]] = Counter()
        self._sites: dict[tuple[tuple[CodeType, int] | None, str], int] = {}
        self._codes: dict[str, dict[CodeType, None]] = defaultdict(dict)
        events = sorted(_events(roots), key=lambda event: event.start)
        self.operators = sum(event.name != _MARK for event in events)
        self._replay(events, iter(log))

    def _replay(self, events: Sequence[_Event], log: Iterator[tuple[str, CodeType, int]]) -> None:
        stack, keys, turns = [_Frame("", None, None, "")], dict[CodeType, str](), dict[int, int]()
        for event, phase in zip(events, _phases(events)):
            top = stack[-1]
            operator = event.around if event.around is not top.around else None  # if one is the direct caller
            caller, unwrapped = (operator.name, operator.name) if operator else (top.key, top.unwrapped)
            if event.name != _MARK:
                callee, turns[id(event)] = event.name, len(self.sites_of[event.name])
            elif (entry := next(log))[0] == "call":
                callee = keys.get(code := entry[1]) or keys.setdefault(code, key_of(code) or "")
                self._codes[callee][code] = None
                stack.append(_Frame(callee, event.around, top.line, unwrapped if _is_wrapper(code) else callee))
                if operator:
                    self.run_python.add((operator.name, turns[id(operator)]))
            else:
                if entry[0] != "exception" and len(stack) > 1:
                    stack[-1:] = [top._replace(line=entry[1:])] if entry[0] == "line" else []
                continue
            site = self._sites.setdefault((top.line, phase), len(self._sites))
            self._edges[caller, unwrapped, callee, site] += 1
            if event.name != _MARK:
                self.sites_of[callee].append(site)

    def as_json(self) -> dict[str, Any]:
        functions, sources = {}, []
        for key, codes in self._codes.items():
            first, *_ = ordered = sorted(codes, key=lambda code: code.co_firstlineno)
            origin = origin_of(first.co_filename)[0]
            text = "" if origin == GENERATED else "\n".join(dict.fromkeys(map(_source, ordered)))
            functions[key] = {
                "origin": origin,
                "line": first.co_firstlineno,
                "digest": hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8],
                "is_wrapper": _is_wrapper(first),
            }
            if origin == PACKAGE and len(text) <= _LONGEST_SOURCE:  # the user's own code is not stored with a run
                sources.append([key, text])
        calls = {
            "functions": functions,
            "edges": [[*edge, count] for edge, count in self._edges.items()],
            "sites": [{**(place_of(*line) if line else {}), "phase": phase} for line, phase in self._sites],
            "has_qualified_names": sys.version_info >= (3, 11),
        }
        # The file's limit cuts from the end. A function that calls operators, or much else, is likelier to matter.
        weights: Counter[str] = Counter()
        for caller, _, callee, _ in self._edges:
            weights[caller] += 5 if "::" in callee else 1
        sources.sort(key=lambda source: len(source[1]) / (1 + weights[source[0]]))
        return {"call_graph": calls, "sources": sources}


def _is_wrapper(code: CodeType) -> bool:
    return code.co_flags & _ANY_ARGUMENTS == _ANY_ARGUMENTS and code.co_argcount <= 1


def _source(code: CodeType) -> str:
    """Without its docstring and comments, which change more often than what it does."""
    last = max((line or 0 for _, line in dis.findlinestarts(code)), default=0)
    text = _DOCSTRING.sub("", "".join(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]))
    return textwrap.dedent("\n".join(line for line in text.splitlines() if line.strip()[:1] not in ("", "#")))
