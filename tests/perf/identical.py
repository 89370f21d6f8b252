"""False alarms on identical sides, with work that depends on a process's luck, on an idle and on a busy machine.

TRIALS (default 80) comparisons run on each. One in ten imports the real torch, and the rest a stand-in that is quick.
The machine is made busy by running four at a time, each with time for as many pairs as on the idle one.
"""

import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from perf._comparing import chosen, commits, compare, interpreters, trials, with_files
from support.quick_sides import use_small_torch

LUCKY = """
    import ctypes, torch

    def search(name):
        "It stops at a place that the hash seed decides."
        names = {f"name {number}" for number in range(3000)}
        return lambda: (sum(range(20_000)), next(each for each in names if each == name))

    def copy():
        "Its speed depends on how the two buffers lie to each other."
        source, target = (ctypes.create_string_buffer(12_000) for _ in range(2))
        return lambda: [ctypes.memmove(target, source, 12_000) for _ in range(200)]

    def planted():
        "10% more work for each of two address bits: one that a template settles, and one of the fork's own heap."
        count = 20_000 + 2_000 * ((id(torch) >> 20 & 1) + (id(bytes(3000)) >> 6 & 1))
        return lambda: sum(range(count))

    def setup(params, device):
        return {"seed": lambda: search("name 7"), "layout": copy, "addresses": planted}[params["luck"]]()
"""
KINDS = ["seed", "layout", "addresses"]
FILES = {"suites/lucky.py": LUCKY}
FILES["suites/lucky.toml"] = {"workload": "function", "entry": "lucky.py:setup", "matrix": {"luck": KINDS}}


def _trial(new_project, at_once, number):
    project, budget = with_files(new_project(), FILES), 20
    if number % 10:
        use_small_torch(project)
        (project.root / "fake").rename(project.folder / "site-packages")
        project.env |= {"PYTHONPATH": str(project.folder / "site-packages"), "NIGHTBENCH_EVIDENCE": "false"}
        budget = 5
    sides = (commits, interpreters)[(number + number // 10) % 2](project, 1, 1)
    flags = ["--suite=lucky", f"--only=luck={KINDS[number % 3]}", f"--budget={budget * min(at_once, 3)}"]
    return compare(project, *sides, *flags, in_imports=False)


def measure(new_project):
    for machine, at_once in chosen({"an idle": 1, "a busy": 4}):
        with ThreadPoolExecutor(at_once) as pool:
            found = list(pool.map(partial(_trial, new_project, at_once), range(trials(80))))
        alarms, words = sum(t.is_an_alarm or bool(t.code) for t in found), Counter(t.words[0] for t in found)
        pairs = statistics.median(trial.pairs for trial in found)
        text = f"{alarms} alarms in {len(found)}: {dict(words)}, after a median of {pairs:g} pairs"
        yield f"{machine} machine: {text}; target at most 2%", alarms <= 0.02 * len(found)
