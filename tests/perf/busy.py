"""Beside four busy processes and with `--budget 15s`, a large slowdown must fail and identical sides must pass.

Of the TRIALS (default 20) of each row, every other one has two threads, which wait for each other.
"""

import statistics
from collections import Counter

from perf._comparing import busy_processes, chosen, commits, compare, trials, with_files


def measure(new_project):
    for row, (head, code, share) in chosen({"twice the work": (40, 9, 1), "identical sides": (20, 0, 0.95)}):
        flags, found = commits(project := with_files(new_project(), {}), 20, head), []
        with busy_processes(4):
            for number in range(trials(20)):
                project.env["THREADS"] = str(1 + number % 2)
                found.append(compare(project, *flags, "--suite=layer", "--budget=15s", in_imports=False))
        right, taken = sum(trial.code == code for trial in found), [trial.seconds for trial in found]
        text = f"exit {code} in {right} of {len(found)}: {dict(Counter(trial.words[0] for trial in found))}"
        text += f", median {statistics.median(taken):.0f} s (most {max(taken):.0f})"
        yield f"{row}: {text}; target {share:.0%}", right >= share * len(found)
