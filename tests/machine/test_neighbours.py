"""Who counts as a neighbour on a card, and on the CPUs."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from nightbench.machine import host, other_processes
from nightbench.machine.host import CpuClaim, LoadWatch
from nightbench.machine.other_processes import Neighbours
from nightbench.model.driver import Gpu, Process, Usage
from support.project import REPOSITORY, wait_until

GB, HOSTS_PID, OTHER = 10**9, 2**22 + 5, os.getppid()


@contextmanager
def child(script, *arguments):
    """Runs until it has printed a line, and then until the block ends."""
    argv = [sys.executable, "-c", f"import sys; {script}; print(flush=True); sys.stdin.read()", *map(str, arguments)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=REPOSITORY / "bench") as process:
        assert process.stdout.readline()
        yield process


def company_with(processes, used=0, percent=0, desktop=0):
    usage = Usage([Process(*process) for process in processes], percent, used, 256 << 20, desktop)
    return Neighbours(Gpu(0, "GPU-0", "Any", None), SimpleNamespace(usage=lambda uuid: usage))


@pytest.mark.parametrize(
    ("processes", "words"),
    [
        ([(1, GB)], None),
        ([(1, None), (1, None)], None),
        ([(os.getpid(), None)], None),
        ([(HOSTS_PID, 9 * GB)], None),
        ([(os.getpid(), 4 * GB), (os.getpid(), 5 * GB)], None),
        ([(HOSTS_PID, GB)], "8.0 GB of its memory belonged to no visible process"),
        pytest.param([(OTHER, None)], f"process {OTHER}", marks=pytest.mark.skipif(OTHER <= 1, reason="no parent")),
    ],
)
def test_during_a_case_what_the_driver_does_not_know_is_no_company(processes, words):
    company = company_with(processes, 9 * GB, 99)
    seen = [company.during_a_case(company.usage()) for _ in range(4)][-1]
    assert words in seen if words else seen is None


@pytest.mark.parametrize(
    ("usage", "computes"),
    [
        ({"processes": []}, None),
        ({"processes": [], "percent": 80}, True),
        ({"processes": [], "used": 3 * GB}, False),
        ({"processes": [(HOSTS_PID, GB)], "used": GB}, False),
        ({"processes": [(1, GB)], "used": GB, "percent": 80}, True),
        ({"processes": [], "used": GB, "desktop": GB, "percent": 30}, False),
    ],
)
def test_between_cases_only_work_is_waited_for(usage, computes):
    sign = company_with(**usage).between_cases()
    assert (sign and sign.computes) is computes


def test_our_own_server_is_no_company_however_busy():
    with child("pass") as server:
        assert company_with([(server.pid, 5 * GB)], 5 * GB, 99).between_cases() is None
        assert "no visible process" in company_with([(server.pid, GB)], 5 * GB).between_cases().evidence


def test_under_the_hosts_pids_a_process_of_ours_shows_by_the_device_that_it_has_open(monkeypatch, tmp_path):
    monkeypatch.setattr(other_processes, "_GPU_DEVICES", (str(tmp_path / "nvidia"),))
    with child("device = open(sys.argv[1], 'w')", tmp_path / "nvidia0"):
        assert company_with([(HOSTS_PID, GB)], GB, 99).between_cases() is None
    assert company_with([(HOSTS_PID, GB)], GB, 99).between_cases().computes


def test_the_cpu_time_of_our_processes_counts_as_ours_while_they_live_and_after():
    before = host.our_cpu_seconds()
    with child("import time; any(time.process_time() > 0.2 for _ in iter(int, 1))"):
        assert host.our_cpu_seconds() - before >= 0.15
    assert host.our_cpu_seconds() - before >= 0.15


@pytest.mark.slow
def test_a_run_on_the_same_cpus_is_noticed_also_if_it_came_and_went(tmp_path):
    claiming = "from nightbench.machine.host import *; CpuClaim(os.open(sys.argv[1], os.O_RDWR), usable_cpus())"
    with (tmp_path / "cpus").open("w+b") as file:
        claim = CpuClaim(file.fileno(), os.sched_getaffinity(0))
        earlier = LoadWatch(True, claim)
        with child(claiming, file.name):
            during = LoadWatch(True, claim)
        later = LoadWatch(True, claim)
        flagged = ["another run" in watch.finish()[1] for watch in (earlier, during, later)]
    assert flagged == [True, True, False]


def test_a_busy_case_gives_every_reason(monkeypatch):
    monkeypatch.setattr(host, "usable_cpus", lambda: [0, 1])
    monkeypatch.setattr(host, "time", SimpleNamespace(monotonic=iter([0, 100]).__next__))
    readings = iter([(0, 0), (150, 20)])
    monkeypatch.setattr(host, "_busy_and_stolen_seconds", lambda cpus: next(readings))
    shared = SimpleNamespace(arrivals=lambda: [1, 1], is_shared=lambda: True)
    assert LoadWatch(False, shared).finish()[1].split(", and ") == [
        "another run of nightbench measured on these CPUs at the same time",
        "other processes used 1.5 of 2 cores",
        "the hypervisor took 10% of the CPU time",
    ]


def test_two_runs_on_the_cpu_at_once_are_both_flagged(project):
    script = "import os, time\nopen('on', 'w')\nwhile os.path.exists('on'): time.sleep(0.01)"
    first = project.start("invoke", "bench", "--python", sys.executable, *project.script_suite("long", script))
    wait_until((project.root / "suites/on").exists)
    project.bench(*project.script_suite("short", "pass")).expect(0)
    (project.root / "suites/on").unlink()
    project.finish(first).expect(0)
    assert [list(run["cases"][0]["flags"]) for run in project.runs()] == [["busy"], ["busy"]]
