"""Starts a server for each side, and measures on the two all the cases that share them."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from nightbench.measure.cases import CaseRunner
from nightbench.measure.pairs import SharedCase

_MOST_SWEEPS = 8  # through the cases, on one start
_STARTS_PER_SWEEP = 4  # after so many the sweeps grow by one, since the noise is then rather the machine's


class _Step(NamedTuple):
    case: SharedCase
    side: int
    pair: int
    start: int  # the number of the case's first pair on these servers


def measure_on_new_servers(
    cases: Sequence[SharedCase], runners: Sequence[CaseRunner], is_first: bool = False, is_cold: bool = False
) -> None:
    """The sides take turns, case by case. Where only one server can be up, it gets all its turns at once."""
    servers, began = runners[0].servers, time.monotonic()
    starts = [(case, 0 if is_first else case.next_number()) for case in cases]
    sweeps, before = 1 if is_first or is_cold else _sweeps(cases), servers.start_seconds
    steps = [
        _Step(case, side, start + n, start)
        for n in range(sweeps)
        for case, start in starts
        for side in case.next_order()
    ]
    while steps:
        at_hand = (step for step in steps if servers.is_up(runners[step.side].run.folder))
        steps.remove(step := next(at_hand, steps[0]) if servers.why_apart(steps[0].case.case(1)) else steps[0])
        entries = step.case.attempt(step.side, step.pair, with_evidence=not step.pair, is_cold=is_cold)
        for entry in entries:
            entry.server_start = step.start
        step.case.store(step.side, entries)
        if entries[0].status.has_failed:
            steps = [later for later in steps if later.case is not step.case or later.pair <= step.pair]
    servers.stop()
    seconds, starting = time.monotonic() - began, servers.start_seconds - before
    for case in cases:
        case.seconds, case.why_apart = seconds / len(cases), servers.why_apart(case.case(1))
        case.sweeps_per_start = starting / max((seconds - starting) / sweeps, 1e-3)


def _sweeps(cases: Sequence[SharedCase]) -> int:
    """The servers stay up for about as long as they took to start."""
    return min(_MOST_SWEEPS, max(1, round(cases[0].sweeps_per_start), cases[0].pairs // _STARTS_PER_SWEEP))
