"""What it costs a case to prove its work and its code: its wall time, beside the last commit without those checks."""

import sys

from perf.ratios import interleaved, ratio_row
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
    projects = {"ours": new_project(), "before": on_release(new_project(), BEFORE)}
    for project in projects.values():
        for name, text in {"example.py": EXAMPLE, "small.py": SMALL, "test_it.py": TEST}.items():
            project.write(f"suites/{name}", text)
        commit_all(project.root)
    flags = set()

    def seconds(project, suite):
        project.write("suites/case.toml", suite)
        case = project.invoke("bench", "--python", sys.executable, "--suite=case", "--json").expect(0).json["cases"][0]
        flags.update(case["flags"].keys() - {"busy"})
        return case["seconds"]

    for what, suite in SUITES.items():
        rivals = {name: lambda p=project, s=suite: seconds(p, s) for name, project in projects.items()}
        yield ratio_row(what, *interleaved(ROUNDS, **rivals).values(), at_most=1.05)
    yield f"flags that the checks raised: {', '.join(flags) or 'none'}; target none", not flags
