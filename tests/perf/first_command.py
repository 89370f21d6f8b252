"""The README's first command in a fresh clone, with its downloads cached and with nothing built or compiled."""

import os
import re
import shutil
import subprocess

from perf._comparing import import_seconds
from perf.ratios import seconds
from support.project import REPOSITORY, git

COMMAND = re.search(r"(?m)^    (python3 -m venv .*bench-pinned)$", (REPOSITORY / "README.md").read_text())[1]


def measure(new_project):
    project = new_project()
    variables = os.environ | {"NIGHTBENCH_CACHE_DIR": str(project.cache), "TMPDIR": str(project.tmp)}

    def in_a_fresh_clone(name):
        git(project.folder, "clone", str(REPOSITORY), name)
        run = {"shell": True, "cwd": project.folder / name, "env": variables, "check": True, "capture_output": True}
        return seconds(lambda: subprocess.run(COMMAND, **run))

    yield f"with its downloads: {in_a_fresh_clone('first'):.0f} s", None
    for folder in (project.cache / "envs", *project.tmp.iterdir()):
        shutil.rmtree(folder, ignore_errors=True)
    unit, taken = import_seconds(), in_a_fresh_clone("second")
    yield f"with its downloads cached: {taken:.0f} s, or {taken / unit:.0f} imports; target under 60 s", taken < 60
    yield f"with its environment and compiled code too: {in_a_fresh_clone('third'):.0f} s", None
