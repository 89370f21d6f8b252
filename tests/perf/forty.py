"""Forty small cases: the time until all are decided, what `bench` adds to each, and whether the advice holds."""

import re
import statistics

from perf._comparing import commits, compare, summary, trials, with_files
from perf.ratios import seconds

SMALL = """
    import torch, amount

    def setup(params, device):
        torch.set_num_threads(1)
        x, weight = torch.randn(32 + params["n"], 64), torch.randn(64, 64)
        count = range(amount.AMOUNT[params["n"]])

        def run():
            for _ in count:
                torch.relu(x @ weight)

        return run
"""
FILES = {"suites/small.py": SMALL}
FILES["suites/forty.toml"] = {"workload": "function", "entry": "small.py:setup", "matrix": {"n": list(range(40))}}
HEADS = {"all 5% slower": [21] * 40, "one 5% slower": [20] * 27 + [21] + [20] * 12}


def _bench(project):
    flags, runs = commits(project, [20] * 40, [20] * 40)[:2], []
    taken = seconds(lambda: runs.append(project.nightbench("bench", *flags, "--suite=forty", "--json").expect(0).json))
    sampling = sum(end - start for case in runs[0]["cases"] for start, end in case["details"]["timed"])
    warm_up = sum(case["details"]["warm_up_seconds"] for case in runs[0]["cases"]) / 40
    beyond = (taken - sampling) / 40
    text = f"{beyond:.2f} s a case beyond its samples, with the start, the profile and {warm_up:.2f} s of warm-up"
    return f"`bench`: {text}; target under 0.3 s", beyond < 0.3


def _advice(project):
    """A comparison is cut short, and then resumed with the time that it asks for."""
    flags, settled, shares = [*commits(project, [20] * 40, [21] * 40), "--suite=forty", "--only=n=0"], 0, []
    for _ in range(trials(10)):
        first = compare(project, *flags, "--budget=4s", in_imports=False)
        if asked := re.search(r"about (\d+) s", first.verdicts[0]["advice"] or ""):
            second = compare(project, "--resume", first.head, f"--budget={asked[1]}", in_imports=False)
            settled += second.words == ["regressed"]
            shares.append(second.seconds / int(asked[1]))
    text = f"enough in {settled} of {len(shares)}, and a median of {statistics.median(shares):.0%} of it was used"
    return f"the advised time was {text}; target enough in 80%", settled >= 0.8 * len(shares)


def measure(new_project):
    project = with_files(new_project(), FILES)
    yield _bench(project)
    for row, head in HEADS.items():
        trial = compare(project, *commits(project, [20] * 40, head), "--suite=forty", "--budget=8m")
        is_right = trial.words == ["regressed" if amount > 20 else "same" for amount in head]
        yield f"{row}: {summary([trial])}; target all right in 100 imports", is_right and trial.imports <= 100
    yield _advice(project)
