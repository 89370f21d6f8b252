"""5% more work in a pytest-benchmark test and an asv benchmark: our verdicts and times, beside each tool's own.

Each tool measures the base once and the head once, and is asked about 2%. TRIALS (default 10) sets the trials.
"""

import json
import statistics
import subprocess
import sys
import time

from perf._comparing import chosen, commits, compare, import_seconds, median_imports, summary, trials, with_files
from support.project import commit_all

ASV_SETTINGS = {"version": 1, "repo": ".", "branches": ["main"], "results_dir": ".asv", "environment_type": "existing"}
FILES = {
    "test_layer.py": "import layer\ndef test_layer(benchmark):\n    benchmark(layer.setup())",
    "suites/pytest-benchmark.toml": {"workload": "pytest-benchmark", "benchmarks": "test_layer.py"},
    "benchmarks/__init__.py": "",
    "benchmarks/layers.py": "import layer\nrun = layer.setup()\ndef time_layer():\n    run()",
    "suites/asv.toml": {"workload": "asv"},
    "asv.conf.json": json.dumps(ASV_SETTINGS),
}


def _tool(project, amount, *words):
    variables = project.env | {"AMOUNT": str(amount), "HOME": str(project.tmp), "ASV_PYTHONPATH": str(project.root)}
    argv = [sys.executable, "-m", *words]
    return subprocess.run(argv, cwd=project.root, env=variables, capture_output=True, text=True, check=False)


def _pytest_benchmark(project, head):
    saving = _tool(project, 20, "pytest", "--benchmark-autosave")
    assert saving.returncode == 0, saving.stdout
    result = _tool(project, head, "pytest", "--benchmark-compare", "--benchmark-compare-fail=median:2%")
    return "Performance has regressed" in result.stdout + result.stderr


def _asv(project, head):
    shas = [commit_all(project.root) for _ in range(2)]
    for sha, amount in zip(shas, (20, head), strict=True):
        ran = _tool(project, amount, "asv", "run", "--python=same", "--record-samples", f"--set-commit-hash={sha}")
        assert ran.returncode == 0, ran.stdout + ran.stderr
    table = _tool(project, 0, "asv", "compare", "--factor=1.02", *shas).stdout
    assert "time_layer" in table, table
    return "| + " in table


def measure(new_project):
    for name, theirs in chosen({"pytest-benchmark": _pytest_benchmark, "asv": _asv}):
        project, count = with_files(new_project(), FILES), trials(10)
        _tool(project, 0, "asv", "machine", "--yes")
        found, blamed, imports = [], {20: 0, 21: 0}, []
        for _ in range(count):
            found.append(compare(project, *commits(project, 20, 21), f"--suite={name}", "--budget=90s"))
            for head in blamed:
                unit, start = import_seconds(), time.monotonic()
                blamed[head] += theirs(project, head)
                imports.append((time.monotonic() - start) / unit)
        is_met = all(trial.words == ["regressed"] for trial in found) and median_imports(found) <= 12
        yield f"nightbench on the {name} suite: {summary(found)}; target 12 imports", is_met
        text = f"found it in {blamed[21]} of {count}, and blamed identical code in {blamed[20]}"
        yield f"{name} itself {text}; median {statistics.median(imports):.1f} imports", None
