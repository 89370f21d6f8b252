"""Summaries, derived from raw samples whenever they are shown."""

import statistics
from collections.abc import Sequence

from nightbench.model.run import CaseRecord, without_repeats


def spread(samples: Sequence[float]) -> float | None:
    """Half the interquartile range, as a share of the median. None where it would say nothing."""
    median = statistics.median(samples)
    if len(samples) < 2 or median == 0:
        return None
    lower, _, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return (upper - lower) / 2 / abs(median)


def mean_speedups(cases: list[CaseRecord]) -> dict[str, dict[str, float]]:
    """By suite: the geometric mean, and over how many cases, since a model that fails drops out of it."""
    speedups: dict[str, list[float]] = {}
    for case in without_repeats(cases):
        if case["status"] == "ok" and (metric := case["metrics"].get("speedup")) and min(metric["samples"]) > 0:
            speedups.setdefault(case["suite"], []).append(statistics.median(metric["samples"]))
    return {
        suite: {"geometric_mean": statistics.geometric_mean(values), "cases": len(values)}
        for suite, values in speedups.items()
    }


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
