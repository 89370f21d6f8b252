"""A run on two simulated GPUs that can be held in each of its phases, and then ended in any way."""

import fcntl
import json
import os
import shutil
import signal
import sys

import psutil

from support.gpus import HERE
from support.project import REPOSITORY, wait_until

_SCRIPT = """
    import os, pathlib, signal, sys, time
    step, out = sys.argv[1], pathlib.Path(sys.argv[2])
    (out / "result.txt").write_text(step)
    print("working on", step, flush=True)
    if step == "second":
        if os.fork() == 0:  # a daemon: double-forked, in a session of its own, and deaf to TERM
            os.setsid()
            if os.fork() == 0:
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                pathlib.Path("measuring").touch()
                time.sleep(300)
            os._exit(0)
        while not os.path.exists("go on"):
            time.sleep(0.005)
        sys.exit(os.path.exists("fail"))
"""
PHASES = ("tuning", "measuring", "uploading")


class Scenario:
    def __init__(self, project, tool, *extra, **options):
        self.project, self.gpus = project, project.gpus
        # Not the defaults, so that restoring differs from resetting.
        self.gpus.set(0, persistence=1, app_clock=1200)
        self.gpus.set(1, power_limit=350_000)
        self.before = self.gpus.settings()
        self.copy = project.root / "copy"
        self._hang = self.gpus.path(1, "hang.nvmlDeviceSetGpuLockedClocks")
        self._lease = None
        suite = project.script_suite("steps", _SCRIPT, ["{step}", "{out}"], matrix={"step": ["first", "second"]})
        project.write("envspecs/any.toml", 'torch = "torch"')
        tuning = ["--gpus", "0,1", "--clock", "1275", "--app-clocks", "1215,1410", "--power-limit", "300"]
        self.flags = ["--python", sys.executable, *suite, *tuning, "--upload", str(self.copy), *extra]
        words = [tool, *(["-s", "bench-any", "--"] if tool == "nox" else ["bench"]), *self.flags]
        if tool == "chain":
            shutil.copy(HERE / "own_chain.py", project.root)
            project.env["PYTHONPATH"] = os.pathsep.join([str(project.root), str(REPOSITORY / "bench")])
            names = (flag[2:].replace("-", "_") for flag in self.flags[::2])
            words = ["own_chain", json.dumps(dict(zip(names, self.flags[1::2], strict=True)))]
        self._start = lambda: project.start(*words, **options)
        self._tool = tool

    def start(self):
        self.process = self._start()
        return self

    def hold_in(self, phase):
        if phase == "tuning":
            self._hang.touch()
            self.start()
            wait_until(lambda: self.gpus.get(1, "locked"))
            return self
        self.start()
        wait_until((self.project.root / "suites/measuring").exists)
        assert [gpu["locked"] for gpu in self.gpus.settings()] == [1275, 1275]
        if phase == "uploading":
            # While we hold a lease on a result file, the upload's open() of it waits.
            signal.signal(signal.SIGIO, signal.SIG_IGN)
            self._lease = next(self.project.results.glob("*/cases/001*/out/result.txt")).open()
            fcntl.fcntl(self._lease, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            self.let_cases_finish()
            wait_until(lambda: fcntl.fcntl(self._lease, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
        return self

    def let_cases_finish(self):
        self.project.write("suites/go on", "")

    def release(self):
        self._hang.unlink(missing_ok=True)
        if self._lease:
            self._lease.close()

    def task_pid(self):
        return psutil.Process(self.process.pid).children()[0].pid if self._tool == "nox" else self.process.pid

    def send(self, number, target):
        if target == "group":
            os.killpg(self.process.pid, number)
        else:
            os.kill(self.task_pid() if target == "invoke" else self.process.pid, number)

    def finish(self):
        result = self.project.finish(self.process, seconds=60)
        self.release()
        return result

    def leaks(self):
        return [
            *self.project.leftovers(),
            *self.project.root.glob("borrowed"),
            *([self.gpus.settings()] if self.gpus.settings() != self.before else []),
        ]

    def assert_clean(self, statuses=None):
        # The pipes close as the guardian exits, a moment before it has gone.
        wait_until(lambda: not self.project.processes(), seconds=10)
        assert not self.leaks()
        if statuses:
            [run] = self.project.runs()
            assert [run["status"], *(case["status"] for case in run["cases"])] == statuses
            if statuses[1] == "ok":
                assert run["cases"][0]["metrics"]["wall time"]["samples"]
                assert "working on first" in self.project.log_of(run)
