"""What the benchmarks of `compare` share: a project with a change, times in imports of torch, and a busy machine."""

import os
import statistics
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

from perf.ratios import seconds
from support.project import commit_all

# The project repeats a piece of work, so many times as its file `amount.py` says, or else a wrapper of Python.
LIBRARY = """
    import os
    import amount

    def repeat(work, *arguments):
        for _ in COUNT:
            work(*arguments)

    COUNT = range(int(os.environ.get("AMOUNT", amount.AMOUNT)))
"""
LAYER = """
    import os, torch, library

    def setup(params=None, device=None):
        torch.set_num_threads(int(os.environ.get("THREADS", 1)))
        layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True).eval()
        x = torch.randn(1, 32, 128)
        return torch.no_grad()(lambda: library.repeat(layer, x))
"""


_last_import = []  # the seconds of the one that followed the last comparison


def trials(default):
    return int(os.environ.get("TRIALS", default))


def chosen(rows):
    """Those whose name holds the text of ROWS."""
    return {name: row for name, row in rows.items() if os.environ.get("ROWS", "") in name}.items()


def import_seconds():
    return seconds(lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True))


def with_files(project, files):
    usual = {"library.py": LIBRARY, "layer.py": LAYER, ".gitignore": "__pycache__\nbenchmark-results\n.*\n!.gitignore"}
    usual["suites/layer.toml"] = {"workload": "function", "entry": "../layer.py:setup"}
    for name, content in (usual | files).items():
        project.write(name, content)
    project.env.pop("NIGHTBENCH_BUDGET")
    return project


def commits(project, base, head):
    """The flags for a commit and the working tree, on one interpreter."""
    project.write("amount.py", f"AMOUNT = {base}")
    commit_all(project.root)
    project.write("amount.py", f"AMOUNT = {head}")
    return ["--python", sys.executable, "--base=git:HEAD"]


def interpreters(project, base, head):
    """The flags for two interpreters, which cannot share an import."""
    project.write("amount.py", "AMOUNT = 0")
    for name, amount in (("base", base), ("the head", head)):
        project.write(f"../{name}", f'#!/bin/sh\nAMOUNT={amount} exec {sys.executable} "$@"').chmod(0o755)
    return [f"--base={project.folder / 'base'}", f"--head={project.folder / 'the head'}"]


class Trial(NamedTuple):
    code: int
    verdicts: list
    seconds: float
    imports: float
    pairs: int
    head: str

    @property
    def words(self):
        return [verdict["verdict"] for verdict in self.verdicts if verdict["metric"] == "time"]

    @property
    def is_an_alarm(self):
        return any(verdict["verdict"] in ("regressed", "improved") for verdict in self.verdicts)


def compare(project, *flags, in_imports=True):
    """A whole new `nightbench compare`, between two imports of torch."""
    results, before = [], (_last_import or [import_seconds()])[-1] if in_imports else 1
    taken = seconds(lambda: results.append(project.nightbench("compare", *flags, "--json")))
    _last_import[:] = [import_seconds()] if in_imports else []
    unit = (before + _last_import[0]) / 2 if in_imports else 1
    [result] = results
    assert result.code in (0, 9), result.output
    pairs = (project.results / result.json["head"] / "run.json").read_text().count('"pair":')
    return Trial(result.code, result.json["verdicts"], taken, taken / unit, pairs, result.json["head"])


def median_imports(found):
    return statistics.median(trial.imports for trial in found)


def summary(found):
    words = Counter(word for trial in found for word in trial.words)
    taken, pairs = (statistics.median(getattr(trial, name) for trial in found) for name in ("seconds", "pairs"))
    most = max(trial.imports for trial in found)
    return (
        f"{dict(words)}; median {median_imports(found):.1f} imports (most {most:.1f}), {taken:.1f} s, {pairs:g} pairs"
    )


@contextmanager
def busy_processes(count):
    spinning = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"])
        for _ in range(int(os.environ.get("BUSY", count)) if count else 0)
    ]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()
