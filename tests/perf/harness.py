"""What nightbench itself costs: per case, before a torch case, to list and explain, and while a case runs."""

import json
import statistics
import subprocess
import sys
import time
from datetime import datetime
from functools import partial

from perf.ratios import excess_row, interleaved, ratio_row, seconds, summary
from support.gpus import A100

SPIN = """
    import json, sys, time
    def timed():
        start = time.perf_counter()
        sum(number * number for number in range(100_000))
        return time.perf_counter() - start
    json.dump({"time_s": [timed() for _ in range(150)]}, open(sys.argv[1] + "/out.json", "w"))
"""
WATCH = """
    import json, psutil, sys, time
    def used():
        return sum(sum(process.cpu_times()[:2]) for process in psutil.Process().parents()[:2])
    before = used()
    time.sleep(30)
    json.dump({"percent": 100 * (used() - before) / 30}, open(sys.argv[1] + "/out.json", "w"))
"""


def _python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


def _per_case(project):
    def ours(count):
        project.write(
            "suites/many.toml",
            {"workload": "command", "run": ["{python}", "-c", "pass"], "matrix": {"n": list(range(count))}},
        )
        return seconds(lambda: project.bench("--suite=many").expect(0)) / count

    def bare():
        return seconds(lambda: [_python("-c", "pass") for _ in range(100)]) / 100

    figures = interleaved(3, bare=bare, few=lambda: ours(200), many=lambda: ours(2000))
    yield excess_row("a case, beyond `python -c pass`", figures["few"], figures["bare"], 0.15)
    yield ratio_row("the cost per case of 2,000 cases over that of 200", figures["many"], figures["few"], at_most=1)


def _torch_case(project):
    project.write("suites/first.py", "import time\ndef case(params, device):\n    return {'skip': str(time.time())}")
    project.write("suites/first.toml", {"workload": "function", "entry": "first.py:case"})

    def ours():
        [case] = project.bench("--suite=first", "--json").expect(6).json["cases"]
        return float(case["error"]) - datetime.fromisoformat(case["started"]).timestamp()

    def bare():
        start = time.time()
        return float(_python("-c", "import time, torch; print(time.time())")) - start

    figures = interleaved(7, ours=ours, bare=bare)
    yield excess_row("a torch case until its set-up, beyond `import torch`", figures["ours"], figures["bare"], 0.5)


def _listing(project, empty):
    def timed(where, tool, words):
        return seconds(lambda: where.finish(where.start(tool, *words)))

    empty.write("noxfile.py", "")
    empty.write("tasks.py", "from invoke import task\n@task\ndef bench(context): pass")
    for tool, *words in (("nox", "-l"), ("invoke", "-l"), ("invoke", "bench", "--help")):
        project.finish(project.start(tool, *words)).expect(0, "bench")
        figures = interleaved(11, ours=partial(timed, project, tool, words), empty=partial(timed, empty, tool, words))
        yield ratio_row(
            f"`{tool} {' '.join(words)}` over an empty file's", figures["ours"], figures["empty"], at_most=2
        )


def _watching(project):
    project.gpus.add(A100)
    suite = project.script_suite("spin", SPIN, ["{out}"], results="*.json")

    def watched():
        return statistics.median(
            project.bench(*suite, "--json").expect(0).json["cases"][0]["metrics"]["time_s"]["samples"]
        )

    def alone():
        _python(project.root / "suites/spin.py", project.tmp)
        return statistics.median(json.loads((project.tmp / "out.json").read_text())["time_s"])

    figures = interleaved(31, watched=watched, alone=alone)
    ratios = [mine / other for mine, other in zip(*figures.values(), strict=True)]
    yield f"a figure with the guardian and a simulated GPU's sampling, over one without: {summary(ratios, 'x')}", None
    # A shared machine cannot resolve 1% that way. What they could take from a case is the CPU time that they use.
    run = project.bench(*project.script_suite("watch", WATCH, ["{out}"], results="*.json"), "--json").expect(0).json
    [percent] = run["cases"][0]["metrics"]["percent"]["samples"]
    yield f"host and guardian use {percent:.2f}% of one core while a case runs; target under 1%", percent < 1


def measure(new_project):
    yield from _per_case(new_project())
    yield from _torch_case(new_project())
    yield from _listing(new_project(), new_project())
    yield from _watching(new_project())
