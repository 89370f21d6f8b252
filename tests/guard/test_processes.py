import subprocess
import sys

import psutil

from nightbench.guard import processes

# As a worker between turns: the main thread waits for a word, and another one spins.
SPINNER = """
import os, threading

def spin():
    while True:
        pass

threading.Thread(target=spin, daemon=True).start()
while os.read(0, 1):
    os.write(1, b".")
"""


def test_suspend_returns_only_when_the_signal_has_been_taken():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", SPINNER], **pipes) as child:
        process, statuses = psutil.Process(child.pid), set()
        for _ in range(100):
            child.stdin.write(b".")
            process.resume()
            child.stdout.read(1)
            processes.suspend([process])
            statuses.add(process.status())
        child.kill()
    assert statuses == {psutil.STATUS_STOPPED}


def test_a_process_that_has_ended_does_not_keep_the_rest_running():
    with subprocess.Popen(["sleep", "999"]) as gone, subprocess.Popen(["sleep", "999"]) as child:
        both = [psutil.Process(gone.pid), psutil.Process(child.pid)]
        gone.kill()
        gone.wait()
        processes.suspend(both)
        status = both[1].status()
        child.kill()
    assert status == psutil.STATUS_STOPPED
