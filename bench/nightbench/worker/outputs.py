"""What a case's calls return: each that is looked at must be finite, and a few leave a fingerprint."""

from __future__ import annotations

import importlib
import json
import os
import random
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from . import timing
from .fingerprints import Part, fingerprint
from .protocol import Problem

_IN_ORDER = ("first", "second", "third")  # the third is the first to show a gradient that was not cleared
COMPARED_CALLS = len(_IN_ORDER)
_MOVES = 0.05  # an output that moves so far from call to call has no use for a timed one
_LOOKING_SHARE, _LEAST_PAUSE_SECONDS = 0.02, 0.02


def options() -> dict[str, Any]:
    """The suite's `[metrics.output]`, and what a probe is to do."""
    return dict(json.loads(os.environ.get("NIGHTBENCH_OUTPUT") or "{}"))


def is_probed() -> bool:
    """Ask before the case is set up, as this keeps torch.compile out of a probe."""
    if found := "probe" in options():
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    return found


def probe(call: timing.Work) -> dict[str, Any]:
    return dict(importlib.import_module(".probing", __package__).run(call))


def _random_state() -> int:
    states: list[object] = [random.getstate()]
    with suppress(AttributeError):
        states.append(torch.get_rng_state().tolist())
    states += [getattr(torch, device).get_rng_state().tolist() for device in timing.accelerators()]
    if "numpy" in sys.modules:
        _, key, *rest = importlib.import_module("numpy.random").get_state()
        states.append([key.tolist(), *rest])
    return zlib.crc32(repr(states).encode())


class Outputs:
    """Make it just before the first call, and `add` the first three outputs. Any later ones may follow."""

    def __init__(self, may_hold_nan: bool = False) -> None:
        self.is_wanted = options().get("better") != "none"
        self.may_hold_nan = may_hold_nan or not (self.is_wanted and options().get("finite", True))
        self._calls: dict[str, list[Part]] = {}
        self._unread: list[str] = []
        self._state, self._draws = _random_state(), ""
        self._farthest = self._next_look = 0.0

    def add(self, output: object, is_proven: bool = False) -> None:
        """`is_proven` says that a reference has the same values, with any infinity among them."""
        if not self.is_wanted:
            return
        parts, unread = fingerprint(output)
        if not (self.may_hold_nan or is_proven):
            self._require_finite(parts)
        if not self._calls:
            self._unread, self._draws = unread, "" if (state := _random_state()) == self._state else f"{state:08x}"
        if len(self._calls) < COMPARED_CALLS:
            self._calls[_IN_ORDER[len(self._calls)]] = parts
        elif (distance := _distance(self._calls["first"], parts)) >= self._farthest:
            self._calls["timed"], self._farthest = parts, distance

    def now_and_then(self, look: Callable[[], None]) -> None:
        """Between two samples. Looking takes a small share of the time, however large the output is."""
        if (start := time.perf_counter()) >= self._next_look or 0 < len(self._calls) < COMPARED_CALLS:
            look()
            self._next_look = start + max((time.perf_counter() - start) / _LOOKING_SHARE, _LEAST_PAUSE_SECONDS)

    def _require_finite(self, parts: list[Part]) -> None:
        """Some -infinity among the first call's values is a mask. A later call may hold what the first did."""
        first = {part.name: part for part in self._calls.get("first", ())}
        for part in parts:
            for name, count in part.odd.items():
                is_mask = not self._calls and name == "-infinity" and count < part.count
                before = first[part.name].odd[name] if part.name in first else 0
                if count and not is_mask and (not before or before < count == part.count):
                    call = "a later call" if self._calls else "the first call"
                    share = f"{count} of the {part.count} values of " if part.count > 1 else ""
                    raise Problem(
                        f"{name} in {share}the output{part.name} of {call}. "
                        "If that is meant, set `finite = false` in the suite's [metrics.output]"
                    )

    def as_json(self) -> dict[str, Any] | None:
        """A call that gave what the first did is left out."""
        if not self._calls:
            return None
        calls = {name: [part.as_json() for part in parts] for name, parts in self._calls.items()}
        calls = {name: parts for name, parts in calls.items() if name == "first" or parts != calls["first"]}
        if "timed" in calls and _distance(self._calls["first"], self._calls["second"]) > _MOVES:
            del calls["timed"]
        return {"calls": calls, "draws": self._draws, "unread": self._unread}


def _distance(first: list[Part], other: list[Part]) -> float:
    """Only to choose the timed call that strays most."""
    total = float(len(first) != len(other))
    for old, new in zip(first, other):
        size = sum(map(abs, old.numbers)) or 1.0
        total += sum(abs(a - b) for a, b in zip(old.numbers, new.numbers)) / size + 1e-9 * (old.crc != new.crc)
    return total
