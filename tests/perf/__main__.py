"""Benchmarks of nightbench itself: `nox -s perf [-- NAME ...]`. Exits 1 if a target is missed."""

import compileall
import importlib
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

from support.gpus import build_simulator
from support.project import REPOSITORY, Project

BENCHMARKS = sorted(path.stem for path in Path(__file__).parent.glob("[!_]*.py") if path.stem != "ratios")


def main():
    names = sys.argv[1:] or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"unknown benchmark {min(unknown)}. Choose from: {', '.join(BENCHMARKS)}")
    compileall.compile_dir(REPOSITORY / "bench", quiet=1)  # as an installation has it
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        simulator = build_simulator(Path(folder, "nvml"))

        def new_project():
            return Project(Path(tempfile.mkdtemp(dir=folder)), simulator)

        for name in names:
            print(f"== {name}", flush=True)
            for text, met in importlib.import_module(f"perf.{name}").measure(new_project):
                print(f"{ ({True: 'met', False: 'MISSED', None: ''}[met]):6}  {text}", flush=True)
                missed += met is False
    sys.exit(bool(missed))


main()
