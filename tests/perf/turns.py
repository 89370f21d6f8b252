"""The time to a verdict on a real torch function, beside the release that ran one side after the other.

TRIALS (default 20) and RELEASE_TRIALS (default as many) choose how many comparisons each row gets. The release spends
its whole budget in most of them. THREADS (default 1) is torch's number of threads.
"""

import os
import statistics
import sys
import time
from collections import Counter

from support.release import RELEASE, on_release

TRIALS = int(os.environ.get("TRIALS", "20"))
RELEASE_TRIALS = int(os.environ.get("RELEASE_TRIALS", TRIALS))
LAYERS = """
    import os, torch

    def case(params, device):
        torch.set_num_threads(int(os.environ.get("THREADS", 1)))
        layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True).eval()
        x, count = torch.randn(1, 32, 128), int(os.environ["LAYERS"])

        @torch.no_grad()
        def run():
            for _ in range(count):
                layer(x)

        return run
"""
# Each row's head, against a base of 20 layers, and its flags.
ROWS = {"5% more work": (21, []), "identical sides": (20, ["--min-change=5%"]), "twice the work": (40, [])}


def _ready(project):
    project.write("suites/layers.py", LAYERS)
    project.write("suites/layers.toml", {"workload": "function", "entry": "layers.py:case"})
    return project


def _trial(project, layers, flags):
    """The main metric's verdict, whether any metric was called different, the seconds, and the pairs."""
    for name, count in (("base", 20), ("head", layers)):
        project.write(name, f'#!/bin/sh\nLAYERS={count} exec {sys.executable} "$@"').chmod(0o755)
    sides, start = [f"--{name}={project.root / name}" for name in ("base", "head")], time.monotonic()
    result = project.invoke("compare", *sides, *flags, "--suite=layers", "--budget=90s", "--fail-on=none", "--json")
    words = [verdict["verdict"] for verdict in result.expect(0).json["verdicts"]]
    seconds = time.monotonic() - start
    return words[0], not {"regressed", "improved"}.isdisjoint(words), seconds, len(project.runs()[-1]["cases"])


def _summary(trials):
    words, alarms, seconds, pairs = zip(*trials, strict=True)
    return (
        f"{dict(Counter(words))} in {len(trials)} trials, {sum(alarms)} with a metric called different; "
        f"median {statistics.median(seconds):.0f} s (most {max(seconds):.0f} s) and {statistics.median(pairs):g} pairs"
    )


def _target(row, trials):
    words, alarms, seconds, _ = zip(*trials, strict=True)
    if row == "twice the work":
        return "regressed in a median of under 30 s", set(words) == {"regressed"} and statistics.median(seconds) < 30
    if row == "identical sides":
        is_met = words.count("same") >= 0.85 * len(words) and sum(alarms) <= 0.05 * len(words)
        return "same in 17 of 20, and different in at most 1", is_met
    return "regressed in 17 of 20", words.count("regressed") >= 0.85 * len(words)


def measure(new_project):
    ours, theirs = _ready(new_project()), _ready(on_release(new_project()))
    found = {(project, row): [] for project in (ours, theirs) for row in ROWS}
    for number in range(max(TRIALS, RELEASE_TRIALS)):
        for (project, row), trials in found.items():
            if number < (TRIALS if project is ours else RELEASE_TRIALS):
                trials.append(_trial(project, *ROWS[row]))
                name = "now" if project is ours else RELEASE
                yield f"{name}, {row}: {_summary(trials[-1:])}; load {os.getloadavg()[0]:.1f}", None
    for row in ROWS:
        if trials := found[theirs, row]:
            yield f"{row}, {RELEASE}: {_summary(trials)}", None
        if trials := found[ours, row]:
            target, is_met = _target(row, trials)
            yield f"{row}: {_summary(trials)}; target {target}", is_met
