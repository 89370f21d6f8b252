"""A small package with a git history. It reports a cost, so no clock is read."""

import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = """
    #include <Python.h>
    static PyObject *cost(PyObject *self, PyObject *none) { return PyLong_FromLong(%d); }
    static PyMethodDef methods[] = {{"%s", cost, METH_NOARGS}, {0}};
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", 0, -1, methods};
    PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
"""
# It notes each commit that it builds in the file that its argument names.
BUILD = """
import subprocess, sys, sysconfig
with open(sys.argv[1], "a") as log:
    subprocess.run(["git", "rev-parse", "HEAD"], stdout=log, check=True)
include = sysconfig.get_path("include")
subprocess.run(["gcc", "-shared", "-fPIC", f"-I{include}", "csrc/cost.c", "-o", "src/toy/_native.so"], check=True)
"""


class Toy:
    def __init__(self, folder, is_native=False):
        self.repo, self.builds, self._folder, self._is_native = folder / "toy", folder / "builds.txt", folder, is_native
        self.repo.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")
        files = {"__init__.py": "from . import a, b, unused\ncost = lambda: a.cost() + b.cost()\n", "unused.py": ""}
        files |= {"a.py": "cost = lambda: 5\n", "b.py": "cost = lambda: 5\n"}
        more = {"csrc/cost.c": SOURCE % (5, "cost"), "build.py": BUILD} if is_native else {}
        files |= {"b.py": "from ._native import cost\n"} if is_native else {}
        self.first = self.commit("Begin", {f"src/toy/{name}": text for name, text in files.items()} | more)

    def git(self, *words):
        person = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        return subprocess.check_output(["git", *person, *words], cwd=self.repo, text=True).strip()

    def commit(self, subject, files):
        """A file whose text is None is removed."""
        for name, text in files.items():
            (path := self.repo / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)
        self.git("add", "--all")
        self.git("commit", "--quiet", f"--message={subject}")
        return self.git("rev-parse", "HEAD")

    def harmless(self, count, name="src/toy/unused.py"):
        for _ in range(count):
            text = (self.repo / name).read_text() if (self.repo / name).exists() else ""
            self.commit(f"Reword {name}", {name: f"{text}{'// ' if name.endswith('.c') else '# '}more\n"})

    def install(self, name, version="1.0"):
        """A new venv that has the working tree. Returns its interpreter."""
        venv = self._folder / name
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        [packages] = venv.glob("lib/*/site-packages")
        if self._is_native:
            subprocess.run([sys.executable, "build.py", "/dev/null"], cwd=self.repo, check=True)
        shutil.copytree(self.repo / "src/toy", packages / "toy")
        (self.repo / "src/toy/_native.so").unlink(missing_ok=True)
        (about := packages / f"toy-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: toy\nVersion: {version}\n")
        (about / "RECORD").write_text("".join(f"toy/{path.name},,\n" for path in (packages / "toy").iterdir()))
        return venv / "bin/python"


def contents(python):
    """Of an interpreter's packages, without the bytecode that any import writes."""
    paths = (path for path in Path(python).parents[1].glob("lib/**/*") if path.is_file() and path.suffix != ".pyc")
    return {path: path.read_bytes() for path in paths}
