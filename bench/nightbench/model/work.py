"""How much a case has served. Where that differs, its figures are not comparable.

Work is an `Output`, so incidents, acceptances and `bisect` need no second kind of change.
"""

import re
import statistics
import sys
from collections.abc import Mapping, Sequence

from nightbench.model.run import NO_OUTPUT, CaseRecord, Output
from nightbench.model.units import words_in

TOLERANCE = 0.01  # of a number of tokens. Requests must be equally many
REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS = "completed requests", "input tokens", "output tokens"
_COUNT = re.compile(
    r"((total|num|n|input|prompt|output|completion|generated|served|completed|successful) )*"
    r"(tokens|requests|completed)( (generated|served|completed|out|in|total))?"
)


def as_output(counts: Mapping[str, Sequence[float]]) -> Output | None:
    """From each count's repeats."""
    work = {name: statistics.median(values) for name, values in sorted(counts.items()) if values}
    return Output(calls={}, work=work) if work else None


def take_work_from_metrics(case: CaseRecord) -> None:
    """Its counts of tokens or requests that no one has given a direction. A list may have one for each request."""
    named = {words_in(name): metric for name, metric in sorted(case.metrics.items()) if not metric.better}
    if work := {
        name: min(sum(metric.samples), sys.float_info.max) for name, metric in named.items() if _COUNT.fullmatch(name)
    }:
        if not case.output or case.output.digest == NO_OUTPUT:
            case.output = Output(calls={}, work=work)
        elif not case.output.work:
            case.output.work = work


def tolerance_of(count: str, rtol: float | None) -> float:
    return rtol if rtol is not None else TOLERANCE if "tokens" in count else 0.0
