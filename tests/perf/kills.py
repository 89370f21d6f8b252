"""SIGKILL at seeded random moments of a run on two simulated GPUs: what leaks, and how soon all is restored."""

import random
import shutil
import signal
import statistics
import time
from collections import Counter

from perf.ratios import seconds
from support.gpus import A100
from support.project import wait_until
from support.scenario import Scenario

KILLS, SEED = 200, 5151


def _scenario(new_project, tool):
    project = new_project()
    project.gpus.add(A100, A100)
    project.gpus.set(None, setter_microseconds=10_000)
    scenario = Scenario(project, tool)
    scenario.let_cases_finish()
    scenario.start()
    # Until the journal exists, nothing can have been changed.
    wait_until(lambda: any(project.state.glob("journal-*/*")))
    return scenario


def measure(new_project, tools=(("nox", "nox"), ("nox", "group"), ("invoke", "invoke"))):
    chance = random.Random(SEED)
    whole = min(seconds(_scenario(new_project, tools[-1][0]).finish) for _ in range(3))
    leaks, restores, moments = [], [], Counter()
    while moments.total() < KILLS:
        tool, target = chance.choice(tools)
        scenario = _scenario(new_project, tool)
        time.sleep(chance.uniform(0, whole))
        if scenario.process.poll() is None:
            was_tuned = scenario.gpus.settings() != scenario.before
            killed = time.perf_counter()
            scenario.send(signal.SIGKILL, target)
            # Clean means that the guardian has gone too, so no later change can follow.
            scenario.finish()
            restores.append(time.perf_counter() - killed)
            moments["tuned" if was_tuned else "untuned"] += 1
            time.sleep(0.05)
            runs = scenario.project.runs()
            leaks += [*scenario.leaks(), *(run["id"] for run in runs if run["status"] == "running")]
        scenario.project.end_processes()
        shutil.rmtree(scenario.project.folder)
    yield (
        f"{KILLS} kills, {moments['tuned']} of them while GPU settings were changed: {len(leaks)} leaks {leaks or ''}",
        not leaks,
    )
    median, worst = statistics.median(restores), max(restores)
    yield f"time to restore: median {median:.3f} s, worst {worst:.3f} s; target under 1 s", worst < 1
