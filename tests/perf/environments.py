"""Getting torch 2.13.0 ready, beside `python -m venv` and `pip install`."""

import shutil
import subprocess
import sys

from perf.ratios import interleaved, ratio_row, seconds, summary


def measure(new_project):
    project = new_project()
    project.write("suites/nothing.toml", {"workload": "command", "run": ["true"]})
    venv = project.folder / "by-hand"

    def by_hand():
        shutil.rmtree(venv, ignore_errors=True)
        python = venv / "bin/python"
        steps = (
            [sys.executable, "-m", "venv", venv],
            [python, "-m", "pip", "install", "torch==2.13.0"],
            [python, "-c", "import torch"],
        )
        return seconds(
            lambda: [subprocess.run(step, env=project.env, check=True, capture_output=True) for step in steps]
        )

    def bench(expected):
        """The whole task, from starting invoke to its exit. A build's check imports torch for the first time."""
        return seconds(lambda: project.invoke("bench", "--env", "pinned", "--suite", "nothing").expect(0, expected))

    def rebuild():
        shutil.rmtree(project.cache / "envs")
        return bench("installing torch")

    bench("installing torch")
    figures = interleaved(5, pip=by_hand, rebuild=rebuild, unchanged=lambda: bench("reusing"))
    yield ", ".join(f"{name} {summary(values, ' s')}" for name, values in figures.items()), None
    yield ratio_row("pip's time over a rebuild's, from a warm cache", figures["pip"], figures["rebuild"], at_least=5)
    yield ratio_row("pip's time over an unchanged environment's", figures["pip"], figures["unchanged"], at_least=20)
