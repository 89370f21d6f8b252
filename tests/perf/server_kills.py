"""SIGKILL at seeded random moments of `bench` and `compare`, whose server has a child that holds its port."""

import os
import random
import shutil
import signal
import statistics
import sys
import time
from collections import Counter

import psutil

from perf.ratios import seconds
from support.project import commit_all, wait_until
from support.served import Served

KILLS, SEED = 200, 2929
TASKS = {"bench": [], "compare": ["--base=git:HEAD", "--budget=600"]}


def _started(new_project, task):
    served = Served(project := new_project(), has_engine=True)
    suite = served.command_suite()
    commit_all(project.root)
    served.behave(has_engine=True, token_ms=4)
    process = project.start("invoke", task, "--python", sys.executable, *suite, *TASKS[task])
    wait_until(lambda: any(project.results.glob("*/servers")))  # until then there is none to leave behind
    return served, process


def measure(new_project):
    chance, whole = random.Random(SEED), {}
    for task in TASKS:
        served, process = _started(new_project, task)
        whole[task] = seconds(process.communicate)
    leaks, waits, moments = [], [], Counter()
    while moments.total() < KILLS:
        served, process = _started(new_project, task := chance.choice(list(TASKS)))
        time.sleep(chance.uniform(0, whole[task]))
        if process.poll() is None:
            moments[_moment(served.project)] += 1
            killed = time.perf_counter()
            chance.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
            process.communicate()  # the guardians hold its stderr
            waits.append(time.perf_counter() - killed)
            time.sleep(0.05)
            leaks += [*served.project.leftovers(), *served.ports_in_use()]
        served.project.end_processes()
        shutil.rmtree(served.project.folder)
    yield f"{KILLS} kills ({dict(moments)}): {len(leaks)} leaks {leaks or ''}", not leaks
    yield f"until all is gone: median {statistics.median(waits):.2f} s, worst {max(waits):.2f} s", None


def _moment(project):
    try:
        states = [server.status() for server in project.processes("serve.py")]
    except psutil.Error:
        return "one ending"
    return "one asleep" if psutil.STATUS_STOPPED in states else "one up" if states else "none up"
