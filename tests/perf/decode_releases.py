"""Whether compiled decoding keeps its lead over transformers on another torch, which WORKER_PYTHON names.

Both releases run in each round, so that the machine's changes meet them alike.
"""

import statistics
import sys
from functools import partial

from perf import decode
from perf.ratios import interleaved, ratio_row, summary


def measure(new_project):
    project, pythons = new_project(), {"pinned": sys.executable, "other": decode.PYTHON}
    if sys.executable == decode.PYTHON:
        yield "WORKER_PYTHON names no other interpreter, so nothing is measured", None
        return

    def compiled(python):
        sets = [f"--set=max_new_tokens={decode.TOKENS}", f"--set=num_samples={decode.SAMPLES}", "--set=compile=true"]
        [case] = project.invoke("bench", "--python", python, *sets, "--json").expect(0).json["cases"]
        return statistics.median(case["metrics"]["tok/s"]["samples"])

    def transformers(python):
        return decode.median_printed(decode.GENERATE, project.cache / "checkpoints" / decode.MODEL, python=python)

    kinds = (compiled, transformers)
    rivals = {f"{k.__name__}, {name}": partial(k, python) for k in kinds for name, python in pythons.items()}
    figures = interleaved(decode.ROUNDS, **rivals)
    yield from ((f"{name}: {summary(rates, ' tok/s')}", None) for name, rates in figures.items())
    ours, theirs = ([figures[f"{kind.__name__}, {name}"] for name in pythons] for kind in kinds)
    leads = [[one / other for one, other in zip(*pair, strict=True)] for pair in zip(ours, theirs, strict=True)]
    for name, lead in zip(pythons, leads, strict=True):
        yield f"compiled over transformers, {name}: {summary(lead, 'x')}", None
    yield ratio_row("compiled, the other torch over the pinned", ours[1], ours[0], at_least=0.95)
    yield ratio_row("the lead, the other torch over the pinned", leads[1], leads[0], at_least=0.95)
