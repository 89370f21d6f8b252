"""What it costs a case to prove its work and its code: its wall time, beside the last commit without those checks."""

import sys
from concurrent.futures import ThreadPoolExecutor

from perf.ratios import ratio_row
from support.project import REPOSITORY, commit_all
from support.release import on_release

BEFORE, ROUNDS = "c2eac67", 9
EXAMPLE = (REPOSITORY / "examples/starter/suites/example.py").read_text()
SMALL = "import torch\ndef attention(params, device):\n    x = torch.rand(64, 64)\n    return lambda: x @ x"
TEST = "import torch\ndef test_it(benchmark):\n    benchmark(torch.rand(64, 64).sum)"
FUNCTION = {"workload": "function", "params": {"max_seconds": 1, "length": 256}}  # so that both sample equally long
SUITES = {
    "the tutorial's function": FUNCTION | {"entry": "example.py:attention"},
    "a small function, whose first call is checked": FUNCTION | {"entry": "small.py:attention"},
    "a function and its baseline": FUNCTION
    | {"entry": "example.py:attention", "baseline": {"impl": "a"}, "matrix": {"impl": ["b", "a"]}},
    "a script that imports torch": {"workload": "command", "run": ["{python}", "small.py"]},
    "a script of 0.1 s": {"workload": "command", "run": ["{python}", "-c", "import time; time.sleep(0.1)"]},
    "a pytest-benchmark test": {"workload": "pytest-benchmark", "benchmarks": "suites/test_it.py"},
}


def measure(new_project):
    """The two run at the same time, on one thread each, so that they meet the same noise."""
    projects, flags = [new_project(), on_release(new_project(), BEFORE)], set()
    for project in projects:
        project.env |= {"OMP_NUM_THREADS": "1", "NIGHTBENCH_FORK": "false"}
        for name, text in {"example.py": EXAMPLE, "small.py": SMALL, "test_it.py": TEST}.items():
            project.write(f"suites/{name}", text)
        commit_all(project.root)

    def both(suite, *words):
        for project in projects:
            project.write("suites/case.toml", suite)
        flags = ["--python", sys.executable, "--suite=case", "--json"]
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda project: project.finish(project.start("invoke", *words, *flags)), projects))

    for what, suite in SUITES.items():
        repeated = suite | {"matrix": suite.get("matrix", {}) | {"round": list(range(ROUNDS))}}
        only = ["--only=impl=b*"] if "baseline" in suite else []
        cases = [result.expect(0).json["cases"] for result in both(repeated, "bench", *only)]
        flags.update(flag for case in cases[0] for flag in case["flags"] if flag != "busy")
        yield ratio_row(what, *([case["seconds"] for case in own] for own in cases), at_most=1.05)
    yield f"flags that the checks raised: {', '.join(flags) or 'none'}; target none", not flags
