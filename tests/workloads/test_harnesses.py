"""Suites that were written for pytest-benchmark and asv, run by the real packages."""

import sys

import pytest

from nightbench.measure import rounds
from nightbench.measure.placement import Placement
from support.project import commit_all, git
from support.quick_sides import use_small_torch

pytestmark = [pytest.mark.slow, pytest.mark.in_process]

TESTS = """
    import pytest
    import lib

    @pytest.mark.parametrize("n", [1, 2])
    def test_work(benchmark, n):
        benchmark.pedantic(lib.work, rounds=3)
        assert n == 1, "wrong for two"

    def test_later(benchmark):
        pytest.skip("not today")

    def test_no_benchmark():
        raise AssertionError
"""
BENCHMARKS = """
    import os
    import lib

    class Suite:
        params = [1, 2, 3], ["a"]

        def setup_cache(self):
            return os.getpid()

        def setup(self, pid, n, letter):
            if n == 2:
                raise NotImplementedError

        def track_apart(self, pid, n, letter):
            assert n == 1, "wrong for three"
            return int(pid != os.getpid())

    def time_work():
        lib.work()

    def track_cost():
        return lib.COST

    track_cost.unit = "seconds"
"""


def library(project, cost=0.002):
    project.write("src/lib.py", f"import time\nCOST = {cost}\ndef work():\n    time.sleep(COST)\n")


def task(project, name, *flags):
    return project.invoke(name, "--python", sys.executable, "--suite=own", "--json", *flags)


def outcomes(run):
    return {case["name"]: (case["status"], case["error"]) for case in run["cases"]}


@pytest.fixture
def asv(project):
    library(project)
    project.write("benchmarks/__init__.py", "")
    project.write("benchmarks/ops.py", BENCHMARKS)
    project.write("suites/own.toml", {"workload": "asv"})
    project.write(".gitignore", "__pycache__\nbenchmark-results\n")


def test_pytest_benchmark(project):
    library(project)
    project.write("pytest.ini", "[pytest]\naddopts = --benchmark-skip --benchmark-disable -n2\n")
    project.write("perf/test_ops.py", TESTS)
    project.write("perf/test_broken.py", "import absent_module")
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}  # the others take a second to import
    project.write(
        "suites/own.toml", {"workload": "pytest-benchmark", "benchmarks": "perf", "args": ["-pxdist"], "env": env}
    )
    run = task(project, "bench").expect(6).json
    assert {name: (status, (error or "").partition("\n")[0]) for name, (status, error) in outcomes(run).items()} == {
        "perf/test_broken.py": (
            "failed",
            "pytest cannot collect it: ModuleNotFoundError: No module named 'absent_module'",
        ),
        "perf/test_ops.py::test_work[1]": ("ok", ""),
        "perf/test_ops.py::test_work[2]": ("failed", "AssertionError: wrong for two"),
        "perf/test_ops.py::test_later": ("skipped", "Skipped: not today"),
    }
    time = run["cases"][1]["metrics"]["time"]
    assert (len(time["samples"]), min(time["samples"]) >= 0.002, time["unit"]) == (3, True, "s")
    assert not [*project.root.glob(".benchmarks"), *project.root.glob(".pytest_cache")]


def test_asv(project, asv):
    project.write("benchmarks/broken.py", "class Suite:\n    def __init__(self): absent\n    def time_it(self): pass")
    run = task(project, "bench").expect(6).json
    assert outcomes(run) == {
        "broken": ("failed", "it cannot be loaded: NameError: name 'absent' is not defined"),
        "ops.Suite.track_apart(1, 'a')": ("ok", None),
        "ops.Suite.track_apart(2, 'a')": ("skipped", "the benchmark skipped itself"),
        "ops.Suite.track_apart(3, 'a')": ("failed", "AssertionError: wrong for three"),
        "ops.time_work": ("ok", None),
        "ops.track_cost": ("ok", None),
    }
    apart, time, cost = (case["metrics"] for case in run["cases"] if case["status"] == "ok")
    assert apart["value"]["samples"] == [1]
    assert min(time["time"]["samples"]) >= 0.002
    assert cost == {"value": {"unit": "seconds", "better": "lower", "samples": [0.002]}}


def test_only_and_shard_choose_among_the_listed_benchmarks(project, asv):
    run = task(project, "bench", "--only=time_work", "--only=*cost", "--shard=2/2").expect(0).json
    assert list(outcomes(run)) == ["ops.track_cost"]
    task(project, "bench", "--only=ops.time_wrok").expect(2, "Did you mean 'ops.time_work'?")
    project.write("benchmarks/ops.py", "import absent_module")
    task(project, "bench", "--only=time_work").expect(6, "own/ops is broken", "absent_module")
    project.write("suites/own.toml", {"workload": "asv", "benchmarks": "absent"})
    task(project, "bench").expect(2, "there is no", "absent")


def test_bisect_runs_each_commits_own_code_and_passes_one_that_does_not_import(project, asv):
    commits = []
    for cost in (1, "broken", 3):
        library(project, cost)
        commits.append(commit_all(project.root))
    library(project, 1)
    ends = f"--good=git:{commits[0]}", f"--bad=git:{commits[-1]}"
    found = task(project, "bisect", *ends, "--only=track_cost", "--budget=600").expect(0).json
    assert (found["first_bad"]["side"], found["traced"]["case"]) == (f"git:{commits[-1]}", "ops.track_cost")
    assert [step["mark"] for step in found["steps"] if commits[1] in step["side"]] == ["skipped"]
    assert git(project.root, "status", "--short") == "M src/lib.py"


TURNS = {
    "pytest-benchmark": """
        import lib

        def test_free(benchmark):
            assert benchmark(lib.work) == "done"
            assert benchmark.stats["median"] > 0

        def test_fixed(benchmark):
            calls = []
            benchmark.pedantic(lambda n: (calls.append(n), lib.work()), setup=lambda: ((1,), {}), rounds=12)
            assert calls == [1] * 12
    """,
    "asv": """
        import lib

        def time_free():
            lib.work()

        class Fixed:
            number, repeat, warmup_time = 1, 12, 0

            def setup(self):
                self.is_used = False

            def time_fixed(self):
                assert not self.is_used
                self.is_used = lib.work()
    """,
}


def harness_suite(project, workload, text):
    project.write("benchmarks/__init__.py", "")
    project.write("benchmarks/test_ops.py", text)
    keys = {"benchmarks": "benchmarks", "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "OMP_NUM_THREADS": 1}}
    project.write("suites/own.toml", {"workload": workload, **keys})
    project.write(".gitignore", "__pycache__\nbenchmark-results\n")


@pytest.mark.usefixtures("one_import")
@pytest.mark.parametrize("workload", TURNS)
def test_benchmarks_take_turns_keep_their_fixed_calls_and_are_explained(project, workload, monkeypatch):
    monkeypatch.setattr(rounds, "_MOST_IN_OVERTIME", 0)
    work = "import torch\nx = torch.rand(300, 300, dtype=torch.{})\ndef work():\n    x @ x\n    return 'done'"
    harness_suite(project, workload, TURNS[workload])
    project.write("lib.py", work.format("float32"))
    commit_all(project.root)
    project.write("lib.py", work.format("float64"))
    only = [f"--only={'time' if workload == 'asv' else 'test'}_{name}" for name in ("free", "fixed")]
    result = task(project, "explain", "--base=git:HEAD", *only).expect(0)
    assert "one after the other" not in result.output
    for run in project.runs():
        assert "not forked" not in project.log_of(run)
        times = {"fixed" in case["name"]: case for case in run["cases"]}
        assert len(times[True]["metrics"]["time"]["samples"]) == 12
        for case in times.values() if workload == "asv" else [times[False]]:  # the count fails beside a profile
            assert sum(case["details"]["turns"]) == len(case["metrics"]["time"]["samples"])
            assert len(case["details"]["turns"]) > 1
    [free] = (case for case in result.json["cases"] if "free" in case["case"])
    assert "float64" in free["causes"][0]["text"]


def test_a_benchmark_that_prepares_the_import_of_torch_gets_its_way(project):
    text = "import os\nos.environ['WAY'] = 'mine'\nimport torch\ndef time_it():\n    assert torch.WAY == 'mine'"
    harness_suite(project, "asv", text)
    use_small_torch(project, "import os\nWAY = os.environ.get('WAY')")
    task(project, "bench").expect(0)


QUEUE = """
import time
queued = []
def synchronize():
    while queued:
        time.sleep(queued.pop())
cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
"""
LAUNCH = {
    "pytest-benchmark": "def test_it(benchmark):\n    benchmark.pedantic(torch.queued.append, [0.02], rounds=3)",
    "asv": "def time_it():\n    torch.queued.append(0.02)\ntime_it.number = 1",
}


@pytest.mark.parametrize("workload", LAUNCH)
def test_a_time_on_a_gpu_includes_the_work_that_was_only_queued(project, workload, monkeypatch):
    monkeypatch.setattr(Placement, "device_for", lambda *_: "cuda")
    harness_suite(project, workload, f"import torch\n{LAUNCH[workload]}")
    use_small_torch(project, QUEUE)
    project.env["NIGHTBENCH_EVIDENCE"] = "false"
    [case] = task(project, "bench").expect(0).json["cases"]
    assert (min(case["metrics"]["time"]["samples"]) >= 0.02, case["workload_version"]) == (True, 1)
