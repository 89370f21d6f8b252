"""Timings on a shared machine drift, so rivals take turns and each round gives its own ratio."""

import statistics
import time


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(rounds, **rivals):
    """Each rival is a function that returns its own figure."""
    figures = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            figures[name].append(rival())
    return figures


def summary(values, unit=""):
    return f"{statistics.median(values):.4g}{unit} ({min(values):.4g} to {max(values):.4g})"


def ratio_row(what, numerators, denominators, at_least=None, at_most=None):
    ratios = [top / bottom for top, bottom in zip(numerators, denominators, strict=True)]
    median = statistics.median(ratios)
    if at_least is not None:
        return f"{what}: {summary(ratios, 'x')}; target at least {at_least}x", median >= at_least
    return f"{what}: {summary(ratios, 'x')}; target at most {at_most}x", median <= at_most


def excess_row(what, ours, theirs, under):
    excess = [mine - other for mine, other in zip(ours, theirs, strict=True)]
    ratio = summary([mine / other for mine, other in zip(ours, theirs, strict=True)], "x")
    return f"{what}: {summary(excess, ' s')}, or {ratio}; target under {under} s", statistics.median(excess) < under
