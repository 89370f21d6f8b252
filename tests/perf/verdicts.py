"""`compare` on real processes on this machine: false alarms on identical sides, and finds of 10% more work."""

import statistics
import sys
from collections import Counter

TRIALS, BUDGET = 40, "20s"
WORK = """
    import json, os, sys, time
    count = int(20_000 * float(os.environ["WORK"]))
    def timed():
        start = time.perf_counter()
        sum(number * number for number in range(count))
        return time.perf_counter() - start
    json.dump({"time_s": [timed() for _ in range(25)]}, open(sys.argv[1] + "/out.json", "w"))
"""


def measure(new_project):
    project = new_project()
    suite = project.script_suite("work", WORK, ["{out}"], results="*.json")
    for name, work in (("base", 1), ("same", 1), ("more", 1.1)):
        (path := project.write(name, f'#!/bin/sh\nWORK={work} exec {sys.executable} -S "$@"')).chmod(0o755)
    for head in ("same", "more"):
        words, pairs = Counter(), []
        for _ in range(TRIALS):
            sides = [f"--base={path.with_name('base')}", f"--head={path.with_name(head)}"]
            result = project.invoke("compare", *sides, *suite, "--budget", BUDGET, "--fail-on=none", "--json").expect(0)
            verdicts = result.json["verdicts"]
            # On identical sides, an alarm on any metric counts. The extra work must be found in the main one.
            alarms = [v["verdict"] for v in verdicts if v["verdict"] in ("regressed", "improved") and head == "same"]
            words[alarms[0] if alarms else verdicts[0]["verdict"]] += 1
            pairs.append(int(verdicts[0]["reason"].split()[-2]))
        text = f"{dict(words)} in {TRIALS} trials, after a median of {statistics.median(pairs):g} pairs"
        if head == "same":
            yield f"identical sides: {text}; target at most 2 alarms", words["regressed"] + words["improved"] <= 2
        else:
            yield f"10% more work: {text}; target at least 36 found", words["regressed"] >= 36
