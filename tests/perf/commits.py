"""`bisect` on 100 commits of a package: einops' real history with a planted slowdown, and a small C extension.

EINOPS names a clone of https://github.com/arogozhnikov/einops. Without it, only the extension is measured.
"""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from datetime import datetime

from support.toy import Toy

COMMITS = 100
REARRANGE = """
    import einops, torch
    def setup(params, device):
        x = torch.randn(8, 4, 16, 16)
        return lambda: einops.rearrange(x, "b c (h p) w -> b h (c p w)", p=2)
"""
LOOP = """
#include <Python.h>
static PyObject *cost(PyObject *self, PyObject *none) {
    volatile long sum = 0;
    for (long step = 0; step < %d; step++) sum += step;
    return PyLong_FromLong(5);
}
static PyMethodDef methods[] = {{"cost", cost, METH_NOARGS}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", 0, -1, methods};
PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
"""
SETUP = """from setuptools import Extension, setup
setup(name="toy", package_dir={"": "src"}, packages=["toy"], ext_modules=[Extension("toy._native", ["csrc/cost.c"])])
"""


def _replay_with_plant(history, toy, place):
    """einops' last commits in the toy's repository. From one of them on, a cache of recipes holds nothing."""
    toy.git("fetch", "--quiet", history, "HEAD")
    originals, commits = toy.git("rev-list", "--first-parent", "--reverse", f"-{COMMITS + 1}", "FETCH_HEAD").split(), []
    for number, original in enumerate(originals):
        toy.git("read-tree", "-u", "--reset", original)
        if number >= place:
            path = toy.repo / "einops/einops.py"
            path.write_text(path.read_text().replace("lru_cache(256)", "lru_cache(0)"))
        toy.git("commit", "--quiet", "--all", "--allow-empty", f"--reuse-message={original}")
        commits.append(toy.git("rev-parse", "HEAD"))
    return commits


def _bisect(project, what, commits, guilty, *flags):
    project.env["NIGHTBENCH_BUDGET"], start = "2m", time.monotonic()
    ends = [f"--good={what}:{commits[0]}", f"--bad={what}:{commits[-1]}"]
    found = project.invoke("bisect", *ends, *flags, "--suite=one", "--metric=time", "--json").expect(0).json
    seconds, runs = time.monotonic() - start, [run for run in project.runs() if run["variant"] == "base"]
    measuring = sum(
        (datetime.fromisoformat(r["finished"]) - datetime.fromisoformat(r["started"])).seconds for r in runs
    )
    is_right, beside = found["culprit"]["commit"] == guilty, (seconds - measuring) / len(runs)
    yield (
        f"{what}: {'the' if is_right else 'A WRONG'} commit, with {found['culprit']['files']}, in {seconds:.0f} s",
        is_right,
    )
    yield f"{what}: {found['explanation']['cases'][0]['causes'][0]['text']}", None
    yield f"{what}: {len(runs)} steps, each {beside:.1f} s beside the measuring; target under 10 s", beside < 10


def _einops(project, history, chance):
    toy, place = Toy(project.folder), chance.randrange(1, COMMITS)
    commits = _replay_with_plant(history, toy, place)
    project.write("suites/one.py", REARRANGE)
    project.write("suites/one.toml", {"workload": "function", "entry": "one.py:setup"})
    yield from _bisect(
        project, "einops", commits, commits[place], f"--python={sys.executable}", f"--source=einops={toy.repo}"
    )


def _extension(project, chance):
    toy = Toy(project.folder, is_native=True)
    commits, place = (
        [toy.commit("Loop", {"csrc/cost.c": LOOP % 100_000, "setup.py": SETUP})],
        chance.randrange(1, COMMITS),
    )
    for number in range(1, COMMITS + 1):
        if number == place:
            toy.commit("Loop longer", {"csrc/cost.c": LOOP % 200_000})
        else:
            toy.harmless(1, "csrc/cost.c" if chance.random() < 0.3 else "src/toy/unused.py")
        commits.append(toy.git("rev-parse", "HEAD"))
    toy.git("switch", "--quiet", "--detach", commits[0])
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-build-isolation", "-w", project.root, toy.repo], check=True
    )
    build = [
        ["sh", "-c", f"git rev-parse HEAD >> {toy.builds}"],
        "{python} -m pip wheel --no-build-isolation -w {out} .",
    ]
    install = [f"./{next(project.root.glob('*.whl')).name}", "pip", "setuptools"]
    spec = {"torch": "torch==2.13.0", "install": install, "source": {"toy": {"repo": str(toy.repo), "build": build}}}
    project.write("envspecs/toy.toml", spec)
    project.write("suites/one.py", "import toy\nsetup = lambda params, device: toy.cost")
    project.write("suites/one.toml", {"workload": "function", "entry": "one.py:setup"})
    project.invoke("bench", "--env=toy", "--suite=one").expect(0)  # builds the environment
    yield from _bisect(project, "toy", commits, commits[place], "--env=toy")
    built = Counter(toy.builds.read_text().split())
    yield f"toy: {built.total()} builds of {len(built)} commits; target one each", max(built.values()) == 1


def measure(new_project):
    chance = random.Random(int(os.environ.get("SEED", 0)))
    if history := os.environ.get("EINOPS"):
        yield from _einops(new_project(), history, chance)
    yield from _extension(new_project(), chance)
