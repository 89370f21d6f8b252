"""How much a case has served. Where that differs, its figures are not comparable."""

import re
import statistics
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
    """For a case without another output: its counts of tokens or requests that no one has given a direction."""
    if case.output is None or case.output.digest == NO_OUTPUT:
        named = {words_in(name): metric for name, metric in case.metrics.items() if not metric.better}
        if output := as_output({name: metric.samples for name, metric in named.items() if _COUNT.fullmatch(name)}):
            case.output = output


def tolerance_of(count: str) -> float:
    return TOLERANCE if "tokens" in count else 0.0
