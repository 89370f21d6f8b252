"""A user's project in a temporary folder, driven through real nox and invoke processes."""

import importlib.util
import json
import os
import shlex
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

import nightbench
from nightbench.base.launch import module_command
from nightbench.model.driver import Driver
from support.gpus import HERE, Gpus

REPOSITORY = Path(__file__).parents[2]
SHARED = REPOSITORY.parent / "shared"
_IMPORT = f"import sys\nsys.path.insert(0, {str(REPOSITORY / 'bench')!r})\nimport nightbench\n"
_NOT_INHERITED = ("NIGHTBENCH_", "GITHUB_", "CUDA_", "CHECKPOINT_PATH", "HF_TOKEN", "HUGGING_FACE", "NOX", "AWS_")
_NOT_INHERITED += ("SUBSET", "MACHINE", "BENCHMARK_TOP_N", "WORKFLOW_", "RUNNER_", "SLURM_", "PYTEST_XDIST")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        spent = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.003 + 4 * (time.thread_time() - spent))  # a dear condition must not take a core from the others


class Result:
    def __init__(self, code, stdout, stderr):
        self.code, self.stdout, self.stderr, self.output = code, stdout, stderr, stdout + stderr

    def expect(self, code, *phrases):
        assert self.code == code, self.output
        assert "Traceback" not in self.output, self.output
        for phrase in phrases:
            assert phrase in self.output, self.output
        return self

    @property
    def json(self):
        return json.loads(self.stdout)


class Project:
    def __init__(self, folder, simulator, fork_server=None):
        self.folder, self.simulator, self._fork_server = folder, simulator, fork_server
        self._older_pids = set(psutil.pids())
        self.root, self.tmp, self.bin = folder / "my project", folder / "tmp", folder / "bin"
        self.cache, self.state, self.results = folder / "cache", folder / "state", self.root / "benchmark-results"
        for path in (self.root, self.tmp, self.bin):
            path.mkdir(parents=True)
        self.gpus, self.driver = Gpus(folder / "gpus"), Driver()  # for new processes, and for tasks in this one
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)} | {
            "AWS_EC2_METADATA_DISABLED": "true",
            "GIT_ALLOW_PROTOCOL": "file:http",  # so that nothing fetches the known history of torch
            "HF_HOME": str(folder / "hf"),
            "LD_LIBRARY_PATH": str(simulator / "current"),
            "NIGHTBENCH_BUDGET": "0",
            "NIGHTBENCH_GITHUB_API": "no-api://",
            "NIGHTBENCH_CACHE_DIR": str(self.cache),
            "NIGHTBENCH_STATE_DIR": str(self.state),
            "NVML_SIMULATOR": str(self.gpus.folder),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(self.tmp),
            "UV_PYTHON_DOWNLOADS": "never",
        }
        self.write("noxfile.py", _IMPORT + "nightbench.register_sessions()\n")
        self.write("tasks.py", _IMPORT + "namespace = nightbench.task_namespace()\n")
        self.stand_in("sudo", HERE / "stand_in_sudo.py")

    def use_index(self, index):
        (index.folder / "simple").mkdir()
        config = self.folder / "pip.conf"
        config.write_text(
            f"[global]\nindex-url = {index.url}/simple\n[install]\nextra-index-url = {index.url}/simple\n"
        )
        self.env = {name: value for name, value in self.env.items() if not name.startswith(("PIP_", "UV_"))}
        self.env |= {
            "PIP_CONFIG_FILE": str(config),
            "XDG_CONFIG_DIRS": str(self.folder),
            "UV_PYTHON_DOWNLOADS": "never",
        }
        self.env["NIGHTBENCH_TORCH_INDEX"] = f"{index.url}/whl"

    def stand_in(self, name, script):
        (self.bin / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", str(script)])} "$@"\n')
        (self.bin / name).chmod(0o755)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(tomli_w.dumps(content) if isinstance(content, dict) else textwrap.dedent(content))
        if path.suffix == ".py":  # Python would miss an edit that keeps the size, within the same second
            Path(importlib.util.cache_from_source(path)).unlink(missing_ok=True)
        return path

    def script_suite(self, name, script, arguments=(), **keys):
        """A `command` suite that runs a Python script. Returns the flags that choose it."""
        self.write(f"suites/{name}.py", script)
        self.write(
            f"suites/{name}.toml", {"workload": "command", "run": ["{python}", f"{name}.py", *arguments], **keys}
        )
        return ["--suite", name]

    def function_suite(self, script, max_seconds, **keys):
        """A `function` suite of the script's `setup`. Returns the flags that choose it, with --json."""
        self.write("suites/own.py", script)
        keys["params"] = {"max_seconds": max_seconds, **keys.get("params", {})}
        self.write("suites/own.toml", {"workload": "function", "entry": "own.py:setup", **keys})
        return ["--suite", "own", "--json"]

    def start(self, tool, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.root} | options
        python = [sys.executable, "-P", "-m", tool]
        if tool == "nightbench":
            python = module_command(sys.executable, "nightbench.cli.program")
        argv = [*options.pop("wrapper", ()), *python, *map(str, arguments)]
        return subprocess.Popen(argv, env=self.env, text=True, start_new_session=True, **options)

    @staticmethod
    def finish(process, seconds=600):
        stdout, stderr = process.communicate(timeout=seconds)
        return Result(process.returncode, stdout or "", stderr or "")

    def _uses_this_checkout(self):
        tasks = self.root / "tasks.py"
        return tasks.is_file() and str(REPOSITORY / "bench") in tasks.read_text()

    def _run(self, tool, arguments, options):
        if self._fork_server and options.keys() <= {"cwd"} and (tool == "nightbench" or self._uses_this_checkout()):
            forked = self._fork_server.run(tool, list(map(str, arguments)), self.env, options.get("cwd", self.root))
            if forked:
                return Result(*forked)
        return self.finish(self.start(tool, *arguments, **options))

    def invoke(self, *arguments, **options):
        """To its end. Where it can, this forks the fork server; `start` gives a wholly new process."""
        return self._run("invoke", arguments, options)

    def nightbench(self, *arguments, **options):
        """The `nightbench` command, which reads no tasks.py."""
        return self._run("nightbench", arguments, options)

    def nox(self, *arguments):
        return self.finish(self.start("nox", *arguments))

    def bench(self, *arguments, **options):
        """With the interpreter that runs the tests."""
        return self.invoke("bench", "--python", sys.executable, *arguments, **options)

    def runs(self):
        return nightbench.load_runs(self.results)

    def log_of(self, run, index=0):
        return (self.results / run["id"] / run["cases"][index]["log"]).read_text()

    def processes(self, in_command=""):
        """All that this project started and that are still alive."""
        found = []
        for pid in sorted(set(psutil.pids()) - self._older_pids):
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                is_ours = process.environ().get("NVML_SIMULATOR") == str(self.gpus.folder)
                if is_ours and in_command in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def guardian(self):
        return self.processes("nightbench.tasks.guardian")[0]

    def leftovers(self):
        temporary = [*self.tmp.glob("nightbench-*"), *self.cache.glob("temporary/*"), *self.folder.rglob("*.partial")]
        return [*self.processes(), *self.state.glob("journal-*/*/*.entry"), *temporary]

    def files_containing(self, text):
        paths = (path for folder in (self.results, self.state, self.tmp) for path in folder.rglob("*"))
        return [path for path in paths if path.is_file() and text.encode() in path.read_bytes()]

    def end_processes(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always"]
    return subprocess.run(
        ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit_all(folder):
    if not (folder / ".git").exists():
        git(folder, "init", "--initial-branch=main")
    git(folder, "add", ".")
    git(folder, "commit", "--allow-empty", "-m", "change")
    return git(folder, "rev-parse", "HEAD")
