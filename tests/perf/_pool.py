"""Nights of `init`'s workflow with real torch work. Each job gets one of three CPU names, and each night a load."""

import os
import random
import re
import shutil
import time

from perf._comparing import busy_processes
from support.github import GitHub
from support.rehearsal import Workflow

CPUS = ("AMD EPYC 7763", "AMD EPYC 9V74", "Intel Xeon Platinum 8370C")
LOADS = (0, 0, 1, 2, 3)  # busy processes
MODEL = """
    import torch

    BUILD = {build}


    def forward(x):
        for _ in range({products}):
            torch.mm(x, x)
"""
CASE = """
    import os, sys, torch
    sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
    import model

    def setup(params, device):
        torch.set_num_threads(1)
        x = torch.randn(128, 128)
        return lambda: model.forward(x)
"""


class Pool(Workflow):
    def __init__(self, project, seed):
        self.github, self._chance, self._builds, self.seconds = GitHub(), random.Random(seed), 0, []
        # The jobs share a cache, which only spares each of them the installing of torch.
        project.env |= self.github.variables()
        self._cache = {"NIGHTBENCH_CACHE_DIR": str(project.cache)}
        super().__init__(project)
        if budget := os.environ.get("BUDGET"):
            self.inputs["triage-flags"] = re.sub(r"--budget=\S+", f"--budget={budget}", self.inputs["triage-flags"])
        project.write("suites/example.py", CASE)
        project.write(
            "suites/example.toml", {"workload": "function", "entry": "example.py:setup", "params": {"max_seconds": 1}}
        )

    def commit(self, products):
        """It changes the measured file, whether or not it changes the work."""
        self._builds += 1
        self.project.write("model.py", MODEL.format(build=self._builds, products=products))
        return self.push()

    def night(self):
        """Returns a line about it, and the writes to GitHub that it made."""
        load, before, cpus = self._chance.choice(LOADS), len(self.github.writes), self._chance.choices(CPUS, k=2)
        with busy_processes(load):
            self.bench(CPU_NAME=cpus[0], **self._cache).expect(0)
            shutil.rmtree(self.place)
            start = time.monotonic()
            output = self.triage(CPU_NAME=cpus[1], **self._cache).output
        self.seconds.append(time.monotonic() - start)
        if folder := os.environ.get("LOGS"):
            with open(f"{folder}/night-{len(self.seconds)}.log", "w") as log:
                log.write(output)
        shutil.rmtree(self.place)
        writes = self.github.writes[before:]
        text = (
            f"night {len(self.seconds)}: {load} busy, CPUs {[*map(CPUS.index, cpus)]}, triage {self.seconds[-1]:.0f} s"
        )
        text += (
            f", {output.count('In pairs, ')} comparisons{', not all judged' if 'not judged tonight' in output else ''}"
        )
        return f"{text}, {len(writes)} writes", writes
