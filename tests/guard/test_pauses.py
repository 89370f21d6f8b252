"""A pause is never stored as a case's time."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from nightbench.guard import command, processes
from nightbench.workloads import outputs
from support.project import wait_until

# Each attempt leaves a mark, and the first waits to be let go.
WAITS = """
    import os, sys, time
    is_first = not os.path.exists("attempts")
    print(os.getpid(), file=open("attempts", "a"), flush=True)
    while is_first and not os.path.exists("go"):
        time.sleep(0.01)
    print("x" * int(sys.argv[1]))
"""


def paused(project, whom, printed=0, **keys):
    """Returns how many attempts the case took."""
    flags, marks = project.script_suite("waits", WAITS, [str(printed)], **keys), project.root / "suites/attempts"
    host = project.start("nightbench", "bench", "--python", sys.executable, *flags)
    case = int(wait_until(lambda: marks.exists() and marks.read_text()))
    (process := psutil.Process(host.pid if whom == "host" else case)).suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    project.write("suites/go", "")
    time.sleep(0.7)
    process.send_signal(signal.SIGCONT)
    project.finish(host).expect(0)
    return len(marks.read_text().split())


def test_a_case_that_was_held_up_by_its_pipe_is_measured_again(project):
    assert paused(project, "host", printed=1_000_000) == 2


def test_a_quiet_case_is_not_disturbed_by_a_stop_of_the_host(project):
    assert paused(project, "host") == 1


@pytest.mark.parametrize("keys", [{}, {"run": ["sh", "-c", "python waits.py 0; true"]}], ids=["child", "grandchild"])
def test_a_case_that_was_stopped_is_measured_again(project, keys):
    assert paused(project, "case", **keys) == 2


@pytest.mark.in_process
def test_a_case_that_is_stopped_each_time_fails(project):
    project.write(
        "suites/s.toml", {"workload": "command", "run": ["sh", "-c", "(sleep 0.3; kill -CONT $$) & kill -STOP $$"]}
    )
    project.bench("--suite=s").expect(6, "in each of 3 attempts")


def test_wall_time_starts_before_the_program_does_however_late_the_spawn_returns(tmp_path, monkeypatch):
    class Late(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.wait()

    monkeypatch.setattr(subprocess, "Popen", Late)
    out = os.open(tmp_path / "out", os.O_WRONLY | os.O_CREAT)
    argv = [sys.executable, "-S", "-c", "import time; print(time.monotonic())"]
    _, started = processes.spawn(argv, os.environ, None, [out, os.dup(out)])
    assert 0 < started < float((tmp_path / "out").read_text())


@pytest.mark.in_process
def test_more_output_than_stdout_patterns_search_is_refused(project, monkeypatch):
    for module in (command, outputs):
        monkeypatch.setattr(module, "MOST_LOG_BYTES", 2_000_000)
    script = "print('took 900 ms'); print('x' * 3_000_000); print('took 1 ms')"
    flags = project.script_suite("loud", script, stdout={"time_ms": r"took (\d+) ms"})
    project.bench(*flags).expect(6, "[stdout] searches at most 2 MB")
