"""Summaries, derived from raw samples whenever they are shown."""

import statistics
from collections.abc import Sequence


def spread(samples: Sequence[float]) -> float | None:
    """Half the interquartile range, as a share of the median. None where it would say nothing."""
    median = statistics.median(samples)
    if len(samples) < 2 or median == 0:
        return None
    lower, _, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return (upper - lower) / 2 / abs(median)


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
